//! ptrace and `wait`. Signals are plain numbers, because nix's `Signal` has no real-time signals.

use std::io;

use super::check;
use crate::arch::{Registers, VECTOR_REGISTER_SETS, VECTOR_STATE_WORDS};

/// Why a tracee has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The tracee has ended and been reaped, with this `wait` status.
    Ended(i32),
    /// The tracee is about to receive this signal.
    Signal(i32),
    /// Job control has stopped its process.
    Group,
    /// The tracee is new, was interrupted, or was continued by job control.
    Attached,
    Exec,
    Exiting,
    Syscall,
    /// The tracee has created a thread or a process.
    Cloned,
}

fn request(request: u32, task: u32, data: usize) -> io::Result<()> {
    // SAFETY: the requests made through here take a number as their data.
    check(unsafe { libc::ptrace(request as _, task, 0usize, data) }).map(drop)
}

/// Attaches to a process and to every task that it later creates. They keep running if we die.
pub fn seize(pid: u32) -> io::Result<()> {
    let options = libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEEXIT
        | libc::PTRACE_O_TRACESYSGOOD;
    request(libc::PTRACE_SEIZE, pid, options as usize)
}

/// Attaches to one thread, which stops after its next successful `exec`.
pub fn seize_until_exec(task: u32) -> io::Result<()> {
    request(
        libc::PTRACE_SEIZE,
        task,
        (libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD) as usize,
    )
}

/// Attaches to one thread, which keeps running.
///
/// Without `PTRACE_O_TRACESYSGOOD`, the thread would get `SIGTRAP` if we died while it was stopped
/// at a system call.
pub fn seize_thread(task: u32) -> io::Result<()> {
    request(libc::PTRACE_SEIZE, task, libc::PTRACE_O_TRACESYSGOOD as usize)
}

/// Attaches to one thread and asks it to stop.
pub fn interrupt(task: u32) -> io::Result<()> {
    seize_thread(task).and_then(|()| interrupt_again(task))
}

/// Asks a tracee to stop. If it is already stopped, it stops again before it runs any user code.
pub fn interrupt_again(task: u32) -> io::Result<()> {
    request(libc::PTRACE_INTERRUPT, task, 0)
}

pub fn detach(task: u32, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_DETACH, task, signal as usize)
}

/// A request that reads or fills in an array of words.
fn request_words<const N: usize>(
    request: u32,
    task: u32,
    mut words: [u64; N],
) -> io::Result<[u64; N]> {
    // SAFETY: the requests made through here touch no more than the size that they are given.
    check(unsafe { libc::ptrace(request as _, task, size_of_val(&words), &raw mut words) })?;
    Ok(words)
}

/// The tracee's signal mask. Inside `ppoll` and similar calls, this is the mask that is restored
/// afterwards.
pub fn blocked_signals(task: u32) -> io::Result<u64> {
    request_words(libc::PTRACE_GETSIGMASK, task, [0]).map(|[mask]| mask)
}

pub fn block_signals(task: u32, mask: u64) -> io::Result<()> {
    request_words(libc::PTRACE_SETSIGMASK, task, [mask]).map(drop)
}

/// The abort handler at which a tracee must resume, if `ip` is inside a restartable sequence
/// (rseq).
pub fn abort_address(task: u32, ip: u64) -> Option<u64> {
    // The libc crate has this constant only for some targets.
    const PTRACE_GET_RSEQ_CONFIGURATION: u32 = 0x420f;
    let [area, ..] = request_words(PTRACE_GET_RSEQ_CONFIGURATION, task, [0; 3]).ok()?;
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
    let general = nix::sys::ptrace::getregs(nix::unistd::Pid::from_raw(task as i32))?;
    Ok(Registers::new(general, |set| register_set(task, set)))
}

/// `set` is the type of the set's note in a core.
fn register_set(task: u32, set: u32) -> Option<Vec<u64>> {
    let mut words = vec![0u64; VECTOR_STATE_WORDS];
    let mut place =
        libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(&words[..]) };
    // SAFETY: the call writes no more than `iov_len` bytes, and then shortens that field.
    check(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, task, set as usize, &raw mut place) })
        .ok()?;
    words.truncate(place.iov_len.div_ceil(8));
    Some(words)
}

