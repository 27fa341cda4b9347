//! Rules for address space that accumulates: the program's own mappings, and thread stacks.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, SECOND},
    recording::Backing,
};

use super::{SIGNIFICANT_BYTES, is_confirmed, trend::Trend, working_life};
use crate::{
    accounting::may_be_heap,
    languages::{LanguageRuntime, RuntimeMemory},
    verdict::{
        conclusion::{Conclusion, Diagnosis},
        evidence::{
            BackingEvidence, HeapEvidence, History, MappingEvidence, ProcessEvidence,
            ResidentEvidence,
        },
    },
    view::{Row, total},
};

/// Every mapping takes whole pages, so a few small ones soon add up to this much.
const MIN_MAPPED: u64 = 256 << 10;
/// Fewer mappings may be a fixed set of buffers or arenas.
const MIN_MAPPINGS: u64 = 8;
/// A runtime maps its first few arenas one after the other, for about this long and up to this size.
const STARTUP_TIME: Nanos = 5 * SECOND;
const STARTUP_BYTES: u64 = 4 << 20;
/// A runtime reserves its heap at once and touches more and more of it. Less than this is warm-up.
const MIN_TOUCHED: u64 = 4 << 20;
/// A block that was replaced by a larger one in this many segments of the window has no fixed size.
const MIN_ENLARGED: usize = 2;
/// More blocks would show a trend of their own.
const MAX_VECTORS: u64 = 32;

/// V8 and the JVM enlarge the heap of a healthy program for about this long, and up to this size.
const COLLECTOR_WARM_UP: Nanos = 60 * SECOND;
const MAX_GARBAGE: u64 = 1 << 30;

/// glibc keeps up to 40 MiB of the stacks of joined threads for reuse.
const STACK_CACHE: u64 = 41 << 20;
/// Fewer stacks of exited threads may be waiting to be joined.
const MIN_UNJOINED: u64 = 8;
/// Below this share of all stacks, those of exited threads are not the main cause.
const UNJOINED_DIVISOR: u64 = 2;
/// A smaller number of running threads may be a thread pool that is still filling.
const MIN_ACCUMULATING_THREADS: u64 = 32;

pub fn program_mappings(
    process: &ProcessEvidence,
    mappings: &MappingEvidence,
    resident: &ResidentEvidence,
) -> Vec<Conclusion> {
    let mut rows: Vec<_> = [&mappings.anonymous, &mappings.file, &mappings.shared]
        .into_iter()
        .flat_map(|backing| leaked(process, backing, resident.peak_heap.bytes))
        .collect();
    rows.sort_by_key(|row| Reverse(row.amount.bytes));
    let purposes = [None, Some(RuntimeMemory::Objects), Some(RuntimeMemory::Code)].into_iter();
    let conclusions = purposes.filter_map(|purpose| {
        let mut rows = rows.clone();
        rows.retain(|row| mappings.purposes.get(&row.stack).copied() == purpose);
        let bytes = mappings.resident_in(&rows);
        let diagnosis =
            Diagnosis::MappingsGrowing { resident: resident.accounting.map(|_| bytes), purpose };
        Some(Conclusion { bytes, ..Conclusion::blaming(diagnosis, rows)? })
    });
    conclusions.collect()
}

/// A runtime unmaps its heap as it ends. `found` are the conclusions about what stayed mapped.
pub fn unmapped_for_exit(
    process: &ProcessEvidence,
    mappings: &MappingEvidence,
    found: &[Conclusion],
) -> Option<Conclusion> {
    let life = mappings.working_life.as_ref()?;
    let left = Vec::from_iter(found.iter().flat_map(|it| &it.rows).copied());
    // A runtime's heap grows in a few large steps.
    let min_segments =
        if process.runtime.is_some() { 0 } else { working_life::MIN_RISING_SEGMENTS };
    let working_life::Freed { mut rows, per_second, .. } =
        working_life::freed_rows(process, life, &left, min_segments)?;
    let purpose_of = |row: &Row| mappings.purposes.get(&row.stack).copied();
    let purpose = purpose_of(rows.iter().max_by_key(|row| row.amount.bytes)?);
    rows.retain(|row| purpose_of(row) == purpose);
    let diagnosis = Diagnosis::MappedUntilExit { life: life.history.window, per_second, purpose };
    Conclusion::blaming(diagnosis, rows).filter(|it| it.bytes >= STARTUP_BYTES)
}

pub fn excuse_garbage(process: &ProcessEvidence, found: &mut [Conclusion]) {
    let is_warming_up = process.runtime.is_some_and(LanguageRuntime::is_virtual_machine)
        && process.duration < COLLECTOR_WARM_UP;
    for conclusion in found.iter_mut().filter(|it| is_warming_up && it.bytes < MAX_GARBAGE) {
        if let Diagnosis::MappingsGrowing { purpose, .. }
        | Diagnosis::MappedUntilExit { purpose, .. } = conclusion.diagnosis
            && purpose == Some(RuntimeMemory::Objects)
        {
            conclusion.diagnosis = Diagnosis::MayBeGarbage;
        }
    }
}

