//! Rules for memory that no live block or mapping of the program accounts for.

use tracer_format::{
    amount::Amount,
    ids::{Nanos, SECOND},
    recording::Allocator,
};

use crate::verdict::{
    conclusion::{Conclusion, Diagnosis, Retention},
    evidence::{Evidence, ProcessEvidence, ResidentEvidence},
};

/// Every allocator keeps some free memory for speed. Retention must exceed both this many bytes
/// and this share of the allocator's resident memory.
const MIN_RETAINED: u64 = 8 << 20;
const RETAINED_DIVISOR: u64 = 4;
/// An allocator may need this many bytes for a block's header, and round its size up by this share.
const BLOCK_HEADER: u64 = 32;
const ROUNDING_DIVISOR: u64 = 4;
/// Memory that was freed within this time, or this share of the window, is not yet retained: the
/// allocator may be about to return it, or the program about to exit.
const MIN_RETENTION_TIME: Nanos = SECOND * 3 / 20;
const RETENTION_TIME_DIVISOR: u64 = 16;
/// Huge pages are a likely cause if they amount to this share of the retained bytes.
const HUGE_PAGES_DIVISOR: u64 = 4;

/// Less is the ordinary rounding of a heap to pages.
const MIN_FILLED: u64 = 4 << 20;
/// Growth is steady if each quarter of the window has more than this share of it.
const STEADY_DIVISOR: u64 = 8;

/// Stacks, page rounding and the allocator's slack explain this much resident growth, and this
/// share of it.
const MIN_UNEXPLAINED: u64 = 16 << 20;
const UNEXPLAINED_DIVISOR: u64 = 4;
/// Anonymous memory that rose by more than this share in the second half is still growing.
const STILL_GROWING_DIVISOR: u64 = 10;
/// No allocator's overhead makes resident memory this many times the live heap.
const MAX_OVERHEAD_FACTOR: u64 = 4;
/// Blocks that were freed this shortly before a reading may still be resident in it.
const READING_LAG: Nanos = SECOND / 4;

pub fn allocator_retention(
    process: &ProcessEvidence,
    resident: &ResidentEvidence,
) -> Option<Conclusion> {
    let accounting = resident.accounting?;
    let grace = MIN_RETENTION_TIME.max(process.heap_window / RETENTION_TIME_DIVISOR);
    let live = resident
        .max_live_heap(accounting.time.saturating_sub(grace), accounting.time)
        .saturating_add(resident.live_heap.high - resident.live_heap.bytes);
    let needed = live
        .saturating_add(live / ROUNDING_DIVISOR)
        .saturating_add(resident.live_blocks.saturating_mul(BLOCK_HEADER));
    let held = (accounting.live_heap + accounting.allocator).max(0) as u64;
    if held.saturating_sub(needed) < MIN_RETAINED.max(held / RETAINED_DIVISOR) {
        return None;
    }
    let (retained, pages) = (accounting.allocator.max(0) as u64, accounting.pages);
    let is_glibc = resident.allocator == Some(Allocator::Glibc);
    let diagnosis = Diagnosis::AllocatorRetention(Retention {
        allocator: resident.allocator,
        live: accounting.live_heap as u64,
        arena_heaps: (is_glibc && pages.arenas > 1).then_some(pages.arenas),
        huge_pages: (pages.huge >= retained / HUGE_PAGES_DIVISOR).then_some(pages.huge),
    });
    Some(Conclusion { rows: resident.peak_rows.clone(), ..Conclusion::new(diagnosis, retained) })
}

/// For a snapshot in which the allocator has `retained` free bytes resident.
pub fn free_in_snapshot(
    retained: u64,
    in_use: Amount,
    resident: &ResidentEvidence,
) -> Option<Conclusion> {
    let diagnosis = Diagnosis::AllocatorRetention(Retention {
        allocator: resident.allocator,
        live: in_use.bytes,
        arena_heaps: None,
        huge_pages: None,
    });
    let min_bytes = MIN_RETAINED.max(retained.saturating_add(in_use.bytes) / RETAINED_DIVISOR);
    (retained >= min_bytes).then(|| Conclusion::new(diagnosis, retained))
}

