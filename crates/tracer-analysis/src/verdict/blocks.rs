//! Blocks that pile up or outlive their threads, in the heap or in a pool.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    amount::Amount,
    ids::StackId,
    recording::{Fate, Layer, Origin},
    units::{count, duration, size},
};

use super::{Finding, Judge, Kind};
use crate::{
    trend::{Growth, MATERIAL, Trend},
    view::{Row, live_in, total},
};

/// A function with one of these in its name may be a custom allocator's.
const POOL_WORDS: [&str; 6] = ["pool", "arena", "slab", "refill", "freelist", "free_list"];

impl<'a> Judge<'a, '_> {
    /// What traced pools have taken from the heap is judged in their own layers, as far as it is there.
    pub(super) fn heap(&self) -> Vec<Finding<'a>> {
        let live = |layer| self.process.layer_totals(layer).live_bytes;
        let explained = self.process.pools.iter().filter(|&&pool| {
            let held = live(Layer::Taken(pool)).saturating_add(live(Layer::Cached(pool)));
            live(Layer::Refills(pool)) <= held.saturating_mul(2).saturating_add(MATERIAL)
        });
        let refills = explained.flat_map(|&pool| live_in(self.process, Layer::Refills(pool)));
        let refills: FxHashSet<_> = refills.map(|row| row.stack).collect();
        let mut rows = self.live(Layer::Heap);
        rows.retain(|row| !refills.contains(&row.stack));
        self.blocks(Layer::Heap, &rows)
    }

    pub(super) fn blocks(&self, layer: Layer, rows: &[Row]) -> Vec<Finding<'a>> {
        let is_outlived = |row: &Row| self.model.is_outlived(self.process, row.thread);
        let (outlived, held): (Vec<_>, Vec<_>) = rows.iter().copied().partition(is_outlived);
        let trend = Trend::of(self.model, self.process, layer)
            .filter(|_| self.process.fate != Some(Fate::Replaced));
        let Some(trend) = trend else {
            return [self.outlived(&outlived), self.left_over(&held, false)]
                .into_iter()
                .flatten()
                .collect();
        };
        let is_harmless = |it: &Growth| {
            self.only_turns_over(it) || (it.diffuse && self.has_tidied_up(layer) != Some(false))
        };
        let Some(growth) = trend.growing(rows).filter(|it| !is_harmless(it)) else {
            let late = trend.stepping(&held).filter(|it| !self.only_turns_over(it));
            let late = late.and_then(|it| self.left_over(&it.rows, true));
            return [self.outlived(&self.abandoned(layer, outlived, rows)), late]
                .into_iter()
                .flatten()
                .collect();
        };
        if let Some(doubt) = self.unconfirmed(&growth) {
            return vec![doubt];
        }
        let (outlived, held): (Vec<_>, Vec<_>) = growth.rows.into_iter().partition(is_outlived);
        [self.outlived(&outlived), self.growth(&held)].into_iter().flatten().collect()
    }

    /// Of outlived blocks that do not grow, those that are neither in use nor a trifle. Where other
    /// threads keep freeing a stack's blocks, those that are left are waiting their turn.
    fn abandoned(&self, layer: Layer, mut outlived: Vec<Row>, all: &[Row]) -> Vec<Row> {
        let mut balance: FxHashMap<StackId, i128> = FxHashMap::default();
        outlived
            .iter()
            .for_each(|row| *balance.entry(row.stack).or_default() += i128::from(row.amount.bytes));
        for (owner, cell) in &self.process.layer_totals(layer).cells {
            balance.entry(owner.1).and_modify(|it| *it -= 2 * i128::from(cell.cross_thread.bytes));
        }
        outlived.retain(|row| balance[&row.stack] >= 0);
        if total(&outlived).bytes >= MATERIAL.min(total(all).bytes / 10) {
            outlived
        } else {
            Vec::new()
        }
    }

    /// By how much the process has grown, if it began before the window and that is far less.
    fn shortfall(&self, growth: &Growth) -> Option<u64> {
        let grown = self.memory_growth(|it| it.anonymous).max(self.memory_growth(|it| it.data));
        (self.process.origin != Origin::Executed && grown < growth.risen / 4).then_some(grown)
    }

    /// The frees of blocks from before the window go unseen, so a cache that turns over looks like
    /// growth. Where that is large, the process's own size tells.
    fn only_turns_over(&self, growth: &Growth) -> bool {
        growth.risen >= MATERIAL && self.shortfall(growth).is_some()
    }

    fn unconfirmed(&self, growth: &Growth) -> Option<Finding<'a>> {
        let (grown, source) = (size(self.shortfall(growth)?), self.source(&growth.rows)?);
        let (held, share) = (self.spell(source.amount, growth.rows[0].layer), &source.share);
        let summary = format!(
            "{held} stayed live, {share}, but the process grew by {grown}, so they may only have replaced older blocks."
        );
        Some(source.finding(Kind::Unknown, summary, self.longer()))
    }

    fn outlived(&self, rows: &[Row]) -> Option<Finding<'a>> {
        let (source, layer) = (self.source(rows)?, rows[0].layer);
        let threads: BTreeSet<_> = rows.iter().map(|row| row.thread).collect();
        let whose = match self.model.count_threads(threads) {
            1 => format!("thread {}", self.model.thread(rows[0].thread).label()),
            many if layer == Layer::Heap && self.process.is_sampled() => {
                format!("at least {} exited threads", count(many))
            }
            many => format!("{} exited threads", count(many)),
        };
        let summary = format!(
            "{}{} outlived {whose}, {}.",
            self.spell(source.amount, layer),
            self.of_pool(layer),
            source.share
        );
        let next = format!(
            "Free what {} allocates before its thread ends, or hand it to a thread that will.",
            source.site
        );
        Some(source.finding(Kind::Outlived, summary, next))
    }

    fn growth(&self, rows: &[Row]) -> Option<Finding<'a>> {
        let (source, layer) = (self.source(rows)?, rows[0].layer);
        let what = if layer == Layer::Heap {
            "The heap".into()
        } else {
            format!("What is out{}", self.of_pool(layer))
        };
        let (held, window) =
            (self.spell(source.amount, layer), duration(self.model.heap_window(self.process)));
        let summary =
            format!("{what} grew by {held} in {window}{}, {}.", source.pace(), source.share);
        let next = self.next_for_growth(&source, layer);
        Some(source.finding(Kind::HeapGrowth, summary, next))
    }

    fn next_for_growth(&self, source: &super::Source, layer: Layer) -> String {
        let looks_pooled = |name: String| POOL_WORDS.iter().any(|word| name.contains(word));
        let pooled =
            source.stack.iter().rev().take(3).any(|it| looks_pooled(it.name.to_lowercase()));
        match pooled && layer == Layer::Heap && self.process.pools.is_empty() {
            true => format!(
                "If {} fills a pool, add --pool ALLOC:FREE to see who keeps its blocks.",
                source.site
            ),
            false => format!(
                "Find out why the blocks from {} are not freed, or bound what keeps them.",
                source.site
            ),
        }
    }

    /// Whether it has exited with most of its peak freed. What is left of many stacks is then its
    /// constants. `None` if it has freed some, and the samples are too few to tell.
    fn has_tidied_up(&self, layer: Layer) -> Option<bool> {
        let layer_totals = self.process.layer_totals(layer);
        let peak = layer_totals
            .cells
            .values()
            .map(|cell| layer_totals.at_peak(cell))
            .sum::<Amount>()
            .bytes;
        let live: Amount = layer_totals.cells.values().map(|cell| cell.live()).sum();
        let least = live.interval(if layer == Layer::Heap { self.process.mean } else { 0.0 }).0;
        match self.has_exited() {
            true if live.bytes < peak / 2 => Some(true),
            true if least < peak / 2 && live.bytes < peak - peak / 10 => None,
            _ => Some(false),
        }
    }

    /// Blocks whose course shows no trend: the window is too short, or they came `late` in a step.
    fn left_over(&self, rows: &[Row], late: bool) -> Option<Finding<'a>> {
        let (source, layer) = (self.source(rows)?, rows[0].layer);
        let layer_totals = self.process.layer_totals(layer);
        let (held, share) =
            (self.spell(source.amount, layer) + &self.of_pool(layer), &source.share);
        if self.has_exited() {
            let (kind, doubt, next) = match self.has_tidied_up(layer) {
                _ if late && source.amount.bytes < layer_totals.live_bytes / 2 => return None,
                Some(true) => return None,
                Some(false) => (Kind::HeapGrowth, "", self.next_for_growth(&source, layer)),
                None => (
                    Kind::Unknown,
                    ", but too few were sampled to tell a leak from its constants",
                    "Run it with --sample all.".into(),
                ),
            };
            let summary = format!("It exited without freeing {held}, {share}{doubt}.");
            return Some(source.finding(kind, summary, next));
        }
        let summary = match duration(self.model.heap_window(self.process)) {
            _ if self.process.fate == Some(Fate::Replaced) => return None,
            _ if late && source.amount.bytes < MATERIAL.max(layer_totals.live_bytes / 10) => {
                return None;
            }
            _ if late => format!(
                "{held} came late and stayed live, {share}, in too few steps to show a trend."
            ),
            window => {
                format!("{held} stayed live, {share}, but {window} is too short to show a trend.")
            }
        };
        Some(source.finding(Kind::Unknown, summary, self.longer()))
    }

    fn longer(&self) -> &'static str {
        if self.model.goes_on { "Give a later --until." } else { "Trace it for longer." }
    }

    fn of_pool(&self, layer: Layer) -> String {
        let Layer::Taken(pool) = layer else { return String::new() };
        format!(" of the pool {}", self.model.pools[pool as usize])
    }
}
