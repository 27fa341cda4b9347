//! Where the blocks or mappings of a conclusion come from. This is gathered after the rules have
//! chosen the rows.

use std::collections::BTreeSet;

use tracer_format::{
    amount::Amount,
    ids::ThreadId,
    model::{Model, Place, Process},
    recording::Layer,
};

use crate::{
    growth_rate::GrowthRates,
    runtime::resembles_pool,
    stack_ranking::{RankedStack, rank_stacks},
    test_name::test_name,
    view::{Row, Unit, total},
    wrappers::Wrappers,
};

/// The default value is for a conclusion without rows, whose wording names no stack.
#[derive(Default)]
pub struct Attribution<'a> {
    pub amount: Amount,
    /// `amount` is estimated from samples.
    pub sampled: bool,
    pub per_second: Option<i64>,
    /// The pool that the blocks belong to.
    pub pool: Option<&'a str>,
    /// The stack that holds the most, from root to leaf.
    pub stack: Vec<&'a Place>,
    /// The program's innermost function in that stack that is no wrapper, and the same with its file and line.
    pub function: &'a str,
    pub site: String,
    /// The bytes of all stacks that have that function.
    pub function_bytes: u64,
    /// The stack looks like that of a custom allocator, and no pool is traced.
    pub may_be_untraced_pool: bool,
    pub thread_count: u64,
    pub thread_names: BTreeSet<&'a str>,
    /// The label of the thread with the largest row.
    pub top_thread: String,
    /// The test that made all of the blocks.
    pub test: Option<String>,
}

impl<'a> Attribution<'a> {
    /// `None` if there are no rows.
    pub fn of(model: &'a Model, process: &'a Process, rows: &[Row]) -> Option<Self> {
        let ranked = rank_stacks(model, rows.iter().copied(), Unit::Bytes, false);
        let wrappers = match rows.first()?.layer {
            Layer::Heap => Wrappers::of(model, process),
            _ => Wrappers::default(),
        };
        // Untraced blocks have types in place of a stack, and the first is the head's.
        let frame = |stack: &RankedStack<'a>| match stack.threads[0] {
            ThreadId::UNKNOWN => stack.places[0],
            _ => stack.places[wrappers.blamed_frame(&stack.places)],
        };
        let (top, layer) = (ranked.first()?, rows.first()?.layer);
        let (place, stack) = (frame(top), model.stacks.places(top.rows[0].stack));
        let same_function = ranked.iter().filter(|stack| frame(stack).name == place.name);
        let threads: BTreeSet<_> = rows.iter().map(|row| row.thread).collect();
        let largest = rows.iter().max_by_key(|row| row.amount.bytes)?;
        let mut tests =
            ranked.iter().map(|it| test_name(&it.places, &model.thread(it.threads[0]).name));
        let test = tests.next()?.filter(|first| tests.all(|other| other.as_ref() == Some(first)));
        Some(Self {
            test,
            amount: total(rows),
            sampled: layer == Layer::Heap && process.is_sampled(),
            per_second: GrowthRates::of(model, process).per_second(rows),
            pool: match layer {
                Layer::Taken(pool) | Layer::Cached(pool) => Some(&model.pools[pool as usize]),
                _ => None,
            },
            function: &place.name,
            site: place.located(),
            function_bytes: same_function.map(|stack| stack.amount).sum::<Amount>().bytes,
            may_be_untraced_pool: layer == Layer::Heap
                && process.pools.is_empty()
                && resembles_pool(&stack),
            stack,
            thread_names: threads.iter().map(|&id| model.thread(id).name.as_str()).collect(),
            thread_count: model.count_threads(threads),
            top_thread: model.thread(largest.thread).label(),
        })
    }
}
