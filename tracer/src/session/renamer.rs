//! Translates the ids of a trace that runs for weeks into those of its current recording.
//!
//! At each roll the unwinder numbers its frames and stacks from the start again, and the recording
//! begins with a summary that has only the stacks still of use, and threads that stand for many.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    amount::Amount,
    ids::{FrameId, ModuleId, StackId, ThreadId},
    model::{Interner, Model, Summary},
    recording::{Frame, LayerTick, Record, SincePeak, Tick},
};

/// The stacks that last through a roll are numbered from here, far from any new one.
const FIRST_HELD: u32 = 1 << 31;

/// What records after a roll can name of the time before it.
#[derive(Default)]
pub struct Held {
    running: FxHashSet<ThreadId>,
    owners: FxHashSet<ThreadId>,
    /// The place of each stack among the held ones.
    stacks: FxHashMap<StackId, u32>,
}

impl Held {
    pub fn new(running: impl Iterator<Item = ThreadId>) -> Self {
        Self { running: running.collect(), ..Self::default() }
    }

    /// Notes a block's thread and stack, and gives the stack its number for after the roll.
    pub fn take(&mut self, (thread, stack): &mut (ThreadId, StackId)) {
        self.owners.insert(*thread);
        let next = self.stacks.len() as u32;
        *stack = StackId(FIRST_HELD + *self.stacks.entry(*stack).or_insert(next));
    }
}

#[derive(Default)]
pub struct IdMap {
    interner: Interner,
    modules: Vec<ModuleId>,
    frames: Vec<FrameId>,
    nodes: Vec<StackId>,
    held: Vec<StackId>,
    /// The threads with live blocks that another stands for.
    merged: FxHashMap<ThreadId, ThreadId>,
}

impl IdMap {
    /// The records that the next recording begins with, after its start.
    pub fn roll(&mut self, model: &Model, held: Held) -> Vec<Record> {
        let mut stacks = vec![StackId::LOST; held.stacks.len()];
        held.stacks.iter().for_each(|(&stack, &at)| stacks[at as usize] = self.stack(stack));
        let Summary { records, interner, merged } = Summary::of(model, &held.running, &mut stacks);
        let merged = held.owners.into_iter().filter_map(|owner| {
            let before = self.thread(owner);
            Some((owner, *merged.get(&before).unwrap_or(&before))).filter(|it| it.1 != owner)
        });
        *self = Self { interner, held: stacks, merged: merged.collect(), ..Self::default() };
        records
    }

    /// Appends what the record comes to. A frame or stack that is known already comes to nothing.
    pub fn rename(&mut self, mut record: Record, out: &mut Vec<Record>) {
        match record {
            Record::Module(module) => self.modules.push(self.interner.module(module)),
            Record::Frame(frame) => {
                let module = frame.module.map(|module| self.modules[module.0 as usize]);
                self.frames.push(self.interner.frame(Frame { module, ..frame }));
            }
            Record::Stacks(stacks) => {
                for (back, frame) in stacks.nodes {
                    let parent =
                        self.stack(StackId(StackId::ROOTS + self.nodes.len() as u32 - back));
                    self.nodes.push(self.interner.node(parent, self.frames[frame.0 as usize]));
                }
            }
            _ => {
                match &mut record {
                    Record::Tick(tick) | Record::LayerTick(LayerTick { tick, .. }) => {
                        self.tick(tick)
                    }
                    Record::Ages(ages) => {
                        ages.stacks.iter_mut().for_each(|it| it.stack = self.stack(it.stack))
                    }
                    Record::Samples(samples) => {
                        samples.weights.iter_mut().for_each(|it| it.stack = self.stack(it.stack))
                    }
                    _ => {}
                }
                return out.push(record);
            }
        }
        out.extend(self.interner.take_records());
    }

    fn tick(&self, tick: &mut Tick) {
        for change in &mut tick.changes {
            (change.thread, change.stack) = (self.thread(change.thread), self.stack(change.stack));
        }
        for it in &mut tick.transfers {
            (it.thread, it.stack) = (self.thread(it.thread), self.stack(it.stack));
        }
        // Unlike the others, these do not add up where two have become one.
        let Some(peak) = &mut tick.peak else { return };
        let mut sums: BTreeMap<_, (Amount, Amount)> = BTreeMap::new();
        for it in peak.since.drain(..) {
            let sum = sums.entry((self.thread(it.thread), self.stack(it.stack))).or_default();
            *sum = (sum.0 + it.added, sum.1 + it.removed);
        }
        let since = sums.into_iter().map(|((thread, stack), (added, removed))| SincePeak {
            thread,
            stack,
            added,
            removed,
        });
        peak.since = since.collect();
    }

    fn stack(&self, stack: StackId) -> StackId {
        match stack.0 {
            ..StackId::ROOTS => stack,
            FIRST_HELD.. => self.held[(stack.0 - FIRST_HELD) as usize],
            node => self.nodes[(node - StackId::ROOTS) as usize],
        }
    }

    fn thread(&self, thread: ThreadId) -> ThreadId {
        *self.merged.get(&thread).unwrap_or(&thread)
    }
}
