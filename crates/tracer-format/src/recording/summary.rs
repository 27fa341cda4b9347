//! The records that only the summary of a rolling recording has.

use serde::{Deserialize, Serialize};

use super::Layer;
use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
};

stored! {
    /// Ends the summary at the start of a rolling recording. The records before this one summarize
    /// what happened up to `time`.
    pub struct SummaryEnd {
        pub time: Nanos,
        /// When an event was last lost.
        pub last_loss: Option<Nanos>,
        /// How many ended processes the summary omits.
        pub omitted_processes: u64,
    }

    /// A part of one layer's totals in a summary. The parts of a layer add up.
    pub struct LayerSummary {
        pub process: ProcessId,
        pub layer: Layer,
        pub samples: u64,
        pub sites: Vec<SiteSummary>,
        /// Cross-thread frees.
        pub pairs: Vec<ThreadPair>,
        /// Sorted by time.
        pub steps: Vec<Step>,
    }

    /// The blocks that thread `from` allocated and thread `to` freed.
    pub struct ThreadPair {
        pub from: ThreadId,
        pub to: ThreadId,
        pub amount: Amount,
    }

    /// The totals of the blocks that one thread allocated from one stack.
    pub struct SiteSummary {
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
