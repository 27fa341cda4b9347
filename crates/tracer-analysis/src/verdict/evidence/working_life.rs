//! A layer of a process that has ended, as it was before the process tidied up.

use std::collections::BTreeMap;

use tracer_format::{
    ids::StackId,
    recording::{Fate, Layer},
};

use super::{History, Source};
use crate::{growth_rate::traced_duration, view::Row};

/// It lasts until the layer falls from its highest level in the last quarter of the process's life.
pub struct WorkingLife<'a> {
    pub history: History<'a>,
    /// What was live then, without the excluded blocks.
    pub rows: Vec<Row>,
    /// The bytes that the owners of `rows` have allocated in all, by stack.
    pub allocated: BTreeMap<StackId, u64>,
    /// How far the process's anonymous memory rose above its highest level of the first half.
    pub resident_rise: u64,
}

impl<'a> WorkingLife<'a> {
    /// `None` if the process is running, or the layer has ended at that level.
    pub(super) fn gather(source: &Source<'a, '_>, layer: Layer) -> Option<Self> {
        let Source { model, process, exclusions, .. } = *source;
        matches!(process.fate, Some(Fate::Exited(_) | Fate::Killed(_))).then_some(())?;
        let totals = process.layer_totals(layer);
        let late = process.started.saturating_add(traced_duration(model, process, layer) / 4 * 3);
        let ends = totals.levels().skip(1).map(|(time, _)| time.saturating_sub(1));
        let (end, _) = (ends.zip(totals.levels().map(|(_, bytes)| bytes)))
            .filter(|&(end, bytes)| end >= late && bytes > totals.live_bytes)
            .max_by_key(|&(_, bytes)| bytes)?;
        let mut live = BTreeMap::<_, i64>::new();
        for step in totals.history.iter().take_while(|step| step.time <= end) {
            let sum = live.entry(step.owner).or_default();
            *sum = sum.saturating_add(step.bytes);
        }
        let rows = live.into_iter().filter(|&(_, bytes)| bytes > 0).filter_map(|(owner, bytes)| {
            let amount = totals.sites.get(&owner)?.allocated.part(bytes as u64);
            Some(Row { thread: owner.0, stack: owner.1, amount, layer })
        });
        let rows = Vec::from_iter(rows.filter(|row| !exclusions.covers(row)));
        let mut allocated = BTreeMap::<_, u64>::new();
        for row in &rows {
            let sum = allocated.entry(row.stack).or_default();
            *sum = sum.saturating_add(totals.sites[&(row.thread, row.stack)].allocated.bytes);
        }
        let highest_until = |time| {
            let readings = process.memory.iter().take_while(|it| it.time <= time);
            readings.map(|it| it.anonymous).max().unwrap_or(0)
        };
        let resident_rise =
            highest_until(end).saturating_sub(highest_until(process.started.midpoint(end)));
        Some(Self { history: History::until(process, layer, end), rows, allocated, resident_rise })
    }
}
