//! The live sampled blocks of one process.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tracer_common::sampler::Random;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Ages, Tick},
};

use super::{
    ages::{self, LiveBlock},
    deltas::{Deltas, Owner},
    probability::{sampling_probability, uniform},
};
use crate::event::{Caller, Sample};

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    allocated_at: Nanos,
    owner: Owner,
    /// The owner's allocation count. The block is temporary if the count is unchanged at its free.
    calls: u32,
    weight: f32,
    /// A random number that makes the rounding of the weighted amount unbiased.
    dither: u32,
}

impl Block {
    fn amount(&self) -> Amount {
        Amount::sampled(self.size, self.weight.into(), f64::from(self.dither) / 2f64.powi(32))
    }

    /// The probability with which to keep the block, so that it appears to have been sampled with
    /// `mean`.
    fn keep_probability(&self, mean: f64) -> f64 {
        (sampling_probability(self.size as f64, mean) * f64::from(self.weight)).min(1.0)
    }
}

/// A block that was passed to a `realloc` that has not returned yet.
struct Released {
    by: Caller,
    block: Block,
}

/// The result of [`Heap::thin`].
pub struct Thinned {
    /// The mean that the remaining samples now correspond to.
    pub mean: f64,
    pub dropped_addresses: Vec<u64>,
}

#[derive(Default)]
pub struct Heap {
    /// Keyed by address. An `IndexMap` stores its entries densely and has spare slots only in its
    /// index, so a block takes 66 to 77 bytes, and 87 while the index doubles. A `HashMap` would
    /// take up to 168.
    blocks: IndexMap<u64, Block, FxBuildHasher>,
    /// The block that each thread has passed to a pending `realloc`. The block's address may
    /// already have been reused.
    released: FxHashMap<ThreadId, Released>,
    exited: FxHashSet<ThreadId>,
    deltas: Deltas,
}

impl Heap {
    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn addresses(&self) -> Vec<u64> {
        self.blocks.keys().copied().collect()
    }

    /// Returns whether a live block already had this address, which means that a free was missed.
    pub fn alloc(
        &mut self,
        time: Nanos,
        sample: Sample,
        stack: StackId,
        weight: f64,
        dither: u32,
    ) -> bool {
        let Sample { by, address, size, .. } = sample;
        let owner = Owner { thread: by.thread, stack };
        let block = Block {
            size,
            allocated_at: time,
            owner,
            calls: by.calls,
            weight: weight as f32,
            dither,
        };
        let displaced = self.blocks.insert(address, block);
        if let Some(old) = displaced {
            self.deltas.freed(old.owner, old.amount(), false);
        }
        self.deltas.allocated(time, owner, block.amount());
        self.deltas.samples += 1;
        displaced.is_some()
    }

    /// An unknown address is ignored, since its block was allocated before the trace began.
    pub fn free(&mut self, by: Caller, address: u64) {
        if let Some(block) = self.blocks.swap_remove(&address) {
            self.freed(by, block);
        }
    }

    fn freed(&mut self, by: Caller, block: Block) {
        let (thread, amount) = (block.owner.thread, block.amount());
        self.deltas.freed(block.owner, amount, by == Caller { thread, calls: block.calls });
        if by.thread != thread {
            self.deltas.transferred(block.owner, by.thread, self.exited.contains(&thread), amount);
        }
    }

    pub fn release(&mut self, by: Caller, address: u64) {
        self.commit(by.thread);
        if let Some(block) = self.blocks.swap_remove(&address) {
            self.released.insert(by.thread, Released { by, block });
        }
    }

    pub fn commit(&mut self, thread: ThreadId) {
        if let Some(Released { by, block }) = self.released.remove(&thread) {
            self.freed(by, block);
        }
    }

    pub fn commit_all(&mut self) {
        for Released { by, block } in std::mem::take(&mut self.released).into_values() {
            self.freed(by, block);
        }
    }

