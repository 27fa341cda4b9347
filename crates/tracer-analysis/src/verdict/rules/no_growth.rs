//! The diagnosis when no rule has found anything: nothing could be seen, or nothing grows.

use super::{is_confirmed, trend::MIN_WINDOW};
use crate::{
    verdict::{
        conclusion::{Diagnosis, NoGrowth, NoGrowthReason},
        evidence::{Estimate, HeapEvidence, Level, ProcessEvidence, ResidentEvidence},
    },
    view::total,
};

/// A smaller peak is not worth a second report.
const MIN_PEAK: u64 = 8 << 20;
/// A sampled peak of more than this many times the resident memory is sampling error.
const MAX_PEAK_FACTOR: u64 = 2;
/// A heap that ends below this share of its peak was freed for the exit.
const FREED_FOR_EXIT_DIVISOR: u64 = 2;

/// `nothing_is_lost` means that an inspection has proved so.
pub fn diagnose(
    process: &ProcessEvidence,
    heap: &HeapEvidence,
    resident: &ResidentEvidence,
    nothing_is_lost: bool,
) -> Diagnosis {
    if let Some(blind_spot) = &process.blind_spot {
        return Diagnosis::HeapNotSeen(blind_spot.clone());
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
    Diagnosis::NoGrowth(NoGrowth { reason, live, outlived, stranded, late_peak })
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
