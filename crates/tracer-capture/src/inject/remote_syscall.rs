//! Makes a stopped thread of the target run the system calls that map a copy of the gate's library.
//!
//! The thread runs none of the program's code meanwhile. It runs a stub, which we write into unused
//! executable bytes and follow with ptrace from one system call to the next. The stub ends by
//! restoring the thread's registers and signal mask, so if the tracer dies at any step, the thread
//! finishes the stub and continues unharmed.

use std::{
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tracer_common::gate::StubArguments;
use tracer_linux::{
    arch::{PAGE_SIZE, Registers},
    binary::gate::{LIBRARY, Layout, Role},
    procfs::{self, Memory},
    sys::ptrace::{self, Stop},
};

use super::{retry::Transient, stop_threads::POLL_INTERVAL, view::ProcessView};

/// How long to wait for one remote system call.
const SYSCALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Unused executable bytes in the target, with room for the stub and its arguments.
pub struct CodeCave {
    address: u64,
    /// The original contents, which are restored afterwards.
    bytes: Vec<u8>,
}

impl CodeCave {
    /// Looks between the end of a file's code and the end of that page. Bytes that differ from the
    /// file are skipped: they hold the stub of a tracer that died, and a thread may still be
    /// running it.
    pub fn find(view: &ProcessView, memory: &Memory, layout: &Layout) -> Result<Self> {
        let len = layout.stub.end - layout.stub.start + size_of::<StubArguments>() as u64;
        let mut code: Vec<_> = view.code.iter().filter(|(_, binary)| !binary.is_gate()).collect();
        // Prefer real files to the vDSO.
        code.sort_by_key(|(mapping, _)| mapping.file.inode == 0);
        let code_cave = code.into_iter().find_map(|(mapping, binary)| {
            let end = binary.elf.end_of_segment(mapping.offset)?;
            let offsets = (1..=(PAGE_SIZE - end % PAGE_SIZE) % PAGE_SIZE / len)
                .map(|nth| end.next_multiple_of(PAGE_SIZE) - nth * len);
            offsets.into_iter().find_map(|offset| {
                let address =
                    mapping.range.start.checked_add(offset.checked_sub(mapping.offset)?)?;
                let mut bytes = vec![0; len as usize];
                binary.elf.file.read_at(&mut bytes, offset).ok()?;
                let untouched = memory.read(address, bytes.len()).is_ok_and(|now| now == bytes);
                (untouched && mapping.range.contains(&address)).then_some(Self { address, bytes })
            })
        });
        code_cave.context("the process's code has no spare bytes for the stub that maps the gate")
    }
}

/// The address ranges at which to map one copy of the library.
pub struct NewMapping {
    pub role: Role,
    pub code: Range<u64>,
    pub data: Range<u64>,
}

/// A thread that we trace with ptrace, and that is stopped with no signal to deliver.
pub struct RemoteThread<'a> {
    pub task: u32,
    pub memory: &'a Memory,
    /// We resumed the thread from a job-control stop, so the process must be sent `SIGSTOP` again.
    needs_sigstop: bool,
}

impl<'a> RemoteThread<'a> {
    pub fn new(task: u32, memory: &'a Memory) -> Self {
        Self { task, memory, needs_sigstop: false }
    }

    /// Lets the thread finish the system call in which it may be stopped, as it is at an `exec`.
    pub fn leave_syscall(&mut self) -> Result<()> {
        let registers = ptrace::registers(self.task)?;
        if registers.syscall() >= 0 && registers.is_entering() {
            self.step()?;
        }
        Ok(())
    }

