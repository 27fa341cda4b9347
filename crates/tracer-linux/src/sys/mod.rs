//! The system calls that no dependency offers safely. All of this crate's `unsafe` is here.
#![expect(unsafe_code)]

pub mod bpf;
pub mod perf;
pub mod process;
pub mod ptrace;
pub mod sandbox;
mod seccomp;
pub mod signal;
pub mod terminal;
mod x86_64;

use std::io;

pub use x86_64::{Decoy, Registers};

/// Turns -1 into the error in `errno`.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