fn leaked(process: &ProcessEvidence, mappings: &BackingEvidence, peak_heap: u64) -> Vec<Row> {
    let mut groups: Vec<_> = mappings.program.iter().collect();
    if !may_be_heap(peak_heap, total(&mappings.unknown_owner.concat()).bytes) {
        groups.extend(&mappings.unknown_owner);
    }
    if Trend::of(&mappings.history).is_none() {
        // Without a trend, only the many mappings that one stack left at the exit count.
        let is_trusted = process.blind_spot.is_none() || !process.has_caveats;
        groups.retain(|rows| {
            let left = total(rows);
            let is_large = left.blocks >= MIN_MAPPINGS && left.bytes >= SIGNIFICANT_BYTES;
            process.exited && is_trusted && is_large
        });
        return groups.into_iter().flatten().copied().collect();
    }
    let mut rows: Vec<_> = groups.into_iter().flatten().copied().collect();
    let mapped = growing(process, &mappings.history, &rows, mappings.backing == Backing::Anonymous);
    let touched = growing(process, &mappings.resident_history, &mappings.resident, true)
        .filter(|rows| total(rows).bytes >= MIN_TOUCHED);
    let stacks: FxHashSet<_> =
        mapped.into_iter().chain(touched).flatten().map(|row| row.stack).collect();
    rows.retain(|row| stacks.contains(&row.stack));
    rows
}

/// The rows that grow. `is_private` means that their growth would show in the process's own size.
fn growing(
    process: &ProcessEvidence,
    history: &History,
    rows: &[Row],
    is_private: bool,
) -> Option<Vec<Row>> {
    let growth = Trend::of(history)?.growing(rows)?;
    // As in the heap, the release of a mapping from before the window is not seen.
    let process_growth = process.growth.data.max(process.growth.resident);
    let confirmed =
        process.traced_from_exec || !is_private || is_confirmed(growth.rise, process_growth);
    let held = total(&growth.rows);
    let is_startup =
        held.blocks < MIN_MAPPINGS && held.bytes < STARTUP_BYTES && process.duration < STARTUP_TIME;
    (confirmed && !is_startup && held.bytes >= MIN_MAPPED).then_some(growth.rows)
}

/// For a heap whose probes were off. An allocator asks the kernel for memory inside the call that
/// needs it, so the stacks of those requests are a sample of the calls that make the heap grow.
pub fn allocator_growth(mappings: &MappingEvidence) -> Option<Conclusion> {
    let growth = Trend::of(&mappings.anonymous.resident_history)?.growing(&mappings.allocator)?;
    Conclusion::blaming(Diagnosis::AllocatorGrowing, growth.rows)
        .filter(|conclusion| conclusion.bytes >= SIGNIFICANT_BYTES)
}

/// A vector that grows is replaced ever more rarely, so the trend of live bytes misses it. But its pages
/// become resident one after the other.
pub fn filling_blocks(mappings: &MappingEvidence, heap: &HeapEvidence) -> Option<Conclusion> {
    let anonymous = &mappings.anonymous;
    let in_the_end = || {
        let growth = Trend::of(&anonymous.resident_history)?.growing(&mappings.allocator)?;
        filled(growth.rise, &heap.blocks.rows, &heap.blocks.history)
    };
    in_the_end().or_else(|| {
        let (pages, blocks) = anonymous.resident_life.as_ref().zip(heap.working_life.as_ref())?;
        let growth = working_life::growing(pages)?;
        filled(growth.rise, &blocks.rows, &blocks.history)
    })
}

/// Blames the blocks that are large enough to have taken `rise` more resident bytes.
pub fn filled(rise: u64, blocks: &[Row], history: &History) -> Option<Conclusion> {
    let was_enlarged = |row: &Row| {
        history.curves.get(&row.stack).is_some_and(|it| it.rising_segments().len() >= MIN_ENLARGED)
    };
    let is_filling = |row: &&Row| {
        let Amount { bytes, blocks, .. } = row.amount;
        rise >= MIN_TOUCHED && bytes / blocks.max(1) >= rise
            || (MIN_MAPPED..=bytes).contains(&rise) && blocks <= MAX_VECTORS && was_enlarged(row)
    };
    let rows = blocks.iter().filter(is_filling).copied().collect();
    Conclusion::blaming(Diagnosis::BlocksFilling { rise }, rows)
}

pub fn thread_stacks(process: &ProcessEvidence, mappings: &MappingEvidence) -> Option<Conclusion> {
    let (rows, history) = (&mappings.thread_stacks, &mappings.anonymous.history);
    let (stacks, mapped) = (total(rows).blocks, total(rows).bytes);
    let exited = stacks.saturating_sub(mappings.running_threads);
    let grows = growing(process, history, rows, true).is_some();
    let exceeds_cache =
        exited.saturating_sub(1).saturating_mul(mapped / stacks.max(1)) > STACK_CACHE;
    let is_level = !grows && Trend::of(history).is_some() && !process.exited;
    let are_unjoined = exited >= MIN_UNJOINED.max(stacks / UNJOINED_DIVISOR)
        && (exceeds_cache || grows)
        && !is_level;
    let resident = mappings.resident_in(rows);
    let diagnosis = if are_unjoined {
        Diagnosis::UnjoinedThreads { threads: exited, resident }
    } else if grows && stacks >= MIN_ACCUMULATING_THREADS {
        Diagnosis::ThreadsAccumulating { resident }
    } else {
        return None;
    };
    Some(Conclusion { bytes: resident, ..Conclusion::blaming(diagnosis, rows.clone())? })
}
