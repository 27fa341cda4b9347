//! Identifiers that are unique within one recording.

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);
    )*};
}

ids! {
    /// One program in one process. `exec` starts a new id under the same pid.
    ProcessId;
    ThreadId;
    /// An executable or a library, numbered in the order of the `Module` records.
    ModuleId;
    /// A code address, numbered in the order of the `Frame` records.
    FrameId;
    /// A node in the tree of stacks, standing for the path from a root to it.
    StackId;
}

impl ThreadId {
    /// Stands in for the thread of blocks that an inspection found and the trace did not see.
    pub const UNKNOWN: Self = Self(u32::MAX);
}

impl StackId {
    /// The root of stacks that reach their thread's first frame.
    pub const WHOLE: Self = Self(0);
    /// The root of stacks whose outer frames are missing.
    pub const TRUNCATED: Self = Self(1);
    /// The root of stacks that reach the first frame, but partly by frame pointers alone.
    pub const GUESSED: Self = Self(2);
    /// The stack of a block whose stack copy was dropped.
    pub const LOST: Self = Self(3);
    /// The stack of CPU time that ended too soon for a sample, and of a new thread's wait for a CPU.
    pub const UNSAMPLED: Self = Self(4);
    /// Nodes with a frame are numbered from here.
    pub const ROOTS: u32 = 5;
}

/// Nanoseconds. A point in time counts from the start of the trace.
pub type Nanos = u64;

pub const SECOND: Nanos = 1_000_000_000;

/// How many digits of a container's id the container tools show.
pub const SHORT_CONTAINER_ID: usize = 12;
