//! The live blocks of the heap and of each traced pool.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    amount::Amount,
    ids::{Nanos, StackId, ThreadId},
    model::Place,
    recording::{Allocator, GaugeKind, Layer},
};

use super::{Estimate, History, Level, Source, WorkingLife, kernel::rise};
use crate::{
    runtime::innermost_program_frame,
    view::{Row, View, live_in, stacks},
};

/// The blocks that the heap or one pool has handed out.
#[derive(Default)]
pub struct BlockEvidence<'a> {
    /// The live blocks, without the excluded ones.
    pub rows: Vec<Row>,
    /// The threads of `rows` that have exited.
    pub exited_threads: FxHashSet<ThreadId>,
    /// For each stack of `rows`, the program's line that allocates.
    pub lines: FxHashMap<StackId, &'a Place>,
    /// For each stack, the bytes that were freed by a thread other than the allocating one.
    pub cross_thread_frees: FxHashMap<StackId, u128>,
    /// All live bytes, including the excluded ones.
    pub live: Estimate,
    pub peak: u64,
    pub history: History<'a>,
    pub whole_heap: Option<WholeHeap>,
}

/// How the allocator's whole heap changed, blocks from before the trace included.
#[derive(Clone)]
pub struct WholeHeap {
    pub period: Range<Nanos>,
    pub growth: i64,
    pub resident_growth: i64,
}

impl WholeHeap {
    /// `None` unless it was measured twice, and no allocator but the measured one was used.
    fn gather(&Source { process, .. }: &Source) -> Option<Self> {
        let [first, .., last] = process.gauge(GaugeKind::HeapBytes) else { return None };
        let is_measured = |it| matches!(it, Allocator::Glibc | Allocator::Musl);
        (process.allocators().all(is_measured) && !process.has_heap_gap()).then_some(Self {
            period: first.time..last.time,
            growth: rise(process, GaugeKind::HeapBytes)?,
            resident_growth: rise(process, GaugeKind::ResidentHeapBytes)?,
        })
    }
}

impl<'a> BlockEvidence<'a> {
    fn gather(source: &Source<'a, '_>, layer: Layer) -> Self {
        let Source { model, process, .. } = *source;
        let (rows, history) = (source.live(layer), source.history(layer));
        let totals = process.layer_totals(layer);
        let (mut live, mut peak) = (Amount::default(), Amount::default());
        let mut cross_thread_frees = FxHashMap::default();
        for (&(_, stack), site) in &totals.sites {
            live += site.live();
            peak += totals.at_peak(site);
            if site.cross_thread.bytes > 0 {
                *cross_thread_frees.entry(stack).or_default() +=
                    u128::from(site.cross_thread.bytes);
            }
        }
        let threads = rows.iter().map(|row| row.thread);
        let line_of = |stack| {
            let places = model.stacks.places(stack);
            Some((stack, *places.get(innermost_program_frame(&places))?))
        };
        Self {
            lines: stacks(&rows).into_iter().filter_map(line_of).collect(),
            exited_threads: threads.filter(|&thread| model.is_outlived(process, thread)).collect(),
            cross_thread_frees,
            live: Estimate::of(live, history.sampling_mean),
            peak: peak.bytes,
            whole_heap: WholeHeap::gather(source).filter(|_| layer == Layer::Heap),
            rows,
            history,
        }
    }
}

#[derive(Default)]
pub struct HeapEvidence<'a> {
    pub blocks: BlockEvidence<'a>,
    /// A suppression matches some live block.
    pub any_suppressed: bool,
    /// The bytes that exited threads left in the heap and in pools, without the excluded ones.
    pub outlived: u64,
    pub stranded: u64,
    /// The first tick that ended with the most live bytes.
    pub highest: Option<Level>,
    pub working_life: Option<WorkingLife<'a>>,
}

