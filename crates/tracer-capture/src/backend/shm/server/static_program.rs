//! Maps the gate into a static program, which has no loader to preload it.
//!
//! We are the thread's ptracer only from just before its `exec` until the new program's first
//! instruction. Meanwhile it runs a stub, which we follow from one system call to the next. The stub ends
//! by restoring the thread's registers and signal mask, so the tracer may die at any step.

use std::{
    fs,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tracer_common::shm::MapStubArguments;
use tracer_linux::{
    arch::Registers,
    binary::{
        Library,
        gate::{self, Layout},
    },
    procfs::{self, Memory},
    sys::ptrace::{self, Stop},
};

use crate::backend::shm::{spare_code, tables::free_addresses_near};

const POLL_INTERVAL: Duration = Duration::from_micros(20);
/// How long to wait for one system call of the stub.
const SYSCALL_TIMEOUT: Duration = Duration::from_secs(5);

/// For the thread that has called [`ptrace::seize_until_exec`] on thread `tid` of `pid`. It waits for
/// the `exec`, and has the program start in the gate, which is to use the descriptor `socket`.
///
/// The calling thread must exit afterwards, which detaches it whatever has happened.
pub fn inject_at_exec(
    pid: u32,
    tid: u32,
    socket: i64,
    layout: &Layout,
    library: &Library,
    is_cancelled: &AtomicBool,
) -> Result<()> {
    wait_for_exec(pid, tid, is_cancelled)?;
    // The caller may have run another program than it announced, and it chose the gate's socket.
    let owner = fs::metadata(format!("/proc/{pid}/mem")).map(|it| it.uid().to_string()).ok();
    let users = procfs::status(pid, "Uid").unwrap_or_default();
    ensure!(
        procfs::auxiliary_value(pid, libc::AT_SECURE) == Some(0)
            && users.split('\t').all(|user| Some(user) == owner.as_deref()),
        "it has gained privileges, or its user may not read it"
    );
    ensure!(procfs::auxiliary_value(pid, libc::AT_BASE) == Some(0), "its file has been replaced");
    // We make the same system calls ourselves, so the filters that it has from us allow them.
    let filters = |pid| procfs::status(pid, "Seccomp_filters");
    ensure!(
        filters(pid) == filters(std::process::id()),
        "it runs under seccomp, which could kill it for mapping the gate"
    );
    let memory = Memory::open(pid).context("its memory cannot be opened")?;
    let mut thread = Stopped { pid, needs_sigstop: false };
    let registers = ptrace::registers(pid)?;
    if registers.syscall() >= 0 && registers.is_entering() {
        thread.step()?;
    }
    let saved = ptrace::registers(pid)?;
    let free = free_addresses_near(&procfs::lines(pid)?, saved.ip(), layout.pages_at(0)[1].end);
    let base = *free.first().context("it has no room for the gate")?;
    let [code, data] = layout.pages_at(base).map(|pages| [pages.start, pages.end - pages.start]);
    let arguments = MapStubArguments {
        code,
        data,
        blocked_signals: ptrace::blocked_signals(pid)?,
        registers: saved.resumed().clobbered_by_syscall(),
        name: spare_code::padded_name(gate::memfd_name()),
    };
    let stub = [layout.map_stub, bytemuck::bytes_of(&arguments)].concat();

    let (root, mappings) = procfs::root_and_mappings(pid)?;
    let spare = |it| Some(spare_code::of(it, &*library.open(&root, it).ok()??));
    let mut ranges =
        mappings.iter().filter_map(spare).flatten().chain(spare_code::after_vdso(pid, &memory));
    let start = |range: Range<u64>| {
        Some(range.start.next_multiple_of(8)).filter(|it| it + stub.len() as u64 <= range.end)
    };
    let address = ranges
        .find_map(start)
        .context("its code has no spare bytes for the stub that maps the gate")?;
    let before = memory.read(address, stub.len())?;
    memory.write(address, &stub).context("the kernel does not allow writing to its code")?;
    ptrace::set_registers(pid, saved.at(address))?;
    ptrace::block_signals(pid, u64::MAX)?;
    let mapped = thread.follow_stub()?;
    let started = saved.calling(base + layout.static_entry, [socket as u64, saved.ip()]);
    ptrace::set_registers(pid, if mapped.is_ok() { started } else { saved })?;
    memory.write(address, &before)?;
    ptrace::detach(pid, 0)?;
    mapped
}

fn wait_for_exec(pid: u32, tid: u32, is_cancelled: &AtomicBool) -> Result<()> {
    loop {
        // A thread takes over the pid at its `exec`.
        if ptrace::state(pid) == Some(Stop::Exec) {
            return Ok(ptrace::poll(Some(pid)).map(drop)?);
        }
        match ptrace::state(tid) {
            Some(Stop::Signal(signal)) => ptrace::resume(tid, signal, false)?,
            Some(Stop::Group) => ptrace::listen(tid)?,
            Some(Stop::Attached) => ptrace::resume(tid, 0, false)?,
            _ if is_cancelled.load(Relaxed) => bail!("it has ended"),
            _ => thread::sleep(POLL_INTERVAL),
        }
    }
}

/// The program's only thread.
struct Stopped {
    pid: u32,
    /// We have resumed it from a job-control stop, so it must be sent `SIGSTOP` again.
    needs_sigstop: bool,
}

impl Stopped {
    /// Steps through the stub to the end of its last system call. The inner error means that the
    /// mapping failed. The outer error means that ptrace failed, and the thread is still in the stub.
    fn follow_stub(&mut self) -> Result<Result<()>> {
        let mut mapped = Ok(());
        loop {
            self.step()?;
            let registers = self.step()?;
            let outcome = match (registers.syscall(), registers.result()) {
                (libc::SYS_rt_sigprocmask, _) => return Ok(mapped),
                (_, error @ -4095..0) => Err(Errno::from_raw(-error as i32).into()),
                (libc::SYS_memfd_create, fd) => procfs::open_new_memfd(self.pid, fd)
                    .and_then(|file| file.write_all_at(gate::LIBRARY, 0)),
                _ => Ok(()),
            };
            mapped = mapped.and(outcome.map_err(Into::into));
        }
    }

    /// Runs the thread to the next entry or exit of a system call.
    fn step(&mut self) -> Result<Registers> {
        let deadline = Instant::now() + SYSCALL_TIMEOUT;
        ptrace::resume(self.pid, 0, true)?;
        loop {
            let state = ptrace::state(self.pid);
            self.needs_sigstop |= matches!(state, Some(Stop::Group | Stop::Signal(libc::SIGSTOP)));
            match state {
                None => {
                    ensure!(Instant::now() < deadline, "it hangs");
                    thread::sleep(POLL_INTERVAL);
                }
                Some(Stop::Syscall) => return Ok(ptrace::registers(self.pid)?),
                Some(Stop::Attached | Stop::Group | Stop::Signal(libc::SIGSTOP)) => {
                    ptrace::resume(self.pid, 0, true)?
                }
                Some(_) => bail!("it has exited"),
            }
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        if self.needs_sigstop {
            let _ = kill(Pid::from_raw(self.pid as i32), Signal::SIGSTOP);
        }
    }
}
