//! The interface between the gate, the tracer and the eBPF programs: the gate's memory layout and
//! the format of its reports.
//!
//! The gate is code inside the target that decides which allocator calls are sampled. The tracer
//! writes a *trampoline* of machine code for each allocator function. A trampoline passes most
//! calls straight to the allocator, and hands the rest to the gate's slow path. The slow path
//! reports a sampled call by executing a no-op that has a uprobe on it.
//!
//! Each thread counts down a random number of allocated bytes, called a *gap*. The allocation that
//! exhausts the gap is sampled.

#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::AtomicU8;
use core::sync::atomic::{AtomicI64, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// The section that holds the [`Directory`].
pub const SECTION: &str = ".tracer_gate";
/// Must change whenever a layout in this file does, because a preloaded gate may be from another
/// release.
pub const VERSION: i64 = 1;

/// Locates the parts of the gate's library. Each address is an offset from the start of this
/// struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Directory {
    pub version: i64,
    pub memory: i64,
    /// The entry point of the slow path. A trampoline pushes the address of its [`FunctionInfo`]
    /// and jumps here.
    pub slow_path: i64,
    /// The no-op that the gate executes for each report.
    pub site: i64,
    /// The table of trampolines.
    pub trampolines: i64,
    /// The start and end of the stub, which is the code that maps a gate into a process. A copy of
    /// the stub must be followed directly by its [`StubArguments`].
    pub stub: [i64; 2],
}

/// The byte at [`Directory::site`] while no uprobe is on it.
pub const UNPROBED: u8 = 0x90;
/// The size of a trampoline.
pub const TRAMPOLINE_BYTES: usize = 512;
/// The number of trampolines in one copy of the library.
pub const TRAMPOLINES: usize = 128;

/// The allocator functions that the library interposes when it is loaded with `LD_PRELOAD`.
pub const INTERPOSERS: [&core::ffi::CStr; 9] = [
    c"free",
    c"malloc",
    c"calloc",
    c"realloc",
    c"posix_memalign",
    c"aligned_alloc",
    c"memalign",
    c"valloc",
    c"pvalloc",
];

/// Values of [`Control::interposers`].
pub mod interposer_state {
    /// The gate was not preloaded, or has not started to look up the allocator's functions.
    pub const UNBOUND: u8 = 0;
    /// Calls go to [`Control::next`](super::Control::next).
    pub const DORMANT: u8 = 1;
    /// Calls go to [`Control::routes`](super::Control::routes).
    pub const ROUTED: u8 = 2;
}

/// The size of the hash table that holds a [`Slot`] for each thread.
pub const SLOTS: usize = 1024;
/// Hashes a thread to its primary slot: the slot's byte offset is this factor times bits 16 to 47
/// of the thread pointer, masked with [`SLOT_MASK`].
pub const SLOT_FACTOR: u32 = 0x9e37;
pub const SLOT_MASK: u32 = ((SLOTS - 1) * size_of::<Slot>()) as u32;

/// The filter of sampled addresses divides the low 32 bits of an address into regions of `1 <<
/// REGION_SHIFT` bytes, and each region into 32 granules.
pub const REGION_SHIFT: u32 = 10;
pub const GRANULE_SHIFT: u32 = REGION_SHIFT - 5;
pub const REGIONS: usize = 1 << (32 - REGION_SHIFT);

/// The exact set of sampled addresses is a series of hash tables, called tiers, each four times as
/// large as the one before. A tier is touched only when the previous tier overflows, so the set
/// uses memory only as it fills.
pub const TIERS: u64 = 5;
pub type Bucket = [AtomicU64; 8];

/// The total number of buckets in the first `tiers` tiers.
pub const fn buckets_in(tiers: u64) -> usize {
    1024 * (((1 << (2 * tiers)) - 1) / 3)
}

pub const fn region_of(address: u64) -> usize {
    (address as u32 >> REGION_SHIFT) as usize
}

/// All of the gate's state. It is zero-initialized, and page-aligned so that `madvise` accepts it.
#[cfg(not(target_arch = "bpf"))]
#[repr(C, align(4096))]
pub struct Memory {
    pub control: Control,
    /// How many gaps have been drawn. This is also the position in the random number sequence.
    pub draws: AtomicU64,
    pub slots: [Slot; SLOTS],
    /// The exact set of the addresses of live sampled blocks.
    pub buckets: [Bucket; buckets_in(TIERS)],
    /// The filter. The low half of each word has one bit for each granule of the region, which is
    /// set if the granule may hold a sampled address.
    pub regions: [AtomicU64; REGIONS],
}

