//! Signals sent to tracer itself, and to single threads.

use std::io;

use nix::sys::{
    signal::SigSet,
    signalfd::{SfdFlags, SignalFd},
};
use tokio::io::unix::AsyncFd;

/// Receives blocked signals together with their senders, which tokio's signal streams do not
/// report. The descriptor is registered with tokio here because that step is `unsafe`.
pub fn watch_signals(signals: &SigSet) -> io::Result<AsyncFd<SignalFd>> {
    let signals = SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: a `SignalFd` owns its descriptor and never changes it.
    Ok(unsafe { AsyncFd::register(signals) }?)
}

/// Whether a signal is set to be ignored, as `nohup` does for `SIGHUP`.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Sends a signal to one thread of a process.
pub fn send_to_thread(pid: u32, tid: u32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes numbers.
    super::check(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, signal) }).map(drop)
}
