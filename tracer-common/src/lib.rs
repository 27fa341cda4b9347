//! Definitions shared by the eBPF programs, the gate and the loader (the user-space code that loads
//! and reads the eBPF programs): event layouts, map contents and the sampler.
//!
//! Threads and processes are identified by *serials*. A serial is never reused, so a recycled pid
//! or tid is not mistaken for its earlier owner. Zero is not a valid serial.
#![cfg_attr(not(test), no_std)]

pub mod arch;
pub mod event;
pub mod pool;
pub mod python;
pub mod sample_config;
pub mod sampler;
pub mod seccomp;
#[cfg(not(target_arch = "bpf"))]
pub mod shm;
pub mod site;
pub mod state;