impl<'a> HeapEvidence<'a> {
    pub(super) fn gather(source: &Source<'a, '_>) -> Self {
        let Source { model, process, exclusions, .. } = source;
        let bytes_in = |view| {
            exclusions
                .included(view, model, process, None)
                .map(|row| row.amount)
                .sum::<Amount>()
                .bytes
        };
        let blocks = BlockEvidence::gather(source, Layer::Heap);
        Self {
            working_life: WorkingLife::gather(source, Layer::Heap),
            blocks,
            any_suppressed: live_in(process, Layer::Heap)
                .any(|row| exclusions.suppression(&row).is_some()),
            outlived: bytes_in(View::Outlived),
            stranded: bytes_in(View::Stranded),
            highest: process.heap.highest().map(|(time, bytes)| Level { time, bytes }),
        }
    }
}

/// One pool. Its cache is the blocks that were released into it and have not been reused.
#[derive(Default)]
pub struct PoolEvidence<'a> {
    pub name: &'a str,
    pub blocks: BlockEvidence<'a>,
    /// Everything that the pool has ever handed out.
    pub allocated: Amount,
    pub saw_no_release: bool,
    /// The bytes that are handed out or cached, at the middle and at the end of the window.
    pub size_halfway: u64,
    pub size: u64,
    /// The live heap blocks that the pool allocated for itself.
    pub refill_bytes: u64,
    pub refill_stacks: Vec<StackId>,
    /// The cache, by releasing thread and stack.
    pub cached: Vec<Row>,
    pub cache_history: History<'a>,
    /// The part of the cache whose releasing threads have exited.
    pub stranded: Vec<Row>,
    /// The exits of the releasing threads, in order. `None` if the recording is a summary that has
    /// merged threads, since it does not keep each one's exit.
    pub exits: Option<Vec<ThreadExit>>,
}

/// A thread that released blocks into a pool, and exited.
pub struct ThreadExit {
    pub started: Nanos,
    pub exited: Nanos,
    /// The size of the pool's whole cache at the exit.
    pub cached_bytes: u64,
    /// Some of the blocks that this thread released are still in the cache.
    pub left_blocks: bool,
}

impl<'a> PoolEvidence<'a> {
    pub(super) fn gather(source: &Source<'a, '_>, pool: u32) -> Self {
        let Source { model, process, exclusions, .. } = *source;
        let [taken, cached, refills] = [Layer::Taken, Layer::Cached, Layer::Refills]
            .map(|layer| process.layer_totals(layer(pool)));
        let stranded: Vec<_> =
            exclusions.included(View::Stranded, model, process, Some(pool)).collect();
        let halfway = source.halfway();
        Self {
            name: &model.pools[pool as usize],
            blocks: BlockEvidence::gather(source, Layer::Taken(pool)),
            allocated: View::Allocated.total(model, process, Some(pool)),
            saw_no_release: cached.is_untouched(),
            size_halfway: taken.live_at(halfway).saturating_add(cached.live_at(halfway)),
            size: taken.live_bytes.saturating_add(cached.live_bytes),
            refill_bytes: refills.live_bytes,
            refill_stacks: live_in(process, Layer::Refills(pool)).map(|row| row.stack).collect(),
            cached: source.live(Layer::Cached(pool)),
            cache_history: source.history(Layer::Cached(pool)),
            exits: thread_exits(source, pool, &stranded),
            stranded,
        }
    }
}

fn thread_exits(source: &Source, pool: u32, stranded: &[Row]) -> Option<Vec<ThreadExit>> {
    let cache = source.process.layer_totals(Layer::Cached(pool));
    let mut threads: Vec<_> =
        cache.sites.keys().map(|&(thread, _)| source.model.thread(thread)).collect();
    if threads.iter().any(|thread| thread.count > 1) {
        return None;
    }
    threads.retain(|thread| thread.exited());
    threads.sort_by_key(|thread| (thread.exit, thread.id));
    threads.dedup_by_key(|thread| thread.id);
    let holders: FxHashSet<_> = stranded.iter().map(|row| row.thread).collect();
    let (mut levels, mut cached_bytes) = (cache.levels().peekable(), 0);
    let exits = threads.into_iter().map(|thread| {
        let exited = thread.exit.unwrap_or(0);
        while let Some((_, bytes)) = levels.next_if(|&(time, _)| time <= exited) {
            cached_bytes = bytes;
        }
        let left_blocks = holders.contains(&thread.id);
        ThreadExit { started: thread.started, exited, cached_bytes, left_blocks }
    });
    Some(exits.collect())
}
