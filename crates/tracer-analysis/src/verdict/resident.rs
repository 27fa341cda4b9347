//! Memory that no live block or mapping of the program accounts for.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::about,
    ids::{Nanos, ProcessId, SECOND},
    model::Model,
    recording::{Allocator, Group, Reading},
    units::{count, size},
};

use super::{Finding, Judge, Kind};
use crate::{
    accounting::{Accounting, group_readings},
    trend::most_live,
    view::View,
};

const MIN_KEPT: u64 = 8 << 20;
/// What an allocator needs for a block beside its bytes, and the part that it may round up by.
const HEADER: u64 = 32;
const ROUNDING: u64 = 4;
/// Memory that was freed more recently may be on its way back, or the program on its way out.
const MIN_HOLD: Nanos = SECOND * 3 / 20;
/// Less resident growth than this is explained by stacks, page rounding and the allocator's slack.
const MIN_UNEXPLAINED: u64 = 16 << 20;
const MIN_OUTSIDE: u64 = 8 << 20;

/// The process that was traced for longest in each cgroup. All are found when the first is asked for.
#[derive(Default)]
pub struct Eldest(OnceCell<FxHashMap<u64, (Nanos, ProcessId)>>);

impl Eldest {
    fn of(&self, model: &Model, group: Group) -> Option<ProcessId> {
        let all = self.0.get_or_init(|| {
            let mut all = FxHashMap::default();
            for process in model.processes() {
                let Some(group) = process.readings.last().and_then(|it| it.group) else { continue };
                let this = (model.life(process), process.id);
                all.entry(group.id).and_modify(|it| *it = this.max(*it)).or_insert(this);
            }
            all
        });
        all.get(&group.id).map(|it| it.1)
    }
}

