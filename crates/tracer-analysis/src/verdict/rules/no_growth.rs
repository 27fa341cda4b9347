//! The diagnosis when no rule has found anything: nothing could be seen, or nothing grows.

use tracer_format::{
    amount::Amount,
    ids::SECOND,
    recording::{Caveat, Limit},
};

use super::{
    is_confirmed,
    trend::{MIN_WINDOW, Trend, smallest_rise},
};
use crate::{
    coverage::BlindSpot,
    verdict::{
        conclusion::{Diagnosis, NoGrowth, NoGrowthReason, Sensitivity},
        evidence::{Estimate, Evidence, HeapEvidence, Level, ProcessEvidence, ResidentEvidence},
    },
    view::{total, totals_by},
};

/// Resident memory that rose by no more than this in the second half is level. A collected heap
/// fluctuates more.
const LEVEL_BYTES: u64 = 16 << 10;
const LEVEL_BYTES_IF_COLLECTED: u64 = 1 << 20;
/// A runtime maps up to 1 MiB at a time, and a trend needs a step in most segments of the window.
const MIN_OBJECT_BYTES: u64 = 8 << 20;
/// A smaller peak is not worth a second report.
const MIN_PEAK: u64 = 8 << 20;
/// A sampled peak of more than this many times the resident memory is sampling error.
const MAX_PEAK_FACTOR: u64 = 2;
/// A heap that ends below this share of its peak was freed for the exit.
const FREED_FOR_EXIT_DIVISOR: u64 = 2;

pub fn diagnose(evidence: &Evidence) -> Diagnosis {
    let Evidence { process, heap, resident, proof, .. } = evidence;
    let nothing_is_lost =
        proof.as_ref().is_some_and(|it| it.doubt.is_none() && it.lost_untraced.is_empty());
    if let Some(blind_spot) = &process.blind_spot {
        let level = by_resident_memory(process, resident, blind_spot);
        return level.map_or(Diagnosis::HeapNotSeen(blind_spot.clone()), Diagnosis::NoGrowth);
    }
    if let Some(gap) = process.data_gap {
        return Diagnosis::Incomplete(gap);
    }
    let (live, sampling_mean) = (total(&heap.blocks.rows), heap.blocks.history.sampling_mean);
    let process_growth = process.growth.anonymous;
    let reason = if live.is_empty() && heap.any_suppressed {
        NoGrowthReason::AllSuppressed
    } else if live.is_empty() && sampling_mean > 0.0 {
        NoGrowthReason::AllSamplesFreed { upper_bound: Estimate::of(live, sampling_mean).high }
    } else if live.is_empty() {
        NoGrowthReason::AllFreed
    } else if process.replaced_by_exec {
        NoGrowthReason::ReleasedByExec
    } else if !process.traced_from_exec && !is_confirmed(live.bytes, process_growth) {
        NoGrowthReason::Turnover { process_growth }
    } else if process.exited && nothing_is_lost {
        NoGrowthReason::ReachableAtExit
    } else if process.exited {
        NoGrowthReason::LevelAtExit
    } else {
        NoGrowthReason::LevelledOff
    };
    let (outlived, stranded) = (heap.outlived, heap.stranded);
    let late_peak = late_peak(process, heap, resident);
    let is_all_seen =
        sampling_mean == 0.0 && (live.is_empty() || process.exited && nothing_is_lost);
    // A stale word on a stack can hold a block that is lost.
    let holders =
        proof.iter().flat_map(|it| heap.blocks.rows.iter().flat_map(|row| it.holders_of(row)));
    let doubtful =
        holders.filter(|it| it.may_be_stale).map(|it| it.bytes).fold(0, u64::saturating_add);
    let sensitivity = match doubtful {
        _ if process.runtime.is_some() && !process.replaced_by_exec => {
            beside_objects(process, heap)
        }
        _ if !is_all_seen => sensitivity(heap),
        0 => Sensitivity::AnyBlock,
        bytes => Sensitivity::Bytes(bytes),
    };
    Diagnosis::NoGrowth(NoGrowth { reason, live, outlived, stranded, late_peak, sensitivity })
}

/// What the trend would have shown in the stack where a leak is hardest to see.
fn sensitivity(HeapEvidence { blocks, .. }: &HeapEvidence) -> Sensitivity {
    let history = &blocks.history;
    if Trend::of(history).is_none() {
        return Sensitivity::Bytes(blocks.live.high);
    }
    let held = totals_by(blocks.rows.iter().copied(), |row| row.stack);
    let rises =
        held.iter().map(|(stack, &it)| smallest_rise(history, history.curves.get(stack), it));
    let rise = rises.fold(smallest_rise(history, None, Amount::default()), u64::max);
    Sensitivity::PerSecond((rise as f64 * 2.0 * SECOND as f64 / history.window as f64) as u64)
}

/// A runtime's own objects show only in the mappings that hold them.
fn beside_objects(process: &ProcessEvidence, heap: &HeapEvidence) -> Sensitivity {
    let per_second =
        (MIN_OBJECT_BYTES as f64 * SECOND as f64 / process.duration.max(1) as f64) as u64;
    match sensitivity(heap) {
        Sensitivity::PerSecond(native) => Sensitivity::PerSecond(native.max(per_second)),
        _ => Sensitivity::Bytes(
            heap.blocks.live.high.max(process.growth.resident).max(MIN_OBJECT_BYTES),
        ),
    }
}

/// For a process that works without calling `malloc`, or that has a heap of its own.
fn by_resident_memory(
    process: &ProcessEvidence,
    resident: &ResidentEvidence,
    blind_spot: &BlindSpot,
) -> Option<NoGrowth> {
    let has_own_heap = matches!(blind_spot, BlindSpot::Hidden(Caveat { limit: Limit::GoHeap, .. }));
    let is_at_work = has_own_heap || *blind_spot == BlindSpot::NoAllocations && process.has_done_io;
    let level = if has_own_heap { LEVEL_BYTES_IF_COLLECTED } else { LEVEL_BYTES };
    let (early, late) = resident
        .anonymous
        .split_at(resident.anonymous.partition_point(|it| it.time <= process.halfway));
    let [early, late] = [early, late].map(|half| half.iter().map(|level| level.bytes).max());
    let is_level = late.unwrap_or(0) <= early?.saturating_add(level);
    let is_known = process.duration >= MIN_WINDOW && process.data_gap.is_none();
    (is_at_work && is_level && is_known).then(|| NoGrowth {
        reason: NoGrowthReason::ResidentLevel { has_own_heap },
        live: Amount::default(),
        outlived: 0,
        stranded: 0,
        late_peak: None,
        sensitivity: Sensitivity::PerSecond(level * 2 * SECOND / process.duration),
    })
}

/// A program that frees everything before it exits may have been growing until then.
fn late_peak(
    process: &ProcessEvidence,
    heap: &HeapEvidence,
    resident: &ResidentEvidence,
) -> Option<Level> {
    let peak = heap.highest?;
    let max_resident = resident.anonymous.iter().map(|level| level.bytes).max()?;
    let is_large = (MIN_PEAK..=max_resident.saturating_mul(MAX_PEAK_FACTOR)).contains(&peak.bytes);
    let is_late = peak.time >= process.halfway.max(process.started.saturating_add(MIN_WINDOW));
    let was_freed = heap.blocks.live.bytes < peak.bytes / FREED_FOR_EXIT_DIVISOR;
    (process.exited && is_large && is_late && was_freed).then_some(peak)
}
