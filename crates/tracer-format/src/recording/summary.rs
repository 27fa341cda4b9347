//! The records that only the summary of a rolling recording has.

use serde::{Deserialize, Serialize};

use super::Layer;
use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
};

stored! {
    /// Ends the summary with which a rolling recording begins. All records before it stand for
    /// what happened up to `time`.
    pub struct Rolled {
        pub time: Nanos,
        /// When an event was last lost.
        pub last_loss: Option<Nanos>,
        /// How many processes that had ended are left out.
        pub forgotten: u64,
    }

    /// A part of a process's figures in a summary. Parts add up.
    pub struct Carried {
        pub process: ProcessId,
        pub layer: Layer,
        pub samples: u64,
        pub cells: Vec<CarriedCell>,
        /// The allocating and the freeing thread, and what passed between them.
        pub pairs: Vec<(ThreadId, ThreadId, Amount)>,
        /// In the order of their times.
        pub steps: Vec<Step>,
    }

    pub struct CarriedCell {
        pub thread: ThreadId,
        pub stack: StackId,
        pub allocated: Amount,
        pub freed: Amount,
        pub temporary: Amount,
        pub cross_thread: Amount,
        pub handed_off: Amount,
        pub at_peak: Amount,
    }

    /// A change in the live bytes that one thread allocated from one stack.
    #[derive(Copy)]
    pub struct Step {
        pub time: Nanos,
        pub owner: (ThreadId, StackId),
        pub bytes: i64,
    }

    /// In a summary, this thread stands for several that have exited.
    pub struct Merged {
        pub thread: ThreadId,
        pub threads: u64,
    }
}
