//! Pools: blocks that are never released, and released ones that nothing takes again.

use std::collections::BTreeSet;

use tracer_format::{
    recording::Layer,
    units::{count, size},
};

use super::{Finding, Judge, Kind};
use crate::{
    trend::{MATERIAL, Trend},
    view::{Row, View, total},
};

const MIN_STRANDED: u64 = 64 << 10;
/// So many threads, each started after the last had exited, must have left the pool larger.
const MIN_GENERATIONS: usize = 3;
/// No block is this large, and every address is.
const ADDRESS: u64 = 1 << 40;

impl<'a> Judge<'a, '_> {
    pub(super) fn pool(&self, pool: u32) -> Vec<Finding<'a>> {
        let (name, taken) = (
            &self.model.pools[pool as usize],
            View::Allocated.total(self.model, self.process, Some(pool)),
        );
        if taken.bytes / taken.blocks.max(1) >= ADDRESS || taken.bytes == u64::MAX {
            let summary = format!(
                "The sizes that {name} was given look like addresses, so its figures mean nothing."
            );
            return vec![Finding::new(
                Kind::Unknown,
                u64::MAX >> 11,
                summary,
                format!("Say where the size is, as in --pool {name},size=arg1:..."),
            )];
        }
        let mut findings = self.blocks(Layer::Taken(pool), &self.live(Layer::Taken(pool)));
        if self.process.layer_totals(Layer::Cached(pool)).is_untouched() {
            for finding in &mut findings {
                finding.next += " No block at all was seen to go back, so check FREE and its ptr= in --pool first.";
            }
        }
        findings.extend(self.stranded(pool, name).or_else(|| self.hoarded(pool, name)));
        findings
    }

    fn stranded(&self, pool: u32, name: &str) -> Option<Finding<'a>> {
        let rows: Vec<_> =
            self.exempt.rest(View::Stranded, self.model, self.process, Some(pool)).collect();
        if total(&rows).bytes < MIN_STRANDED || !self.accumulates(pool, &rows) {
            return None;
        }
        let (source, threads) =
            (self.source(&rows)?, rows.iter().map(|row| row.thread).collect::<BTreeSet<_>>());
        let names: BTreeSet<_> =
            threads.iter().map(|&id| self.model.thread(id).name.as_str()).collect();
        let names: Vec<_> = names.into_iter().take(3).collect();
        let summary = format!(
            "{} are stranded in the pool {name}: {} threads ({}) released them, {}, and exited.",
            self.spell(source.amount, rows[0].layer),
            count(self.model.count_threads(threads)),
            names.join(", "),
            source.share
        );
        let next = format!(
            "Flush a thread's cache when it exits, or have {} return blocks to a shared list.",
            source.site
        );
        Some(source.finding(Kind::Stranded, summary, next))
    }

    /// Threads that run side by side leave a cache each, and that is all. It is a leak if each new
    /// thread leaves more beside what the last one left.
    fn accumulates(&self, pool: u32, rows: &[Row]) -> bool {
        let layer_totals = self.process.layer_totals(Layer::Cached(pool));
        let mut threads: Vec<_> =
            layer_totals.cells.keys().map(|owner| self.model.thread(owner.0)).collect();
        // A summary has no exit of each merged thread.
        if threads.iter().any(|thread| thread.count > 1) {
            return Trend::of(self.model, self.process, Layer::Cached(pool))
                .is_some_and(|it| it.growing(rows).is_some());
        }
        let holders: BTreeSet<_> = rows.iter().map(|row| row.thread).collect();
        threads.retain(|thread| thread.exited());
        threads.sort_by_key(|thread| (thread.exit, thread.id));
        threads.dedup_by_key(|thread| thread.id);
        let (mut levels, mut level) = (layer_totals.levels().peekable(), 0);
        let (mut generations, mut last, mut last_index) = (0, (0, 0), 0);
        for (index, thread) in threads.iter().enumerate() {
            let exit = thread.exit.unwrap_or(0);
            while let Some(next) = levels.next_if(|it| it.0 <= exit) {
                level = next.1;
            }
            if thread.started >= last.0 && level > last.1 && holders.contains(&thread.id) {
                (generations, last, last_index) = (generations + 1, (exit, level), index);
            }
        }
        generations >= MIN_GENERATIONS && last_index >= threads.len() / 2
    }

    /// A thread that only releases, and lives on, hoards as much as those that exit strand.
    fn hoarded(&self, pool: u32, name: &str) -> Option<Finding<'a>> {
        let layer = Layer::Cached(pool);
        let growth = Trend::of(self.model, self.process, layer)?.growing(&self.live(layer))?;
        let half = self.halfway();
        let [taken, cached] = [Layer::Taken(pool), layer].map(|it| self.process.layer_totals(it));
        let (then, now) = (
            taken.live_at(half).saturating_add(cached.live_at(half)),
            taken.live_bytes.saturating_add(cached.live_bytes),
        );
        let source = self
            .source(&growth.rows)
            .filter(|_| now.saturating_sub(then) >= MATERIAL.max(growth.risen / 2))?;
        let thread = self
            .model
            .thread(growth.rows.iter().max_by_key(|row| row.amount.bytes)?.thread)
            .label();
        let summary = format!(
            "The pool {name} keeps growing{}: {} that were released into it are unused, most of them by {thread}, {}.",
            source.pace(),
            size(source.amount.bytes),
            source.share
        );
        let next = format!(
            "Bound the cache that {} fills, or let the threads that take blocks reach it.",
            source.site
        );
        Some(source.finding(Kind::HeapGrowth, summary, next))
    }
}
