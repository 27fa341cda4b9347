//! Captures allocations and stacks from running processes for tracer.

pub mod allocator;
mod arch;
pub mod backend;
pub use backend::ebpf as capture;
pub mod event;
pub mod inject;
pub mod ledger;
pub mod unwind;