    pub fn restore(&mut self, thread: ThreadId, address: u64) {
        if let Some(Released { block, .. }) = self.released.remove(&thread)
            && let Some(old) = self.blocks.insert(address, block)
        {
            self.deltas.freed(old.owner, old.amount(), false);
        }
    }

    pub fn thread_exit(&mut self, thread: ThreadId) {
        self.commit(thread);
        self.exited.insert(thread);
    }

    /// Frees the block at `address`, unless the block was allocated after `time`. Returns whether a
    /// block was freed.
    pub fn free_late(&mut self, address: u64, time: Nanos) -> bool {
        let Some(&block) = self.blocks.get(&address).filter(|block| block.allocated_at <= time)
        else {
            return false;
        };
        self.blocks.swap_remove(&address);
        self.deltas.freed(block.owner, block.amount(), false);
        true
    }

    pub fn size_of(&self, address: u64) -> Option<u64> {
        self.blocks.get(&address).map(|block| block.size)
    }

    pub fn ages(&self, process: ProcessId, time: Nanos) -> Ages {
        let blocks = self.blocks.values().map(|block| LiveBlock {
            stack: block.owner.stack,
            allocated_at: block.allocated_at,
            bytes: block.amount().bytes,
        });
        Ages { process, time, stacks: ages::allocation_times(blocks) }
    }

    /// Frees every block allocated up to `time`, and returns how many there were.
    pub fn write_off(&mut self, time: Nanos) -> u64 {
        let old = self.blocks.extract_if(.., |_, block| block.allocated_at <= time);
        old.map(|(_, block)| self.deltas.freed(block.owner, block.amount(), false)).count() as u64
    }

    /// Removes a sample as if it had never been taken. Returns whether there was a sample at
    /// `address`.
    pub fn withdraw(&mut self, address: u64) -> bool {
        let block = self.blocks.swap_remove(&address);
        block.inspect(|block| self.deltas.withdrawn(block.owner, block.amount())).is_some()
    }

    /// Drops about half of the samples, as a larger mean would have done, and raises the weights of
    /// the rest. Large blocks therefore stay exact.
    pub fn thin(&mut self, time: Nanos, random: &mut Random) -> Thinned {
        // A few thousand blocks are enough to find the mean.
        let step = self.len() / 4096 + 1;
        let subset: Vec<Block> = self.blocks.values().step_by(step).copied().collect();
        let survivors = |mean| subset.iter().map(|block| block.keep_probability(mean)).sum::<f64>();
        let mut mean = 1.0;
        while survivors(mean) > subset.len() as f64 / 2.0 {
            mean *= 1.25;
        }
        // Remove all old weights before adding any new weight. Otherwise the transition would show
        // as a peak.
        self.blocks.values().for_each(|block| self.deltas.withdrawn(block.owner, block.amount()));
        let dropped = self.blocks.extract_if(.., |_, block| {
            let keep_probability = block.keep_probability(mean);
            if uniform(random) >= keep_probability {
                return true;
            }
            block.weight = (f64::from(block.weight) / keep_probability) as f32;
            self.deltas.allocated(time, block.owner, block.amount());
            false
        });
        Thinned { mean, dropped_addresses: dropped.map(|(address, _)| address).collect() }
    }

    /// Lets `visit` change the stack id of each block. The current tick must have been closed.
    pub fn for_each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        let released = self.released.values_mut().map(|released| &mut released.block);
        let mut owners = FxHashSet::default();
        for block in self.blocks.values_mut().chain(released) {
            owners.extend(self.exited.get(&block.owner.thread).copied());
            block.owner.update(visit);
        }
        // An exited thread needs to be remembered only while it owns blocks.
        self.exited = owners;
        self.blocks.shrink_to_fit();
    }

    pub fn tick(&mut self, process: ProcessId, time: Nanos) -> Option<Tick> {
        self.deltas.close(process, time)
    }
}
