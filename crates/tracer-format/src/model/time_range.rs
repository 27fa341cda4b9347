//! Restricts a recording to a time range while it is read (`--since` and `--until`).
//!
//! A recording does not say which block was freed. After the start of the range, a free is
//! therefore attributed to the newest blocks of its thread and stack, and to earlier blocks only
//! when no newer block is left. The live amount is thus a lower bound. A free by another thread counts
//! as such however old its block is.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Model, Owner};
use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, ThreadId},
    recording::{Calls, Change, Layer, LayerTick, Origin, Peak, Record, Tick},
};

#[derive(Default)]
pub struct TimeRange {
    since: Nanos,
    until: Option<Nanos>,
    /// The latest time in any record so far.
    now: Nanos,
    /// The processes that have a tick after the range, and so did not end within the range.
    outlasting: FxHashSet<ProcessId>,
    /// What each thread had allocated when the range began.
    counted_before: FxHashMap<ThreadId, Amount>,
    peak_bytes: FxHashMap<(ProcessId, Layer), u64>,
    /// What the threads that exited within the range have gained and lost after it.
    later: FxHashMap<(ProcessId, Layer, Owner), (Amount, Amount)>,
}

/// Returns `None` for a record without a timestamp.
fn time_of(record: &Record) -> Option<Nanos> {
    Some(match record {
        Record::End(it) => it.time,
        Record::Process(it) => it.time,
        Record::ProcessEnd(it) => it.time,
        Record::Thread(it) => it.time,
        Record::ThreadExit(it) => it.time,
        Record::Tick(tick) | Record::LayerTick(LayerTick { tick, .. }) => tick.time,
        Record::Memory(it) => it.time,
        Record::Caveat(it) => it.time,
        Record::HeapEnd(it) => it.time,
        Record::Samples(it) => it.time,
        Record::Census(it) => it.time,
        Record::Reading(it) => it.time,
        Record::Gauge(it) => it.time,
        Record::Ages(it) => it.time,
        Record::Inspection(it) => it.time,
        _ => return None,
    })
}

impl TimeRange {
    pub fn new(since: Nanos, until: Option<Nanos>) -> Self {
        Self { since, until, ..Self::default() }
    }

    pub(super) fn apply(&mut self, record: Record, model: &mut Model) -> Result<()> {
        if self.since == 0 && self.until.is_none() {
            return model.apply(record);
        }
        let time = time_of(&record);
        self.now = self.now.max(time.unwrap_or(0));
        let at = time.unwrap_or(self.now);
        let (early, late) =
            (at <= self.since && self.since > 0, self.until.is_some_and(|until| at > until));
        match record {
            Record::Module(_)
            | Record::Placement(_)
            | Record::Frame(_)
            | Record::LateFrame(_)
            | Record::Stacks(_)
            | Record::SummaryEnd(_) => model.apply(record),
            Record::Tick(tick) if late => self.late_tick(Layer::Heap, tick, model),
            Record::LayerTick(it) if late => self.late_tick(it.layer, it.tick, model),
            Record::ProcessEnd(end) if self.outlasting.contains(&end.id) => Ok(()),
            // These records can be written a tick after the fact that they describe.
            Record::Probed(_)
            | Record::Engine(_)
            | Record::Runtime(_)
            | Record::PoolProbed(_)
            | Record::Container(_)
                if !model.refers_to_omitted(&record) =>
            {
                model.apply(record)
            }
            _ if late || model.refers_to_omitted(&record) => Ok(()),
            _ if self.since == 0 => model.apply(record),
            Record::Calls(calls) if early => {
                self.counted_before.insert(calls.thread, Amount::exact(calls.calls, calls.bytes));
                model.apply(Calls { calls: 0, bytes: 0, ..calls }.into())
            }
            Record::Calls(it) => {
                let before = self.counted_before.get(&it.thread).copied().unwrap_or_default();
                let (calls, bytes) =
                    (it.calls.saturating_sub(before.blocks), it.bytes.saturating_sub(before.bytes));
                model.apply(Calls { calls, bytes, ..it }.into())
            }
            Record::LayerSummary(_) | Record::Ages(_) | Record::Inspection(_) => Ok(()),
            Record::Tick(_) | Record::LayerTick(_) | Record::Samples(_) | Record::Fields(_)
                if early =>
            {
                Ok(())
            }
            Record::Losses(_) | Record::SampleLosses(_) if early => Ok(()),
            Record::Tick(tick) => self.tick(Layer::Heap, tick, model),
            Record::LayerTick(it) => self.tick(it.layer, it.tick, model),
            _ => model.apply(record),
        }
    }

