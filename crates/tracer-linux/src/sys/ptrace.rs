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
    /// It is new or was interrupted, or job control has let it go on.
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

/// Becomes the ptracer of one thread, and has it stop.
///
/// Without the option, our death during a stop at a system call would send it SIGTRAP.
pub fn interrupt(task: u32) -> io::Result<()> {
    request(libc::PTRACE_SEIZE, task, libc::PTRACE_O_TRACESYSGOOD as usize)?;
    interrupt_again(task)
}

/// A tracee that is stopped will stop again before it runs any code of its own.
pub fn interrupt_again(task: u32) -> io::Result<()> {
    request(libc::PTRACE_INTERRUPT, task, 0)
}

pub fn detach(task: u32, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_DETACH, task, signal as usize)
}

/// A request that reads or fills in an array of words.
fn exchange<const N: usize>(request: u32, task: u32, mut words: [u64; N]) -> io::Result<[u64; N]> {
    // SAFETY: the requests made through here touch no more than the size that they are given.
    check(unsafe { libc::ptrace(request as _, task, size_of_val(&words), &raw mut words) })?;
    Ok(words)
}

/// Inside `ppoll` and its like, the mask that will hold afterwards.
pub fn blocked_signals(task: u32) -> io::Result<u64> {
    exchange(libc::PTRACE_GETSIGMASK, task, [0]).map(|[mask]| mask)
}

pub fn block_signals(task: u32, mask: u64) -> io::Result<()> {
    exchange(libc::PTRACE_SETSIGMASK, task, [mask]).map(drop)
}

/// Where a tracee has to go on if it was stopped at `ip` inside a restartable sequence.
pub fn abort_address(task: u32, ip: u64) -> Option<u64> {
    let [area, ..] = exchange(libc::PTRACE_GET_RSEQ_CONFIGURATION, task, [0; 3]).ok()?;
    let field = |of: u64, offset| peek(task, of.wrapping_add(offset)).ok().filter(|_| of != 0);
    let sequence = field(area, 8)?;
    (ip.wrapping_sub(field(sequence, 8)?) < field(sequence, 16)?).then(|| field(sequence, 24))?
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

/// The id of the task that a tracee has made, or the status that it exits with.
pub fn event(task: u32) -> io::Result<u32> {
    Ok(nix::sys::ptrace::getevent(nix::unistd::Pid::from_raw(task as i32))? as u32)
}

/// Whether a tracee that is stopped at its exit takes its whole process with it.
pub fn ends_process(task: u32) -> bool {
    event(task).is_ok_and(|status| status != 0)
        || registers(task).is_ok_and(|it| it.syscall() == libc::SYS_exit_group)
}

pub fn peek(task: u32, address: u64) -> io::Result<u64> {
    Ok(nix::sys::ptrace::read(nix::unistd::Pid::from_raw(task as i32), address as *mut _)? as u64)
}

pub fn set_registers(task: u32, registers: Registers) -> io::Result<()> {
    Ok(nix::sys::ptrace::setregs(nix::unistd::Pid::from_raw(task as i32), registers.0)?)
}

const OURS: i32 = libc::__WALL | libc::__WNOTHREAD;

/// A stop is only peeked at, so that its signal is still delivered if we die before resuming it.
/// An end comes with no status. The task is zero if `WNOHANG` found nothing.
fn peek_at_stop(kind: libc::idtype_t, id: u32, flags: i32) -> io::Result<(u32, Stop)> {
    // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` fills in the fields that are read.
    let (task, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        check(libc::waitid(kind, id, &mut info, libc::WEXITED | libc::WNOWAIT | flags))?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    let stop = match (status >> 8, status & 0xff) {
        _ if code != libc::CLD_TRAPPED => Stop::Ended(0),
        (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Attached,
        (libc::PTRACE_EVENT_STOP, _) => Stop::Group,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
        (libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting,
        _ => Stop::Cloned,
    };
    Ok((task as u32, stop))
}

/// Why a tracee is stopped, or `None` if it runs. One that has ended is left for [`wait`].
pub fn state(task: u32) -> Option<Stop> {
    match peek_at_stop(libc::P_PID, task, OURS | libc::WNOHANG) {
        Ok((found, stop)) => (found != 0).then_some(stop),
        Err(_) => Some(Stop::Ended(0)),
    }
}

/// For a tracee of any of our threads.
pub fn reap_if_ended(task: u32) {
    const ANY: i32 = libc::__WALL | libc::WNOHANG;
    if let Ok((1.., Stop::Ended(_))) = peek_at_stop(libc::P_PID, task, ANY) {
        // SAFETY: the call writes nothing.
        unsafe { libc::waitpid(task as i32, std::ptr::null_mut(), ANY) };
    }
}

/// Waits for a tracee or child of the calling thread. Fails with `ECHILD` when there is none left.
pub fn wait() -> io::Result<(u32, Stop)> {
    take(peek_at_stop(libc::P_ALL, 0, OURS)?)
}

/// The same without waiting, for one task or for any.
pub fn poll(task: Option<u32>) -> io::Result<Option<(u32, Stop)>> {
    let (kind, id) = task.map_or((libc::P_ALL, 0), |task| (libc::P_PID, task));
    let found = Some(peek_at_stop(kind, id, OURS | libc::WNOHANG)?);
    found.filter(|it| it.0 != 0).map(take).transpose()
}

fn take((task, stop): (u32, Stop)) -> io::Result<(u32, Stop)> {
    let collect = |flags| {
        let mut status = 0;
        // SAFETY: the call writes only `status`.
        check(unsafe { libc::waitpid(task as i32, &mut status, OURS | flags) }).map(|_| status)
    };
    match stop {
        Stop::Ended(_) => return Ok((task, Stop::Ended(collect(0)?))),
        // After an `exec` by another thread than the main one, the kernel refuses every request
        // until the stop has been collected. It carries no signal that could be lost.
        Stop::Exec => drop(collect(libc::WNOHANG)),
        _ => {}
    }
    Ok((task, stop))
}
