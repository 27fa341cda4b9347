//! Sources of events.

pub mod ebpf;