    fn tick(&mut self, layer: Layer, mut tick: Tick, model: &mut Model) -> Result<()> {
        let layer_totals = model.process_at(tick.process, 0)?.layer_totals(layer);
        let mut live = layer_totals.live_bytes;
        for Change { thread, stack, allocated, freed: gone, temporary, withdrawn } in
            &mut tick.changes
        {
            let before = layer_totals
                .sites
                .get(&(*thread, *stack))
                .map(|site| site.live())
                .unwrap_or_default();
            // Thinning withdraws and re-adds blocks from before the range too, so only the net
            // change counts.
            (*allocated, *withdrawn) =
                (*allocated - *withdrawn, (*withdrawn - *allocated).at_most(before));
            *gone = gone.at_most(before + *allocated - *withdrawn);
            *temporary = temporary.at_most(*gone);
            live = live.saturating_add(allocated.bytes).saturating_sub((*gone + *withdrawn).bytes);
        }
        let peak_bytes = self.peak_bytes.entry((tick.process, layer)).or_default();
        tick.peak = (live > *peak_bytes).then(|| Peak { time: tick.time, since: Vec::new() });
        *peak_bytes = live.max(*peak_bytes);
        model.tick(layer, tick)
    }

    /// Blocks that are freed after the range were handed off, and have not outlived their thread.
    fn late_tick(&mut self, layer: Layer, tick: Tick, model: &Model) -> Result<()> {
        self.outlasting.insert(tick.process);
        let has_exited = |it: &Change| model.threads.get(&it.thread).is_some_and(|it| it.exited());
        for change in tick.changes.into_iter().filter(has_exited) {
            let sums =
                self.later.entry((tick.process, layer, (change.thread, change.stack))).or_default();
            *sums = (sums.0 + change.allocated, sums.1 + change.freed + change.withdrawn);
        }
        Ok(())
    }

    pub(super) fn finish(self, model: &mut Model) {
        for ((process, layer, owner), (gained, lost)) in self.later {
            let sites = model
                .processes
                .get_mut(&process)
                .filter(|it| !it.layer_totals(layer).sites.is_empty());
            if let Some(site) =
                sites.and_then(|it| it.layer_totals_mut(layer).sites.get_mut(&owner))
            {
                site.freed_later = lost - gained;
            }
        }
        if let Some(until) = self.until.filter(|&until| until < self.now) {
            (model.now, model.complete, model.ends_at_until) = (until, true, true);
        }
        let since = self.since;
        model.since = since;
        for process in model.processes.values_mut().filter(|it| it.started < since) {
            let life = process.ended.unwrap_or(model.now).saturating_sub(process.started).max(1);
            let part = life.saturating_sub(since - process.started) as f64 / life as f64;
            process.overhead = (process.overhead as f64 * part) as Nanos;
            (process.started, process.origin) = (since, Origin::Attached);
            trim(&mut process.memory, |it| it.time <= since);
            trim(&mut process.censuses, |it| it.time <= since);
            trim(&mut process.readings, |it| it.time <= since);
            process.gauges.values_mut().for_each(|series| trim(series, |it| it.time <= since));
        }
        model.threads.values_mut().for_each(|thread| thread.started = thread.started.max(since));
    }
}

/// Drops the readings from before the range, except the last, which serves as the baseline.
fn trim<T>(readings: &mut Vec<T>, is_early: impl Fn(&T) -> bool) {
    let early = readings.iter().take_while(|it| is_early(it)).count();
    readings.drain(..early.saturating_sub(1));
}
