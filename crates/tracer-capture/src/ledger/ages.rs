//! When each stack's live blocks were allocated.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, StackId},
    recording::Births,
};

const MAX_STACKS: usize = 256;
/// The middle is found to one part in this many of a stack's span, which needs no sorting.
const PARTS: usize = 64;

/// `blocks` gives each one's stack, time and bytes.
pub fn births(blocks: impl Iterator<Item = (StackId, Nanos, u64)> + Clone) -> Vec<Births> {
    let mut spans: FxHashMap<StackId, (u64, Nanos, Nanos)> = FxHashMap::default();
    for (stack, born, bytes) in blocks.clone() {
        let (total, first, last) = spans.entry(stack).or_insert((0, born, born));
        (*total, *first, *last) = (total.saturating_add(bytes), born.min(*first), born.max(*last));
    }
    let mut spans: Vec<_> = spans.into_iter().collect();
    spans.sort_unstable_by_key(|&(stack, span)| (Reverse(span.0), stack));
    spans.truncate(MAX_STACKS);
    let width = |first: Nanos, last: Nanos| (last - first) / PARTS as u64 + 1;
    let mut parts: FxHashMap<_, _> = spans
        .iter()
        .map(|&(stack, (_, first, last))| (stack, (first, width(first, last), [0u64; PARTS])))
        .collect();
    for (stack, born, bytes) in blocks {
        if let Some((first, width, parts)) = parts.get_mut(&stack) {
            let part = &mut parts[((born - *first) / *width) as usize];
            *part = part.saturating_add(bytes);
        }
    }
    let births = spans.into_iter().map(|(stack, (total, first, last))| {
        let ((_, width, parts), mut older) = (parts[&stack], 0u64);
        let below = parts.iter().take_while(|&&bytes| {
            older = older.saturating_add(bytes);
            older < total.div_ceil(2)
        });
        Births {
            stack,
            first,
            middle: (first + below.count() as u64 * width + width / 2).min(last),
            last,
        }
    });
    births.collect()
}
