//! The records of what lies above and below the heap: pools, mappings, resident memory and the cgroup.

use serde::{Deserialize, Serialize};

use super::Tick;
use crate::ids::{Nanos, ProcessId, StackId};

stored! {
    /// A set of blocks that is accounted for as the heap is. Layers are never added together.
    #[derive(Copy, Eq, Hash, PartialOrd, Ord)]
    pub enum Layer {
        Heap,
        /// Address space, by the stack that mapped it. A block is a piece of one mapping.
        Mapped(Backing),
        /// The anonymous pages in it that were resident at the last [`Census`].
        Resident(Backing),
        /// What was unmapped or given back by `madvise`, by the stack that did so. It only grows.
        Released,
        /// The blocks that a [`Pool`] has handed out.
        Taken(u32),
        /// Those that it has got back and has not reused or freed, by the stack that released them.
        Cached(u32),
        /// The heap's blocks that were allocated inside its calls.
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

    /// Where a process's resident bytes are, beside those of [`Layer::Resident`].
    #[derive(Copy, Default)]
    pub struct Pages {
        pub resident: u64,
        /// Of files, and the private copies of their pages.
        pub file: u64,
        pub shared: u64,
        /// These are in mappings whose making was not seen, and are told by their place and shape.
        pub heap: u64,
        pub stacks: u64,
        pub statics: u64,
        pub unknown: u64,
        /// The part of all anonymous bytes that is in huge pages.
        pub huge: u64,
        /// How many mappings are shaped like glibc's arenas.
        pub arenas: u64,
    }

    #[derive(Copy)]
    pub struct Census {
        pub process: ProcessId,
        pub time: Nanos,
        pub pages: Pages,
    }

    /// More of what the kernel counts, in bytes.
    #[derive(Copy)]
    pub struct Reading {
        pub process: ProcessId,
        pub time: Nanos,
        /// The most that has been resident since its `exec`.
        pub peak: u64,
        /// Its resident shared memory.
        pub shared: u64,
        /// To files, pipes and sockets.
        pub written: u64,
        /// It was taken as the process began to exit.
        pub last: bool,
        pub group: Option<Group>,
    }

    /// The cgroup with the tightest limit on a process's memory, or else its own.
    #[derive(Copy)]
    pub struct Group {
        /// It changes when the process moves.
        pub id: u64,
        pub usage: u64,
        pub limit: Option<u64>,
        pub anonymous: u64,
        /// The page cache, which the kernel can take back.
        pub file: u64,
        /// tmpfs and shared memory, which it cannot.
        pub shared: u64,
        pub kernel: u64,
        /// It has no process but traced ones and the tracer.
        pub alone: bool,
    }

    /// When the live blocks of a process's largest stacks were allocated. The last record counts.
    pub struct Ages {
        pub process: ProcessId,
        pub time: Nanos,
        pub stacks: Vec<Births>,
    }

    #[derive(Copy)]
    pub struct Births {
        pub stack: StackId,
        pub first: Nanos,
        /// Half of the bytes are older.
        pub middle: Nanos,
        pub last: Nanos,
    }
}