    /// Maps a copy of the library, and returns the memfd that backs it. The thread is left stopped.
    pub fn map(
        &mut self,
        new_mapping: &NewMapping,
        layout: &Layout,
        code_cave: &CodeCave,
    ) -> Result<File> {
        let Self { task, memory, .. } = *self;
        let mut saved = ptrace::registers(task)?;
        // A thread that was stopped in a restartable sequence must resume at the abort handler.
        if let Some(ip) = ptrace::abort_address(task, saved.ip()) {
            saved = saved.at(ip);
        }
        let mut arguments = StubArguments {
            code: [new_mapping.code.start, new_mapping.code.end - new_mapping.code.start],
            data: [new_mapping.data.start, new_mapping.data.end - new_mapping.data.start],
            blocked_signals: ptrace::blocked_signals(task)?,
            registers: saved.resumed().clobbered_by_syscall(),
            name: [0; _],
        };
        arguments
            .name
            .iter_mut()
            .zip(new_mapping.role.name().bytes())
            .for_each(|(to, byte)| *to = byte);
        if memory.read(code_cave.address, code_cave.bytes.len())? != code_cave.bytes {
            bail!(Transient("the process's mappings keep changing"));
        }
        let stub = &LIBRARY[layout.stub.start as usize..layout.stub.end as usize];
        memory
            .write(code_cave.address, &[stub, bytemuck::bytes_of(&arguments)].concat())
            .context("the kernel does not allow writing to the process's code")?;
        ptrace::set_registers(task, saved.at(code_cave.address))?;
        ptrace::block_signals(task, u64::MAX)?;
        let mapped = self.follow_stub(new_mapping.role)?;
        // Return the thread to the kind of stop that we found it in. On resuming from that stop,
        // the kernel decides whether to restart an interrupted system call or let a signal end it.
        ptrace::interrupt_again(task)?;
        self.run_until(|stop| matches!(stop, Stop::Attached | Stop::Group))?;
        ptrace::set_registers(task, saved)?;
        memory.write(code_cave.address, &code_cave.bytes)?;
        mapped
    }

    /// Steps through the stub to the end of its last system call. The inner error means that the
    /// mapping failed. The outer error means that ptrace failed, and the thread is still in the
    /// stub.
    fn follow_stub(&mut self, role: Role) -> Result<Result<File>> {
        let mut file = Err(Transient("the process's mappings keep changing").into());
        let mut failure = None;
        loop {
            self.step()?;
            let registers = self.step()?;
            match (registers.syscall(), registers.result()) {
                (libc::SYS_rt_sigprocmask, _) => break,
                (libc::SYS_mmap | libc::SYS_memfd_create, error @ -4095..0) => {
                    failure.get_or_insert(Errno::from_raw(-error as i32));
                }
                (libc::SYS_memfd_create, fd) => file = self.fill_memfd(fd, role),
                _ => {}
            }
        }
        Ok(match failure {
            None => file,
            Some(Errno::EEXIST) => Err(Transient("the process's mappings keep changing").into()),
            Some(error) => Err(error).context("the process could not map the gate"),
        })
    }

    /// Writes the library into the memfd that the thread has just created, and reopens it for
    /// reading.
    fn fill_memfd(&self, fd: i64, role: Role) -> Result<File> {
        let filled = procfs::open_new_memfd(self.task, fd).and_then(|file| {
            file.write_all_at(role.library(), 0)?;
            procfs::open_regular(&procfs::path_of(&file))
        });
        filled.context("the gate's file cannot be written")
    }

    /// Runs the thread to the next entry or exit of a system call.
    fn step(&mut self) -> Result<Registers> {
        self.run_until(|stop| stop == Stop::Syscall)
    }

    fn run_until(&mut self, wanted: fn(Stop) -> bool) -> Result<Registers> {
        let deadline = Instant::now() + SYSCALL_TIMEOUT;
        ptrace::resume(self.task, 0, true)?;
        loop {
            let state = ptrace::state(self.task);
            self.needs_sigstop |= matches!(state, Some(Stop::Group | Stop::Signal(libc::SIGSTOP)));
            match state {
                None => {
                    ensure!(Instant::now() < deadline, "a thread of the process hangs");
                    thread::sleep(POLL_INTERVAL);
                    continue;
                }
                Some(stop) if wanted(stop) => return Ok(ptrace::registers(self.task)?),
                Some(Stop::Attached | Stop::Group | Stop::Signal(libc::SIGSTOP)) => {}
                Some(_) => bail!("the process has exited"),
            }
            ptrace::resume(self.task, 0, true)?;
        }
    }
}

impl Drop for RemoteThread<'_> {
    fn drop(&mut self) {
        if let Some(pid) = procfs::process_of(self.task).filter(|_| self.needs_sigstop) {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGSTOP);
        }
    }
}
