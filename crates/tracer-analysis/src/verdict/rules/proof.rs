//! Rules for a heap that was inspected. Proof goes before trend: a lost block is a finding whatever
//! its trend, and a block that the program still holds is one only if such blocks accumulate.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use tracer_format::ids::StackId;

use super::{SIGNIFICANT_BYTES, pools, resident, trend::MIN_WINDOW};
use crate::{
    verdict::{
        conclusion::{Conclusion, Diagnosis, Kind},
        evidence::{Evidence, ProcessEvidence, ProofEvidence, ResidentEvidence},
    },
    view::{Row, total},
};

/// The lost blocks of any further tests share one finding.
const MAX_TESTS: usize = 20;

pub fn of_heap(Evidence { process, pools, proof, .. }: &Evidence, found: &mut Vec<Conclusion>) {
    match proof {
        Some(proof) => correct(found, process, proof, &pools::explained_refills(pools)),
        None if process.trace_has_inspections => found.iter_mut().for_each(excuse_uninspected),
        None => {}
    }
}

/// Corrects what the trend has suggested about the heap's blocks, and adds the lost blocks that it
/// has not explained, apart from the `refills` of pools.
fn correct(
    found: &mut Vec<Conclusion>,
    process: &ProcessEvidence,
    proof: &ProofEvidence,
    refills: &FxHashSet<StackId>,
) {
    move_shared_blocks(found, proof);
    found.retain_mut(|conclusion| {
        narrow(conclusion, process, proof);
        conclusion.bytes = total(&conclusion.rows).bytes;
        !conclusion.rows.is_empty()
    });
    let explained: FxHashSet<_> =
        found.iter().flat_map(|it| &it.rows).map(|row| (row.thread, row.stack)).collect();
    let unexplained = |rows: &[Row]| {
        Vec::from_iter(
            rows.iter()
                .filter(|it| {
                    !explained.contains(&(it.thread, it.stack)) && !refills.contains(&it.stack)
                })
                .copied(),
        )
    };
    let mut others = proof.lost.get(&None).map(|rows| unexplained(rows)).unwrap_or_default();
    let in_tests = proof.lost.iter().filter(|(test, _)| test.is_some());
    let mut in_tests: Vec<_> = in_tests.map(|(_, rows)| unexplained(rows)).collect();
    in_tests.sort_by_key(|rows| Reverse(total(rows).bytes));
    others.extend(in_tests.split_off(in_tests.len().min(MAX_TESTS)).concat());
    let leaks = in_tests.into_iter().chain([others]);
    found.extend(leaks.filter_map(|rows| Conclusion::blaming(Diagnosis::Leaked, rows)));
}

/// Blocks that a variable holds did not outlive their threads by mistake, as when each request's thread
/// stores into a cache. If they pile up, that is the cache's growth.
fn move_shared_blocks(found: &mut Vec<Conclusion>, proof: &ProofEvidence) {
    let is_shared = |it: &Conclusion| {
        let holders = it.rows.iter().flat_map(|row| proof.holders_of(row));
        let held = holders
            .filter(|it| !it.may_be_stale)
            .fold(0u64, |sum, it| sum.saturating_add(it.bytes));
        it.diagnosis == Diagnosis::Outlived { accumulates: true } && held > it.bytes / 2
    };
    let Some(shared) = found.iter().position(is_shared).map(|at| found.remove(at)) else { return };
    match found.iter_mut().find(|it| it.diagnosis == Diagnosis::BlocksGrowing) {
        Some(growing) => growing.rows.extend(shared.rows),
        None => found.push(Conclusion { diagnosis: Diagnosis::BlocksGrowing, ..shared }),
    }
}

/// Takes out the rows of a conclusion that are proved harmless, or are better reported as a leak.
fn narrow(conclusion: &mut Conclusion, process: &ProcessEvidence, proof: &ProofEvidence) {
    let Conclusion { diagnosis, rows, .. } = conclusion;
    let is_held_on_purpose = |row: &Row| {
        let holders = proof.holders_of(row);
        proof.doubt.is_none() && !holders.is_empty() && holders.iter().all(|it| !it.may_be_stale)
    };
    let lost_stacks: FxHashSet<_> = proof.lost_stacks().collect();
    let in_tests = proof.lost.iter().filter(|(test, _)| test.is_some()).flat_map(|(_, rows)| rows);
    let test_stacks: FxHashSet<_> = in_tests.map(|row| row.stack).collect();
    let is_suspect = |row: &Row| {
        !test_stacks.contains(&row.stack)
            && (lost_stacks.contains(&row.stack) || !is_held_on_purpose(row))
    };
    match diagnosis {
        Diagnosis::Outlived { accumulates: false } => rows.retain(is_suspect),
        // Most short commands gather data until they end.
        Diagnosis::BlocksGrowing if process.exited && process.duration < MIN_WINDOW => {
            rows.retain(|row| lost_stacks.contains(&row.stack) || !is_held_on_purpose(row))
        }
        Diagnosis::UnfreedAtExit | Diagnosis::TooFewSamples => {
            rows.retain(is_suspect);
            // Most programs leave a little to the kernel, and what is lost of it is found as a leak.
            if proof.doubt.is_none() && total(rows).bytes < SIGNIFICANT_BYTES {
                rows.clear();
            }
            if *diagnosis == Diagnosis::TooFewSamples {
                rows.retain(|row| proof.lost_in(row).is_empty());
            }
        }
        _ if diagnosis.kind() == Kind::Unknown => rows.retain(|row| proof.lost_in(row).is_empty()),
        _ => {}
    }
}

