//! Rules for blocks that accumulate or outlive their threads, in the heap or in a pool.

use rustc_hash::FxHashSet;

use super::{
    SIGNIFICANT_BYTES, is_confirmed, pools,
    trend::{Growth, Trend},
};
use crate::{
    languages::LanguageRuntime,
    verdict::{
        conclusion::{Conclusion, Diagnosis},
        evidence::{BlockEvidence, Evidence, ProcessEvidence, WholeHeap},
    },
    view::{Row, stacks, total, totals_by},
};

/// Blocks that do not grow are not worth a finding below this share of the live bytes.
const NOTABLE_DIVISOR: u64 = 10;
/// If other threads have freed more than this share of what a stack has left, its blocks are passed
/// between threads by design, and the rest are waiting to be consumed.
const HANDOFF_DIVISOR: u128 = 2;
/// A process that exits with less than this share of its peak has cleaned up. What remains is data
/// that it meant to keep for life.
const CLEANED_UP_DIVISOR: u64 = 2;
/// A process that has freed no more than this share of its peak has not cleaned up, however wide
/// the confidence interval is.
const BARELY_FREED_DIVISOR: u64 = 10;
/// A late step in a process that exited is a leak only if it is this share of the live bytes, since
/// shutting down allocates too.
const STEP_AT_EXIT_DIVISOR: u64 = 2;
/// Blocks add to the heap if it grew by this share of what they gained.
const NET_DIVISOR: i64 = 3;
/// They also do if the process grew by as much, give or take this share, and by more than the steps in
/// which allocators take memory.
const SLACK_DIVISOR: u64 = 4;
const MIN_MATCHED: u64 = 256 << 10;

/// Whether the process freed most of its peak before it exited.
#[derive(Clone, Copy, PartialEq)]
enum Cleanup {
    Done,
    /// It freed some, but there are too few samples to tell how much.
    Uncertain,
    NotDone,
}

/// Whether blocks that pile up after an attach add to the heap. Frees of blocks from before the window
/// are not seen, so a cache that replaces its entries looks like growth.
#[derive(Clone, Copy, PartialEq)]
enum Net {
    Growth,
    Turnover,
    Uncertain,
}

pub fn of_heap(Evidence { process, heap, pools, .. }: &Evidence, found: &mut Vec<Conclusion>) {
    let refills = pools::explained_refills(pools);
    let rows = heap.blocks.rows.iter().filter(|row| !refills.contains(&row.stack));
    let mut new = conclude(process, &heap.blocks, &Vec::from_iter(rows.copied()));
    // What such a runtime leaves behind cannot be proved lost, and says nothing about its own heap.
    new.retain(|it| {
        !process.has_native_blocks
            || matches!(
                it.diagnosis,
                Diagnosis::BlocksGrowing | Diagnosis::Outlived { accumulates: true }
            )
            || it.bytes >= SIGNIFICANT_BYTES
    });
    found.extend(new);
}

/// The conclusions about `rows`, which are some or all of `blocks.rows`.
pub fn conclude(
    process: &ProcessEvidence,
    blocks: &BlockEvidence,
    rows: &[Row],
) -> Vec<Conclusion> {
    // A collector frees an object's native memory, whichever thread has made it.
    let is_collected = process.runtime.is_some_and(|it| it != LanguageRuntime::Go);
    let is_outlived = |row: &Row| !is_collected && blocks.exited_threads.contains(&row.thread);
    let (outlived, held): (Vec<_>, Vec<_>) = rows.iter().copied().partition(is_outlived);
    let with_outlived = |outlived, accumulates, other: Option<Conclusion>| {
        let outlived = Conclusion::blaming(Diagnosis::Outlived { accumulates }, outlived);
        outlived.into_iter().chain(other).collect()
    };
    let Some(trend) = Trend::of(&blocks.history).filter(|_| !process.replaced_by_exec) else {
        return with_outlived(outlived, false, without_trend(process, blocks, held));
    };
    let is_harmless = |growth: &Growth| {
        // A virtual machine keeps a little for each method that it compiles.
        let is_warm_up = process.runtime.is_some_and(LanguageRuntime::is_virtual_machine)
            && growth.rise < SIGNIFICANT_BYTES;
        net(process, blocks, growth) == Net::Turnover
            || growth.diffuse && (is_warm_up || cleanup(process, blocks) != Cleanup::NotDone)
    };
    let Some(growth) = trend.growing(rows).filter(|growth| !is_harmless(growth)) else {
        let steps =
            trend.late_steps(&held).filter(|steps| net(process, blocks, steps) != Net::Turnover);
        let late = steps.and_then(|steps| late_step(process, blocks, steps.rows));
        return with_outlived(abandoned(blocks, outlived, rows), false, late);
    };
    if net(process, blocks, &growth) == Net::Uncertain {
        let process_growth = process.growth.anonymous.max(process.growth.data);
        let diagnosis = Diagnosis::PossibleTurnover { process_growth };
        return Vec::from_iter(Conclusion::blaming(diagnosis, growth.rows));
    }
    let grown =
        if growth.diffuse { with_same_lines(blocks, growth.rows, rows) } else { growth.rows };
    let (outlived, held) = grown.into_iter().partition(is_outlived);
    with_outlived(outlived, true, Conclusion::blaming(Diagnosis::BlocksGrowing, held))
}

