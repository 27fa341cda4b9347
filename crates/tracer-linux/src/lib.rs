//! What tracer needs from Linux: procfs, cgroups, containers, ptrace and ELF files.

pub mod binary;
pub mod cgroup;
pub mod container;
pub mod files;
pub mod procfs;
pub mod residency;
pub mod sys;
