//! Address space that piles up: the program's own mappings, and the stacks of threads.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use tracer_format::{
    ids::{Nanos, SECOND},
    recording::{Backing, Layer, Limit, Origin},
    units::{count, counted, size},
};

use super::{Finding, Judge, Kind};
use crate::{
    accounting::may_be_heap,
    culprit::rank,
    maker::Maker,
    trend::{MATERIAL, Trend},
    view::{BACKINGS, Row, Unit, live_in, stacks, total},
};

/// glibc keeps up to 40 MiB of the stacks of joined threads for new ones.
const STACK_CACHE: u64 = 41 << 20;
const MIN_STACKS: u64 = 8;
/// A program too short for a trend must have left this many mappings from one stack.
const MIN_LEFT: u64 = 8;
/// A runtime maps its first few arenas one after the other, for about this long.
const START_UP: Nanos = 5 * SECOND;

impl<'a> Judge<'a, '_> {
    fn made_by(&self, maker: Maker, layer: Layer) -> Vec<Row> {
        let (Layer::Mapped(backing) | Layer::Resident(backing)) = layer else { return Vec::new() };
        let mut rows = self.live(layer);
        rows.retain(|row| Maker::of(&self.model.stacks.places(row.stack), backing) == maker);
        rows
    }

    fn growing(&self, layer: Layer, rows: &[Row]) -> Option<Vec<Row>> {
        let growth = Trend::of(self.model, self.process, layer)?.growing(rows)?;
        // As in the heap, mappings from before the window go unseen when they are replaced.
        let grown = self.memory_growth(|it| it.data).max(self.memory_growth(|it| it.resident));
        let private = matches!(layer, Layer::Mapped(Backing::Anonymous) | Layer::Resident(_));
        let confirmed =
            self.process.origin == Origin::Executed || !private || grown >= growth.risen / 4;
        let held = total(&growth.rows);
        let starting = held.blocks < MIN_LEFT
            && held.bytes < 4 * MATERIAL
            && self.model.end_of(self.process).saturating_sub(self.process.started) < START_UP;
        (confirmed && !starting && held.bytes >= MATERIAL / 4).then_some(growth.rows)
    }

    /// What is resident in the mappings of these rows, as far as it is known.
    fn resident(&self, rows: &[Row]) -> u64 {
        let stacks = stacks(rows);
        let all = BACKINGS.into_iter().flat_map(|it| live_in(self.process, Layer::Resident(it)));
        let private = all
            .filter(|row| stacks.contains(&row.stack))
            .fold(0u64, |sum, row| sum.saturating_add(row.amount.bytes));
        let backed: Vec<_> = rows
            .iter()
            .filter(|it| it.layer != Layer::Mapped(Backing::Anonymous))
            .copied()
            .collect();
        let pages = self.accounting.map_or(0, |it| (it.files + it.shared).max(0) as u64);
        private.saturating_add(total(&backed).bytes.min(pages))
    }

    pub(super) fn mapped(&self, heap_is_seen: bool) -> Option<Finding<'a>> {
        let mut rows = Vec::new();
        for backing in BACKINGS {
            let (layer, resident) = (Layer::Mapped(backing), Layer::Resident(backing));
            let (mut own, nameless) =
                (self.made_by(Maker::Program, layer), self.made_by(Maker::Unknown, layer));
            if !may_be_heap(self.model, self.process, total(&nameless).bytes) {
                own.extend(nameless);
            }

            if Trend::of(self.model, self.process, layer).is_none() {
                let left = self.has_exited() && (heap_is_seen || self.process.caveats.is_empty());
                let stacks = rank(self.model, own.into_iter(), Unit::Bytes, false);
                let many = stacks.into_iter().filter(|it| {
                    left && it.amount.blocks >= MIN_LEFT && it.amount.bytes >= MATERIAL
                });
                rows.extend(many.flat_map(|it| it.rows));
                continue;
            }
            // A runtime reserves its heap at once, and touches more and more of it.
            let touched = self
                .growing(resident, &self.made_by(Maker::Program, resident))
                .filter(|it| total(it).bytes >= 4 * MATERIAL);
            let growing = self.growing(layer, &own).into_iter().chain(touched).flatten();
            let stacks: FxHashSet<_> = growing.map(|row| row.stack).collect();
            own.retain(|row| stacks.contains(&row.stack));
            rows.extend(own);
        }
        rows.sort_by_key(|row| Reverse(row.amount.bytes));
        let (source, resident) = (self.source(&rows)?, self.resident(&rows));
        let known = self
            .accounting
            .map(|_| format!(", and {} of that is resident", size(resident)))
            .unwrap_or_default();
        let (mapped, pieces) = (source.amount.bytes, counted(source.amount.blocks, "piece"));
        let summary = format!(
            "Its own mappings keep growing{}: {} in {pieces} are mapped, {}{known}.",
            source.pace(),
            size(mapped),
            source.share
        );
        let next = if self.process.caveats.iter().any(|it| it.limit == Limit::GoHeap) {
            "That is Go's heap, so take a heap profile with its own pprof.".into()
        } else if self.process.name.starts_with("python") {
            "Python has pools of its own: run it with PYTHONMALLOC=malloc to see the blocks in them.".into()
        } else {
            format!(
                "Unmap what {} maps. If it is an allocator's, --event faults or --pool shows who fills it.",
                source.site
            )
        };
        Some(Finding {
            bytes: resident,
            address_space: Some(mapped),
            ..source.finding(Kind::MappedGrowth, summary, next)
        })
    }

    pub(super) fn thread_stacks(&self) -> Option<Finding<'a>> {
        let layer = Layer::Mapped(Backing::Anonymous);
        let rows = self.made_by(Maker::Threads, layer);
        let (source, resident) = (self.source(&rows)?, self.resident(&rows));
        let (stacks, mapped) = (source.amount.blocks, source.amount.bytes);
        let running = self
            .model
            .threads(self.process)
            .filter(|it| !it.exited() && it.tid != self.process.pid);
        let ended = stacks.saturating_sub(running.count() as u64);
        let growing = self.growing(layer, &rows).is_some();
        let beyond_cache =
            ended.saturating_sub(1).saturating_mul(mapped / stacks.max(1)) > STACK_CACHE;
        let is_level =
            !growing && Trend::of(self.model, self.process, layer).is_some() && !self.has_exited();
        let unjoined =
            ended >= MIN_STACKS && (beyond_cache || growing) && ended >= stacks / 2 && !is_level;
        let unending = growing && stacks >= 4 * MIN_STACKS;
        if !unjoined && !unending {
            return None;
        }
        let sizes = format!(
            "{} of address space, of which {} is resident, {}",
            size(mapped),
            size(resident),
            source.share
        );
        let (summary, next) = match unjoined {
            true => (
                format!(
                    "The stacks of {} threads that exited and were never joined take {sizes}.",
                    count(ended)
                ),
                format!("Join or detach the threads that {} starts.", source.site),
            ),
            false => (
                format!(
                    "Threads keep being started and do not end: {} stacks take {sizes}.",
                    count(stacks)
                ),
                format!(
                    "--event off-cpu shows where the threads that {} starts are waiting.",
                    source.site
                ),
            ),
        };
        Some(Finding {
            bytes: resident,
            address_space: Some(mapped),
            ..source.finding(Kind::ThreadStacks, summary, next)
        })
    }
}
