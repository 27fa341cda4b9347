//! Has a stopped thread map a copy of the gate's library, without running any of its own code.
//!
//! The thread runs a stub that ends by restoring its registers and its signal mask. So at whatever
//! step we die, it goes on as if nothing had been.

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
use tracer_common::gate::Loan;
use tracer_linux::{
    binary::gate::{LIBRARY, Layout, Role},
    procfs::{self, Memory, PAGE},
    sys::{
        Registers,
        ptrace::{self, Stop},
    },
};

use super::{Again, View, halt::POLL};

/// For one system call.
const PATIENCE: Duration = Duration::from_secs(5);

/// A place for the stub.
pub struct Slack {
    address: u64,
    /// What is there.
    bytes: Vec<u8>,
}

impl Slack {
    /// Between the end of a file's code and the end of that page. A place that differs from the
    /// file has the stub of a tracer that died, which a thread may yet be in.
    pub fn find(view: &View, memory: &Memory, layout: &Layout) -> Result<Self> {
        let len = layout.stub.end - layout.stub.start + size_of::<Loan>() as u64;
        let mut code: Vec<_> = view.code.iter().filter(|it| !it.1.is_gate()).collect();
        code.sort_by_key(|(mapping, _)| mapping.file.inode == 0);
        let slack = code.into_iter().find_map(|(mapping, binary)| {
            let end = binary.elf.end_of_segment(mapping.offset)?;
            let offsets = (1..=(PAGE - end % PAGE) % PAGE / len)
                .map(|nth| end.next_multiple_of(PAGE) - nth * len);
            offsets.into_iter().find_map(|offset| {
                let address =
                    mapping.range.start.checked_add(offset.checked_sub(mapping.offset)?)?;
                let mut bytes = vec![0; len as usize];
                binary.elf.file.read_at(&mut bytes, offset).ok()?;
                let untouched = memory.read(address, bytes.len()).is_ok_and(|now| now == bytes);
                (untouched && mapping.range.contains(&address)).then_some(Self { address, bytes })
            })
        });
        slack.context("its code has no spare bytes to map the gate from")
    }
}

/// What is mapped for one copy.
pub struct Extent {
    pub role: Role,
    pub code: Range<u64>,
    pub data: Range<u64>,
}

/// A thread of which we are the ptracer, and that is stopped with no signal to deliver.
pub struct Borrowed<'a> {
    pub task: u32,
    pub memory: &'a Memory,
    /// It has been taken out of a stop by job control.
    owes_stop: bool,
}

impl<'a> Borrowed<'a> {
    pub fn new(task: u32, memory: &'a Memory) -> Self {
        Self { task, memory, owes_stop: false }
    }

    /// For one that may be stopped inside a system call, as at an `exec`.
    pub fn leave_syscall(&mut self) -> Result<()> {
        let registers = ptrace::registers(self.task)?;
        if registers.syscall() >= 0 && registers.is_entering() {
            self.step()?;
        }
        Ok(())
    }

    /// Returns the file that is mapped. The thread is left stopped.
    pub fn map(&mut self, extent: &Extent, layout: &Layout, slack: &Slack) -> Result<File> {
        let Self { task, memory, .. } = *self;
        let mut own = ptrace::registers(task)?;
        if let Some(ip) = ptrace::abort_address(task, own.ip()) {
            own = own.at(ip);
        }
        let mut loan = Loan {
            code: [extent.code.start, extent.code.end - extent.code.start],
            data: [extent.data.start, extent.data.end - extent.data.start],
            blocked_signals: ptrace::blocked_signals(task)?,
            registers: own.resumed().lent(),
            name: [0; _],
        };
        loan.name.iter_mut().zip(extent.role.name().bytes()).for_each(|(to, byte)| *to = byte);
        if memory.read(slack.address, slack.bytes.len())? != slack.bytes {
            bail!(Again("its mappings keep changing"));
        }
        let stub = &LIBRARY[layout.stub.start as usize..layout.stub.end as usize];
        memory
            .write(slack.address, &[stub, bytemuck::bytes_of(&loan)].concat())
            .context("the kernel does not let its code be changed")?;
        ptrace::set_registers(task, own.at(slack.address))?;
        ptrace::block_signals(task, u64::MAX)?;
        let mapped = self.follow_stub()?;
        // From a stop like its first, the kernel decides whether a signal ends its system call.
        ptrace::interrupt_again(task)?;
        self.run_until(|stop| matches!(stop, Stop::Attached | Stop::Group))?;
        ptrace::set_registers(task, own)?;
        memory.write(slack.address, &slack.bytes)?;
        mapped
    }

    /// Up to the end of its last system call. After an outer error, the thread is still inside.
    fn follow_stub(&mut self) -> Result<Result<File>> {
        let mut file = Err(Again("its mappings keep changing").into());
        let mut failure = None;
        loop {
            self.step()?;
            let registers = self.step()?;
            match (registers.syscall(), registers.result()) {
                (libc::SYS_rt_sigprocmask, _) => break,
                (libc::SYS_mmap | libc::SYS_memfd_create, error @ -4095..0) => {
                    failure.get_or_insert(Errno::from_raw(-error as i32));
                }
                (libc::SYS_memfd_create, fd) => file = self.fill(fd),
                _ => {}
            }
        }
        Ok(match failure {
            None => file,
            Some(Errno::EEXIST) => Err(Again("its mappings keep changing").into()),
            Some(error) => Err(error).context("it could not map the gate"),
        })
    }

    fn fill(&self, fd: i64) -> Result<File> {
        let filled = procfs::open_new_memory(self.task, fd).and_then(|file| {
            file.write_all_at(LIBRARY, 0)?;
            procfs::open_regular(&procfs::path_of(&file))
        });
        filled.context("the gate's file cannot be written")
    }

    /// To the next entry or exit of a system call.
    fn step(&mut self) -> Result<Registers> {
        self.run_until(|stop| stop == Stop::Syscall)
    }

    fn run_until(&mut self, wanted: fn(Stop) -> bool) -> Result<Registers> {
        let deadline = Instant::now() + PATIENCE;
        ptrace::resume(self.task, 0, true)?;
        loop {
            let state = ptrace::state(self.task);
            self.owes_stop |= matches!(state, Some(Stop::Group | Stop::Signal(libc::SIGSTOP)));
            match state {
                None => {
                    ensure!(Instant::now() < deadline, "one of its threads hangs");
                    thread::sleep(POLL);
                    continue;
                }
                Some(stop) if wanted(stop) => return Ok(ptrace::registers(self.task)?),
                Some(Stop::Attached | Stop::Group | Stop::Signal(libc::SIGSTOP)) => {}
                Some(_) => bail!("it has exited"),
            }
            ptrace::resume(self.task, 0, true)?;
        }
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if let Some(pid) = procfs::process_of(self.task).filter(|_| self.owes_stop) {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGSTOP);
        }
    }
}