/// The anonymous memory that the process gained in the second half, if it grew in every quarter. This
/// shows the growth of a vector that is older than the trace, and was replaced only once in it.
pub fn steady_rise(process: &ProcessEvidence, resident: &ResidentEvidence) -> Option<u64> {
    let after = |quarters: u64| {
        let time = process.started.saturating_add(process.duration / 4 * quarters);
        let reading = resident.anonymous.iter().rfind(|level| level.time <= time);
        reading.or(resident.anonymous.first()).map_or(0, |level| level.bytes)
    };
    let levels = [0, 1, 2, 3, 4].map(after);
    let min_step = levels[4].checked_sub(levels[0])? / STEADY_DIVISOR;
    let is_steady = levels.is_sorted_by(|early, late| late.saturating_sub(*early) > min_step);
    is_steady.then(|| levels[4] - levels[2])
}

/// If more of the blocks became resident than was allocated, older blocks are being filled. That
/// explains growth which would otherwise be unexplained, or taken for the allocator's free memory.
pub fn older_blocks(evidence: &Evidence, found: &mut Vec<Conclusion>) {
    let Evidence { process, heap, resident, proof, .. } = evidence;
    let Some(whole) = &heap.blocks.whole_heap else { return };
    let filled = whole.resident_growth.saturating_sub(whole.growth.max(0)).max(0) as u64;
    let late = resident.anonymous.iter().skip_while(|level| level.time < process.halfway);
    let late_growth = late.clone().last().zip(late.map(|it| it.bytes).next());
    let is_still_filling = late_growth.is_some_and(|(last, first)| {
        last.bytes.saturating_sub(first) >= filled / UNEXPLAINED_DIVISOR
    });
    let is_named = found.iter().any(|it| matches!(it.diagnosis, Diagnosis::BlocksFilling { .. }));
    if filled < MIN_FILLED || !is_still_filling || is_named {
        return;
    }
    found.retain(|it| {
        !matches!(
            it.diagnosis,
            Diagnosis::UnexplainedGrowth { .. } | Diagnosis::AllocatorRetention(_)
        ) || filled < it.bytes / 2
    });
    let root = proof.as_ref().and_then(|it| it.largest_root).filter(|root| root.bytes >= filled);
    let holder = root.map(|root| root.root.to_owned());
    found.push(Conclusion::new(Diagnosis::OlderBlocksFilling { holder }, filled));
}

/// Resident growth that nothing explains. `mappings_grow` means that another conclusion has
/// already named the program's mappings.
pub fn unexplained(
    process: &ProcessEvidence,
    resident: &ResidentEvidence,
    mappings_grow: bool,
) -> Option<Conclusion> {
    let Some(accounting) = resident.accounting else { return beyond_heap(process, resident) };
    let mut late = resident.anonymous.iter().skip_while(|level| level.time < process.halfway);
    let still_growing = late.next().zip(late.last()).is_some_and(|(first, last)| {
        last.bytes > first.bytes.saturating_add(first.bytes / STILL_GROWING_DIVISOR)
    });
    let unattributed = if still_growing && !mappings_grow { accounting.anonymous } else { 0 };
    let bytes = u64::try_from(accounting.unexplained + unattributed).ok()?;
    let resident_growth = accounting.total.max(0) as u64;
    (bytes >= MIN_UNEXPLAINED.max(resident_growth / UNEXPLAINED_DIVISOR))
        .then(|| Conclusion::new(Diagnosis::UnexplainedGrowth { resident_growth }, bytes))
}

/// Without an accounting, all that can be said is that the heap is far too small for the growth.
fn beyond_heap(process: &ProcessEvidence, resident: &ResidentEvidence) -> Option<Conclusion> {
    let (resident_growth, last) = (process.growth.anonymous, resident.anonymous.last()?);
    let heap = if resident.heap_trace_ended_early {
        resident.peak_heap.high
    } else {
        resident.max_live_heap(last.time.saturating_sub(READING_LAG), Nanos::MAX)
    };
    let diagnosis = Diagnosis::GrowthBeyondHeap { resident_growth, heap };
    (resident_growth > MIN_UNEXPLAINED.max(heap.saturating_mul(MAX_OVERHEAD_FACTOR)))
        .then(|| Conclusion::new(diagnosis, resident_growth - heap))
}
