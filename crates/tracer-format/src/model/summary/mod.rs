//! Summarizes a model in a bounded number of records, with which a rolling recording begins.
//!
//! The totals of each kept process and the live amount of each stack are preserved. The summary
//! drops old processes, fine time resolution, the identity of most exited threads, and the stacks
//! of the smallest sites that have nothing live.

mod history;
mod threads;

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Interner, LayerTotals, Model, Owner, Process, interner::StackCopier};
use crate::{
    amount::Amount,
    ids::{StackId, ThreadId},
    recording::{
        self, Fate, Layer, LayerSummary, Record, Samples, SiteSummary, ThreadPair, Weight,
    },
};

/// How many ended processes are kept of each kind: killed by the OOM killer, killed by another
/// signal, and exited.
const MAX_ENDED: usize = 10;
/// How many sites with nothing live, and how many sites of each perf event, keep their stack. The
/// limit is shared by all processes.
const MAX_INACTIVE_SITES: usize = 10_000;
const MAX_ENTRIES_PER_RECORD: usize = 1 << 14;
pub const OTHER_STACKS: &str = "[other stacks]";

/// What decides whether a site keeps its stack.
struct SiteSize {
    allocated_bytes: u64,
    all_freed: bool,
}

pub struct Summary {
    pub records: Vec<Record>,
    /// The interner that holds the stacks in `records`.
    pub interner: Interner,
    /// Maps each merged thread to the thread that represents it.
    pub merged: FxHashMap<ThreadId, ThreadId>,
}

struct Writer<'a> {
    model: &'a Model,
    stacks: StackCopier<'a>,
    merged: FxHashMap<ThreadId, ThreadId>,
    records: Vec<Record>,
}

impl Summary {
    /// Summarizes `model` without merging any `running` thread. The `held` stacks are kept, and are
    /// updated to their new ids.
    pub fn of(model: &Model, running: &FxHashSet<ThreadId>, held: &mut [StackId]) -> Self {
        let kept = kept_processes(model);
        let (merged, records) = Default::default();
        let mut writer = Writer { model, stacks: StackCopier::new(&model.stacks), merged, records };
        held.iter_mut().for_each(|stack| *stack = writer.stacks.copy(*stack));
        writer.records.extend(model.sources.iter().cloned().map(Record::from));
        writer
            .records
            .extend(model.pools.iter().map(|name| recording::Pool { name: name.clone() }.into()));
        writer.records.extend(model.scope.clone().map(|wanted| recording::Scope { wanted }.into()));
        for &process in &kept {
            writer.write_process(process);
            threads::write(model, process, running, &mut writer.merged, &mut writer.records);
        }
        writer.write_layers(&kept);
        writer.write_profiles(&kept);
        let listed = kept.iter().filter(|it| model.is_listed(it)).count();
        let omitted_processes = (model.processes().count() - listed) as u64;
        let omitted_processes = omitted_processes
            .saturating_add(model.summary_end.as_ref().map_or(0, |it| it.omitted_processes));
        writer.records.extend([
            model.losses.into(),
            recording::SampleLosses { samples: model.lost_samples }.into(),
            recording::Missed { processes: model.missed() }.into(),
            recording::SummaryEnd {
                time: model.now,
                last_loss: model.last_loss,
                omitted_processes,
            }
            .into(),
        ]);
        let mut interner = writer.stacks.to;
        let mut records: Vec<_> =
            model.stacks.used_placements().cloned().map(Record::from).collect();
        records.append(&mut interner.take_records());
        records.append(&mut writer.records);
        Self { records, interner, merged: writer.merged }
    }
}

fn kept_processes(model: &Model) -> Vec<&Process> {
    let mut ended: Vec<_> = model.processes().filter(|it| it.ended.is_some()).collect();
    ended.sort_by_key(|it| Reverse(it.ended));
    let mut kept = [0; 3];
    ended.retain(|it| {
        let killed = matches!(it.fate, Some(Fate::Killed(_)));
        let of_its_kind = &mut kept[usize::from(killed) + usize::from(it.out_of_memory)];
        *of_its_kind += 1;
        *of_its_kind <= MAX_ENDED
    });
    model.processes.values().filter(|it| it.ended.is_none()).chain(ended).collect()
}

