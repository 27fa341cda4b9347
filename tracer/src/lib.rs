//! A memory tracer for Linux: which stacks and threads hold a growing process's memory.
//!
//! The interfaces that stay stable are the command line, the JSON report and the recording, so
//! [`main`] is all that this library offers. `ARCHITECTURE.md` describes what is behind it.

mod agent;
mod allocator;
mod amount;
mod analysis;
mod binary;
mod capture;
mod cgroup;
mod cli;
mod container;
mod event;
mod files;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod gate;
mod http;
mod ids;
mod inert;
mod ledger;
mod model;
mod procfs;
mod recording;
mod report;
mod residency;
mod session;
mod spelling;
mod symbolize;
mod sys;
mod top;
mod units;
mod unwind;

pub use cli::main;
