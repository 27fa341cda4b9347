//! Decides which stacks were still growing when the window ended.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, SECOND},
};

use super::{SIGNIFICANT_BYTES, is_confirmed};
use crate::{
    verdict::evidence::{Curve, Estimate, History, SEGMENTS},
    view::{Row, stacks, total, totals_by},
};

/// With fewer ticks, most segments of the window have no measurement of their own.
const MIN_TICKS: u64 = 5;
/// A shorter window of a running process may show nothing but a burst.
pub const MIN_WINDOW: Nanos = SECOND;
/// A process that has ended cannot be traced for longer, so a shorter window has to do.
const MIN_WINDOW_IF_ENDED: Nanos = SECOND / 5;

/// A smaller rise is the ordinary fluctuation of short-lived blocks.
const MIN_RISE: u64 = 4 << 10;
/// A stack that also frees must rise by this share of what it holds, or the rise may be fluctuation.
const MIN_RISE_DIVISOR: u64 = 10;
/// Blocks that are replaced are sampled anew, so their estimate drifts. A rise that nothing else
/// confirms must be this many times the sampling error.
const DRIFT_FACTOR: u64 = 3;

/// One or two rising segments are a step, such as a table that is built once, and not a trend.
const MIN_RISING_SEGMENTS: usize = 3;
/// A rise of less than [`SIGNIFICANT_BYTES`] must be steadier, to tell it from lazy initialization.
const MIN_RISING_SEGMENTS_IF_SMALL: usize = 5;
/// With fewer ticks, even a steady leak may not rise in that many segments.
const MIN_TICKS_FOR_STEADINESS: u64 = 7;
/// After a step in this segment or later, too little of the window is left to show that it was the last.
const FIRST_LATE_SEGMENT: usize = 5;

/// Growth has stopped if its present pause is more than this many times its longest earlier interval.
const PAUSE_FACTOR: usize = 2;
/// Growth is converging, as a filling cache's does, if each quarter adds less than this share of
/// what the quarter before added.
const CONVERGENCE_RATIO: f64 = 0.7;

/// A stack shrinks steadily, and not by one release, if it falls in this many of the last 4 segments.
const MIN_FALLING_SEGMENTS: usize = 3;
/// Unless this share of a rise remains after subtracting the shrinking stacks, memory has only
/// moved from one stack to another.
const NET_RISE_DIVISOR: u64 = 4;

pub struct Growth {
    pub rows: Vec<Row>,
    /// The bytes gained in the second half of the window.
    pub rise: u64,
    /// The stacks grow only when taken together.
    pub diffuse: bool,
}

/// A history that is long enough to show a trend.
#[derive(Clone, Copy)]
pub struct Trend<'a> {
    history: &'a History<'a>,
}

impl<'a> Trend<'a> {
    pub fn of(history: &'a History<'a>) -> Option<Self> {
        let min_window = if history.process_ended { MIN_WINDOW_IF_ENDED } else { MIN_WINDOW };
        (history.ticks >= MIN_TICKS && history.window >= min_window).then_some(Self { history })
    }

    /// The rows that grow steadily. Each stack is tested alone, so that neither a large stable heap
    /// nor a spike hides a leak. If none grows enough, all are tested together.
    pub fn growing(self, rows: &[Row]) -> Option<Growth> {
        let growth = self
            .select(rows, |curve, held| self.steady_rise(curve, held))
            .or_else(|| self.growing_together(rows))?;
        let declines = self.history.curves.values().map(steady_decline);
        let net_rise = growth.rise.saturating_sub(declines.fold(0, u64::saturating_add));
        (net_rise > growth.rise / NET_RISE_DIVISOR).then_some(growth)
    }

    /// The rows that rose late, in too few steps to tell whether they will go on.
    pub fn late_steps(self, rows: &[Row]) -> Option<Growth> {
        self.select(rows, |curve, held| {
            let (rise, rising) = (self.significant_rise(curve, held)?, curve.rising_segments());
            (rising.len() < MIN_RISING_SEGMENTS && *rising.last()? >= FIRST_LATE_SEGMENT)
                .then_some(rise)
        })
    }

