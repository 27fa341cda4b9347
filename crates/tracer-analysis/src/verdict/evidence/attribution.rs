//! Where the blocks or mappings of a conclusion come from. This is gathered after the rules have
//! chosen the rows.

use std::{cmp::Reverse, collections::BTreeSet};

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::ThreadId,
    model::{Model, Place, Process},
    recording::{Language, Layer},
};

use crate::{
    growth_rate::GrowthRates,
    languages::{called_package, is_standard_library},
    runtime::resembles_pool,
    stack_ranking::{RankedStack, rank_stacks},
    test_name::test_name,
    view::{Row, Unit, total},
    wrappers::Wrappers,
};

/// An allocator adds less than this to a small block.
const MAX_ROUNDING: f64 = 24.0;
/// The mean of fewer blocks, or one that is further from a whole number, may be that of mixed sizes.
const MIN_BLOCKS: u64 = 100;
const MAX_FRACTION: f64 = 0.01;
/// The share of the blocks of one size that other places may have made.
const OTHERS_DIVISOR: u64 = 10;

/// The default value is for a conclusion without rows, whose wording names no stack.
#[derive(Default)]
pub struct Attribution<'a> {
    pub amount: Amount,
    /// `amount` is estimated from samples.
    pub sampled: bool,
    pub per_second: Option<i64>,
    /// The pool that the blocks belong to.
    pub pool: Option<&'a str>,
    /// The largest stack of the line that holds the most, in the function that does, from root to leaf.
    pub stack: Vec<&'a Place>,
    /// The program's innermost function in that stack that is no wrapper, and the same with its file and line.
    pub function: std::borrow::Cow<'a, str>,
    pub site: String,
    /// Absent if that function is native.
    pub language: Option<Language>,
    /// It belongs to the language's standard library, since no other frame has a name.
    pub is_standard_library: bool,
    /// The installed package through which it allocates.
    pub package: Option<&'a Place>,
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
    /// For blocks without a stack: the place that made nearly all traced blocks of their size.
    pub likely_origin: Option<&'a Place>,
}

impl<'a> Attribution<'a> {
    /// `None` if there are no rows.
    pub fn of(
        model: &'a Model,
        process: &'a Process,
        rows: &[Row],
        are_lost: bool,
    ) -> Option<Self> {
        let ranked = rank_stacks(model, rows.iter().copied(), Unit::Bytes, false);
        let wrappers = match rows.first()?.layer {
            Layer::Heap => Wrappers::of(model, process),
            _ => Wrappers::default(),
        };
        // Untraced blocks have types in place of a stack, and the first is the head's.
        let frame = |stack: &RankedStack<'a>| match stack.threads[0] {
            ThreadId::UNKNOWN => stack.places[0],
            _ if are_lost => stack.places[wrappers.frame_that_lost(&stack.places)],
            _ => stack.places[wrappers.blamed_frame(&stack.places)],
        };
        let mut by_function: FxHashMap<&str, u64> = FxHashMap::default();
        for stack in &ranked {
            let sum = by_function.entry(&frame(stack).name).or_default();
            *sum = sum.saturating_add(stack.amount.bytes);
        }
        let function_bytes = *by_function.values().max()?;
        let in_function =
            ranked.iter().filter(|it| by_function[frame(it).name.as_str()] == function_bytes);
        let mut by_line: FxHashMap<&Place, u64> = FxHashMap::default();
        for stack in in_function.clone() {
            let sum = by_line.entry(frame(stack)).or_default();
            *sum = sum.saturating_add(stack.amount.bytes);
        }
        let top = in_function.min_by_key(|it| Reverse(by_line[frame(it)]))?;
        let (place, stack) = (frame(top), model.stacks.places(top.rows[0].stack));
        let layer = rows.first()?.layer;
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
            function: place.short_name(),
            site: place.located(),
            function_bytes,
            likely_origin: (top.threads[0] == ThreadId::UNKNOWN)
                .then(|| origin_by_size(model, process, top.amount))
                .flatten(),
            may_be_untraced_pool: layer == Layer::Heap
                && process.pools.is_empty()
                && place.language().is_none()
                && resembles_pool(&stack),
            language: place.language(),
            is_standard_library: is_standard_library(place),
            package: called_package(&stack),
            stack,
            thread_names: threads.iter().map(|&id| model.thread(id).name.as_str()).collect(),
            thread_count: model.count_threads(threads),
            top_thread: model.thread(largest.thread).label(),
        })
    }
}

/// A busy line that rarely loses a block has no sample among the lost ones, but their size points to it.
fn origin_by_size<'a>(model: &'a Model, process: &Process, lost: Amount) -> Option<&'a Place> {
    let mean = |it: Amount| it.bytes as f64 / it.blocks.max(1) as f64;
    let (wrappers, mut by_place) = (Wrappers::of(model, process), FxHashMap::default());
    for (&(_, stack), site) in &process.heap.sites {
        let size = mean(site.allocated);
        if (0.0..MAX_ROUNDING).contains(&(mean(lost) - size.round()))
            && (size - size.round()).abs() < MAX_FRACTION
        {
            let places = model.stacks.places(stack);
            let sum: &mut Amount =
                by_place.entry(places[wrappers.blamed_frame(&places)]).or_default();
            *sum += site.allocated;
        }
    }
    let all = by_place.values().copied().sum::<Amount>().blocks;
    let is_enough = |blocks| blocks >= MIN_BLOCKS.max(all - all / OTHERS_DIVISOR);
    by_place.into_iter().find(|(_, amount)| is_enough(amount.blocks)).map(|(place, _)| place)
}
