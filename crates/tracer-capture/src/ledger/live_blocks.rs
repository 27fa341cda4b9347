//! Lists the live blocks of a process for an inspection of its heap.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::Sampling,
};
use tracer_heap::Block;

use super::{Ledger, deltas::Owner};

#[derive(Default)]
pub struct LiveBlocks {
    pub blocks: Vec<Block>,
    /// For each block, its index in `owners`.
    owner_of: Vec<u32>,
    owners: Vec<Owner>,
    /// The amount that each block stands for, if that is more than itself.
    estimates: FxHashMap<u32, Amount>,
    /// Every block of the process was recorded, and none is inside a `realloc`.
    pub is_complete: bool,
}

impl LiveBlocks {
    pub fn owner(&self, index: usize) -> (ThreadId, StackId) {
        let Owner { thread, stack } = self.owners[self.owner_of[index] as usize];
        (thread, stack)
    }

    pub fn amount(&self, index: usize) -> Amount {
        let estimate = self.estimates.get(&(index as u32)).copied();
        estimate.unwrap_or(Amount::exact(1, self.blocks[index].size))
    }

    pub fn is_sampled(&self) -> bool {
        !self.estimates.is_empty()
    }
}

impl Ledger {
    pub fn live_count(&self, process: ProcessId) -> usize {
        self.processes.get(&process).map_or(0, |state| state.heap.len())
    }

    /// With `closing_time`, the process runs no more. Its figures are then closed, and each block
    /// leaves the ledger as it enters the list, so that it is never held twice.
    pub fn live_blocks(&mut self, process: ProcessId, closing_time: Option<Nanos>) -> LiveBlocks {
        let count = self.live_count(process);
        let Some(state) = self.processes.get_mut(&process).filter(|state| !state.frozen) else {
            return LiveBlocks::default();
        };
        let is_exact = self.sampling == Sampling::All && state.thinned_mean == 0.0;
        let mut list = LiveBlocks {
            blocks: Vec::with_capacity(count),
            owner_of: Vec::with_capacity(count),
            is_complete: is_exact && !state.heap.has_pending_realloc(),
            ..LiveBlocks::default()
        };
        let closing_time = closing_time.filter(|_| is_exact);
        if let Some(time) = closing_time {
            state.record_end(process, time, &mut self.records);
        }
        let mut numbers = FxHashMap::default();
        state.heap.list(closing_time.is_some(), |block, owner, amount| {
            if amount != Amount::exact(1, block.size) {
                list.estimates.insert(list.blocks.len() as u32, amount);
            }
            list.blocks.push(block);
            list.owner_of.push(*numbers.entry(owner).or_insert_with(|| {
                list.owners.push(owner);
                list.owners.len() as u32 - 1
            }));
        });
        if closing_time.is_some() {
            self.processes.remove(&process);
        }
        list
    }
}
