//! What the eBPF programs read of a thread's seccomp state.

use bytemuck::{Pod, Zeroable};

/// The kernel's `BPF_MAXINSNS`.
pub const MAX_INSTRUCTIONS: usize = 4096;

/// An instruction of classic BPF, which is the kernel's `struct sock_filter`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Instruction {
    pub code: u16,
    pub jt: u8,
    pub jf: u8,
    pub k: u32,
}

/// What the `seccomp_state` iterator writes for a thread.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ThreadSeccomp {
    /// One of `SECCOMP_MODE_*`.
    pub mode: u64,
    /// The kernel address of the newest filter. It is zero again once the thread is exiting.
    pub filter: u64,
}

/// The value of `FILTER_COPY`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FilterCopy {
    /// The kernel address of the filter that was installed before this one, or zero.
    pub previous: u64,
    pub instructions: [Instruction; MAX_INSTRUCTIONS],
}

/// The byte offsets of kernel fields. All are zero on a kernel that lacks any of them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SeccompOffsets {
    pub task_mode: u32,
    pub task_filter: u32,
    pub filter_previous: u32,
    pub filter_program: u32,
    pub program_original: u32,
    pub original_len: u32,
    pub original_instructions: u32,
    pub padding: u32,
}
