//! Summarizes when each stack's live blocks were allocated.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, StackId},
    recording::AllocationTimes,
};

/// After each roll of a recording, a stack has one more id here. The recorder joins them.
const MAX_STACKS: usize = 16_384;
/// The median time comes from a histogram with this many buckets, which avoids sorting the blocks.
const BUCKETS: usize = 64;

#[derive(Clone, Copy)]
pub struct LiveBlock {
    pub stack: StackId,
    pub allocated_at: Nanos,
    pub bytes: u64,
}

/// The total bytes of one stack's blocks, and the range of their allocation times.
#[derive(Clone, Copy)]
struct Span {
    bytes: u64,
    first: Nanos,
    last: Nanos,
}

/// Bytes by allocation time.
struct Histogram {
    start: Nanos,
    bucket_width: Nanos,
    buckets: [u64; BUCKETS],
}

impl Histogram {
    fn new(span: Span) -> Self {
        let bucket_width = (span.last - span.first) / BUCKETS as u64 + 1;
        Self { start: span.first, bucket_width, buckets: [0; BUCKETS] }
    }

    fn add(&mut self, time: Nanos, bytes: u64) {
        let bucket = &mut self.buckets[((time - self.start) / self.bucket_width) as usize];
        *bucket = bucket.saturating_add(bytes);
    }

    /// The centre of the bucket in which the running sum reaches half of `total`.
    fn median(&self, total: u64) -> Nanos {
        let mut sum = 0u64;
        let earlier = self.buckets.iter().take_while(|&&bytes| {
            sum = sum.saturating_add(bytes);
            sum < total.div_ceil(2)
        });
        self.start + earlier.count() as u64 * self.bucket_width + self.bucket_width / 2
    }
}

/// The first, last and byte-weighted median allocation time of the stacks that hold the most bytes.
pub fn allocation_times(blocks: impl Iterator<Item = LiveBlock> + Clone) -> Vec<AllocationTimes> {
    let mut spans: FxHashMap<StackId, Span> = FxHashMap::default();
    for LiveBlock { stack, allocated_at: time, bytes } in blocks.clone() {
        let span = spans.entry(stack).or_insert(Span { bytes: 0, first: time, last: time });
        span.bytes = span.bytes.saturating_add(bytes);
        span.first = span.first.min(time);
        span.last = span.last.max(time);
    }
    let mut spans: Vec<_> = spans.into_iter().collect();
    spans.sort_unstable_by_key(|&(stack, span)| (Reverse(span.bytes), stack));
    spans.truncate(MAX_STACKS);
    let mut histograms: FxHashMap<_, _> =
        spans.iter().map(|&(stack, span)| (stack, Histogram::new(span))).collect();
    for block in blocks {
        if let Some(histogram) = histograms.get_mut(&block.stack) {
            histogram.add(block.allocated_at, block.bytes);
        }
    }
    let times = spans.into_iter().map(|(stack, Span { bytes, first, last })| AllocationTimes {
        stack,
        first,
        middle: histograms[&stack].median(bytes).min(last),
        last,
        bytes,
    });
    times.collect()
}
