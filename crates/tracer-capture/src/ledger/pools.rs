//! Tracks the blocks of one process's custom pools: who took each block that is in use, and who
//! released each block that is cached.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Layer, LayerTick, Record},
};

use super::{
    deltas::{LayerDeltas, Owner},
    heap::Heap,
};
use crate::event::{PoolEvent, Sample};

#[derive(Clone, Copy)]
struct PoolBlock {
    size: u64,
    owner: Owner,
    since: Nanos,
}

impl PoolBlock {
    fn amount(&self) -> Amount {
        Amount::exact(1, self.size)
    }
}

#[derive(Default)]
struct Pool {
    taken: Heap,
    /// The addresses of the blocks in `taken`, sorted for range queries.
    addresses: BTreeSet<u64>,
    cached: BTreeMap<u64, PoolBlock>,
}

/// A heap block that a pool allocated to grow its supply.
#[derive(Clone, Copy)]
struct Refill {
    pool: u32,
    block: PoolBlock,
}

#[derive(Default)]
pub struct Pools {
    pools: BTreeMap<u32, Pool>,
    refills: FxHashMap<u64, Refill>,
    layers: LayerDeltas,
}

impl Pools {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.refills.is_empty()
    }

    pub fn refill(&mut self, time: Nanos, pool: u32, sample: Sample, stack: StackId) {
        self.freed(sample.address, None, Nanos::MAX);
        let block = PoolBlock {
            size: sample.size,
            owner: Owner { thread: sample.by.thread, stack },
            since: time,
        };
        self.layers.of(Layer::Refills(pool)).allocated(time, block.owner, block.amount());
        self.refills.insert(sample.address, Refill { pool, block });
    }

    pub fn apply(&mut self, time: Nanos, event: PoolEvent, stack: StackId) {
        let PoolEvent { pool: number, by, address, .. } = event;
        let (pool, deltas) =
            (self.pools.entry(number).or_default(), self.layers.of(Layer::Cached(number)));
        let before = pool
            .cached
            .remove(&address)
            .inspect(|old| deltas.freed(old.owner, old.amount(), false));
        let sizes = [
            pool.taken.size_of(address).filter(|_| !event.taken),
            Some(event.size),
            before.map(|block| block.size),
            self.refills.get(&address).map(|refill| refill.block.size),
        ];
        let size = sizes.into_iter().flatten().find(|&size| size > 0).unwrap_or(0);
        if event.taken {
            // A pool with variable block sizes can merge several cached blocks into the block that
            // it hands out.
            for (_, old) in pool.cached.extract_if(span(address, size), |_, _| true) {
                deltas.freed(old.owner, old.amount(), false);
            }
            pool.addresses.insert(address);
            pool.taken.alloc(
                time,
                Sample { by, address, size, mean: 0.0, refills: None, gated: false },
                stack,
                1.0,
                0,
            );
        } else {
            pool.addresses.remove(&address);
            pool.taken.free(by, address);
            let block = PoolBlock { size, owner: Owner { thread: by.thread, stack }, since: time };
            deltas.allocated(time, block.owner, block.amount());
            pool.cached.insert(address, block);
        }
    }

    /// Handles the free of the heap block at `address` at `time`. `size` is known only if the block
    /// was sampled.
    pub fn freed(&mut self, address: u64, size: Option<u64>, time: Nanos) {
        let refill =
            self.refills.get(&address).copied().filter(|refill| refill.block.since <= time);
        if let Some(Refill { pool, block }) = refill {
            self.refills.remove(&address);
            self.layers.of(Layer::Refills(pool)).freed(block.owner, block.amount(), false);
        }
        self.release_range(
            span(address, refill.map(|refill| refill.block.size).or(size).unwrap_or(0)),
            time,
        );
    }

    /// Ends the pool blocks that were in `range` at `time`. Returns their number.
    pub fn release_range(&mut self, range: Range<u64>, time: Nanos) -> u64 {
        let mut count = 0;
        for (&number, Pool { taken, addresses, cached }) in &mut self.pools {
            for (_, old) in cached.extract_if(range.clone(), |_, block| block.since <= time) {
                self.layers.of(Layer::Cached(number)).freed(old.owner, old.amount(), false);
                count += 1;
            }
            count += addresses
                .extract_if(range.clone(), |&address| taken.free_late(address, time))
                .count() as u64;
        }
        count
    }

    pub fn thread_exit(&mut self, thread: ThreadId) {
        self.pools.values_mut().for_each(|pool| pool.taken.thread_exit(thread));
    }

    pub fn for_each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        self.refills.values_mut().for_each(|refill| refill.block.owner.update(visit));
        for pool in self.pools.values_mut() {
            pool.taken.for_each_owner(visit);
            pool.cached.values_mut().for_each(|block| block.owner.update(visit));
        }
    }

    pub fn tick(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        for (&number, pool) in &mut self.pools {
            let tick = pool.taken.tick(process, time);
            records.extend(tick.map(|tick| LayerTick { layer: Layer::Taken(number), tick }.into()));
        }
        self.layers.close(process, time, records);
    }
}

/// The address range of a block. A block of unknown size covers one byte.
fn span(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size.max(1))
}
