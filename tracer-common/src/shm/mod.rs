//! The interface between the tracer and the gate, which records a process's calls
//! into rings that the tracer reads.
//!
//! They share three files in memory:
//!
//! - the *process file*, one for each process: the parts in [`offset`], with a [`Ring`] for each thread;
//! - the [`Doorbell`], which all processes share;
//! - the [`rule::Table`], which all processes share and only the tracer can write.
//!
//! The files are handed over on a Unix socket, which the gate opens at each `fork` and `exec` and
//! closes again at once. The program never sees a descriptor of ours.
//!
//! A process that the tracer has *attached* to may be in a container, out of the socket's reach. It
//! makes its process file itself, as told through a [`request_page`], and has a doorbell and rules of its
//! own in that file.

pub mod hook;
pub mod park;
pub mod python;
pub mod record;
pub mod request_page;
pub mod rule;
pub mod sampled;
pub mod sites;
pub mod socket;

use core::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// The section of the gate's library that holds the [`Directory`].
pub const SECTION: &str = ".tracer_gate";

/// Locates the parts of the gate's library. Each address is an offset from the start of this struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Directory {
    /// A trampoline pushes the address of its [`hook::Info`] and jumps here.
    pub hook_entry: i64,
    /// Faster entries for an exact trace, which preserve only the registers that any function does.
    /// They take the address of the `Info` in a scratch register. The first is for a function like
    /// `malloc` or `calloc`, and the second for one that frees its first argument.
    pub allocate_entry: i64,
    pub free_entry: i64,
    /// Starts the gate in a static program. It takes the socket and the program's own entry point.
    pub static_entry: i64,
    /// Starts the gate in a running process. It takes the process file's descriptor, the address of a
    /// [`socket::Setup`] and the top of the main thread's stack, and returns zero on success.
    pub attach_entry: i64,
    pub trampolines: i64,
    /// The pid for which the gate was started, as a `u32`. It is zero in a forked child.
    pub pid: i64,
    /// The end of the library's variables.
    pub end: i64,
    /// The start and end of the code that maps the gate into a static program. A copy of it must be
    /// followed directly by its [`MapStubArguments`].
    pub map_stub: [i64; 2],
    /// The same for the code that serves a [`request_page`], and its [`request_page::StubArguments`].
    pub request_stub: [i64; 2],
}

/// Tells the map stub what to map, and how to resume the thread if the tracer dies meanwhile.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct MapStubArguments {
    /// The start and the length of each mapping.
    pub code: [u64; 2],
    pub data: [u64; 2],
    pub blocked_signals: u64,
    /// The saved registers that the stub's system calls clobber, followed by the instruction
    /// pointer.
    pub registers: [u64; 10],
    /// The NUL-terminated name of the memfd.
    pub name: [u8; 24],
}

/// Where the parts of a process file begin.
pub mod offset {
    use super::{Header, rule, sampled};
    use crate::arch::MAX_PAGE_SIZE;

    /// These two are used only by a process that was attached to.
    pub const DOORBELL: u64 = (size_of::<Header>() as u64).next_multiple_of(MAX_PAGE_SIZE);
    pub const RULES: u64 = DOORBELL + MAX_PAGE_SIZE;
    /// This is used only by a process that is sampled.
    pub const SAMPLED: u64 = RULES + rule::OWN_TABLE_BYTES;
    pub const RINGS: u64 =
        SAMPLED + (size_of::<sampled::Set>() as u64).next_multiple_of(MAX_PAGE_SIZE);
}

/// How many executable mappings the gate is told of. Stacks through others are copied.
pub const MAX_MODULES: usize = 1024;
/// The room for [`hook::Patch`] lists, in words.
pub const PATCH_WORDS: usize = 6144;
/// The largest size of a process file. It is sparse, and only the parts in use are mapped.
pub const MAX_FILE_BYTES: u64 = 1 << 32;
/// The sizes of a thread's first ring and of its largest, each with its [`Ring`] header. A ring
/// takes at least a page.
pub const MIN_RING_BYTES: u64 = 16 << 10;
pub const MAX_RING_BYTES: u64 = 1 << 20;

/// The start of a process file.
#[repr(C, align(4096))]
pub struct Header {
    /// The raw [`Mean`](crate::sampler::Mean) of the gaps that are drawn from now on.
    pub mean: AtomicU64,
    /// Odd while `modules` is being changed or is out of date, and different after each change.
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
    /// The address at which the process has its [`sampled::Set`].
    pub sampled_at: AtomicU64,
    /// How many more samples the gate may take before it raises the mean by itself. This bounds the
    /// cost while the tracer has not yet noticed a burst of allocations, or is gone.
    pub credit: AtomicI64,
    pub python: python::Shared,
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
    /// Another tracer has attached.
    pub const TAKEN_OVER: u64 = 8;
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
