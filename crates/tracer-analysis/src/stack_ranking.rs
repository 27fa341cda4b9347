//! Ranks stacks by what they hold.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::ThreadId,
    model::{Model, Place},
};

use crate::view::{Row, Unit, total, totals_by};

/// A stack and its share of a view. Stacks with the same functions and lines are merged, such as
/// those of an unrolled loop.
pub struct RankedStack<'a> {
    /// From root to leaf.
    pub places: Vec<&'a Place>,
    pub amount: Amount,
    /// The allocating threads, the one with the most bytes first.
    pub threads: Vec<ThreadId>,
    pub rows: Vec<Row>,
}

/// Groups rows by stack, the largest first. With `per_thread`, groups them by thread too.
pub fn rank_stacks(
    model: &Model,
    rows: impl Iterator<Item = Row>,
    unit: Unit,
    per_thread: bool,
) -> Vec<RankedStack<'_>> {
    let mut groups: FxHashMap<_, Vec<Row>> = FxHashMap::default();
    for row in rows {
        // Places are interned, so their addresses tell them apart.
        let places = row.places(model).into_iter().map(std::ptr::from_ref);
        let key = (per_thread.then_some(row.thread), places.collect::<Vec<_>>());
        groups.entry(key).or_default().push(row);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups
        .sort_by_cached_key(|rows| (Reverse(unit.of(total(rows))), rows[0].stack, rows[0].thread));
    let ranked = groups.into_iter().map(|rows| RankedStack {
        places: rows[0].places(model),
        amount: total(&rows),
        threads: threads(&rows),
        rows,
    });
    ranked.collect()
}

fn threads(rows: &[Row]) -> Vec<ThreadId> {
    let shares = totals_by(rows.iter().copied(), |row| row.thread);
    let mut threads: Vec<_> = shares.keys().copied().collect();
    threads.sort_by_key(|thread| Reverse(shares[thread].bytes));
    threads
}