/// The value that a figure must exceed to be among the [`MAX_INACTIVE_SITES`] largest, if there are
/// more figures than that.
fn threshold(mut figures: Vec<u64>) -> Option<u64> {
    (figures.len() > MAX_INACTIVE_SITES)
        .then(|| *figures.select_nth_unstable_by_key(MAX_INACTIVE_SITES, |&it| Reverse(it)).1)
}

impl Writer<'_> {
    fn write_process(&mut self, process: &Process) {
        let &Process { id, pid, origin, started: time, .. } = process;
        let records = &mut self.records;
        records
            .push(recording::Process { id, time, pid, name: process.name.clone(), origin }.into());
        records.extend(process.container.clone().map(Record::from));
        records.extend(
            process
                .probed
                .iter()
                .map(|&allocator| recording::Probed { process: id, allocator }.into()),
        );
        records.extend(process.engine.clone().map(Record::from));
        records.extend(process.runtime.clone().map(Record::from));
        records.push(recording::Halted { process: id, time: process.longest_stop }.into());
        records.extend(process.caveats.iter().cloned().map(Record::from));
        records.push(recording::Mean { process: id, bytes: process.mean }.into());
        records.push(recording::Overhead { process: id, cost: process.overhead }.into());
        records.extend(
            process.pools.iter().map(|&pool| recording::PoolProbed { process: id, pool }.into()),
        );
        let span = history::span_of_readings(self.model, process);
        records.extend(history::downsample(span, &process.memory, |it| it.time).map(Record::from));
        records
            .extend(history::downsample(span, &process.censuses, |it| it.time).map(Record::from));
        records
            .extend(history::downsample(span, &process.readings, |it| it.time).map(Record::from));
        for series in process.gauges.values() {
            records.extend(history::downsample(span, series, |it| it.time).map(Record::from));
        }
        records
            .extend(process.heap_ended.map(|time| recording::HeapEnd { process: id, time }.into()));
        records
            .extend(process.out_of_memory.then(|| recording::OutOfMemory { process: id }.into()));
        let end = process.ended.zip(process.fate);
        records.extend(end.map(|(time, fate)| recording::ProcessEnd { id, time, fate }.into()));
    }

    fn thread(&self, thread: ThreadId) -> ThreadId {
        *self.merged.get(&thread).unwrap_or(&thread)
    }

    fn stack(&mut self, stack: StackId, kept: bool) -> StackId {
        if kept { self.stacks.copy(stack) } else { self.stacks.to.marker(OTHER_STACKS) }
    }

    fn write_layers(&mut self, processes: &[&Process]) {
        let mut layers = Vec::new();
        for &process in processes {
            for (layer, totals) in process.all_layers() {
                layers.push((process, layer, self.site_sizes(totals)));
            }
        }
        let sizes = || layers.iter().flat_map(|(_, _, sizes)| sizes.values());
        let freed = sizes().filter(|size| size.all_freed);
        let cutoff = threshold(freed.map(|size| size.allocated_bytes).collect());
        let live_sites = sizes().filter(|size| !size.all_freed).count();
        for (process, layer, sizes) in layers {
            let renamed = sizes.into_iter().map(|((thread, stack), size)| {
                let keeps_stack = !size.all_freed || Some(size.allocated_bytes) > cutoff;
                ((thread, stack), (thread, self.stack(stack, keeps_stack)))
            });
            let renamed: FxHashMap<_, _> = renamed.collect();
            self.write_layer(process, layer, &renamed, live_sites);
        }
    }

    /// The size of each site once threads are merged.
    fn site_sizes(&self, layer_totals: &LayerTotals) -> BTreeMap<Owner, SiteSize> {
        let mut sizes = BTreeMap::new();
        for (&(thread, stack), site) in &layer_totals.sites {
            let empty = SiteSize { allocated_bytes: 0, all_freed: true };
            let size = sizes.entry((self.thread(thread), stack)).or_insert(empty);
            size.allocated_bytes = size.allocated_bytes.saturating_add(site.allocated.bytes);
            size.all_freed &= site.live().is_empty();
        }
        sizes
    }

    fn write_layer(
        &mut self,
        process: &Process,
        layer: Layer,
        renamed: &FxHashMap<Owner, Owner>,
        live_sites: usize,
    ) {
        let layer_totals = process.layer_totals(layer);
        let owner = |(thread, stack): Owner| renamed[&(self.thread(thread), stack)];
        let mut sites = BTreeMap::new();
        for (&old, site) in &layer_totals.sites {
            let figures = [
                site.allocated,
                site.freed,
                site.temporary,
                site.cross_thread,
                site.handed_off,
                layer_totals.at_peak(site),
            ];
            let sums: &mut [Amount; 6] = sites.entry(owner(old)).or_default();
            sums.iter_mut().zip(figures).for_each(|(sum, figure)| *sum += figure);
        }
        let sites = sites.into_iter().map(|((thread, stack), sums)| {
            let [allocated, freed, temporary, cross_thread, handed_off, at_peak] = sums;
            SiteSummary {
                thread,
                stack,
                allocated,
                freed,
                temporary,
                cross_thread,
                handed_off,
                at_peak,
            }
        });
        let mut pairs: BTreeMap<_, Amount> = BTreeMap::new();
        for (&(from, to), &amount) in &layer_totals.cross_thread {
            *pairs.entry((self.thread(from), self.thread(to))).or_default() += amount;
        }
        let pairs = pairs.into_iter().map(|((from, to), amount)| ThreadPair { from, to, amount });
        let steps = history::coarsen(self.model, process, &layer_totals.history, live_sites, owner);
        let (mut sites, mut pairs, mut steps, mut samples) =
            (sites, pairs, steps.into_iter(), layer_totals.samples);
        loop {
            let part = LayerSummary {
                process: process.id,
                layer,
                samples: std::mem::take(&mut samples),
                sites: sites.by_ref().take(MAX_ENTRIES_PER_RECORD).collect(),
                pairs: pairs.by_ref().take(MAX_ENTRIES_PER_RECORD).collect(),
                steps: steps.by_ref().take(MAX_ENTRIES_PER_RECORD).collect(),
            };
            let last = part.sites.len().max(part.pairs.len()).max(part.steps.len())
                < MAX_ENTRIES_PER_RECORD;
            self.records.push(part.into());
            if last {
                return;
            }
        }
    }

    fn write_profiles(&mut self, processes: &[&Process]) {
        let mut merged: BTreeMap<_, u64> = BTreeMap::new();
        for process in processes {
            for (&(source, thread, stack), &value) in &process.profile {
                let sum =
                    merged.entry((process.id, source, self.thread(thread), stack)).or_default();
                *sum = sum.saturating_add(value);
            }
            for ((source, field), values) in &process.fields {
                let values = values
                    .iter()
                    .map(|(value, &hits)| recording::FieldValue { value: value.clone(), hits });
                let (process, source, field) = (process.id, *source, field.clone());
                self.records.push(
                    recording::Fields { process, source, field, values: values.collect() }.into(),
                );
            }
        }
        // Each source has its own unit.
        let of_source = |source| {
            merged.iter().filter_map(move |(&(_, of, ..), &value)| (of == source).then_some(value))
        };
        let cutoffs: Vec<_> = (0..self.model.sources.len() as u32)
            .map(|it| threshold(of_source(it).collect()))
            .collect();
        let mut samples: BTreeMap<_, Vec<Weight>> = BTreeMap::new();
        for ((process, source, thread, stack), value) in merged {
            let stack =
                self.stack(stack, Some(value) > cutoffs.get(source as usize).copied().flatten());
            samples.entry((process, source)).or_default().push(Weight { thread, stack, value });
        }
        for ((process, source), weights) in samples {
            self.records.push(Samples { process, time: 0, source, weights }.into());
        }
    }
}