impl<'a> Judge<'a, '_> {
    pub(super) fn retention(&self) -> Option<Finding<'a>> {
        let (Self { model, process, .. }, accounting) = (self, self.accounting?);
        let hold = MIN_HOLD.max(model.heap_window(process) / 16);
        let lately =
            most_live(&process.heap, accounting.time.saturating_sub(hold), accounting.time);
        let live = View::Live.total(model, process, None);
        let most = lately.saturating_add(live.interval(process.mean).1 - live.bytes);
        let needed =
            most.saturating_add(most / ROUNDING).saturating_add(live.blocks.saturating_mul(HEADER));
        let held = (accounting.live_heap + accounting.allocator).max(0) as u64;
        held.checked_sub(needed).filter(|&spare| spare >= MIN_KEPT.max(held / 4))?;
        let (kept, Accounting { pages, .. }) = (accounting.allocator.max(0) as u64, accounting);
        let allocator = process.allocators().last();
        let mut summary = format!(
            "{} keeps {} resident beside the {}{} that are live",
            allocator
                .filter(|&it| it != Allocator::Custom)
                .map_or("The allocator", Allocator::name),
            size(kept),
            about(process.is_sampled()),
            size(accounting.live_heap as u64)
        );
        let in_arenas = allocator == Some(Allocator::Glibc) && pages.arenas > 1;
        if in_arenas {
            summary += &format!(", in {} heaps of its threads' arenas", count(pages.arenas));
        }
        let mut next = match allocator {
            _ if in_arenas => "Set MALLOC_ARENA_MAX=1 or 2 so that threads share, or call malloc_trim(0) after large frees.",
            Some(Allocator::Glibc) => "Call malloc_trim(0) after large frees, and keep long-lived blocks apart from short-lived ones.",
            Some(Allocator::Jemalloc) => "Set MALLOC_CONF=background_thread:true,dirty_decay_ms:1000 so that free pages go back sooner.",
            Some(Allocator::Tcmalloc) => "Raise TCMALLOC_RELEASE_RATE, or call MallocExtension_ReleaseFreeMemory() after large frees.",
            Some(Allocator::Mimalloc) => "Call mi_collect(true) after large frees.",
            _ => "Keep long-lived blocks apart from short-lived ones, since one live block holds its whole page.",
        }
        .to_owned();
        if pages.huge >= kept / 4 {
            summary += &format!(", and {} of its memory is in huge pages", size(pages.huge));
            next += " Turn transparent huge pages off for it, since each is kept whole.";
        }
        let at_peak: Vec<_> = View::Peak.rows(model, process, None).collect();
        let stack = self.source(&at_peak).map(|it| it.stack).unwrap_or_default();
        Some(Finding { stack, ..Finding::new(Kind::AllocatorRetention, kept, summary + ".", next) })
    }

    /// A cgroup is shared, so the growth must be this process's doing, or nobody else's.
    pub(super) fn outside(&self) -> Option<Finding<'a>> {
        let readings = group_readings(self.process);
        let outside =
            |(reading, group): &(&Reading, Group)| group.shared.saturating_sub(reading.shared);
        let (first, last) = (readings.first()?, readings.last()?);
        let grown = outside(last).checked_sub(outside(first)).filter(|&it| it >= MIN_OUTSIDE)?;
        let span = last.0.time.saturating_sub(first.0.time);
        let half =
            readings.iter().rfind(|it| it.0.time <= first.0.time.saturating_add(span / 2))?;
        let late = outside(last).checked_sub(outside(half)).filter(|&it| it >= grown / 5)?;
        let wrote = last.0.written.saturating_sub(first.0.written) >= grown / 2;
        let is_ours =
            wrote || (last.1.alone && self.eldest.of(self.model, last.1)? == self.process.id);
        if !is_ours {
            return None;
        }
        let per_second = (late as f64 * SECOND as f64
            / last.0.time.saturating_sub(half.0.time).max(1) as f64)
            as u64;
        let summary = format!(
            "Its cgroup's tmpfs files and shared memory grew by {}, at {} a second, outside its resident memory.",
            size(grown),
            size(per_second)
        );
        let next = "Look for files that pile up in /dev/shm, /tmp or a memory-backed volume, deleted but open ones too.";
        Some(Finding {
            per_second: Some(per_second as i64),
            ..Finding::new(Kind::OutsideProcess, grown, summary, next)
        })
    }

    /// Growth that the other `findings` leave over.
    pub(super) fn unexplained(&self, findings: &[Finding]) -> Option<Finding<'a>> {
        let Some(accounting) = self.accounting else { return self.beyond_the_heap() };
        let named = findings.iter().any(|it| it.kind == Kind::MappedGrowth);
        let half = self.halfway();
        let mut later =
            self.process.memory.iter().skip_while(|it| it.time < half).map(|it| it.anonymous);
        let still_growing = later
            .next()
            .zip(later.last())
            .is_some_and(|(then, now)| now > then.saturating_add(then / 10));
        let nameless = if named || !still_growing { 0 } else { accounting.anonymous };
        let bytes = u64::try_from(accounting.unexplained + nameless).ok()?;
        let total = accounting.total.max(0) as u64;
        let summary = format!(
            "Resident memory grew by {}, and no block or growing mapping explains {} of that.",
            size(total),
            size(bytes)
        );
        let next = "Add --event faults to see which stacks touch new pages.";
        (bytes >= MIN_UNEXPLAINED.max(total / 4))
            .then(|| Finding::new(Kind::Unknown, bytes, summary, next))
    }

    /// Without a census, all that can be said is that the heap is far too small.
    fn beyond_the_heap(&self) -> Option<Finding<'a>> {
        let (process, grown) = (self.process, self.memory_growth(|memory| memory.anonymous));
        let lately = most_live(
            &process.heap,
            process.memory.last()?.time.saturating_sub(SECOND / 4),
            Nanos::MAX,
        );
        let heap = match process.heap_cut {
            Some(_) => View::Peak.total(self.model, process, None).interval(process.mean).1,
            None => lately,
        };
        let summary = format!(
            "Resident memory grew by {} while only {} of heap stayed live.",
            size(grown),
            size(heap)
        );
        let next = "Trace it without --no-mappings, as root or with CAP_DAC_READ_SEARCH, to see where that went.";
        let dwarfs = grown > MIN_UNEXPLAINED.max(heap.saturating_mul(4));
        dwarfs.then(|| Finding::new(Kind::Unknown, grown - heap, summary, next))
    }
}
