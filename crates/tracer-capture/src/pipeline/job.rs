//! What a capture hands to the recorder.

use std::{
    ops::Range,
    sync::{Arc, mpsc::Sender},
};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Record, Stacks},
};
use tracer_linux::{binary::CodeLocation, procfs::Root};

pub enum Job {
    NewStacks(NewStacks),
    Records(Vec<Record>),
    /// All records up to this time have been sent, so a query can be answered.
    Answer(Nanos),
    /// A new recording begins at this time.
    Roll(Nanos, IdsInUse),
    /// An inspection waits to hear which of these mappings an allocator made, which only the names
    /// in their stacks can tell.
    FindAllocatorMemory(Vec<(Range<u64>, StackId)>, Sender<Vec<Range<u64>>>),
}

/// Frames to symbolize, and the stacks that they make.
pub struct NewStacks {
    pub frames: Vec<CodeLocation>,
    /// The root folders of the processes whose generated code is among `frames`.
    pub roots: FxHashMap<ProcessId, Arc<Root>>,
    pub stacks: Vec<Stacks>,
}

/// The threads and stacks from before a roll that later records can still name.
#[derive(Default)]
pub struct IdsInUse {
    pub running: FxHashSet<ThreadId>,
    /// The threads that allocated the live blocks.
    pub owners: FxHashSet<ThreadId>,
    /// The stacks of the live blocks, each with its offset from [`Self::FIRST_STACK`].
    pub stacks: FxHashMap<StackId, u32>,
}

impl IdsInUse {
    /// The stacks that last through a roll are renumbered from here, far from any new stack.
    pub const FIRST_STACK: u32 = 1 << 31;

    pub fn new(running: impl Iterator<Item = ThreadId>) -> Self {
        Self { running: running.collect(), ..Self::default() }
    }

    /// Notes a block's thread and stack, and gives the stack its number for after the roll.
    pub fn keep(&mut self, (thread, stack): &mut (ThreadId, StackId)) {
        self.owners.insert(*thread);
        let next = self.stacks.len() as u32;
        *stack = StackId(Self::FIRST_STACK + *self.stacks.entry(*stack).or_insert(next));
    }
}
