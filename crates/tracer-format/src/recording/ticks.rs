//! The records of what happened to blocks in one tick.

use serde::{Deserialize, Serialize};

use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, SECOND, StackId, ThreadId},
};

/// Ticks get longer as the trace goes on, so that a short trace has detail and a long recording
/// stays small.
pub fn tick_length(time: Nanos) -> Nanos {
    (time / 8).clamp(SECOND / 40, SECOND)
}

stored! {
    /// What happened to one process's heap since its last tick.
    pub struct Tick {
        pub process: ProcessId,
        pub time: Nanos,
        /// How many blocks were sampled.
        pub samples: u64,
        pub changes: Vec<Change>,
        pub transfers: Vec<Transfer>,
        /// Present if the heap was larger in this tick than ever before.
        pub peak: Option<Peak>,
    }

    /// What happened to the blocks that one thread allocated from one stack.
    pub struct Change {
        pub thread: ThreadId,
        pub stack: StackId,
        pub allocated: Amount,
        pub freed: Amount,
        /// Part of `freed`.
        pub temporary: Amount,
        /// Samples to subtract from `allocated`, because they were thinned out or reweighted.
        pub withdrawn: Amount,
    }

    /// The part of a [`Change`]'s `freed` that another thread freed.
    pub struct Transfer {
        pub thread: ThreadId,
        pub stack: StackId,
        pub to: ThreadId,
        /// The allocating thread had exited.
        pub handed_off: bool,
        pub amount: Amount,
    }

    /// The heap at its peak is the heap at the end of the tick with `since` undone.
    pub struct Peak {
        pub time: Nanos,
        pub since: Vec<SincePeak>,
    }

    pub struct SincePeak {
        pub thread: ThreadId,
        pub stack: StackId,
        pub added: Amount,
        pub removed: Amount,
    }
}
