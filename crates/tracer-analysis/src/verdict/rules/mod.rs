//! The thresholds of the verdict, and pure functions from evidence to conclusions.
//!
//! A constant that ends in `_DIVISOR` is a share: 4 means a quarter.

mod blocks;
mod mappings;
mod no_growth;
mod pools;
mod proof;
mod resident;
#[cfg(test)]
mod tests;
mod trend;

use std::cmp::Reverse;

use super::{
    conclusion::{Conclusion, Diagnosis, Kind},
    evidence::Evidence,
};
use crate::view::total;

/// Start-up and lazy initialization leave up to this much behind, so a smaller amount needs
/// stronger evidence to count as a leak.
const SIGNIFICANT_BYTES: u64 = 1 << 20;
/// The kernel's figures confirm a traced rise if the process grew by this share of it. The rest may
/// have fitted into memory that the allocator already had.
const CONFIRMATION_DIVISOR: u64 = 4;

/// The conclusions about one process, the most important first. Never empty.
pub fn conclude(evidence: &Evidence) -> Vec<Conclusion> {
    let Evidence { process, heap, pools, mappings, resident, cgroup, proof } = evidence;
    if let Some(time) = process.cut_at {
        let live = heap.blocks.live.bytes;
        return vec![Conclusion::new(Diagnosis::RecordingCut { time, live }, 0)];
    }
    if process.is_snapshot {
        let reason = process.not_inspected.clone().unwrap_or("it has no inspection".into());
        let failed = vec![Conclusion::new(Diagnosis::NotInspected { reason }, 0)];
        return proof.as_ref().map_or(failed, |proof| proof::of_snapshot(proof, resident));
    }
    let heap_is_seen = process.blind_spot.is_none();
    let mut found = Vec::new();
    if heap_is_seen {
        let refills = pools::explained_refills(pools);
        let rows = heap.blocks.rows.iter().filter(|row| !refills.contains(&row.stack));
        found = blocks::conclude(process, &heap.blocks, &Vec::from_iter(rows.copied()));
        if let Some(proof) = proof {
            found = proof::correct(found, proof, &refills);
        } else if process.trace_has_inspections {
            found.iter_mut().for_each(proof::excuse_uninspected);
        }
        found.extend(pools.iter().flat_map(|pool| pools::conclude(process, pool)));
    }
    // `exec` has released the whole address space.
    if !process.replaced_by_exec {
        if heap_is_seen {
            found.extend(resident::allocator_retention(process, resident));
        }
        if heap_is_seen && found.is_empty() && !resident.heap_trace_ended_early {
            found.extend(mappings::filling_blocks(mappings, &heap.blocks.rows));
        }
        if resident.heap_trace_ended_early {
            found.extend(mappings::allocator_growth(mappings));
        }
        found.extend(mappings::thread_stacks(process, mappings));
        found.extend(mappings::program_mappings(process, mappings, resident));
        found.extend(cgroup.as_ref().and_then(resident::shared_memory));
        if heap_is_seen {
            let mappings_grow = found.iter().any(|it| it.diagnosis.kind() == Kind::MappedGrowth);
            found.extend(resident::unexplained(process, resident, mappings_grow));
        }
    }
    weigh_address_space(&mut found);
    found.sort_by_key(|conclusion| Reverse(conclusion.bytes));
    proof::rank(&mut found, proof.as_ref().and_then(|it| proof::untraced_leak(process, it)));
    if found.is_empty() {
        let is_proved =
            proof.as_ref().is_some_and(|it| it.doubt.is_none() && it.lost_untraced.is_empty());
        found.push(Conclusion::new(no_growth::diagnose(process, heap, resident, is_proved), 0));
    }
    found
}

fn is_confirmed(rise: u64, process_growth: u64) -> bool {
    process_growth >= rise / CONFIRMATION_DIVISOR
}

/// A conclusion about mappings starts out with their resident bytes. Address space can run out too,
/// so it is given their whole size, unless another conclusion explains more resident memory.
fn weigh_address_space(conclusions: &mut [Conclusion]) {
    let is_of_mappings =
        |it: &Conclusion| matches!(it.diagnosis.kind(), Kind::MappedGrowth | Kind::ThreadStacks);
    let others = conclusions.iter().filter(|it| !is_of_mappings(it));
    let largest_other = others.map(|it| it.bytes).max().unwrap_or(0);
    for conclusion in conclusions.iter_mut().filter(|it| is_of_mappings(it)) {
        if largest_other < SIGNIFICANT_BYTES.max(conclusion.bytes) {
            conclusion.bytes = total(&conclusion.rows).bytes;
        }
    }
}
