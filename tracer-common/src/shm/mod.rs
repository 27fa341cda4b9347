//! The interface between the tracer and the shared-memory gate, which records a process's calls
//! into rings that the tracer reads.
//!
//! They share three files in memory:
//!
//! - the *process file*, one for each process: a [`Header`], followed by a [`Ring`] for each thread;
//! - the [`Doorbell`], which all processes share;
//! - the [`rule::Table`], which all processes share and only the tracer can write.
//!
//! The files are handed over on a Unix socket, which the gate opens at each `fork` and `exec` and
//! closes again at once. The program never sees a descriptor of ours.

pub mod hook;
pub mod record;
pub mod rule;
pub mod socket;

use core::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// Locates the parts of the gate's library, from its section [`SECTION`](crate::gate::SECTION).
/// Each address is an offset from the start of this struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Directory {
    /// A trampoline pushes the address of its [`hook::Info`] and jumps here.
    pub hook_entry: i64,
    /// Starts the gate in a static program. It takes the socket and the program's own entry point.
    pub static_entry: i64,
    pub trampolines: i64,
    /// The end of the library's variables.
    pub end: i64,
}

/// How many executable mappings the gate is told of. Stacks through others are copied.
pub const MAX_MODULES: usize = 1024;
/// The room for [`hook::Patch`] lists, in words.
pub const PATCH_WORDS: usize = 4096;
/// The largest size of a process file. It is sparse, and only the parts in use are mapped.
pub const MAX_FILE_BYTES: u64 = 1 << 32;
/// The sizes of a thread's first ring and of its largest, each with its [`Ring`] header.
pub const MIN_RING_BYTES: u64 = 16 << 10;
pub const MAX_RING_BYTES: u64 = 1 << 20;

/// The start of a process file.
#[repr(C, align(4096))]
pub struct Header {
    /// The raw [`Mean`](crate::sampler::Mean) of the gaps that are drawn from now on.
    pub mean: AtomicU64,
    /// Odd while the tracer changes `modules`, and different after each change.
    pub code_version: AtomicU64,
    pub module_count: AtomicU64,
    /// Names the state of the process's code to the tracer. A forked child sends it back.
    pub code_id: AtomicU64,
    /// How many requests the tracer has answered. The gate waits on this futex.
    pub answered: AtomicU32,
    /// Nonzero if the process is to wait at its exit, for the tracer to read its memory.
    pub wait_at_exit: AtomicU32,
    /// Zero, or the [`stop`] reason for which the gate records no more.
    pub stopped: AtomicU64,
    /// The end of the last ring, as an offset in the file.
    pub rings_end: AtomicU64,
    /// The address space of the gate's private memory, and about how much of it is resident.
    pub private_mapped: AtomicU64,
    pub private_resident: AtomicU64,
    /// Calls that went unrecorded, because they interrupted the gate or it had no memory.
    pub lost_allocations: AtomicU64,
    pub lost_frees: AtomicU64,
    pub lost_others: AtomicU64,
    /// Programs that this process started without the gate, since the tracer could not be reached.
    pub untraced_children: AtomicU64,
    /// Sorted by address.
    pub modules: [Module; MAX_MODULES],
    /// The changes to make to the process's code, as part of the last answer.
    pub patches: [AtomicU64; PATCH_WORDS],
}

/// An executable mapping of a file.
#[repr(C)]
pub struct Module {
    pub start: AtomicU64,
    pub end: AtomicU64,
    /// Added to an address, this gives its [`rule::key`].
    pub key_offset: AtomicU64,
}

/// Values of [`Header::stopped`].
pub mod stop {
    /// The tracer has asked for it.
    pub const BY_TRACER: u64 = 1;
    pub const TRACER_UNRESPONSIVE: u64 = 2;
    /// The process is installing a seccomp filter that forbids a system call of the gate.
    pub const SECCOMP: u64 = 3;
    /// A function to patch does not have the code of its file.
    pub const CODE_DIFFERS: u64 = 4;
    pub const CODE_NOT_WRITABLE: u64 = 5;
    pub const NO_MEMORY: u64 = 6;
    /// The process is disabling the time stamp counter.
    pub const NO_CLOCK: u64 = 7;
}

/// The start of a ring, which one thread at a time writes [`record`]s into. The positions count
/// words from the end of this struct, and are equal when the ring is empty.
#[repr(C, align(64))]
pub struct Ring {
    /// The size of the ring with this struct, in bytes.
    pub bytes: AtomicU64,
    /// Where the next record will be written.
    pub head: AtomicU32,
    pub tail: Tail,
}

/// The tracer's side of a [`Ring`], in a cache line of its own.
#[repr(C, align(64))]
pub struct Tail {
    /// Where the next record will be read. A thread whose ring is full waits on this futex.
    pub position: AtomicU32,
    pub has_waiter: AtomicU32,
}

#[repr(C, align(64))]
pub struct Doorbell {
    /// Nonzero while the tracer sleeps on this futex. Whoever clears it wakes the tracer.
    pub sleeping: AtomicU32,
    /// The tracer changes this every few milliseconds for as long as it runs.
    pub heartbeat: AtomicU32,
    /// One more than a `heartbeat` on which a gate has given up, so that the others need not wait.
    pub given_up_at: AtomicU32,
    /// Nonzero once the trace has ended.
    pub is_closed: AtomicU32,
    /// How many forks have been begun, and how many of them have been reported or have failed.
    pub forks_begun: AtomicU32,
    pub forks_done: AtomicU32,
    /// Forked children that could not reach the tracer.
    pub untraced_forks: AtomicU32,
}
