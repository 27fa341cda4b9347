//! ptrace and waiting, with signals as numbers: nix's type cannot hold the real-time ones.

use std::io;

use super::{Registers, check};

/// Why a tracee wants our attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has ended and been reaped, with this status as `wait` gives it.
    Ended(i32),
    /// It is about to get this signal.
    Signal(i32),
    /// Job control has stopped its process.
    Group,
    /// It is new, or job control has let it go on.
    Attached,
    Exec,
    Exiting,
    Syscall,
    /// It has made a thread or a process.
    Cloned,
}

fn request(request: u32, task: u32, data: usize) -> io::Result<()> {
    // SAFETY: the requests made through here take a number as their data.
    check(unsafe { libc::ptrace(request as _, task, 0usize, data) }).map(drop)
}

/// Becomes the ptracer of a process and all that it will start. They outlive us.
pub fn seize(pid: u32) -> io::Result<()> {
    let options = libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEEXIT
        | libc::PTRACE_O_TRACESYSGOOD;
    request(libc::PTRACE_SEIZE, pid, options as usize)
}

pub fn resume(task: u32, signal: i32, to_next_syscall: bool) -> io::Result<()> {
    request(
        if to_next_syscall { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT },
        task,
        signal as usize,
    )
}

/// Leaves a tracee in its job-control stop.
pub fn listen(task: u32) -> io::Result<()> {
    request(libc::PTRACE_LISTEN, task, 0)
}

pub fn registers(task: u32) -> io::Result<Registers> {
    Ok(Registers(nix::sys::ptrace::getregs(nix::unistd::Pid::from_raw(task as i32))?))
}

/// Whether a tracee that is stopped at its exit takes its whole process with it.
pub fn ends_process(task: u32) -> bool {
    let status = nix::sys::ptrace::getevent(nix::unistd::Pid::from_raw(task as i32));
    status.is_ok_and(|status| status != 0)
        || registers(task).is_ok_and(|it| it.syscall() == libc::SYS_exit_group)
}

pub fn peek(task: u32, address: u64) -> io::Result<u64> {
    Ok(nix::sys::ptrace::read(nix::unistd::Pid::from_raw(task as i32), address as *mut _)? as u64)
}

pub fn set_registers(task: u32, registers: Registers) -> io::Result<()> {
    Ok(nix::sys::ptrace::setregs(nix::unistd::Pid::from_raw(task as i32), registers.0)?)
}

/// Waits for a tracee or child of the calling thread. Fails with `ECHILD` when there is none left.
///
/// A stop is only peeked at, so that its signal is still delivered if we die before resuming it.
pub fn wait() -> io::Result<(u32, Stop)> {
    const OURS: i32 = libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` fills in the fields that are read.
    let (task, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        check(libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOWAIT | OURS))?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    let stop = match (status >> 8, status & 0xff) {
        _ if code != libc::CLD_TRAPPED => {
            let mut status = 0;
            // SAFETY: the call writes only `status`.
            check(unsafe { libc::waitpid(task, &mut status, OURS) })?;
            Stop::Ended(status)
        }
        (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Attached,
        (libc::PTRACE_EVENT_STOP, _) => Stop::Group,
        (libc::PTRACE_EVENT_EXEC, _) => {
            // After an `exec` by another thread than the main one, the kernel refuses every request
            // until the stop has been collected. It carries no signal that could be lost.
            // SAFETY: the call writes nothing.
            unsafe { libc::waitpid(task, std::ptr::null_mut(), OURS | libc::WNOHANG) };
            Stop::Exec
        }
        (libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting,
        _ => Stop::Cloned,
    };
    Ok((task as u32, stop))
}
