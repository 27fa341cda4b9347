//! The records of an inspection of the heap. They hold names and sums, and never the heap's bytes
//! or addresses.

use serde::{Deserialize, Serialize};

use super::Allocator;
use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
};

/// The most names on the path from a root to a [`Holder`].
pub const MAX_HOLDER_DEPTH: usize = 64;

stored! {
    /// The recording is not a trace: it has one [`Inspection`] of each process, and nothing else.
    #[derive(Copy)]
    pub struct Snapshot {
        pub of_core_file: bool,
    }

    /// Which blocks of a heap could be reached from a root at one moment. The last record counts.
    pub struct Inspection {
        pub process: ProcessId,
        /// For a process that was held at its exit, when it began to wait.
        pub time: Nanos,
        pub summary: InspectionSummary,
        pub types: Vec<TypeTotals>,
        /// A tree, in which a parent comes before its children.
        pub holders: Vec<Holder>,
        pub traced: Vec<TracedBlocks>,
        pub untraced: Vec<UntracedBlocks>,
    }

    #[derive(Default)]
    pub struct InspectionSummary {
        pub allocator: Option<Allocator>,
        pub leaked: Amount,
        pub reachable: Amount,
        /// Known if the allocator's own structures were read.
        pub free: Option<FreeMemory>,
        /// For how long a process that went on running was stopped.
        pub pause: Nanos,
        pub doubts: Vec<Doubt>,
    }

    /// What an allocator has ready for reuse.
    #[derive(Copy)]
    pub struct FreeMemory {
        pub bytes: u64,
        pub resident: u64,
    }

    /// Something that an inspection could not establish.
    pub struct Doubt {
        /// A clause that says what and why.
        pub text: String,
        /// Lost blocks may have been counted as reachable, or not at all.
        pub hides_leaks: bool,
    }

    pub struct TypeTotals {
        pub name: String,
        pub all: Amount,
        /// Part of `all`.
        pub leaked: Amount,
    }

    /// A root, or the blocks of one type that can be reached only through their parent.
    pub struct Holder {
        pub parent: Option<u32>,
        pub name: String,
        /// Without the children.
        pub own: Amount,
        /// A root in which a pointer may be a leftover, such as a stack or a raw mapping.
        pub may_be_stale: bool,
    }

    #[derive(Copy, Eq, Hash, PartialOrd, Ord)]
    pub enum Reach {
        Reachable,
        /// The head of a lost structure.
        Lost,
        /// Only lost blocks point to it.
        LostIndirectly,
    }

    /// Live blocks of the trace that have the same origin and were found in the same state.
    pub struct TracedBlocks {
        pub thread: ThreadId,
        pub stack: StackId,
        pub reach: Reach,
        pub amount: Amount,
        /// For reachable blocks, the index of their root among the holders.
        pub root: Option<u32>,
        /// For lost blocks, the stacks of the other lost blocks from which each can be reached.
        pub under: Vec<StackId>,
    }

    /// The blocks of one type that the trace does not account for.
    pub struct UntracedBlocks {
        pub type_index: u32,
        /// For blocks that are lost indirectly, the type of the head of their structure.
        pub head_type: Option<u32>,
        pub reach: Reach,
        pub amount: Amount,
    }

    pub struct NotInspected {
        pub process: ProcessId,
        /// A clause that says why, and what to do.
        pub reason: String,
    }
}

impl Reach {
    pub fn is_lost(self) -> bool {
        self != Self::Reachable
    }
}

impl InspectionSummary {
    /// Why the heap may have more lost blocks than were found.
    pub fn doubt_about_leaks(&self) -> Option<&str> {
        self.doubts.iter().find(|doubt| doubt.hides_leaks).map(|doubt| doubt.text.as_str())
    }
}
