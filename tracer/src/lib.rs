//! A memory tracer for Linux: which stacks and threads hold a growing process's memory.
//!
//! The interfaces that stay stable are the command line, the JSON report and the recording, so
//! [`main`] is all that this library offers. `ARCHITECTURE.md` describes what is behind it.

mod agent;
mod cli;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod session;
mod source_lines;
mod top;

pub use cli::main;