    fn growing_together(self, rows: &[Row]) -> Option<Growth> {
        let rise_of = |stacks: &_| self.steady_rise(&self.history.combined(stacks), total(rows));
        let mut stacks = stacks(rows);
        let rise = rise_of(&stacks).or_else(|| {
            // A buffer that several callers extend belongs to the last of them, so the stacks that
            // hold nothing at the end have a part of its history.
            let emptied = self.history.curves.iter().filter(|(_, it)| it.after_quarter(4) == 0);
            stacks.extend(emptied.map(|(&stack, _)| stack));
            rise_of(&stacks)
        })?;
        let contributors = self.select(rows, |curve, _| {
            (curve.after_quarter(4) > curve.after_quarter(2)).then_some(0)
        })?;
        Some(Growth { rows: contributors.rows, rise, diffuse: true })
    }

    /// The rows of the stacks for which `rise_of` returns a rise, given their curve and live amount.
    fn select(
        self,
        rows: &[Row],
        rise_of: impl Fn(&Curve, Amount) -> Option<u64>,
    ) -> Option<Growth> {
        let rises: FxHashMap<_, _> = totals_by(rows.iter().copied(), |row| row.stack)
            .into_iter()
            .filter_map(|(stack, held)| {
                Some((stack, rise_of(self.history.curves.get(&stack)?, held)?))
            })
            .collect();
        let rows: Vec<_> =
            rows.iter().filter(|row| rises.contains_key(&row.stack)).copied().collect();
        let rise = rises.into_values().fold(0, u64::saturating_add);
        (!rows.is_empty()).then_some(Growth { rows, rise, diffuse: false })
    }

    /// The curve's rise, if neither sampling error nor fluctuation explains it.
    fn significant_rise(self, curve: &Curve, held: Amount) -> Option<u64> {
        let (rise, held) = (curve.rise(), Estimate::of(held, self.history.sampling_mean));
        let error = held.bytes - held.low;
        let may_drift = curve.fell_late() && !is_confirmed(rise, self.history.late_process_growth);
        let noise = if may_drift { error.saturating_mul(DRIFT_FACTOR) } else { error };
        let stands_out = rise > held.bytes / MIN_RISE_DIVISOR || only_rises(curve);
        (rise > MIN_RISE.max(noise) && stands_out).then_some(rise)
    }

    fn steady_rise(self, curve: &Curve, held: Amount) -> Option<u64> {
        let rise = self.significant_rise(curve, held)?;
        let needed = if rise < SIGNIFICANT_BYTES && self.history.ticks >= MIN_TICKS_FOR_STEADINESS {
            MIN_RISING_SEGMENTS_IF_SMALL
        } else {
            MIN_RISING_SEGMENTS
        };
        (curve.rising_segments().len() >= needed && !levels_off(curve)).then_some(rise)
    }
}

/// The smallest steady rise in the second half that a stack with `held` bytes is sure to be found by.
pub fn smallest_rise(history: &History, curve: Option<&Curve>, held: Amount) -> u64 {
    let held = Estimate::of(held, history.sampling_mean);
    let fluctuation =
        if curve.is_some_and(Curve::fell_late) { held.bytes / MIN_RISE_DIVISOR } else { 0 };
    // The rise needs a sample in most segments.
    let samples = (history.sampling_mean * SEGMENTS as f64) as u64;
    MIN_RISE.max(fluctuation).max(samples).max(held.bytes - held.low)
}

/// Whether the curve rose in both quarters of the second half, and never fell.
fn only_rises(curve: &Curve) -> bool {
    let [second, third, fourth] = [2, 3, 4].map(|quarter| curve.after_quarter(quarter));
    !curve.fell_late() && second < third && third < fourth
}

fn levels_off(curve: &Curve) -> bool {
    let rising = curve.rising_segments();
    let longest_interval = rising.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(1);
    let has_stopped =
        rising.last().is_none_or(|last| SEGMENTS - 1 - last > PAUSE_FACTOR * longest_interval);
    let [second, third, fourth] = [2, 3, 4].map(|quarter| {
        curve.after_quarter(quarter).saturating_sub(curve.after_quarter(quarter - 1)) as f64
    });
    has_stopped || (third < CONVERGENCE_RATIO * second && fourth < CONVERGENCE_RATIO * third)
}

/// The bytes that the curve lost in the second half, if it lost them steadily.
fn steady_decline(curve: &Curve) -> u64 {
    if curve.late_falling_segments() < MIN_FALLING_SEGMENTS {
        return 0;
    }
    curve.after_quarter(2).saturating_sub(curve.after_quarter(4))
}
