//! Translates the ids of a long-running trace into the ids of its current recording.
//!
//! At each roll the unwinder restarts its numbering of frames and stacks. The new recording begins
//! with a summary that keeps only the stacks still in use, and merges groups of exited threads.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_capture::pipeline::IdsInUse;
use tracer_format::{
    amount::Amount,
    ids::{FrameId, ModuleId, StackId, ThreadId},
    model::{Interner, Model, Summary},
    recording::{Frame, LayerTick, Record, SincePeak, Tick},
};

#[derive(Default)]
pub struct IdMap {
    interner: Interner,
    modules: Vec<ModuleId>,
    frames: Vec<FrameId>,
    nodes: Vec<StackId>,
    /// The stacks from before the last roll that are still in use.
    kept: Vec<StackId>,
    /// Maps each merged thread that still owns live blocks to the thread that represents it.
    merged: FxHashMap<ThreadId, ThreadId>,
}

impl IdMap {
    /// Returns the summary records that follow the `Start` record of the next recording.
    pub fn roll(&mut self, model: &Model, in_use: IdsInUse) -> Vec<Record> {
        let mut stacks = vec![StackId::LOST; in_use.stacks.len()];
        in_use.stacks.iter().for_each(|(&stack, &at)| stacks[at as usize] = self.stack(stack));
        let Summary { records, interner, merged } =
            Summary::of(model, &in_use.running, &mut stacks);
        let merged = in_use.owners.into_iter().filter_map(|owner| {
            let before = self.thread(owner);
            let after = *merged.get(&before).unwrap_or(&before);
            (after != owner).then_some((owner, after))
        });
        *self = Self { interner, kept: stacks, merged: merged.collect(), ..Self::default() };
        records
    }

    /// Appends the translated record to `out`, unless it is a frame or stack that is already known.
    pub fn translate(&mut self, mut record: Record, out: &mut Vec<Record>) {
        match record {
            Record::Module(module) => self.modules.push(self.interner.module(module)),
            Record::Frame(frame) => {
                let module = frame.module.map(|module| self.modules[module.0 as usize]);
                self.frames.push(self.interner.frame(Frame { module, ..frame }));
            }
            // All frames without a name are one frame here.
            Record::LateFrame(_) => {}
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
                    Record::Ages(ages) => ages
                        .stacks
                        .iter_mut()
                        .for_each(|entry| entry.stack = self.stack(entry.stack)),
                    Record::Samples(samples) => samples
                        .weights
                        .iter_mut()
                        .for_each(|entry| entry.stack = self.stack(entry.stack)),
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
        for entry in &mut tick.transfers {
            (entry.thread, entry.stack) = (self.thread(entry.thread), self.stack(entry.stack));
        }
        // Unlike the entries above, the model does not sum peak entries with the same thread and
        // stack. Translation can produce such duplicates, so they are summed here.
        let Some(peak) = &mut tick.peak else { return };
        let mut sums: BTreeMap<_, (Amount, Amount)> = BTreeMap::new();
        for entry in peak.since.drain(..) {
            let (added, removed) =
                sums.entry((self.thread(entry.thread), self.stack(entry.stack))).or_default();
            *added += entry.added;
            *removed += entry.removed;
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
            IdsInUse::FIRST_STACK.. => self.kept[(stack.0 - IdsInUse::FIRST_STACK) as usize],
            node => self.nodes[(node - StackId::ROOTS) as usize],
        }
    }

    fn thread(&self, thread: ThreadId) -> ThreadId {
        *self.merged.get(&thread).unwrap_or(&thread)
    }
}
