//! How the live bytes of each stack changed over the window.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    ids::{Nanos, StackId},
    model::{Model, Process},
    recording::{Layer, Memory, Step, tick_length},
};

use crate::growth_rate::traced_duration;

/// The window is divided into this many segments of equal length.
pub const SEGMENTS: usize = 8;

/// The bytes that were live at some time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    pub time: Nanos,
    pub bytes: u64,
}

/// The live bytes during one segment of the window.
#[derive(Clone, Copy, Default)]
struct Segment {
    min: u64,
    max: u64,
    end: u64,
    fell: bool,
}

/// The live bytes of one or more stacks over the window.
pub struct Curve {
    segments: [Segment; SEGMENTS],
    /// The median gain of the ticks that gained. A minimum between two ticks can be missed by as much.
    usual_gain: u64,
}

impl Curve {
    fn new(start: Nanos, window: Nanos, steps: &[&Step]) -> Self {
        let mut ticks = steps.chunk_by(|one, other| one.time == other.time).peekable();
        let (mut live, mut gains) = (0u64, Vec::new());
        let segments = std::array::from_fn(|index| {
            let end = start.saturating_add(window / SEGMENTS as u64 * (index as u64 + 1));
            let is_last = index == SEGMENTS - 1;
            let mut segment = Segment { min: live, max: live, ..Segment::default() };
            while let Some(tick) = ticks.next_if(|tick| tick[0].time <= end || is_last) {
                let change = tick.iter().fold(0i64, |sum, step| sum.saturating_add(step.bytes));
                live = live.saturating_add_signed(change);
                (segment.min, segment.max) = (segment.min.min(live), segment.max.max(live));
                segment.fell |= change < 0;
                gains.extend((change > 0).then_some(change as u64));
            }
            Segment { end: live, ..segment }
        });
        gains.sort_unstable();
        Self { segments, usual_gain: gains.get(gains.len() / 2).copied().unwrap_or(0) }
    }

    /// The live bytes at the end of a quarter of the window, numbered from 1 to 4.
    pub fn after_quarter(&self, quarter: usize) -> u64 {
        self.segments[2 * quarter - 1].end
    }

    /// The larger of two measures: how far the end lies above the whole first half, and how far the
    /// minimum has risen in each of the last two quarters. Neither short-lived blocks nor waves raise them.
    pub fn rise(&self) -> u64 {
        let segments = &self.segments;
        let early_max = segments[..SEGMENTS / 2].iter().map(|it| it.max).max().unwrap_or(0);
        let min_in =
            |quarter: usize| segments[2 * quarter - 2].min.min(segments[2 * quarter - 1].min);
        let [third, fourth] = [3, 4].map(|it| min_in(it).saturating_sub(min_in(it - 1)));
        let of_minimum = Some(third.min(fourth)).filter(|&rise| rise > self.usual_gain);
        self.after_quarter(4).saturating_sub(early_max).max(of_minimum.unwrap_or(0))
    }

    /// The indices of the segments that added bytes which were never freed again.
    pub fn rising_segments(&self) -> Vec<usize> {
        let lasting = |index: usize| {
            let later = self.segments[index + 1..].iter();
            later.fold(self.segments[index].end, |min, segment| min.min(segment.min))
        };
        (0..SEGMENTS).filter(|&at| lasting(at) > at.checked_sub(1).map_or(0, lasting)).collect()
    }

    /// Whether the live bytes fell in any tick of the second half.
    pub fn fell_late(&self) -> bool {
        self.segments[SEGMENTS / 2..].iter().any(|segment| segment.fell)
    }

    /// How many segments of the second half ended lower than they began.
    pub fn late_falling_segments(&self) -> usize {
        let pairs = self.segments[SEGMENTS / 2 - 1..].windows(2);
        pairs.filter(|pair| pair[1].end < pair[0].end).count()
    }
}

/// One layer of one process over the time for which the layer was traced.
#[derive(Default)]
pub struct History<'a> {
    pub window: Nanos,
    pub ticks: u64,
    pub process_ended: bool,
    /// Zero if the figures are exact.
    pub sampling_mean: f64,
    /// The most that the process gained in the second half, by the kernel's figures.
    pub late_process_growth: u64,
    pub curves: FxHashMap<StackId, Curve>,
    start: Nanos,
    steps: &'a [Step],
}

impl<'a> History<'a> {
    /// The history of exact figures, for a process that is still running.
    pub fn new(start: Nanos, window: Nanos, steps: &'a [Step]) -> Self {
        let mut by_stack: FxHashMap<StackId, Vec<&Step>> = FxHashMap::default();
        for step @ Step { owner: (_, stack), .. } in steps {
            by_stack.entry(*stack).or_default().push(step);
        }
        let curves =
            by_stack.iter().map(|(&stack, steps)| (stack, Curve::new(start, window, steps)));
        let ticks = window / tick_length(start.saturating_add(window));
        Self { start, window, ticks, steps, curves: curves.collect(), ..Self::default() }
    }

    pub(super) fn gather(model: &Model, process: &'a Process, layer: Layer) -> Self {
        let window = traced_duration(model, process, layer);
        let steps = &process.layer_totals(layer).history;
        Self { process_ended: process.fate.is_some(), ..Self::of(process, layer, window, steps) }
    }

    fn of(process: &Process, layer: Layer, window: Nanos, steps: &'a [Step]) -> Self {
        let halfway = process.started.saturating_add(window / 2);
        Self {
            sampling_mean: if layer == Layer::Heap { process.mean } else { 0.0 },
            late_process_growth: max_growth_since(process, halfway),
            ..Self::new(process.started, window, steps)
        }
    }

    /// The part of the history up to a time, as if the process had still been running then.
    pub(super) fn until(process: &'a Process, layer: Layer, end: Nanos) -> Self {
        let steps = &process.layer_totals(layer).history;
        let steps = &steps[..steps.partition_point(|step| step.time <= end)];
        Self::of(process, layer, end.saturating_sub(process.started), steps)
    }

    /// The bytes that these stacks gained from one time to another.
    pub fn gain(&self, period: &Range<Nanos>, is_counted: impl Fn(StackId) -> bool) -> i64 {
        let steps =
            self.steps.iter().filter(|it| period.contains(&it.time) && is_counted(it.owner.1));
        steps.fold(0, |sum, step| sum.saturating_add(step.bytes))
    }

    /// The curve of several stacks taken together.
    pub fn combined(&self, stacks: &FxHashSet<StackId>) -> Curve {
        let steps =
            self.steps.iter().filter(|Step { owner: (_, stack), .. }| stacks.contains(stack));
        Curve::new(self.start, self.window, &steps.collect::<Vec<_>>())
    }
}

/// The most by which the process's private memory, resident or not, exceeded its size at `since`.
fn max_growth_since(process: &Process, since: Nanos) -> u64 {
    let before = process.memory.partition_point(|memory| memory.time <= since);
    let readings = &process.memory[before.saturating_sub(1)..];
    let growth = |figure: fn(&Memory) -> u64| {
        Some(readings.iter().map(figure).max()? - figure(readings.first()?))
    };
    growth(|memory| memory.anonymous).max(growth(|memory| memory.data)).unwrap_or(0)
}