/// Beside processes whose leaks are proved, a short one is not accused of what most programs leave
/// to the kernel.
fn excuse_uninspected(conclusion: &mut Conclusion) {
    if conclusion.diagnosis == Diagnosis::UnfreedAtExit && conclusion.bytes < SIGNIFICANT_BYTES {
        (conclusion.diagnosis, conclusion.bytes) = (Diagnosis::ExitedUninspected, 0);
    }
}

/// The lost blocks that are older than the trace or were not sampled, if they are worth a finding.
pub fn untraced_leak(process: &ProcessEvidence, proof: &ProofEvidence) -> Option<Conclusion> {
    // In a trace from the start, they are only the sampling error of the lost blocks that were traced.
    let is_sampling_error = process.traced_from_exec && !proof.lost.is_empty();
    Conclusion::blaming(Diagnosis::LeakedUntraced, proof.lost_untraced.clone())
        .filter(|leak| leak.bytes >= SIGNIFICANT_BYTES && !is_sampling_error)
}

/// Reorders conclusions that are sorted by their bytes. A leak comes before blocks whose trend is
/// undecided, and one that has no stack comes after the problems that have. The allocator's free memory
/// is bounded by the peak, so it comes after blocks that are lost or growing, if those are significant.
pub fn rank(found: &mut Vec<Conclusion>, untraced_leak: Option<Conclusion>) {
    let is_undecided =
        |it: &Conclusion| it.diagnosis.kind() == Kind::Unknown && !it.rows.is_empty();
    if found.iter().any(|it| it.diagnosis == Diagnosis::Leaked) {
        found.sort_by_key(is_undecided);
    }
    let is_of_blocks = |it: &Conclusion| {
        matches!(it.diagnosis.kind(), Kind::Leak | Kind::HeapGrowth | Kind::Outlived)
    };
    if found.iter().any(|it| {
        is_of_blocks(it)
            && it.bytes >= SIGNIFICANT_BYTES
            && it.diagnosis != Diagnosis::UnfreedAtExit
    }) {
        found.sort_by_key(|it| is_undecided(it) || it.diagnosis.kind() == Kind::AllocatorRetention);
    }
    let last_alarm = found.iter().rposition(|it| it.diagnosis.kind().is_alarm());
    let at = last_alarm.map_or(0, |at| at + 1);
    found.splice(at..at, untraced_leak);
}

/// The conclusions about a snapshot, ordered by the bytes that they explain. Never empty.
pub fn of_snapshot(proof: &ProofEvidence, resident: &ResidentEvidence) -> Vec<Conclusion> {
    let in_use = proof.leaked + proof.reachable;
    if in_use.is_empty() {
        let reason = proof.doubt.unwrap_or("it has no block of malloc's").to_owned();
        return vec![Conclusion::new(Diagnosis::NotInspected { reason }, 0)];
    }
    let mut found =
        Vec::from_iter(Conclusion::blaming(Diagnosis::LeakedUntraced, proof.lost_untraced.clone()));
    if let Some(root) = proof.largest_root
        && root.bytes >= total(&proof.lost_untraced).bytes
    {
        let diagnosis = Diagnosis::Retained {
            in_use: in_use.bytes,
            holder: root.root.to_owned(),
            held: root.bytes,
        };
        found.push(Conclusion::new(diagnosis, proof.reachable.bytes));
    }
    found.extend(proof.free.and_then(|free| resident::free_in_snapshot(free, in_use, resident)));
    found.sort_by_key(|conclusion| Reverse(conclusion.bytes));
    if found.is_empty() {
        found.push(Conclusion::new(Diagnosis::AllLeaksSuppressed, 0));
    }
    found
}
