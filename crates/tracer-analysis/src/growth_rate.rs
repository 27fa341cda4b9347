//! How fast a stack grows, and how old its blocks are.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, SECOND, StackId},
    model::{Model, Process},
    recording::{Layer, Step, tick_length},
};

use crate::view::{Row, stacks};

/// A rate that is measured over less time is mostly noise.
const MIN_WINDOW: Nanos = SECOND / 5;

/// For how long a layer was traced. Mappings are still traced after the heap probes are removed.
pub fn traced_duration(model: &Model, process: &Process, layer: Layer) -> Nanos {
    match layer {
        Layer::Mapped(_) | Layer::Resident(_) | Layer::Released => model.life(process),
        _ => model.heap_window(process),
    }
}

/// What each stack gained in the later half of the window, which leaves start-up out.
struct Gains {
    bytes: FxHashMap<StackId, i128>,
    span: Nanos,
}

impl Gains {
    fn of(model: &Model, process: &Process, layer: Layer) -> Option<Self> {
        let window = Some(traced_duration(model, process, layer)).filter(|&it| it >= MIN_WINDOW)?;
        let (history, half) =
            (&process.layer_totals(layer).history, process.started.saturating_add(window / 2));
        // A step covers the time since the tick before it.
        let (early, late) = history.split_at(history.partition_point(|step| step.time <= half));
        let from = early.last().map_or(0, |it| it.time).max(half.saturating_sub(tick_length(half)));
        let mut bytes = FxHashMap::default();
        for &Step { owner: (_, stack), bytes: change, .. } in late {
            *bytes.entry(stack).or_default() += i128::from(change);
        }
        let end = process.started.saturating_add(window);
        Some(Self { bytes, span: end.saturating_sub(from.max(process.started)).max(1) })
    }
}

/// The growth rates of one process's stacks. Each layer's history is read only once.
pub struct GrowthRates<'a> {
    model: &'a Model,
    process: &'a Process,
    gains: FxHashMap<Layer, Option<Gains>>,
}

impl<'a> GrowthRates<'a> {
    pub fn of(model: &'a Model, process: &'a Process) -> Self {
        Self { model, process, gains: FxHashMap::default() }
    }

    /// How many bytes the stacks of these rows gained in a second.
    pub fn per_second(&mut self, rows: &[Row]) -> Option<i64> {
        let layer = rows.first()?.layer;
        let gains =
            self.gains.entry(layer).or_insert_with(|| Gains::of(self.model, self.process, layer));
        let Gains { bytes, span } = gains.as_ref()?;
        let change: i128 = stacks(rows).iter().filter_map(|stack| bytes.get(stack)).sum();
        Some((change as f64 * SECOND as f64 / *span as f64) as i64)
    }

    /// The sampling error of a rate, which is the difference of two estimates half a window apart.
    pub fn error_per_second(&self, held: Amount, mean: f64) -> u64 {
        let ((low, high), window) = (held.interval(mean), self.model.heap_window(self.process));
        ((high - low) as f64 * 2.0 * SECOND as f64 / window.max(1) as f64) as u64
    }
}

/// The ages of the live blocks of these rows: the youngest, the median by bytes, and the oldest.
pub fn ages(process: &Process, rows: &[Row]) -> Option<[Nanos; 3]> {
    let (ages, largest) = (process.ages.as_ref()?, rows.iter().max_by_key(|row| row.amount.bytes)?);
    let times =
        ages.stacks.iter().find(|it| it.stack == largest.stack && largest.layer == Layer::Heap)?;
    let stacks = stacks(rows);
    let others = ages.stacks.iter().filter(|it| stacks.contains(&it.stack));
    let (first, last) = others.fold((times.first, times.last), |(first, last), it| {
        (first.min(it.first), last.max(it.last))
    });
    Some([last, times.middle, first].map(|born| ages.time.saturating_sub(born)))
}
