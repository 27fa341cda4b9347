//! Resident memory beside the live heap.

use tracer_format::{ids::Nanos, recording::Allocator};

use super::{Estimate, Level, Source};
use crate::{
    accounting::Accounting,
    view::{Row, View, total},
};

#[derive(Default)]
pub struct ResidentEvidence {
    /// `None` if the process's pages were never counted.
    pub accounting: Option<Accounting>,
    pub allocator: Option<Allocator>,
    pub live_heap: Estimate,
    pub live_blocks: u64,
    /// The live heap at the end of each tick in which it changed.
    pub heap_levels: Vec<Level>,
    pub peak_heap: Estimate,
    pub peak_rows: Vec<Row>,
    /// The heap probes were removed while the process ran on.
    pub heap_trace_ended_early: bool,
    /// The readings of anonymous resident memory.
    pub anonymous: Vec<Level>,
}

impl ResidentEvidence {
    pub(super) fn gather(source: &Source) -> Self {
        let Source { model, process, accounting, .. } = *source;
        let live = View::Live.total(model, process, None);
        let peak_rows: Vec<_> = View::Peak.rows(model, process, None).collect();
        let anonymous =
            process.memory.iter().map(|it| Level { time: it.time, bytes: it.anonymous });
        Self {
            accounting,
            allocator: process.allocators().last(),
            live_heap: Estimate::of(live, process.mean),
            live_blocks: live.blocks,
            heap_levels: process.heap.levels().map(|(time, bytes)| Level { time, bytes }).collect(),
            peak_heap: Estimate::of(total(&peak_rows), process.mean),
            peak_rows,
            heap_trace_ended_early: process.has_heap_gap(),
            anonymous: anonymous.collect(),
        }
    }

    /// The largest live heap from `since` to `until`, including the level that held at `since`.
    pub fn max_live_heap(&self, since: Nanos, until: Nanos) -> u64 {
        let levels = self.heap_levels.iter().take_while(|level| level.time <= until);
        levels.fold(
            0,
            |max, level| if level.time < since { level.bytes } else { max.max(level.bytes) },
        )
    }
}
