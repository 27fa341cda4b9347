//! Follows a process to its end without being its parent or its ptracer.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use super::{check, new_descriptor};
use crate::procfs;

/// Becomes readable when the process has ended.
pub struct Pidfd {
    fd: OwnedFd,
    pid: u32,
}

impl Pidfd {
    pub fn has_ended(&self) -> bool {
        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub fn open(pid: u32) -> io::Result<Self> {
        // SAFETY: the call takes numbers, and returns a new descriptor.
        let fd = unsafe { new_descriptor(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }?;
        Ok(Self { fd, pid })
    }

    /// How the process has ended, as `wait` would report it. `/proc` shows that until the parent has
    /// reaped the process, and from Linux 6.15 on the descriptor does afterwards.
    pub fn exit_status(&self) -> Option<i32> {
        self.status_after_reaping().or_else(|| {
            // Only while the process is not reaped is the pid sure to be its own.
            procfs::exit_status(self.pid)
                .filter(|_| self.exists())
                .or_else(|| self.status_after_reaping())
        })
    }

    fn status_after_reaping(&self) -> Option<i32> {
        /// The first version of `struct pidfd_info`, which begins with a mask and ends with the status.
        type Info = [i32; 16];
        const PIDFD_GET_INFO: u64 = 0xc000_ff0b | (size_of::<Info>() as u64) << 16;
        const PIDFD_INFO_EXIT: i32 = 8;
        let mut info: Info = [0; _];
        info[0] = PIDFD_INFO_EXIT;
        // SAFETY: the request reads and writes as many bytes as its number says.
        check(unsafe { libc::ioctl(self.fd.as_raw_fd(), PIDFD_GET_INFO as _, &raw mut info) })
            .ok()?;
        let [mask, .., status] = info;
        (mask & PIDFD_INFO_EXIT != 0).then_some(status)
    }

    fn exists(&self) -> bool {
        // SAFETY: signal zero is not sent.
        check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.fd.as_raw_fd(), 0, 0, 0) })
            .is_ok()
    }

    /// Waits for a child of ours, and returns its status.
    pub fn reap(&self) -> Option<i32> {
        let mut status = 0;
        // SAFETY: the call writes only `status`.
        check(unsafe { libc::waitpid(self.pid as i32, &mut status, 0) }).ok().map(|_| status)
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
