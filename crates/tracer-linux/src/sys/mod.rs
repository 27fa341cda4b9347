//! Safe wrappers for the system calls that no dependency offers safely.
#![expect(unsafe_code)]

pub mod bpf;
pub mod interrupted_call;
pub mod kcmp;
pub mod perf;
pub mod pidfd;
pub(crate) mod pipe;
pub mod process;
pub mod ptrace;
pub mod sandbox;
pub mod saved_registers;
mod seccomp;
pub mod shared_memory;
pub mod signal;
pub mod signal_witness;
pub mod terminal;

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

/// Turns -1 into the error in `errno`.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// # Safety
/// `result` must come from a system call that returns a new descriptor.
unsafe fn new_descriptor(result: i64) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees that nothing else owns the descriptor.
    check(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
