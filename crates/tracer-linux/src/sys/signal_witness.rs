//! Tells a signal that was sent to our process group or cgroup from one that was sent to us alone.
//!
//! The kernel does not say which it was. So an idle child stays in the same group and cgroup, and
//! reports each signal that it gets too.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use nix::{
    fcntl::OFlag,
    sys::{
        signal::{SigSet, SigmaskHow, Signal, kill},
        wait::waitpid,
    },
    unistd::{Pid, pipe2},
};

use super::check;

/// The child ends when this is dropped, or with the thread that has made it.
pub struct SignalWitness {
    pid: Pid,
    reports: File,
}

impl SignalWitness {
    pub fn start(signals: &SigSet) -> io::Result<Self> {
        let (reports, report) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let (parent, mask) =
            (std::process::id() as i32, SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?);
        // SAFETY: the child makes only plain system calls, and never returns.
        let forked = unsafe {
            let forked = check(libc::fork());
            if let Ok(0) = forked {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                // Under our own name, `killall tracer` would look like a signal to the whole group.
                libc::prctl(libc::PR_SET_NAME, c"signal-witness".as_ptr());
                libc::dup2(report.as_raw_fd(), 0);
                libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
                while libc::getppid() == parent {
                    if let signal @ 1.. = libc::sigwaitinfo(signals.as_ref(), std::ptr::null_mut())
                    {
                        libc::write(0, [signal as u8].as_ptr().cast(), 1);
                    }
                }
                libc::_exit(0);
            }
            forked
        };
        mask.thread_set_mask()?;
        Ok(Self { pid: Pid::from_raw(forked? as i32), reports: reports.into() })
    }

    /// The next signal that the child has received, if there is one. It does not block.
    pub fn next_signal(&mut self) -> Option<i32> {
        let mut signal = [0];
        self.reports.read_exact(&mut signal).ok().map(|()| signal[0].into())
    }
}

impl AsFd for SignalWitness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }
}

impl Drop for SignalWitness {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGKILL).and_then(|()| waitpid(self.pid, None));
    }
}
