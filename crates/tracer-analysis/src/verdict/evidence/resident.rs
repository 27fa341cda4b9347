//! Resident memory beside the live heap, and the shared memory of the process's cgroup.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId},
    model::{Model, Process},
    recording::{Allocator, CgroupMemory, Reading},
};

use super::{Estimate, Level, Source};
use crate::{
    accounting::{Accounting, cgroup_readings},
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

/// The growth of the cgroup's tmpfs files and shared memory, less what the process has resident.
#[derive(Clone, Copy, Default)]
pub struct CgroupEvidence {
    pub growth: u64,
    /// The growth in the second half of the readings, and the time that it took.
    pub late_growth: u64,
    pub late_span: Nanos,
    /// The bytes that the process wrote to files, pipes and sockets meanwhile.
    pub written: u64,
    /// Every process in the cgroup is traced, and this one for the longest.
    pub represents_cgroup: bool,
}

impl CgroupEvidence {
    /// `None` if that memory did not grow, or if it fell in the second half.
    pub(super) fn gather(source: &Source, longest_traced: &LongestTraced) -> Option<Self> {
        let readings = cgroup_readings(source.process);
        let (&(first, first_group), &(last, group)) = (readings.first()?, readings.last()?);
        let halfway = first.time.saturating_add(last.time.saturating_sub(first.time) / 2);
        let &(middle, middle_group) = readings.iter().rfind(|(it, _)| it.time <= halfway)?;
        let outside =
            |reading: &Reading, group: CgroupMemory| group.shared.saturating_sub(reading.shared);
        let end = outside(last, group);
        Some(Self {
            growth: end.checked_sub(outside(first, first_group)).filter(|&growth| growth > 0)?,
            late_growth: end.checked_sub(outside(middle, middle_group))?,
            late_span: last.time.saturating_sub(middle.time),
            written: last.written.saturating_sub(first.written),
            represents_cgroup: group.alone
                && longest_traced.get(source.model, group) == Some(source.process.id),
        })
    }
}

/// The process that was traced for longest in each cgroup. It is computed on first use and shared
/// between the assessments of a model, which would otherwise each scan every process.
#[derive(Default)]
pub struct LongestTraced {
    by_cgroup: OnceCell<FxHashMap<u64, ProcessId>>,
}

impl LongestTraced {
    fn get(&self, model: &Model, group: CgroupMemory) -> Option<ProcessId> {
        let by_cgroup = self.by_cgroup.get_or_init(|| {
            let mut processes: Vec<_> = model.processes().collect();
            processes.sort_by_key(|process| (model.life(process), process.id));
            let entry = |process: &Process| Some((process.readings.last()?.group?.id, process.id));
            // Later entries replace earlier ones.
            processes.into_iter().filter_map(entry).collect()
        });
        by_cgroup.get(&group.id).copied()
    }
}
