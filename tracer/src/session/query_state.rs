//! The part of the recorder's state that queries can use during a live trace.

use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;
use tracer_analysis::EventView;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    model::Model,
    recording::{Measure, Record},
};
use tracer_report::pprof::{Profile, Span};

pub struct QueryState {
    pub model: Model,
    deltas: FxHashMap<DeltaId, DeltaCollector>,
}

/// Chosen by the caller of [`QueryState::start_delta`].
pub type DeltaId = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeltaKind {
    Allocations,
    Cpu,
}

/// A profile of the events since a given time. It cannot be computed from the model, which has
/// only totals that a roll may merge.
struct DeltaCollector {
    kind: DeltaKind,
    since: Nanos,
    /// CPU time is stored in the `bytes` field.
    sums: FxHashMap<(ProcessId, ThreadId, StackId), Amount>,
    profile: Profile,
}

pub struct DeltaProfile {
    pub profile: Profile,
    pub span: Span,
}

/// It is dated by the wall clock, from which the trace's clock can drift away. Servers refuse a
/// profile that seems to be old.
pub fn span_until_now(length: Duration) -> Span {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Span { start: now.saturating_sub(length), length }
}

impl DeltaCollector {
    /// Moves the sums into the profile, which stores names. Ids are not valid after a roll.
    fn resolve_names(&mut self, model: &Model) {
        let cpu = EventView::find(model, "cpu");
        for ((process, thread, stack), sum) in self.sums.drain() {
            let Some(process) = model.process(process) else { continue };
            let (places, values) = match cpu.as_ref().filter(|_| self.kind == DeltaKind::Cpu) {
                Some(view) => (view.places(model, Measure::Cpu, stack), vec![sum.bytes]),
                None => (model.stacks.places(stack), vec![sum.blocks, sum.bytes]),
            };
            self.profile.add(process, model.thread(thread), &places, &values);
        }
    }
}

impl QueryState {
    pub(super) fn new(model: Model) -> Self {
        Self { model, deltas: FxHashMap::default() }
    }

    pub fn start_delta(&mut self, id: DeltaId, kind: DeltaKind) {
        let profile = if kind == DeltaKind::Cpu { Profile::of_cpu() } else { Profile::of_heap() };
        self.deltas.insert(
            id,
            DeltaCollector { kind, since: self.model.now, sums: FxHashMap::default(), profile },
        );
    }

    /// Returns `None` if no delta profile with this id is in progress.
    pub fn finish_delta(&mut self, id: DeltaId) -> Option<DeltaProfile> {
        let mut delta = self.deltas.remove(&id)?;
        delta.resolve_names(&self.model);
        let length = Duration::from_nanos(self.model.now.saturating_sub(delta.since));
        Some(DeltaProfile { profile: delta.profile, span: span_until_now(length) })
    }

    pub(super) fn replace_model(&mut self, model: Model) {
        self.deltas.values_mut().for_each(|delta| delta.resolve_names(&self.model));
        self.model = model;
    }

    /// Adds the record's events to every delta profile in progress.
    pub(super) fn update_deltas(&mut self, record: &Record) {
        let is_cpu = |source| {
            self.model
                .sources
                .get(source as usize)
                .is_some_and(|source| source.measure == Measure::Cpu)
        };
        for DeltaCollector { kind, sums, .. } in self.deltas.values_mut() {
            let mut add = |key, amount: Amount| {
                if !amount.is_empty() {
                    *sums.entry(key).or_default() += amount;
                }
            };
            match (record, *kind) {
                // Thinning withdraws old blocks and adds them again with new weights. Those are not
                // new allocations, so they are subtracted.
                (Record::Tick(tick), DeltaKind::Allocations) => {
                    for entry in &tick.changes {
                        add(
                            (tick.process, entry.thread, entry.stack),
                            entry.allocated - entry.withdrawn,
                        );
                    }
                }
                (Record::Samples(samples), DeltaKind::Cpu) if is_cpu(samples.source) => {
                    for entry in &samples.weights {
                        add(
                            (samples.process, entry.thread, entry.stack),
                            Amount::exact(0, entry.value),
                        );
                    }
                }
                _ => {}
            }
        }
    }
}
