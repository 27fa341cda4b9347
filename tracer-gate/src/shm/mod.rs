//! The shared-memory gate, which records a process's calls into rings for the tracer to read.
//! [`tracer_common::shm`] defines what the two share.
//!
//! It calls no function of libc and starts no thread. It holds no descriptor and no signal handler
//! while the program runs. Whatever goes wrong, it stops recording and lets every call pass.
//!
//! From the bottom up: `sys` makes system calls, `process` holds the state, `wait` waits for the
//! tracer, `ring` and `walk` make records, `threads` finds the calling thread, `connect` joins a new
//! process to the tracer, and `hooks` and `start` are what other code calls.

mod connect;
mod environment;
pub mod hooks;
mod patch;
mod process;
mod ring;
mod sampled_set;
mod seccomp;
mod socket;
mod stack_memory;
pub mod start;
mod sys;
mod thread;
mod threads;
mod wait;
mod walk;
