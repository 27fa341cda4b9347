//! The counters of lost events and incomplete stacks.

use serde::{Deserialize, Serialize};

stored! {
    /// What has been lost since the last such record.
    #[derive(Copy, Default)]
    pub struct Losses {
        /// Sampled blocks that were dropped because the event ring was full.
        pub allocations: u64,
        /// Frees that were applied late, so that their thread is unknown.
        pub late_frees: u64,
        /// Frees that were lost for good.
        pub frees: u64,
        /// Thread, process and mapping events that were dropped because the ring was full.
        pub lifecycle: u64,
        /// Sampled blocks that were dropped because the set of tracked blocks was full.
        pub untracked_blocks: u64,
        /// Events of threads and processes beyond the limit on how many are traced at once.
        pub untracked_tasks: u64,
        /// Blocks whose address was handed out again though no free was seen.
        pub unseen_frees: u64,
        /// Blocks that count as freed because their free may have been lost.
        pub written_off: u64,
        /// Samples without a stack.
        pub stacks: u64,
        /// Samples whose stack does not reach the thread's first frame.
        pub truncated_stacks: u64,
        /// Samples whose stack was unwound partly by frame pointers.
        pub guessed_stacks: u64,
    }
}

/// One of the counters in [`Losses`].
pub struct LossCounter {
    /// Its name in JSON and in metrics.
    pub key: &'static str,
    /// The words that follow the count in a sentence.
    pub description: &'static str,
    pub count: u64,
}

impl Losses {
    /// The counters that affect amounts.
    pub fn of_events(&self) -> [LossCounter; 8] {
        [
            ("allocations", "allocations lost to a full buffer", self.allocations),
            ("late_frees", "frees by an unknown thread", self.late_frees),
            ("frees", "frees lost", self.frees),
            ("lifecycle", "process, thread or mapping events lost", self.lifecycle),
            ("untracked_blocks", "samples beyond --max-tracked", self.untracked_blocks),
            ("untracked_tasks", "events of threads beyond --max-threads", self.untracked_tasks),
            ("unseen_frees", "blocks freed unseen", self.unseen_frees),
            ("written_off", "blocks of unknown fate counted as freed", self.written_off),
        ]
        .map(|(key, description, count)| LossCounter { key, description, count })
    }

    pub fn events(&self) -> u64 {
        self.of_events().iter().fold(0, |sum, counter| sum.saturating_add(counter.count))
    }

    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        macro_rules! fields {
            ($($field:ident)*) => { Self { $($field: with(self.$field, other.$field)),* } };
        }
        fields!(
            allocations late_frees frees lifecycle untracked_blocks untracked_tasks unseen_frees
            written_off stacks truncated_stacks guessed_stacks
        )
    }
}
