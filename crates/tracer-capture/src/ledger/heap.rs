//! The live sampled blocks of one process.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::sampler::Random;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Ages, Tick},
};

use super::{
    ages::{self, LiveBlock},
    block_table::BlockTable,
    deltas::{Deltas, Owner},
    probability::{sampling_probability, uniform},
};
use crate::event::{BlockEvent, BlockOp, Caller, Sample};

/// No address space has room for a larger block.
const MAX_SIZE: u64 = (1 << 48) - 1;
/// A block's slot is prefetched this many events ahead.
const PREFETCH_DISTANCE: usize = 12;

/// With its address, it takes 40 bytes.
#[derive(Clone, Copy, Default)]
struct Block {
    /// The size, and above it a random number that makes the rounding of a weighted amount unbiased.
    size_and_dither: u64,
    allocated_at: Nanos,
    owner: Owner,
    /// The owner's allocation count. The block is temporary if the count is unchanged at its free.
    calls: u32,
    weight: f32,
}

impl Block {
    #[inline]
    fn exact(time: Nanos, by: Caller, size: u64, stack: StackId) -> Self {
        let (owner, size_and_dither) = (Owner { thread: by.thread, stack }, size.min(MAX_SIZE));
        Self { size_and_dither, allocated_at: time, owner, calls: by.calls, weight: 1.0 }
    }

    #[inline]
    fn size(&self) -> u64 {
        self.size_and_dither & MAX_SIZE
    }

    #[inline]
    fn amount(&self) -> Amount {
        if self.weight <= 1.0 {
            return Amount::exact(1, self.size());
        }
        let dither = (f64::from((self.size_and_dither >> 48) as u16) + 0.5) / 65_536.0;
        Amount::sampled(self.size(), self.weight.into(), dither)
    }

    fn set_weight(&mut self, weight: f64, dither: u16) {
        self.weight = weight as f32;
        self.size_and_dither = self.size() | u64::from(dither) << 48;
    }