/// The words of a tracee's vector registers, in which compilers also keep pointers.
pub fn vector_registers(task: u32) -> Vec<u64> {
    VECTOR_REGISTER_SETS.iter().find_map(|&set| register_set(task, set)).unwrap_or_default()
}

/// The id of the task that a tracee has just created, or its exit status.
pub fn event(task: u32) -> io::Result<u32> {
    Ok(nix::sys::ptrace::getevent(nix::unistd::Pid::from_raw(task as i32))? as u32)
}

/// Whether a tracee in its exit stop is ending the whole process.
pub fn ends_process(task: u32) -> bool {
    event(task).is_ok_and(|status| status != 0)
        || registers(task).is_ok_and(|registers| registers.syscall() == libc::SYS_exit_group)
}

pub fn peek(task: u32, address: u64) -> io::Result<u64> {
    Ok(nix::sys::ptrace::read(nix::unistd::Pid::from_raw(task as i32), address as *mut _)? as u64)
}

pub fn set_registers(task: u32, registers: Registers) -> io::Result<()> {
    Ok(nix::sys::ptrace::setregs(nix::unistd::Pid::from_raw(task as i32), registers.for_ptrace())?)
}

/// Selects the tracees and children of the calling thread only.
const OWN_TRACEES: i32 = libc::__WALL | libc::__WNOTHREAD;

/// Reads a stop without consuming it, so that its signal is still delivered if we die before
/// resuming the tracee. `Stop::Ended` has no status yet. The task is zero if `WNOHANG` found
/// nothing.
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

/// Why a tracee is stopped, or `None` if it is running. An ended tracee is left for [`wait`] to
/// reap.
pub fn state(task: u32) -> Option<Stop> {
    match peek_at_stop(libc::P_PID, task, OWN_TRACEES | libc::WNOHANG) {
        Ok((found, stop)) => (found != 0).then_some(stop),
        Err(_) => Some(Stop::Ended(0)),
    }
}

/// Reaps a tracee that has ended, whichever of our threads attached to it.
pub fn reap_if_ended(task: u32) {
    const ANY: i32 = libc::__WALL | libc::WNOHANG;
    if let Ok((1.., Stop::Ended(_))) = peek_at_stop(libc::P_PID, task, ANY) {
        // SAFETY: the call writes nothing.
        unsafe { libc::waitpid(task as i32, std::ptr::null_mut(), ANY) };
    }
}

/// Waits for a tracee or child of the calling thread. Fails with `ECHILD` when there is none left.
pub fn wait() -> io::Result<(u32, Stop)> {
    collect_stop(peek_at_stop(libc::P_ALL, 0, OWN_TRACEES)?)
}

/// Like [`wait`] but does not block. `None` selects any task.
pub fn poll(task: Option<u32>) -> io::Result<Option<(u32, Stop)>> {
    let (kind, id) = task.map_or((libc::P_ALL, 0), |task| (libc::P_PID, task));
    let found = Some(peek_at_stop(kind, id, OWN_TRACEES | libc::WNOHANG)?);
    found.filter(|&(task, _)| task != 0).map(collect_stop).transpose()
}

fn collect_stop((task, stop): (u32, Stop)) -> io::Result<(u32, Stop)> {
    let collect = |flags| {
        let mut status = 0;
        // SAFETY: the call writes only `status`.
        check(unsafe { libc::waitpid(task as i32, &mut status, OWN_TRACEES | flags) })
            .map(|_| status)
    };
    match stop {
        Stop::Ended(_) => return Ok((task, Stop::Ended(collect(0)?))),
        // After an `exec` by a thread other than the main thread, the kernel refuses every request
        // until the stop has been collected. This stop carries no signal that could be lost.
        Stop::Exec => drop(collect(libc::WNOHANG)),
        _ => {}
    }
    Ok((task, stop))
}
