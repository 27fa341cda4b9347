//! Gives each distinct stack an id. Stacks share their common outer frames.

use rustc_hash::FxHashMap;

use crate::{
    ids::{FrameId, StackId},
    recording::Stacks,
};

#[derive(Default)]
pub struct Tree {
    nodes: FxHashMap<(StackId, FrameId), StackId>,
    fresh: Vec<(u32, FrameId)>,
    /// The parent, frame and id at each depth of recent stacks, which the next one mostly shares.
    recent: Vec<(StackId, FrameId, StackId)>,
}

impl Tree {
    /// `frames` run from the leaf outwards.
    pub fn intern(&mut self, root: StackId, frames: &[FrameId]) -> StackId {
        let mut node = root;
        for (depth, &frame) in frames.iter().rev().enumerate() {
            let parent = node;
            node = match self.recent.get(depth) {
                Some(&(above, known, id)) if (above, known) == (parent, frame) => id,
                _ => {
                    let id = self.child(parent, frame);
                    self.recent.truncate(depth);
                    self.recent.push((parent, frame, id));
                    id
                }
            };
        }
        node
    }

    fn child(&mut self, parent: StackId, frame: FrameId) -> StackId {
        let next = StackId::ROOTS + self.nodes.len() as u32;
        *self.nodes.entry((parent, frame)).or_insert_with(|| {
            self.fresh.push((next - parent.0, frame));
            StackId(next)
        })
    }

    /// The nodes added since the last call, in records of a bounded size.
    pub fn take_fresh(&mut self) -> Vec<Stacks> {
        std::mem::take(&mut self.fresh)
            .chunks(1 << 16)
            .map(|nodes| Stacks { nodes: nodes.to_vec() })
            .collect()
    }
}
