//! Divides a process's time into buckets, so that the page of a long recording stays small.
//!
//! The page widens a range until it cuts through no bucket. The range then holds the same ticks as
//! `--since` and `--until` with the same times.

use rustc_hash::FxHashSet;
use serde::Serialize;
use tracer_format::{
    ids::{Nanos, SECOND},
    model::{Model, Process},
    recording::tick_length,
};

const MAX_BUCKETS: u64 = 400;
/// There are fewer buckets if the tables would have more changes than this.
const MAX_CHANGES: usize = 400_000;

/// Rounds up, so that a time is in the same ranges of whole milliseconds as before.
pub fn milliseconds(time: Nanos) -> u64 {
    time.div_ceil(SECOND / 1000)
}

/// Each bucket's start, which it excludes, and its end, in milliseconds. Time without a change is in no
/// bucket.
#[derive(Serialize)]
pub struct Buckets(Vec<(u64, u64)>);

impl Buckets {
    pub fn of(model: &Model, process: &Process) -> Self {
        let changes = || {
            process.all_layers().flat_map(|(_, it)| {
                let frees = it.cross_thread_frees.iter().map(|it| (it.time, it.owner));
                it.history.iter().map(|it| (it.time, it.owner)).chain(frees)
            })
        };
        let (since, until) = (model.since / (SECOND / 1000), milliseconds(model.now));
        let window = until.saturating_sub(since);
        let is_coarse_enough = |width| {
            let mut distinct = FxHashSet::default();
            changes().all(|(time, owner)| {
                distinct.insert((milliseconds(time).div_ceil(width), owner));
                distinct.len() <= MAX_CHANGES
            })
        };
        let mut width = (window / MAX_BUCKETS).max(1);
        while width <= window / 16 && !is_coarse_enough(width) {
            width *= 4;
        }
        let mut ticks = Vec::from_iter(changes().map(|(time, _)| time));
        ticks.sort_unstable();
        ticks.dedup();
        let mut previous = since;
        let together = |&one: &Nanos, &other: &Nanos| {
            milliseconds(one).div_ceil(width) == milliseconds(other).div_ceil(width)
        };
        let buckets = ticks.chunk_by(together).map(|ticks| {
            // A tick holds what happened since the one before it, and it may come late.
            let start = ticks[0].saturating_sub(2 * tick_length(ticks[0])) / (SECOND / 1000);
            let end = milliseconds(ticks[ticks.len() - 1]);
            (start.max(std::mem::replace(&mut previous, end)), end)
        });
        Self(buckets.collect())
    }

    pub fn index(&self, time: Nanos) -> usize {
        self.0.partition_point(|&(_, end)| end < milliseconds(time))
    }

    /// An index that is later than every range.
    pub fn after_the_end(&self) -> usize {
        self.0.len()
    }
}

/// What the ticks of one bucket do to the live bytes of one site. In a range, a free takes a site to
/// zero and no further, so the bytes after the bucket are `max(floor, before + sum)`.
#[derive(Default)]
pub struct Change {
    pub sum: i64,
    pub floor: i64,
}

impl Change {
    pub fn add(&mut self, bytes: i64) {
        *self = Self {
            sum: self.sum.saturating_add(bytes),
            floor: self.floor.saturating_add(bytes).max(0),
        };
    }
}
