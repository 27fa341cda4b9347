//! What tracer needs from Linux: procfs, cgroups, containers, ptrace and ELF files.
//!
//! - [`procfs`], [`residency`], [`cgroup`] and [`container`] read the state of a process.
//! - [`binary`] opens the executables and libraries that a process has mapped.
//! - [`files`] reads the user's text files and creates output files safely.
//! - [`sys`] wraps system calls, and [`arch`] holds what depends on the processor. All of the
//!   crate's `unsafe` code is in these two.
//!
//! A *task* is a thread id, as in `/proc/TASK`. A traced process controls its own files, names and
//! memory, so every read of those is treated as hostile input.

pub mod arch;
pub mod binary;
pub mod cgroup;
pub mod container;
pub mod files;
pub mod procfs;
pub mod residency;
pub mod sys;