/// The variables that the tracer reads and writes from outside the process.
#[cfg(not(target_arch = "bpf"))]
#[repr(C, align(64))]
pub struct Control {
    /// Where the interposers send calls. See [`interposer_state`].
    pub interposers: AtomicU8,
    /// Nonzero once all of `next` is filled in.
    pub bound: AtomicU8,
    /// For each of [`INTERPOSERS`], the function that the program would have called without the
    /// gate.
    pub next: [AtomicU64; INTERPOSERS.len()],
    /// For each of [`INTERPOSERS`], the jump target that the tracer has chosen, normally a
    /// trampoline.
    pub routes: [AtomicU64; INTERPOSERS.len()],
    /// A random number that identifies the tracer that last configured the gate.
    pub owner: AtomicU64,
    pub seed: AtomicU64,
    /// The raw [`Mean`](crate::sampler::Mean) of the gaps that are drawn from now on.
    pub mean: AtomicU64,
    /// If nonzero, the gate reports every call and leaves sampling to the eBPF program.
    pub every_call: AtomicU64,
    /// One bit for each allocator, set once a call of that allocator has been reported.
    pub reported: AtomicU64,
    /// How many more samples the gate may take before it raises the mean on its own. This bounds
    /// the overhead while the tracer has not yet noticed a burst of allocations, or is stopped.
    pub credit: AtomicI64,
    /// How many of [`TIERS`] have been used.
    pub tiers: AtomicU64,
}

/// One thread's countdown to its next sample. The distribution of gaps is memoryless, so a thread
/// can lose its slot at any time without biasing the samples.
#[repr(C, align(64))]
pub struct Slot {
    /// The owner's thread pointer. The lowest bit is set while the thread is inside an allocator
    /// call.
    pub key: AtomicU64,
    /// How many more bytes the thread may allocate before the next sample. A trampoline leaves this
    /// negative for a call that is to be sampled.
    pub gap: AtomicI64,
    /// The value of `gap` just after the thread's last sampled block.
    pub gap_after_sample: AtomicI64,
    /// The mean with which the current gap was drawn.
    pub mean: AtomicU64,
    /// The thread's stack pointer on entry to the allocator call that `key` marks.
    pub call_sp: AtomicU64,
    /// The value of [`Memory::draws`] when a thread last claimed this slot as its primary slot.
    pub claimed_at: AtomicU64,
}

/// Describes an allocator function to the slow path. Each trampoline starts with this struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FunctionInfo {
    /// A [`Cookie`](crate::site::Cookie) that says what the function does and which argument is
    /// which.
    pub cookie: u64,
    /// The address of code that behaves like the unpatched function.
    pub original: u64,
    /// If the function may throw, the address of an equivalent that returns null instead, because
    /// an exception cannot unwind through the gate's frames. Otherwise zero.
    pub nothrow: u64,
    /// Nonzero if `nothrow` takes its first two arguments in the opposite order.
    pub swapped: u64,
}

/// Tells the stub what to map, and how to resume the thread if the tracer dies meanwhile.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StubArguments {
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

/// Flags in the first argument of a report. The other arguments are the block's address, its size,
/// the sampling mean, and the stack and frame pointers on entry to the allocator.
pub mod report {
    /// The block is about to be freed.
    pub const FREE: u64 = 1;
    /// The block is about to be passed to `realloc`.
    pub const RELEASE: u64 = 2;
    /// The block is sampled. Any report without `FREE` or `RELEASE` is of a call that has returned
    /// a block or null.
    pub const SAMPLED: u64 = 4;
    /// The gate leaves the sampling decision to the eBPF program.
    pub const UNDECIDED: u64 = 8;
    /// The block that this call reported with `RELEASE` has been freed.
    pub const FREED: u64 = 16;
    /// The block that this call reported with `RELEASE` is still live.
    pub const KEPT: u64 = 32;
    /// The thread has allocated since its last sampled block.
    pub const ALLOCATED_SINCE_SAMPLE: u64 = 64;
    /// The set of sampled addresses had no room for a block.
    pub const UNTRACKED: u64 = 128;
    /// The bits from this position up hold the allocator's number.
    pub const ALLOCATOR_SHIFT: u64 = 8;
}

/// `MAP_EXECUTABLE` (which the kernel ignores), `MAP_NORESERVE` and `MAP_FIXED_NOREPLACE`. This
/// combination marks a mapping as the tracer's, so that it is not counted as the program's memory.
pub const MAPPING_FLAGS: u64 = 0x1000 | 0x4000 | 0x10_0000;
