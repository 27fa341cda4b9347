//! Hooks: the functions of a process whose calls the tracer redirects to the gate.

use bytemuck::{Pod, Zeroable};

/// The size of a trampoline, and how many the gate's library has room for.
pub const TRAMPOLINE_BYTES: usize = 384;
pub const TRAMPOLINES: usize = 128;
pub const TABLE_BYTES: u64 = (TRAMPOLINES * TRAMPOLINE_BYTES) as u64;

/// The start of each trampoline.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Info {
    /// One of [`kind`].
    pub kind: u32,
    /// For an allocator or a pool, the low half of a [`Cookie`](crate::site::Cookie), which says
    /// which argument is which. A pool has its number in the allocator's place.
    pub cookie: u32,
    /// The address of code that behaves like the unpatched function.
    pub original: u64,
    pub function: u64,
    /// For a pool, the size of its blocks, or [`SIZE_IS_ARGUMENT`].
    pub size: u64,
}

pub const SIZE_IS_ARGUMENT: u64 = u64::MAX;

/// Values of [`Info::kind`].
pub mod kind {
    pub const FREE: u32 = 1;
    /// Any other function of an allocator.
    pub const ALLOCATE: u32 = 2;
    pub const POOL_TAKE: u32 = 3;
    pub const POOL_GIVE: u32 = 4;
    pub const MMAP: u32 = 5;
    pub const MUNMAP: u32 = 6;
    pub const MREMAP: u32 = 7;
    pub const MADVISE: u32 = 8;
    pub const BRK: u32 = 9;
    /// libc's `syscall`, which can stand for most of the others.
    pub const SYSCALL: u32 = 10;
    pub const PRCTL: u32 = 11;
    pub const FORK: u32 = 12;
    pub const EXECVE: u32 = 13;
    pub const EXECVEAT: u32 = 14;
    pub const FEXECVE: u32 = 15;
    /// A function that libc calls in every new thread.
    pub const THREAD_START: u32 = 16;
    /// A function that libc calls in a thread that is ending.
    pub const THREAD_EXIT: u32 = 17;
    /// `pthread_setname_np`.
    pub const THREAD_NAME: u32 = 18;
    /// `exit`, which runs the calling thread's destructors without ending that thread.
    pub const BEGIN_EXIT: u32 = 19;
    /// `_exit`.
    pub const EXIT: u32 = 20;
    /// `_dl_debug_state`, which the loader calls when it has changed the list of libraries.
    pub const LOADER: u32 = 21;
}

/// One step of a change to the code of a command, which its gate carries out itself. So a process that
/// has stopped waiting for the tracer cannot be patched while it runs.
///
/// `len` bytes follow, padded to whole words.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Patch {
    pub action: u32,
    pub len: u32,
    pub address: u64,
}

/// Values of [`Patch::action`].
pub mod action {
    pub const END: u32 = 0;
    /// Map room for [`TRAMPOLINES`](super::TRAMPOLINES) more trampolines at the address.
    pub const MAP: u32 = 1;
    /// Stop the gate unless the address holds these bytes.
    pub const EXPECT: u32 = 2;
    /// Skip the next step unless the address holds these bytes.
    pub const IF_UNCHANGED: u32 = 3;
    pub const WRITE: u32 = 4;
}
