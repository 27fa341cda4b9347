//! What the eBPF programs, the gate and the loader must agree on: event layouts, map contents and the sampler.
//!
//! Threads and processes are named by *serials*: numbers that the kernel side hands out once, so
//! that a reused id is never mistaken for its earlier owner. Zero is no serial.
#![cfg_attr(not(test), no_std)]

pub mod event;
pub mod gate;
pub mod pool;
pub mod recipe;
pub mod sampler;
pub mod site;
pub mod state;
