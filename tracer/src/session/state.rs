//! What the scribe keeps, as those see it who ask while the trace goes on.

use rustc_hash::FxHashMap;
use tracer_analysis::EventView;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    model::Model,
    recording::{Measure, Record},
};
use tracer_report::pprof::Profile;

pub struct QueryState {
    pub model: Model,
    taps: FxHashMap<TapId, Tap>,
}

/// Chosen by whoever opens the tap.
pub type TapId = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Allocations,
    Cpu,
}

/// Sums what happens from its opening on. The model has only totals, which a roll may fold.
struct Tap {
    flow: Flow,
    opened: Nanos,
    /// CPU time is kept as bytes.
    sums: FxHashMap<(ProcessId, ThreadId, StackId), Amount>,
    profile: Profile,
}

impl Tap {
    /// Ids do not outlast a roll, and names do.
    fn spell_out(&mut self, model: &Model) {
        let cpu = EventView::find(model, "cpu");
        for ((process, thread, stack), sum) in self.sums.drain() {
            let Some(process) = model.process(process) else { continue };
            let (places, values) = match cpu.as_ref().filter(|_| self.flow == Flow::Cpu) {
                Some(lens) => (lens.places(model, Measure::Cpu, stack), vec![sum.bytes]),
                None => (model.stacks.places(stack), vec![sum.blocks, sum.bytes]),
            };
            self.profile.add(process, model.thread(thread), &places, &values);
        }
    }
}

impl QueryState {
    pub(super) fn new(model: Model) -> Self {
        Self { model, taps: FxHashMap::default() }
    }

    pub fn open_tap(&mut self, id: TapId, flow: Flow) {
        let profile = if flow == Flow::Cpu { Profile::of_cpu() } else { Profile::of_heap() };
        self.taps
            .insert(id, Tap { flow, opened: self.model.now, sums: FxHashMap::default(), profile });
    }

    /// What has flowed, and since when.
    pub fn close_tap(&mut self, id: TapId) -> Option<(Profile, Nanos)> {
        let mut tap = self.taps.remove(&id)?;
        tap.spell_out(&self.model);
        Some((tap.profile, tap.opened))
    }

    pub(super) fn replace_model(&mut self, model: Model) {
        self.taps.values_mut().for_each(|tap| tap.spell_out(&self.model));
        self.model = model;
    }

    /// For a record that the model has accepted.
    pub(super) fn feed_taps(&mut self, record: &Record) {
        let is_cpu = |source| {
            self.model.sources.get(source as usize).is_some_and(|it| it.measure == Measure::Cpu)
        };
        for Tap { flow, sums, .. } in self.taps.values_mut() {
            let mut add = |key, amount: Amount| {
                if !amount.is_empty() {
                    *sums.entry(key).or_default() += amount;
                }
            };
            match (record, *flow) {
                // A thinning takes back and adds old blocks, which is no allocation of this time.
                (Record::Tick(tick), Flow::Allocations) => {
                    for it in &tick.changes {
                        add((tick.process, it.thread, it.stack), it.allocated - it.withdrawn);
                    }
                }
                (Record::Samples(samples), Flow::Cpu) if is_cpu(samples.source) => {
                    for it in &samples.weights {
                        add((samples.process, it.thread, it.stack), Amount::exact(0, it.value));
                    }
                }
                _ => {}
            }
        }
    }
}
