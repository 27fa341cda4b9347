//! x86-64 with the System V calling convention.

pub mod operand;
pub mod patch_site;
pub mod prefix;
pub mod probe_site;
pub mod trampoline;
pub mod unwind;

/// How many integer arguments a function takes in registers. Further arguments are on the stack.
pub const ARGUMENT_REGISTERS: usize = 6;

/// Whether the `tlb_flush` tracepoint ever fires.
pub const HAS_TLB_TRACEPOINT: bool = true;

/// Built from `tracer-ebpf` by `cargo xtask build-ebpf`.
pub static EBPF_OBJECT: &[u8] = aya::include_bytes_aligned!("tracer.bpf.o");
