//! The thresholds of the verdict, and pure functions from evidence to conclusions.
//!
//! A constant that ends in `_DIVISOR` is a share: 4 means a quarter.

mod blocks;
mod kernel;
mod mappings;
mod no_growth;
mod pools;
mod proof;
mod resident;
#[cfg(test)]
mod tests;
mod trend;
mod working_life;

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

/// What a rule needs of the trace.
#[derive(Clone, Copy)]
enum Needs {
    /// The allocator's blocks were seen.
    Blocks,
    /// The address space is still there, which after an `exec` it is not.
    Memory,
    /// Both, and the program has no heap but the allocator's.
    WholeHeap,
}

/// It adds to the conclusions of the rules before it, or corrects them.
type Rule = fn(&Evidence, &mut Vec<Conclusion>);

const RULES: [(Needs, Rule); 16] = [
    // Blocks that pile up, or that outlive their threads, are the usual cause and have a stack.
    (Needs::Blocks, blocks::of_heap),
    // Proof goes before trend: a lost block is a finding, and a held one only if such blocks pile up.
    (Needs::Blocks, proof::of_heap),
    // A program that tidies up for its exit hides what grew until then.
    (Needs::Blocks, |it, found| {
        let life = it.heap.working_life.as_ref();
        found.extend(
            life.and_then(|life| {
                working_life::freed_for_exit(&it.process, life, &it.heap.blocks.rows)
            }),
        )
    }),
    // A pool hides its users from the heap.
    (Needs::Blocks, |it, found| {
        found.extend(it.pools.iter().flat_map(|pool| pools::conclude(&it.process, pool)))
    }),
    // Free memory that the allocator keeps is resident all the same.
    (Needs::WholeHeap, |it, found| {
        found.extend(resident::allocator_retention(&it.process, &it.resident))
    }),
    // A large block grows page by page, with no allocation to show it.
    (Needs::WholeHeap, |it, found| {
        if found.iter().all(|it| it.diagnosis == Diagnosis::LateStep)
            && !it.resident.heap_trace_ended_early
            && let Some(filling) = mappings::filling_blocks(&it.mappings, &it.heap).or_else(|| {
                let rise = resident::steady_rise(&it.process, &it.resident)?;
                mappings::filled(rise, &found.first()?.rows, &it.heap.blocks.history)
            })
        {
            *found = vec![filling];
        }
    }),
    // Without probes, the calls that make the allocator ask for memory are a sample of the growth.
    (Needs::Memory, |it, found| {
        found.extend(
            mappings::allocator_growth(&it.mappings).filter(|_| it.resident.heap_trace_ended_early),
        )
    }),
    // Thread stacks and the program's own mappings never pass through the allocator.
    (Needs::Memory, |it, found| found.extend(mappings::thread_stacks(&it.process, &it.mappings))),
    (Needs::Memory, |it, found| {
        found.extend(mappings::program_mappings(&it.process, &it.mappings, &it.resident))
    }),
    (Needs::Memory, |it, found| {
        found.extend(mappings::unmapped_for_exit(&it.process, &it.mappings, found))
    }),
    // A collector lets its heap grow for a while, however little is alive.
    (Needs::Memory, |it, found| mappings::excuse_garbage(&it.process, found)),
    // A copied page was resident already, so the process's size does not show it.
    (Needs::Memory, |it, found| found.extend(kernel::copy_on_write(&it.pages))),
    // The OOM killer counts the cgroup's tmpfs files and the kernel's memory too.
    (Needs::Memory, |it, found| {
        let both = |cgroup| [kernel::shared_memory(cgroup), kernel::kernel_memory(cgroup)];
        found.extend(it.cgroup.iter().flat_map(both).flatten())
    }),
    // Resident growth that no rule explains forbids `no-growth`.
    (Needs::WholeHeap, |it, found| {
        let mappings_grow = (found.iter()).any(|it| {
            it.diagnosis.kind() == Kind::MappedGrowth || it.diagnosis == Diagnosis::MayBeGarbage
        });
        found.extend(resident::unexplained(&it.process, &it.resident, mappings_grow))
    }),
    // Such growth may lie in blocks that are older than the trace.
    (Needs::Memory, resident::older_blocks),
    // Pages that the kernel may take back at any time are resident, but no leak.
    (Needs::Memory, |it, found| kernel::lazy_free(&it.pages, found)),
];

/// The conclusions about one process, the most important first. Never empty.
pub fn conclude(evidence: &Evidence) -> Vec<Conclusion> {
    let Evidence { process, heap, resident, proof, .. } = evidence;
    if let Some(time) = process.cut_at {
        let live = heap.blocks.live.bytes;
        return vec![Conclusion::new(Diagnosis::RecordingCut { time, live }, 0)];
    }
    if process.is_snapshot {
        let reason = process.not_inspected.clone().unwrap_or("it has no inspection".into());
        let failed = vec![Conclusion::new(Diagnosis::NotInspected { reason }, 0)];
        return proof.as_ref().map_or(failed, |proof| proof::of_snapshot(proof, resident));
    }
    let mut found = Vec::new();
    for (needs, rule) in RULES {
        let applies = match needs {
            Needs::Blocks => process.blind_spot.is_none() || process.has_native_blocks,
            Needs::Memory => !process.replaced_by_exec,
            Needs::WholeHeap => process.blind_spot.is_none() && !process.replaced_by_exec,
        };
        if applies {
            rule(evidence, &mut found);
        }
    }
    weigh_address_space(&mut found);
    found.sort_by_key(|conclusion| Reverse(conclusion.bytes));
    proof::rank(&mut found, proof.as_ref().and_then(|it| proof::untraced_leak(process, it)));
    if found.is_empty() {
        found.push(Conclusion::new(no_growth::diagnose(evidence), 0));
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