/// Where one line leaks through very many stacks, those that it used early have not grown since. They
/// belong to the same finding, unless they hold more than any that has.
fn with_same_lines(blocks: &BlockEvidence, grown: Vec<Row>, all: &[Row]) -> Vec<Row> {
    let lines: FxHashSet<_> = grown.iter().map(|row| blocks.lines.get(&row.stack)).collect();
    let largest = grown.iter().map(|row| row.amount.bytes).max().unwrap_or(0);
    let belongs =
        |row: &&Row| row.amount.bytes <= largest && lines.contains(&blocks.lines.get(&row.stack));
    all.iter().filter(belongs).copied().collect()
}

/// The outlived blocks that deserve a finding although they do not grow.
fn abandoned(blocks: &BlockEvidence, mut outlived: Vec<Row>, all: &[Row]) -> Vec<Row> {
    let left = totals_by(outlived.iter().copied(), |row| row.stack);
    outlived.retain(|row| {
        let handed_off = blocks.cross_thread_frees.get(&row.stack).copied().unwrap_or(0);
        handed_off <= u128::from(left[&row.stack].bytes) / HANDOFF_DIVISOR
    });
    let min_bytes = SIGNIFICANT_BYTES.min(total(all).bytes / NOTABLE_DIVISOR);
    if total(&outlived).bytes >= min_bytes { outlived } else { Vec::new() }
}

fn net(process: &ProcessEvidence, blocks: &BlockEvidence, growth: &Growth) -> Net {
    let process_growth = process.growth.anonymous.max(process.growth.data);
    // The measure of the heap can miss a block that is being resized, but the kernel's figures cannot.
    let is_matched =
        blocks.history.late_process_growth >= growth.rise - growth.rise / SLACK_DIVISOR;
    if process.traced_from_exec || is_matched && growth.rise >= MIN_MATCHED {
        return Net::Growth;
    }
    let measured = blocks.whole_heap.as_ref().map(|whole| net_by_measure(blocks, whole, growth));
    match measured.unwrap_or(Net::Uncertain) {
        Net::Uncertain if is_confirmed(growth.rise, process_growth) => Net::Growth,
        // Only a large rise is certain to show in the size of the process. A leak into the heap's free
        // space looks the same, so it is not dismissed if the inspection was left out.
        Net::Uncertain if growth.rise >= SIGNIFICANT_BYTES && process.not_inspected.is_none() => {
            Net::Turnover
        }
        net => net,
    }
}

/// Compares what the growing stacks gained with what the heap did, apart from the other traced blocks.
fn net_by_measure(blocks: &BlockEvidence, whole: &WholeHeap, growth: &Growth) -> Net {
    let growing = stacks(&growth.rows);
    let [gain, others] = [true, false].map(|is_growing| {
        blocks.history.gain(&whole.period, |it| growing.contains(&it) == is_growing)
    });
    match whole.growth.saturating_sub(others) {
        _ if gain <= 0 => Net::Uncertain,
        net if net >= gain / NET_DIVISOR => Net::Growth,
        net if net >= -gain => Net::Turnover,
        // More older blocks were freed than these can have replaced, which may hide them.
        _ => Net::Uncertain,
    }
}

fn cleanup(process: &ProcessEvidence, blocks: &BlockEvidence) -> Cleanup {
    let BlockEvidence { live, peak, .. } = *blocks;
    let cleaned_up = peak / CLEANED_UP_DIVISOR;
    if !process.exited {
        Cleanup::NotDone
    } else if live.bytes < cleaned_up {
        Cleanup::Done
    } else if live.low < cleaned_up && live.bytes < peak - peak / BARELY_FREED_DIVISOR {
        Cleanup::Uncertain
    } else {
        Cleanup::NotDone
    }
}

fn at_exit(
    process: &ProcessEvidence,
    blocks: &BlockEvidence,
    rows: Vec<Row>,
) -> Option<Conclusion> {
    match cleanup(process, blocks) {
        Cleanup::Done => None,
        Cleanup::Uncertain => Conclusion::blaming(Diagnosis::TooFewSamples, rows),
        Cleanup::NotDone => Conclusion::blaming(Diagnosis::UnfreedAtExit, rows),
    }
}

fn without_trend(
    process: &ProcessEvidence,
    blocks: &BlockEvidence,
    rows: Vec<Row>,
) -> Option<Conclusion> {
    if process.exited {
        at_exit(process, blocks, rows)
    } else if process.replaced_by_exec {
        None
    } else {
        Conclusion::blaming(Diagnosis::WindowTooShort, rows)
    }
}

fn late_step(
    process: &ProcessEvidence,
    blocks: &BlockEvidence,
    rows: Vec<Row>,
) -> Option<Conclusion> {
    let (bytes, live) = (total(&rows).bytes, blocks.live.bytes);
    if process.exited {
        at_exit(process, blocks, rows).filter(|_| bytes >= live / STEP_AT_EXIT_DIVISOR)
    } else {
        let is_notable = bytes >= SIGNIFICANT_BYTES.max(live / NOTABLE_DIVISOR);
        Conclusion::blaming(Diagnosis::LateStep, rows).filter(|_| is_notable)
    }
}
