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
    chance,
    journal::{Journal, Owner},
    uniform,
};
use crate::event::{Caller, Sample};

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    born: Nanos,
    owner: Owner,
    calls: u32,
    weight: f32,
    dither: u32,
}

impl Block {
    fn amount(&self) -> Amount {
        Amount::sampled(self.size, self.weight.into(), f64::from(self.dither) / 2f64.powi(32))
    }

    /// The probability of keeping it so that it is as if sampled with `mean`.
    fn survival(&self, mean: f64) -> f64 {
        (chance(self.size as f64, mean) * f64::from(self.weight)).min(1.0)
    }
}

#[derive(Default)]
pub struct Heap {
    /// By address. Blocks lie side by side and only their index has gaps, so each takes 66 to 77
    /// bytes, and 87 while the index doubles. A plain table would take up to 168.
    blocks: IndexMap<u64, Block, FxBuildHasher>,
    /// The block that each thread has inside `realloc`. Its address may be in use again already.
    released: FxHashMap<ThreadId, (Caller, Block)>,
    exited: FxHashSet<ThreadId>,
    journal: Journal,
}

impl Heap {
    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn addresses(&self) -> Vec<u64> {
        self.blocks.keys().copied().collect()
    }

    /// Returns whether the address was still taken, which means that a free went unseen.
    pub fn alloc(
        &mut self,
        time: Nanos,
        sample: Sample,
        stack: StackId,
        weight: f64,
        dither: u32,
    ) -> bool {
        let Sample { by, address, size, .. } = sample;
        let owner = (by.thread, stack);
        let block =
            Block { size, born: time, owner, calls: by.calls, weight: weight as f32, dither };
        let displaced = self.blocks.insert(address, block);
        if let Some(old) = displaced {
            self.journal.freed(old.owner, old.amount(), false);
        }
        self.journal.allocated(time, owner, block.amount());
        self.journal.samples += 1;
        displaced.is_some()
    }

    /// An unknown address is a block from before the window, and no error.
    pub fn free(&mut self, by: Caller, address: u64) {
        if let Some(block) = self.blocks.swap_remove(&address) {
            self.freed(by, block);
        }
    }

    fn freed(&mut self, by: Caller, block: Block) {
        let (thread, amount) = (block.owner.0, block.amount());
        self.journal.freed(block.owner, amount, by == Caller { thread, calls: block.calls });
        if by.thread != thread {
            self.journal.transferred(block.owner, by.thread, self.exited.contains(&thread), amount);
        }
    }

    pub fn release(&mut self, by: Caller, address: u64) {
        self.commit(by.thread);
        if let Some(block) = self.blocks.swap_remove(&address) {
            self.released.insert(by.thread, (by, block));
        }
    }

    pub fn commit(&mut self, thread: ThreadId) {
        if let Some((by, block)) = self.released.remove(&thread) {
            self.freed(by, block);
        }
    }

    pub fn commit_all(&mut self) {
        for (by, block) in std::mem::take(&mut self.released).into_values() {
            self.freed(by, block);
        }
    }

    pub fn restore(&mut self, thread: ThreadId, address: u64) {
        if let Some((_, block)) = self.released.remove(&thread)
            && let Some(old) = self.blocks.insert(address, block)
        {
            self.journal.freed(old.owner, old.amount(), false);
        }
    }

    pub fn thread_exit(&mut self, thread: ThreadId) {
        self.commit(thread);
        self.exited.insert(thread);
    }

    /// Frees the block at `address`, unless it came after the free at `time`. Returns whether it did.
    pub fn free_unseen(&mut self, address: u64, time: Nanos) -> bool {
        let Some(&block) = self.blocks.get(&address).filter(|block| block.born <= time) else {
            return false;
        };
        self.blocks.swap_remove(&address);
        self.journal.freed(block.owner, block.amount(), false);
        true
    }

    pub fn size_of(&self, address: u64) -> Option<u64> {
        self.blocks.get(&address).map(|block| block.size)
    }

    pub fn ages(&self, process: ProcessId, time: Nanos) -> Ages {
        let blocks = self.blocks.values().map(|it| (it.owner.1, it.born, it.amount().bytes));
        Ages { process, time, stacks: super::ages::births(blocks) }
    }

    /// Frees every block allocated up to `time`, and returns how many there were.
    pub fn write_off(&mut self, time: Nanos) -> u64 {
        let old = self.blocks.extract_if(.., |_, block| block.born <= time);
        old.map(|(_, block)| self.journal.freed(block.owner, block.amount(), false)).count() as u64
    }

    /// Takes a sample back as if it had never been drawn. Returns whether there was one.
    pub fn withdraw(&mut self, address: u64) -> bool {
        let block = self.blocks.swap_remove(&address);
        block.inspect(|block| self.journal.withdrawn(block.owner, block.amount())).is_some()
    }

    /// Drops about half of the samples, as a larger mean would have, and weighs the others up. Large
    /// blocks stay exact that way. Returns that mean and the addresses dropped.
    pub fn thin(&mut self, time: Nanos, random: &mut Random) -> (f64, Vec<u64>) {
        // A few thousand blocks tell the mean as well as all would.
        let step = self.len() / 4096 + 1;
        let some: Vec<Block> = self.blocks.values().step_by(step).copied().collect();
        let survivors = |mean| some.iter().map(|block| block.survival(mean)).sum::<f64>();
        let mut mean = 1.0;
        while survivors(mean) > some.len() as f64 / 2.0 {
            mean *= 1.25;
        }
        // All old weights go before the new ones come, or the step would show as a peak.
        self.blocks.values().for_each(|block| self.journal.withdrawn(block.owner, block.amount()));
        let dropped = self.blocks.extract_if(.., |_, block| {
            let survival = block.survival(mean);
            if uniform(random) >= survival {
                return true;
            }
            block.weight = (f64::from(block.weight) / survival) as f32;
            self.journal.allocated(time, block.owner, block.amount());
            false
        });
        (mean, dropped.map(|(address, _)| address).collect())
    }

    /// Lets `visit` change the stack of each block. The tick must have been closed.
    pub fn each_owner(&mut self, visit: &mut dyn FnMut(&mut Owner)) {
        let released = self.released.values_mut().map(|(_, block)| block);
        let mut owners = FxHashSet::default();
        for block in self.blocks.values_mut().chain(released) {
            owners.extend(self.exited.get(&block.owner.0).copied());
            visit(&mut block.owner);
        }
        // A thread's exit matters only while it has blocks.
        self.exited = owners;
        self.blocks.shrink_to_fit();
    }

    pub fn tick(&mut self, process: ProcessId, time: Nanos) -> Option<Tick> {
        self.journal.close(process, time)
    }
}
