//! A model as records of a bounded number, for a rolling recording to begin with.
//!
//! Every total of a process that is kept stays as it is, and so does what each stack has live. Given
//! up are old processes, the fine course of time, which of many exited threads did what, and the
//! stacks of the smallest figures that are over.

mod history;
mod threads;

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Interner, LayerTotals, Model, Process, interner::Copier};
use crate::{
    amount::Amount,
    ids::{StackId, ThreadId},
    recording::{self, Carried, CarriedCell, Fate, Layer, Record, Samples, Weight},
};

/// Of the processes that the OOM killer ended, that other signals did, and that exited.
const MAX_ENDED: usize = 10;
/// Over all processes: the cells with nothing live, and the cells of events, that keep their stack.
const MAX_SPENT: usize = 10_000;
const MAX_IN_A_RECORD: usize = 1 << 14;
const OTHER_STACKS: &str = "[other stacks]";

type Owner = (ThreadId, StackId);

pub struct Summary {
    pub records: Vec<Record>,
    /// Knows the stacks in `records`.
    pub interner: Interner,
    /// For each thread that is left out, the one that stands for it.
    pub merged: FxHashMap<ThreadId, ThreadId>,
}

struct Writer<'a> {
    model: &'a Model,
    stacks: Copier<'a>,
    merged: FxHashMap<ThreadId, ThreadId>,
    records: Vec<Record>,
}

impl Summary {
    /// No thread that is `running` is merged. The `held` stacks are kept, and given their new ids.
    pub fn of(model: &Model, running: &FxHashSet<ThreadId>, held: &mut [StackId]) -> Self {
        let kept = kept(model);
        let (merged, records) = Default::default();
        let mut writer = Writer { model, stacks: Copier::new(&model.stacks), merged, records };
        held.iter_mut().for_each(|stack| *stack = writer.stacks.copy(*stack));
        writer.records.extend(model.sources.iter().cloned().map(Record::from));
        writer
            .records
            .extend(model.pools.iter().map(|name| recording::Pool { name: name.clone() }.into()));
        writer.records.extend(model.scope.clone().map(|wanted| recording::Scope { wanted }.into()));
        for &process in &kept {
            writer.describe(process);
            threads::write(model, process, running, &mut writer.merged, &mut writer.records);
        }
        writer.all_layers(&kept);
        writer.profiles(&kept);
        let listed = kept.iter().filter(|it| model.is_listed(it)).count();
        let forgotten = (model.processes().count() - listed) as u64;
        let forgotten =
            forgotten.saturating_add(model.rolled.as_ref().map_or(0, |it| it.forgotten));
        writer.records.extend([
            model.losses.into(),
            recording::SampleLosses { samples: model.lost_samples }.into(),
            recording::Missed { processes: model.missed() }.into(),
            recording::Rolled { time: model.now, last_loss: model.last_loss, forgotten }.into(),
        ]);
        let mut interner = writer.stacks.to;
        let mut records: Vec<_> =
            model.stacks.used_placements().cloned().map(Record::from).collect();
        records.append(&mut interner.take_records());
        records.append(&mut writer.records);
        Self { records, interner, merged: writer.merged }
    }
}

