//! The records about memory other than the heap: pools, mappings, resident memory and the cgroup.

use serde::{Deserialize, Serialize};

use super::Tick;
use crate::ids::{Nanos, ProcessId, StackId};

stored! {
    /// A set of blocks that is accounted for in the same way as the heap. Layers overlap, so they
    /// are never added together.
    #[derive(Copy, Eq, Hash, PartialOrd, Ord)]
    pub enum Layer {
        Heap,
        /// Address space, by the stack that mapped it. A block is a piece of one mapping.
        Mapped(Backing),
        /// The anonymous pages of the mapped address space that were resident at the last
        /// [`Census`].
        Resident(Backing),
        /// Memory that was unmapped or released by `madvise`, by the stack that released it. This
        /// layer only grows.
        Released,
        /// The blocks that a [`Pool`] has handed out.
        Taken(u32),
        /// The blocks that were returned to a pool and are not yet reused or freed, by the stack
        /// that returned them.
        Cached(u32),
        /// The heap blocks that were allocated inside a pool's functions.
        Refills(u32),
    }

    #[derive(Copy, Eq, Hash, PartialOrd, Ord)]
    pub enum Backing {
        Anonymous,
        File,
        Shared,
    }

    pub struct LayerTick {
        pub layer: Layer,
        pub tick: Tick,
    }

    /// A custom allocator, numbered in the order of these records.
    pub struct Pool {
        /// The function or marker that hands blocks out.
        pub name: String,
    }

    pub struct PoolProbed {
        pub process: ProcessId,
        pub pool: u32,
    }

    /// A breakdown of a process's resident bytes, apart from those in [`Layer::Resident`].
    #[derive(Copy, Default)]
    pub struct Pages {
        pub resident: u64,
        /// File-backed pages, and private copies of them.
        pub file: u64,
        pub shared: u64,
        /// This field and the next three cover mappings whose creation was not traced. Such
        /// mappings are classified by address and shape.
        pub heap: u64,
        pub stacks: u64,
        pub statics: u64,
        pub unknown: u64,
        /// The part of all anonymous bytes that is in huge pages.
        pub huge: u64,
        /// How many mappings are shaped like glibc's arenas.
        pub arenas: u64,
    }

    /// The result of one scan of a process's resident pages.
    #[derive(Copy)]
    pub struct Census {
        pub process: ProcessId,
        pub time: Nanos,
        pub pages: Pages,
    }

    /// Further kernel counters of a process, in bytes.
    #[derive(Copy)]
    pub struct Reading {
        pub process: ProcessId,
        pub time: Nanos,
        /// The peak resident size since the last `exec`.
        pub peak: u64,
        /// Resident shared memory.
        pub shared: u64,
        /// Bytes written to files, pipes and sockets.
        pub written: u64,
        /// The counters were read as the process began to exit.
        pub last: bool,
        pub group: Option<CgroupMemory>,
    }

    /// The cgroup with the tightest limit on a process's memory, or the process's own cgroup if
    /// none has a limit.
    #[derive(Copy)]
    pub struct CgroupMemory {
        /// Changes when the process moves to another cgroup.
        pub id: u64,
        pub usage: u64,
        pub limit: Option<u64>,
        pub anonymous: u64,
        /// The page cache, which the kernel can reclaim.
        pub file: u64,
        /// tmpfs and shared memory, which the kernel cannot reclaim.
        pub shared: u64,
        pub kernel: u64,
        /// The cgroup contains only traced processes and the tracer.
        pub alone: bool,
    }

    /// The value of a figure that is read only where it may explain growth.
    #[derive(Copy)]
    pub struct Gauge {
        pub process: ProcessId,
        pub time: Nanos,
        pub kind: GaugeKind,
        pub value: u64,
    }

    #[derive(Copy, Eq, PartialOrd, Ord)]
    pub enum GaugeKind {
        /// The resident anonymous bytes that another process has too, as after a `fork`.
        InheritedBytes,
        /// The minor page faults so far, as bytes. It is read with `InheritedBytes`.
        FaultedBytes,
        /// The resident bytes that were given up with `MADV_FREE`.
        LazyFreeBytes,
        /// The cgroup's TCP and UDP buffers.
        SocketBytes,
        /// How many names the machine's kernel remembers as missing.
        NegativeDentries,
        /// All blocks of glibc's or musl's heap, traced or not, and how much of them is resident.
        HeapBytes,
        ResidentHeapBytes,
        /// What the process has got from `read` and similar calls so far.
        ReadBytes,
    }

    /// When the live blocks of a process's largest stacks were allocated. The last record counts.
    pub struct Ages {
        pub process: ProcessId,
        pub time: Nanos,
        pub stacks: Vec<AllocationTimes>,
    }

    /// When the live blocks of one stack were allocated.
    #[derive(Copy)]
    pub struct AllocationTimes {
        pub stack: StackId,
        pub first: Nanos,
        /// The median: half of the bytes were allocated earlier.
        pub middle: Nanos,
        pub last: Nanos,
        /// The blocks' size, which is not stored.
        #[serde(skip)]
        pub bytes: u64,
    }
}
