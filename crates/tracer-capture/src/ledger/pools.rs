//! The blocks of one process's custom pools: who has them, and who released those that lie unused.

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

use super::{heap::Heap, journal::Owner, layers::Journals};
use crate::event::{PoolEvent, Sample};

#[derive(Clone, Copy)]
struct Held {
    size: u64,
    owner: Owner,
    since: Nanos,
}

impl Held {
    fn amount(&self) -> Amount {
        Amount::exact(1, self.size)
    }
}

#[derive(Default)]
struct Pool {
    taken: Heap,
    /// The addresses of those, in order.
    addresses: BTreeSet<u64>,
    cached: BTreeMap<u64, Held>,
}

#[derive(Default)]
pub struct Pools {
    pools: BTreeMap<u32, Pool>,
    refills: FxHashMap<u64, (u32, Held)>,
    journals: Journals,
}

impl Pools {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.refills.is_empty()
    }

    pub fn refill(&mut self, time: Nanos, pool: u32, sample: Sample, stack: StackId) {
        self.freed(sample.address, None, Nanos::MAX);
        let block = Held { size: sample.size, owner: (sample.by.thread, stack), since: time };
        self.journals.of(Layer::Refills(pool)).allocated(time, block.owner, block.amount());
        self.refills.insert(sample.address, (pool, block));
    }

    pub fn apply(&mut self, time: Nanos, event: PoolEvent, stack: StackId) {
        let PoolEvent { pool: number, by, address, .. } = event;
        let (pool, journal) =
            (self.pools.entry(number).or_default(), self.journals.of(Layer::Cached(number)));
        let before = pool
            .cached
            .remove(&address)
            .inspect(|old| journal.freed(old.owner, old.amount(), false));
        let sizes = [
            pool.taken.size_of(address).filter(|_| !event.taken),
            Some(event.size),
            before.map(|it| it.size),
            self.refills.get(&address).map(|it| it.1.size),
        ];
        let size = sizes.into_iter().flatten().find(|&size| size > 0).unwrap_or(0);
        if event.taken {
            // A pool of many sizes can hand out what were several blocks as one.
            for (_, old) in pool.cached.extract_if(span(address, size), |_, _| true) {
                journal.freed(old.owner, old.amount(), false);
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
            let block = Held { size, owner: (by.thread, stack), since: time };
            journal.allocated(time, block.owner, block.amount());
            pool.cached.insert(address, block);
        }
    }

    /// The heap's block at `address` was freed at `time`. It has `size` if it was sampled.
    pub fn freed(&mut self, address: u64, size: Option<u64>, time: Nanos) {
        let refill = self.refills.get(&address).copied().filter(|it| it.1.since <= time);
        if let Some((pool, block)) = refill {
            self.refills.remove(&address);
            self.journals.of(Layer::Refills(pool)).freed(block.owner, block.amount(), false);
        }
        self.give_back(span(address, refill.map(|it| it.1.size).or(size).unwrap_or(0)), time);
    }

    /// Ends the blocks that were in this memory at `time`. Returns how many there were.
    pub fn give_back(&mut self, range: Range<u64>, time: Nanos) -> u64 {
        let mut count = 0;
        for (&number, Pool { taken, addresses, cached }) in &mut self.pools {
            for (_, old) in cached.extract_if(range.clone(), |_, block| block.since <= time) {
                self.journals.of(Layer::Cached(number)).freed(old.owner, old.amount(), false);
                count += 1;
            }
            count += addresses
                .extract_if(range.clone(), |&address| taken.free_unseen(address, time))
                .count() as u64;
        }
        count
    }

    pub fn thread_exit(&mut self, thread: ThreadId) {
        self.pools.values_mut().for_each(|pool| pool.taken.thread_exit(thread));
    }

    pub fn each_owner(&mut self, visit: &mut dyn FnMut(&mut Owner)) {
        self.refills.values_mut().for_each(|refill| visit(&mut refill.1.owner));
        for pool in self.pools.values_mut() {
            pool.taken.each_owner(visit);
            pool.cached.values_mut().for_each(|block| visit(&mut block.owner));
        }
    }

    pub fn tick(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        for (&number, pool) in &mut self.pools {
            let tick = pool.taken.tick(process, time);
            records.extend(tick.map(|tick| LayerTick { layer: Layer::Taken(number), tick }.into()));
        }
        self.journals.close(process, time, records);
    }
}

/// A block of no known size still has its address.
fn span(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size.max(1))
}