fn kept(model: &Model) -> Vec<&Process> {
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

/// The least that a figure must exceed to be among the [`MAX_SPENT`] largest.
fn threshold(mut figures: Vec<u64>) -> Option<u64> {
    (figures.len() > MAX_SPENT)
        .then(|| *figures.select_nth_unstable_by_key(MAX_SPENT, |&it| Reverse(it)).1)
}

impl Writer<'_> {
    fn describe(&mut self, process: &Process) {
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
        records.push(recording::Halted { process: id, time: process.halted }.into());
        records.extend(process.caveats.iter().cloned().map(Record::from));
        records.push(recording::Mean { process: id, bytes: process.mean }.into());
        records.push(recording::Overhead { process: id, cost: process.overhead }.into());
        records.extend(
            process.pools.iter().map(|&pool| recording::PoolProbed { process: id, pool }.into()),
        );
        let span = history::span_of_readings(self.model, process);
        records.extend(history::thin(span, &process.memory, |it| it.time).map(Record::from));
        records.extend(history::thin(span, &process.censuses, |it| it.time).map(Record::from));
        records.extend(history::thin(span, &process.readings, |it| it.time).map(Record::from));
        records
            .extend(process.heap_cut.map(|time| recording::HeapEnd { process: id, time }.into()));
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

    fn all_layers(&mut self, processes: &[&Process]) {
        let all_layers = processes.iter().flat_map(|&it| {
            it.all_layers().map(move |(layer, layer_totals)| (it, layer, layer_totals))
        });
        let all_layers: Vec<_> = all_layers.map(|it| (it, self.by_merged_thread(it.2))).collect();
        let totals = || all_layers.iter().flat_map(|it| it.1.values());
        let least = threshold(totals().filter(|it| it.1).map(|it| it.0).collect());
        let cells = totals().filter(|it| !it.1).count();
        for ((process, layer, _), totals) in all_layers {
            let renamed = totals.into_iter().map(|(owner, (bytes, spent))| {
                (owner, (owner.0, self.stack(owner.1, !spent || Some(bytes) > least)))
            });
            let renamed: FxHashMap<_, _> = renamed.collect();
            self.layer_totals(process, layer, &renamed, cells);
        }
    }

    /// The bytes that each allocated, and whether all of them have been freed.
    fn by_merged_thread(&self, layer_totals: &LayerTotals) -> BTreeMap<Owner, (u64, bool)> {
        let mut totals = BTreeMap::new();
        for (&(thread, stack), cell) in &layer_totals.cells {
            let (bytes, spent) = totals.entry((self.thread(thread), stack)).or_insert((0u64, true));
            (*bytes, *spent) =
                (bytes.saturating_add(cell.allocated.bytes), *spent && cell.live().is_empty());
        }
        totals
    }

    fn layer_totals(
        &mut self,
        process: &Process,
        layer: Layer,
        renamed: &FxHashMap<Owner, Owner>,
        all_cells: usize,
    ) {
        let layer_totals = process.layer_totals(layer);
        let owner = |(thread, stack): Owner| renamed[&(self.thread(thread), stack)];
        let mut cells = BTreeMap::new();
        for (&old, cell) in &layer_totals.cells {
            let figures = [
                cell.allocated,
                cell.freed,
                cell.temporary,
                cell.cross_thread,
                cell.handed_off,
                layer_totals.at_peak(cell),
            ];
            let sums: &mut [Amount; 6] = cells.entry(owner(old)).or_default();
            sums.iter_mut().zip(figures).for_each(|(sum, figure)| *sum += figure);
        }
        let cells = cells.into_iter().map(|((thread, stack), sums)| {
            let [allocated, freed, temporary, cross_thread, handed_off, at_peak] = sums;
            CarriedCell {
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
        let pairs = pairs.into_iter().map(|((from, to), amount)| (from, to, amount));
        let steps = history::coarsen(self.model, process, &layer_totals.history, all_cells, owner);
        let (mut cells, mut pairs, mut steps, mut samples) =
            (cells, pairs, steps.into_iter(), layer_totals.samples);
        loop {
            let part = Carried {
                process: process.id,
                layer,
                samples: std::mem::take(&mut samples),
                cells: cells.by_ref().take(MAX_IN_A_RECORD).collect(),
                pairs: pairs.by_ref().take(MAX_IN_A_RECORD).collect(),
                steps: steps.by_ref().take(MAX_IN_A_RECORD).collect(),
            };
            let last =
                part.cells.len().max(part.pairs.len()).max(part.steps.len()) < MAX_IN_A_RECORD;
            self.records.push(part.into());
            if last {
                return;
            }
        }
    }

    fn profiles(&mut self, processes: &[&Process]) {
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
        let of_source = |source| merged.iter().filter(move |it| it.0.1 == source).map(|it| *it.1);
        let least: Vec<_> = (0..self.model.sources.len() as u32)
            .map(|it| threshold(of_source(it).collect()))
            .collect();
        let mut samples: BTreeMap<_, Vec<Weight>> = BTreeMap::new();
        for ((process, source, thread, stack), value) in merged {
            let stack =
                self.stack(stack, Some(value) > least.get(source as usize).copied().flatten());
            samples.entry((process, source)).or_default().push(Weight { thread, stack, value });
        }
        for ((process, source), weights) in samples {
            self.records.push(Samples { process, time: 0, source, weights }.into());
        }
    }
}
