//! What only the kernel's figures show: copied and lazily freed pages, and the cgroup's other memory.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId},
    model::{Model, Process},
    recording::{CgroupMemory, GaugeKind, Origin, Reading},
};

use super::Source;
use crate::accounting::cgroup_readings;

/// The process's anonymous resident bytes at a time.
pub(super) fn anonymous_at(process: &Process, time: Nanos) -> u64 {
    let until = process.memory.partition_point(|it| it.time <= time);
    process.memory.get(until.saturating_sub(1)).map_or(0, |it| it.anonymous)
}

/// How much a gauge rose from its first value to its last.
pub(super) fn rise(process: &Process, kind: GaugeKind) -> Option<i64> {
    let [first, .., last] = process.gauge(kind) else { return None };
    Some(last.value.wrapping_sub(first.value) as i64)
}

#[derive(Default)]
pub struct PageEvidence {
    /// Since the process last came to share more pages, how many of them it copied between each two
    /// readings. A page that is no longer shared counts only as far as the process had faults, since
    /// the other process may have copied or dropped it.
    pub copied: Vec<u64>,
    /// What it shared before those readings.
    pub inherited: u64,
    /// How much its `MADV_FREE` pages grew, and how much all of its anonymous pages grew meanwhile.
    pub lazy_free_growth: u64,
    pub anonymous_growth: u64,
    pub lazy_free: u64,
}

impl PageEvidence {
    pub(super) fn gather(&Source { process, .. }: &Source) -> Self {
        let readings = process.gauge(GaugeKind::InheritedBytes).iter();
        let readings: Vec<_> = readings.zip(process.gauge(GaugeKind::FaultedBytes)).collect();
        let falling = readings.chunk_by(|(one, _), (next, _)| next.value <= one.value).last();
        let falling = falling.unwrap_or_default();
        let copied = falling.windows(2).map(|pair| {
            let [(before, faults_before), (after, faults)] = [pair[0], pair[1]];
            let [from, to] = [before, after].map(|it| anonymous_at(process, it.time));
            let unshared = (before.value - after.value).saturating_sub(from.saturating_sub(to));
            unshared.min(faults.value.saturating_sub(faults_before.value))
        });
        let mut evidence = Self {
            copied: copied.collect(),
            inherited: falling.first().map_or(0, |(inherited, _)| inherited.value),
            ..Self::default()
        };
        let lazy = process.gauge(GaugeKind::LazyFreeBytes);
        if let Some((first, last)) = lazy.first().zip(lazy.last()) {
            let (lazy_before, before) = match process.origin {
                Origin::Executed => (0, 0),
                _ => (first.value, anonymous_at(process, first.time)),
            };
            evidence.lazy_free = last.value;
            evidence.lazy_free_growth = last.value.saturating_sub(lazy_before);
            evidence.anonymous_growth = anonymous_at(process, last.time).saturating_sub(before);
        }
        evidence
    }
}

/// How much a figure of the cgroup grew: in all, and in the second half of the readings.
#[derive(Clone, Copy, Default)]
pub struct CgroupGrowth {
    pub all: u64,
    pub late: u64,
}

#[derive(Clone, Copy, Default)]
pub struct CgroupEvidence {
    /// Its tmpfs files and shared memory, less what the process has resident.
    pub shared: CgroupGrowth,
    pub kernel: CgroupGrowth,
    pub page_cache: CgroupGrowth,
    /// The length of the second half.
    pub late_span: Nanos,
    /// The bytes that the process wrote to files, pipes and sockets meanwhile.
    pub written: u64,
    /// The growth of the cgroup's TCP and UDP buffers, and of the machine's number of negative dentries.
    pub socket_growth: u64,
    pub new_negative_dentries: u64,
    /// Every process in the cgroup is traced, and this one for the longest.
    pub represents_cgroup: bool,
}

impl CgroupEvidence {
    pub(super) fn gather(source: &Source, longest_traced: &LongestTraced) -> Option<Self> {
        let (process, readings) = (source.process, cgroup_readings(source.process));
        let (&first, &last) = (readings.first()?, readings.last()?);
        let ((start, _), (end, group)) = (first, last);
        let halfway = start.time.midpoint(end.time);
        let &middle = readings.iter().rfind(|(it, _)| it.time <= halfway)?;
        let growth = |figure: fn((&Reading, CgroupMemory)) -> u64| CgroupGrowth {
            all: figure(last).saturating_sub(figure(first)),
            late: figure(last).saturating_sub(figure(middle)),
        };
        let gain = |kind| rise(process, kind).unwrap_or(0).max(0) as u64;
        Some(Self {
            shared: growth(|(reading, group)| group.shared.saturating_sub(reading.shared)),
            kernel: growth(|(_, group)| group.kernel),
            page_cache: growth(|(_, group)| group.file.saturating_add(group.shared)),
            late_span: end.time.saturating_sub(middle.0.time),
            written: end.written.saturating_sub(start.written),
            socket_growth: gain(GaugeKind::SocketBytes),
            new_negative_dentries: gain(GaugeKind::NegativeDentries),
            represents_cgroup: group.alone
                && longest_traced.get(source.model, group) == Some(process.id),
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
