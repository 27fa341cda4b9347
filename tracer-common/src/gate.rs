//! What the gate, the tracer and the eBPF side agree on: the gate's memory, and what it reports.
//!
//! The gate is code inside the target that decides which allocator calls are sampled. The tracer
//! writes a *cell* of machine code for each allocator function. A cell lets most calls straight
//! through, and hands the rest to the gate, which reports the sampled ones at a probed no-op.

#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::AtomicU8;
use core::sync::atomic::{AtomicI64, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// The section that holds the [`Directory`].
pub const SECTION: &str = ".tracer_gate";
/// Changes with any layout in this file. A preloaded gate may be of another release.
pub const VERSION: i64 = 1;

/// Where things are in the gate's library, each as a distance from the directory's start.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Directory {
    pub version: i64,
    pub memory: i64,
    /// Where a cell jumps to, with the address of its [`Entry`] pushed.
    pub door: i64,
    /// The no-op that every report passes.
    pub site: i64,
    pub cells: i64,
    /// The start and the end of the code that maps a gate. A [`Loan`] has to follow a copy of it.
    pub stub: [i64; 2],
}

/// The byte at the site while no probe is on it.
pub const UNPROBED: u8 = 0x90;
pub const CELL_BYTES: usize = 512;
pub const CELLS: usize = 128;

/// The functions that the library defines when it is preloaded.
pub const FRONTS: [&core::ffi::CStr; 9] = [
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

/// Values of [`Control::fronts`].
pub mod fronts {
    /// It was not preloaded, or has not looked its allocator up yet.
    pub const UNBOUND: u8 = 0;
    /// Calls go to [`Control::next`](super::Control::next).
    pub const DORMANT: u8 = 1;
    /// Calls go to [`Control::routes`](super::Control::routes).
    pub const ROUTED: u8 = 2;
}

pub const SLOTS: usize = 1024;
/// A thread's home slot is at this factor times bits 16 to 47 of its thread pointer, under the mask.
pub const SLOT_FACTOR: u32 = 0x9e37;
pub const SLOT_MASK: u32 = ((SLOTS - 1) * size_of::<Slot>()) as u32;

/// An address's region is its low 32 bits without this many. A region has 32 granules.
pub const REGION_SHIFT: u32 = 10;
pub const GRANULE_SHIFT: u32 = REGION_SHIFT - 5;
pub const REGIONS: usize = 1 << (32 - REGION_SHIFT);

/// Each tier of the set of sampled addresses is four times the last. It is touched only once that
/// overflows, so the set takes memory as it fills.
pub const TIERS: u64 = 5;
pub type Bucket = [AtomicU64; 8];

/// How many buckets the first so many tiers have.
pub const fn buckets_in(tiers: u64) -> usize {
    1024 * (((1 << (2 * tiers)) - 1) / 3)
}

pub const fn region_of(address: u64) -> usize {
    (address as u32 >> REGION_SHIFT) as usize
}

/// All of the gate's state. It begins as zeros.
#[cfg(not(target_arch = "bpf"))]
#[repr(C, align(4096))]
pub struct Memory {
    pub control: Control,
    /// How many gaps have been drawn, which is the position in the stream of random numbers.
    pub draws: AtomicU64,
    pub slots: [Slot; SLOTS],
    pub buckets: [Bucket; buckets_in(TIERS)],
    /// The low half of each has a bit for each granule that may hold a sampled address.
    pub regions: [AtomicU64; REGIONS],
}

#[cfg(not(target_arch = "bpf"))]
#[repr(C, align(64))]
pub struct Control {
    pub fronts: AtomicU8,
    /// All of `next` is filled in.
    pub bound: AtomicU8,
    /// For each of [`FRONTS`], the function that the program would have called.
    pub next: [AtomicU64; FRONTS.len()],
    pub routes: [AtomicU64; FRONTS.len()],
    /// A random number of the tracer that set the gate up last.
    pub owner: AtomicU64,
    pub seed: AtomicU64,
    /// The raw [`Mean`](crate::sampler::Mean) of the gaps that are drawn from now on.
    pub mean: AtomicU64,
    /// Every call is reported, and the eBPF side samples.
    pub every_call: AtomicU64,
    /// A bit for each allocator of which a call has been reported.
    pub reported: AtomicU64,
    /// How many more samples may be taken before the gate raises the mean by itself. That bounds the
    /// cost while the tracer has yet to hear of a burst, or is stopped.
    pub credit: AtomicI64,
    /// How many of [`TIERS`] have been used.
    pub tiers: AtomicU64,
}

/// One thread's countdown. A gap has no memory, so a slot can be taken from its thread at any time.
#[repr(C, align(64))]
pub struct Slot {
    /// Its thread pointer, and one more than that while it is inside an allocator call.
    pub key: AtomicU64,
    /// The bytes that it may allocate unsampled. A cell leaves it negative for a sampled call.
    pub gap: AtomicI64,
    /// What `gap` was after its last sampled block.
    pub rested: AtomicI64,
    pub mean: AtomicU64,
    /// Its stack pointer as it entered that allocator call.
    pub outer: AtomicU64,
    /// [`Memory::draws`] when it was last taken as a home.
    pub taken: AtomicU64,
}

/// What a cell tells the gate of its function.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Entry {
    /// A [`Cookie`](crate::site::Cookie) that names the arguments.
    pub cookie: u64,
    /// The function as it was.
    pub original: u64,
    /// For a function that may throw, one that does the same and returns null instead. No exception
    /// could pass the gate's frames. Otherwise zero.
    pub twin: u64,
    /// The twin takes its two arguments the other way round.
    pub swapped: u64,
}

/// What a borrowed thread is to map, and how it finds its way back if the tracer dies meanwhile.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Loan {
    /// The start and the length of each mapping.
    pub code: [u64; 2],
    pub data: [u64; 2],
    pub blocked_signals: u64,
    /// Those that system calls use, and last the instruction pointer.
    pub registers: [u64; 10],
    /// Of the file in memory, ended by a NUL.
    pub name: [u8; 24],
}

/// Bits of a report's first argument. The others are the address, the size, the mean, and the stack
/// and frame pointers as the allocator was entered.
pub mod report {
    /// The block is about to be freed.
    pub const FREE: u64 = 1;
    /// The block enters `realloc`.
    pub const RELEASE: u64 = 2;
    /// With neither of those, a call has returned the block, or null. This says that it is sampled.
    pub const SAMPLED: u64 = 4;
    /// The gate has left the sampling to the eBPF side.
    pub const UNDECIDED: u64 = 8;
    /// The call released a block, which is now freed or else lives on.
    pub const FREED: u64 = 16;
    pub const KEPT: u64 = 32;
    /// The thread has allocated since its last sampled block.
    pub const MOVED_ON: u64 = 64;
    /// A sampled block found no room in the set.
    pub const UNTRACKED: u64 = 128;
    /// The bits from here up are the allocator's number.
    pub const ALLOCATOR_SHIFT: u64 = 8;
}

/// `MAP_EXECUTABLE`, which the kernel ignores, `MAP_NORESERVE` and `MAP_FIXED_NOREPLACE`. Together
/// they mark a mapping as the tracer's, so that it is not counted as the program's.
pub const MAPPING_FLAGS: u64 = 0x1000 | 0x4000 | 0x10_0000;
