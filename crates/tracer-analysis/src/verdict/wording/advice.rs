//! The sentence that says what to do about a conclusion.

use tracer_format::{amount::about, ids::SECOND, names, recording::Allocator, units::size};

use super::Context;
use crate::{
    describe::remedy_for_data_gap,
    verdict::{
        conclusion::{Diagnosis, KernelUse, NoGrowth, Retention},
        evidence::Attribution,
    },
};

pub fn next_step(diagnosis: &Diagnosis, from: &Attribution, context: &Context) -> String {
    let site = &from.site;
    match diagnosis {
        Diagnosis::RecordingCut { .. } => {
            "To judge the time before the cut, give --until a moment within it.".into()
        }
        Diagnosis::HeapNotSeen(_) | Diagnosis::NotInspected { .. } | Diagnosis::AllLeaksSuppressed | Diagnosis::NoGrowth(NoGrowth { late_peak: None, .. }) => {
            String::new()
        }
        Diagnosis::Incomplete(gap) => remedy_for_data_gap(*gap).into(),
        Diagnosis::NoGrowth(NoGrowth { late_peak: Some(peak), .. }) => format!(
            "It held {}{} before it tidied up. To judge the time until then, report with --until {}ms.",
            about(context.sampled),
            size(peak.bytes),
            peak.time.div_ceil(SECOND / 1000)
        ),
        Diagnosis::BlocksGrowing | Diagnosis::UnfreedAtExit if from.may_be_untraced_pool => {
            format!("If {site} fills a pool, add --pool ALLOC:FREE to see who keeps its blocks.")
        }
        Diagnosis::BlocksGrowing | Diagnosis::Outlived { accumulates: true }
            if let Some(held) = context.proved.holder
                && held.bytes > from.amount.bytes / 2
                && !held.may_be_stale =>
        {
            format!("Bound how many of the blocks from {site} are kept by {}.", names::of_type(held.root))
        }
        Diagnosis::BlocksGrowing | Diagnosis::UnfreedAtExit
            if context.proved.lost_bytes > from.amount.bytes / 2 =>
        {
            free_before_losing(site)
        }
        Diagnosis::Leaked => free_before_losing(site),
        Diagnosis::LeakedUntraced if let Some(origin) = from.likely_origin => {
            format!("Check first whether every block from {} is freed.", origin.located())
        }
        Diagnosis::LeakedUntraced if context.is_snapshot => {
            "If it still leaks, `tracer attach` shows which code allocates such blocks.".into()
        }
        Diagnosis::LeakedUntraced => {
            "Trace it while it leaks, or from its start with `tracer run`, to see the stacks.".into()
        }
        Diagnosis::Retained { holder, .. } => format!(
            "If that is too much, bound what is kept by {}. `tracer diff` of two snapshots shows what grows.", names::of_type(holder)
        ),
        Diagnosis::BlocksGrowing | Diagnosis::UnfreedAtExit => {
            format!("Find out why the blocks from {site} are not freed, or bound what keeps them.")
        }
        Diagnosis::BlocksFilling { .. } => format!("Bound the array or buffer that {site} allocates."),
        Diagnosis::OlderBlocksFilling { .. } => {
            "Bound the array or buffer that grows. With --event faults, the report shows which code writes to it.".into()
        }
        Diagnosis::GrewUntilExit { .. } => {
            format!("Bound how many of the blocks from {site} are kept while it runs.")
        }
        Diagnosis::KernelMemoryGrowing { used_for, .. } => match used_for {
            KernelUse::NegativeDentries => {
                "The kernel drops them before it kills anything. To stop the growth, find what looks up ever new names."
            }
            KernelUse::Sockets => "Look for sockets and pipes that are never read or closed: `ss -xtmp` lists their queues.",
            KernelUse::Other => "Look for files, sockets or watches that are never closed. `slabtop` shows what grows.",
        }
        .into(),
        Diagnosis::CopyOnWrite { .. } => {
            "Keep what is written after the fork apart from what is only read. --event faults shows which code writes.".into()
        }
        Diagnosis::LazilyFreed => {
            "Nothing is lost. If resident memory must fall at once, give the pages up with MADV_DONTNEED.".into()
        }
        Diagnosis::AllocatorGrowing => format!(
            "Check first whether the blocks from {site} are freed. That call made the heap grow, but \
             frees were not seen: --max-overhead off shows which blocks stay."
        ),
        Diagnosis::Outlived { .. } => format!(
            "Free what {site} allocates before its thread ends, or hand it to a thread that will."
        ),
        Diagnosis::ExitedUninspected => "To see whether any is lost, add --inspect always.".into(),
        Diagnosis::TooFewSamples => "Run it with --sample all.".into(),
        Diagnosis::PossibleTurnover { .. } if context.was_not_inspected => {
            "`tracer snapshot` shows whether they are leaked.".into()
        }
        Diagnosis::LateStep | Diagnosis::MayBeGarbage | Diagnosis::WindowTooShort | Diagnosis::PossibleTurnover { .. } => {
            let continues = context.recording_continues;
            if continues { "Give a later --until." } else { "Trace it for longer." }.into()
        }
        Diagnosis::PoolSizesAreAddresses { pool } => {
            format!("Say where the size is, as in --pool {pool},size=arg1:...")
        }
        Diagnosis::Stranded => format!(
            "Flush a thread's cache when it exits, or have {site} return blocks to a shared list."
        ),
        Diagnosis::PoolCacheGrowing => format!(
            "Bound the cache that {site} fills, or let the threads that take blocks reach it."
        ),
        Diagnosis::MappingsGrowing { .. } | Diagnosis::MappedUntilExit { .. } => format!(
            "Unmap what {site} maps. If it is an allocator's, --event faults or --pool shows who fills it."
        ),
        Diagnosis::UnjoinedThreads { .. } => {
            format!("Join or detach the threads that {site} starts.")
        }
        Diagnosis::ThreadsAccumulating { .. } => {
            format!("--event off-cpu shows where the threads that {site} starts are waiting.")
        }
        Diagnosis::AllocatorRetention(retention) => retention_advice(retention),
        Diagnosis::SharedMemoryGrowing { .. } => {
            "Look for files that pile up in /dev/shm, /tmp or a memory-backed volume, deleted but open ones too.".into()
        }
        Diagnosis::UnexplainedGrowth { .. } => {
            "Add --event faults to see which stacks touch new pages.".into()
        }
        Diagnosis::GrowthBeyondHeap { .. } => {
            "Trace it without --no-mappings, as root or with CAP_DAC_READ_SEARCH, to see where that went.".into()
        }
    }
}

fn free_before_losing(site: &str) -> String {
    format!("Free what {site} allocates before the last pointer to it is dropped.")
}

fn retention_advice(retention: &Retention) -> String {
    let advice = match retention.allocator {
        _ if retention.arena_heaps.is_some() => {
            "Set MALLOC_ARENA_MAX=1 or 2 so that threads share, or call malloc_trim(0) after large frees."
        }
        Some(Allocator::Glibc) => {
            "Call malloc_trim(0) after large frees, and keep long-lived blocks apart from short-lived ones."
        }
        Some(Allocator::Jemalloc) => {
            "Set MALLOC_CONF=background_thread:true,dirty_decay_ms:1000 so that free pages go back sooner."
        }
        Some(Allocator::Tcmalloc) => {
            "Raise TCMALLOC_RELEASE_RATE, or call MallocExtension_ReleaseFreeMemory() after large frees."
        }
        Some(Allocator::Mimalloc) => "Call mi_collect(true) after large frees.",
        _ => {
            "Keep long-lived blocks apart from short-lived ones, since one live block holds its whole page."
        }
    };
    match retention.huge_pages {
        Some(_) => {
            format!("{advice} Turn transparent huge pages off for it, since each is kept whole.")
        }
        None => advice.into(),
    }
}