    /// The probability with which to keep the block, so that it appears to have been sampled with
    /// `mean`.
    fn keep_probability(&self, mean: f64) -> f64 {
        (sampling_probability(self.size() as f64, mean) * f64::from(self.weight)).min(1.0)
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
    blocks: BlockTable<Block>,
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

    pub fn has_pending_realloc(&self) -> bool {
        !self.released.is_empty()
    }

    /// Visits each block with its owner and the amount that it stands for. With `removes`, each
    /// block is dropped without counting as freed.
    pub fn list(
        &mut self,
        removes: bool,
        mut visit: impl FnMut(tracer_heap::Block, Owner, Amount),
    ) {
        let mut visit = |address, block: &Block| {
            let address = tracer_common::arch::untagged(address);
            visit(tracer_heap::Block { address, size: block.size() }, block.owner, block.amount())
        };
        if removes {
            self.blocks.retain(|address, block| {
                visit(address, block);
                false
            });
        } else {
            self.blocks.iter().for_each(|(address, block)| visit(address, block));
        }
    }

    pub fn addresses(&self) -> Vec<u64> {
        self.blocks.iter().map(|(address, _)| address).collect()
    }

    /// Returns whether a live block already had this address, which means that a free was missed.
    pub fn alloc(
        &mut self,
        time: Nanos,
        sample: Sample,
        stack: StackId,
        weight: f64,
        dither: u16,
    ) -> bool {
        let mut block = Block::exact(time, sample.by, sample.size, stack);
        block.set_weight(weight, dither);
        self.insert(sample.address, block)
    }

    #[inline]
    fn insert(&mut self, address: u64, block: Block) -> bool {
        let displaced = self.blocks.insert(address, block);
        if let Some(old) = displaced {
            self.deltas.freed(old.owner, old.amount(), false);
        }
        self.deltas.allocated(block.allocated_at, block.owner, block.amount());
        self.deltas.samples += 1;
        displaced.is_some()
    }

    /// Applies events of an exact trace. Returns how many allocations found a live block at their
    /// address.
    pub fn apply_exact(&mut self, events: &[BlockEvent]) -> u64 {
        let mut displaced = 0;
        for (index, &BlockEvent { op, time, by, address, size, stack }) in events.iter().enumerate()
        {
            events.get(index + PREFETCH_DISTANCE).inspect(|it| self.blocks.prefetch(it.address));
            let block = Block::exact(time, by, size, stack);
            match op {
                BlockOp::Alloc => displaced += u64::from(self.insert(address, block)),
                BlockOp::Temporary => {
                    displaced += u64::from(self.free_late(address, Nanos::MAX));
                    self.deltas.temporary(time, block.owner, block.amount());
                    self.deltas.samples += 1;
                }
                BlockOp::Free => self.free(by, address),
                BlockOp::Release => self.release(by, address),
                BlockOp::Commit => self.commit(by.thread),
            }
        }
        displaced
    }

    /// An unknown address is ignored, since its block was allocated before the trace began.
    #[inline]
    pub fn free(&mut self, by: Caller, address: u64) {
        if let Some(block) = self.blocks.remove(address) {
            self.freed(by, block);
        }
    }

    #[inline]
    fn freed(&mut self, by: Caller, block: Block) {
        let (thread, amount) = (block.owner.thread, block.amount());
        self.deltas.freed(block.owner, amount, by == Caller { thread, calls: block.calls });
        if by.thread != thread {
            self.deltas.transferred(block.owner, by.thread, self.exited.contains(&thread), amount);
        }
    }

    pub fn release(&mut self, by: Caller, address: u64) {
        self.commit(by.thread);
        if let Some(block) = self.blocks.remove(address) {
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
    #[inline]
    pub fn free_late(&mut self, address: u64, time: Nanos) -> bool {
        let Some(&block) = self.blocks.get(address).filter(|block| block.allocated_at <= time)
        else {
            return false;
        };
        self.blocks.remove(address);
        self.deltas.freed(block.owner, block.amount(), false);
        true
    }

    pub fn size_of(&self, address: u64) -> Option<u64> {
        self.blocks.get(address).map(Block::size)
    }

    pub fn ages(&self, process: ProcessId, time: Nanos) -> Ages {
        let in_realloc = self.released.values().map(|released| &released.block);
        let blocks = self.blocks.iter().map(|(_, block)| block).chain(in_realloc);
        let blocks = blocks.map(|block| LiveBlock {
            stack: block.owner.stack,
            allocated_at: block.allocated_at,
            bytes: block.amount().bytes,
        });
        Ages { process, time, stacks: ages::allocation_times(blocks) }
    }

    /// Frees every block allocated up to `time`, and returns how many there were.
    pub fn write_off(&mut self, time: Nanos) -> u64 {
        let before = self.len();
        self.blocks.retain(|_, block| {
            if block.allocated_at <= time {
                self.deltas.freed(block.owner, block.amount(), false);
            }
            block.allocated_at > time
        });
        (before - self.len()) as u64
    }

    /// Removes a sample as if it had never been taken. Returns whether there was a sample at
    /// `address`.
    pub fn withdraw(&mut self, address: u64) -> bool {
        let block = self.blocks.remove(address);
        block.inspect(|block| self.deltas.withdrawn(block.owner, block.amount())).is_some()
    }

    /// Drops about half of the samples, as a larger mean would have done, and raises the weights of
    /// the rest. Large blocks therefore stay exact.
    pub fn thin(&mut self, time: Nanos, random: &mut Random) -> Thinned {
        // A few thousand blocks are enough to find the mean.
        let step = self.len() / 4096 + 1;
        let subset: Vec<Block> =
            self.blocks.iter().step_by(step).map(|(_, &block)| block).collect();
        let survivors = |mean| subset.iter().map(|block| block.keep_probability(mean)).sum::<f64>();
        let mut mean = 1.0;
        while survivors(mean) > subset.len() as f64 / 2.0 {
            mean *= 1.25;
        }
        // Remove all old weights before adding any new weight. Otherwise the transition would show
        // as a peak.
        self.blocks
            .iter()
            .for_each(|(_, block)| self.deltas.withdrawn(block.owner, block.amount()));
        let mut dropped_addresses = Vec::new();
        self.blocks.retain(|address, block| {
            let keep_probability = block.keep_probability(mean);
            if uniform(random) >= keep_probability {
                dropped_addresses.push(address);
                return false;
            }
            block.set_weight(f64::from(block.weight) / keep_probability, random.draw() as u16);
            self.deltas.allocated(time, block.owner, block.amount());
            true
        });
        Thinned { mean, dropped_addresses }
    }

    /// Lets `visit` change the stack id of each block. The current tick must have been closed.
    pub fn for_each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        let mut owners = FxHashSet::default();
        let mut update = |block: &mut Block| {
            owners.extend(self.exited.get(&block.owner.thread).copied());
            block.owner.update(visit);
        };
        self.released.values_mut().for_each(|released| update(&mut released.block));
        self.blocks.retain(|_, block| {
            update(block);
            true
        });
        // An exited thread needs to be remembered only while it owns blocks.
        self.exited = owners;
    }

    pub fn tick(&mut self, process: ProcessId, time: Nanos) -> Option<Tick> {
        self.deltas.close(process, time)
    }
}
