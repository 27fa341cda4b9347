//! The gate: the code that runs inside a target, and records its calls into rings for the tracer to
//! read. `cargo xtask build-gate` builds it into the shared library that `tracer` embeds.
//! [`tracer_common::shm`] defines what the two share.
//!
//! It calls no function of libc and starts no thread. It holds no descriptor and no signal handler
//! while the program runs. Whatever goes wrong, it stops recording and lets every call pass. It may be
//! mapped without a loader, so it has no thread-local storage, and its variables start as zero.
//!
//! From the bottom up: `sys` makes system calls, `process` holds the state, `wait` waits for the
//! tracer, `ring`, `walk` and `python` make records, `threads` finds the calling thread, `connect` joins a new
//! process to the tracer, and `hooks` and `start` are what other code calls.
#![cfg_attr(not(test), no_std)]
#![cfg(feature = "image")]

mod arch;
mod connect;
mod countdown;
mod environment;
mod hooks;
mod patch;
mod process;
mod python;
mod ring;
mod seccomp;
mod socket;
mod stack_memory;
mod start;
mod sys;
mod thread;
mod threads;
mod wait;
mod walk;

/// Refers to an undefined symbol, so the test of the library's imports fails if any code can panic.
#[cfg(not(test))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn the_gate_must_not_panic() -> !;
    }
    the_gate_must_not_panic()
}
