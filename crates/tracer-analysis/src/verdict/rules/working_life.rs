//! The rule for blocks that piled up while a program worked, and were freed as it ended.

use tracer_format::ids::{Nanos, SECOND};

use super::{
    SIGNIFICANT_BYTES,
    trend::{Growth, Trend},
};
use crate::{
    languages::LanguageRuntime,
    verdict::{
        conclusion::{Conclusion, Diagnosis},
        evidence::{Curve, ProcessEvidence, SEGMENTS, WorkingLife},
    },
    view::{Row, stacks, total, totals_by},
};

/// Most short commands gather data until they end, and that is no fault.
const MIN_LIFE: Nanos = 2 * SECOND;
const MIN_RISE: u64 = 16 << 10;
/// A program that works in phases grows in some of them only.
pub const MIN_RISING_SEGMENTS: usize = SEGMENTS - 1;
/// A stack of which more than this share is left was not freed, so the ordinary trend covers it.
const LEFT_DIVISOR: u64 = 2;
/// A stack that grows steadily gains half of its bytes in the second half, and surely this share.
const LATE_DIVISOR: u64 = 5;
/// Stacks that hold less than this share of what they have allocated need the process to have grown too.
const LOOP_DIVISOR: u64 = 3;

pub fn growing(life: &WorkingLife) -> Option<Growth> {
    Trend::of(&life.history).filter(|_| life.history.window >= MIN_LIFE)?.growing(&life.rows)
}

/// `left` is what the process has ended with.
pub fn freed_for_exit(
    process: &ProcessEvidence,
    life: &WorkingLife,
    left: &[Row],
) -> Option<Conclusion> {
    let Freed { rows, rise, per_second } = freed_rows(process, life, left, MIN_RISING_SEGMENTS)?;
    // A loop that frees its data in each round seems to grow if the ticks fall ever later in its rounds.
    let allocated =
        stacks(&rows).iter().fold(0, |sum: u64, it| sum.saturating_add(life.allocated[it]));
    let may_be_loop = total(&rows).bytes < allocated / LOOP_DIVISOR;
    if may_be_loop && life.resident_rise < SIGNIFICANT_BYTES.max(rise / 2) {
        return None;
    }
    Conclusion::blaming(Diagnosis::GrewUntilExit { life: life.history.window, per_second }, rows)
}

/// Memory that grew during a process's life, and was freed before its end.
pub struct Freed {
    pub rows: Vec<Row>,
    /// In the second half of the life.
    rise: u64,
    pub per_second: u64,
}

/// Finds the rows that rose in `min_segments` or more and are not among those `left`.
pub fn freed_rows(
    process: &ProcessEvidence,
    life: &WorkingLife,
    left: &[Row],
    min_segments: usize,
) -> Option<Freed> {
    let (history, Growth { mut rows, rise, .. }) = (&life.history, growing(life)?);
    let rising =
        |row: &Row| history.curves.get(&row.stack).map(Curve::rising_segments).unwrap_or_default();
    // One line's growth moves from stack to stack as it is compiled anew, or as arenas are dealt out.
    if process.runtime.is_some() && rise >= SIGNIFICANT_BYTES {
        rows = life.rows.iter().filter(|row| rising(row).len() > 1).copied().collect();
    }
    let [held, left] = [&rows[..], left].map(|it| totals_by(it.iter().copied(), |row| row.stack));
    rows.retain(|row| {
        left.get(&row.stack).is_none_or(|left| left.bytes < held[&row.stack].bytes / LEFT_DIVISOR)
    });
    let segments = history.combined(&stacks(&rows)).rising_segments();
    let is_steady =
        segments.len() >= min_segments || rose_after_slow_start(&segments, history.window);
    // Python's stacks stay the same, so one that has all but stopped growing is a cache that has filled.
    if process.runtime == Some(LanguageRuntime::Python) {
        rows.retain(|row| {
            let (held, curve) = (held[&row.stack].bytes, history.curves.get(&row.stack));
            curve.is_some_and(|it| held.saturating_sub(it.after_quarter(2)) >= held / LATE_DIVISOR)
        });
    }
    let curve = history.combined(&stacks(&rows));
    let rise = total(&rows).bytes.saturating_sub(curve.after_quarter(2));
    let per_second = (rise as f64 * 2.0 * SECOND as f64 / history.window as f64) as u64;
    (rise >= MIN_RISE && is_steady).then_some(Freed { rows, rise, per_second })
}

/// Whether the `rising` segments follow each other to the end, for half of the life and long enough to
/// be a life of their own.
fn rose_after_slow_start(rising: &[usize], life: Nanos) -> bool {
    let to_the_end = rising.iter().rev().zip((0..SEGMENTS).rev()).take_while(|&(&it, at)| it == at);
    let count = to_the_end.count();
    count >= SEGMENTS / 2 && life / SEGMENTS as u64 * count as u64 >= MIN_LIFE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_may_begin_late_but_must_go_on_to_the_end() {
        let rose = |rising: &[usize], seconds| rose_after_slow_start(rising, seconds * SECOND);
        assert!(rose(&[0, 3, 4, 5, 6, 7], 4) && rose(&[4, 5, 6, 7], 4));
        assert!(!rose(&[4, 5, 6, 7], 3) && !rose(&[5, 6, 7], 60) && !rose(&[1, 2, 3, 4, 5, 6], 60));
    }
}
