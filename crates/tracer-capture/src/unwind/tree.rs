//! Gives each distinct stack an id. Stacks share their common outer frames.

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{FrameId, StackId},
    recording::Stacks,
};

/// A recursion that never repeats itself would otherwise take all memory.
const MAX_NODES: usize = if cfg!(test) { 1000 } else { 1 << 24 };

#[derive(Default)]
pub struct Tree {
    nodes: FxHashMap<(StackId, FrameId), StackId>,
    fresh: Vec<(u32, FrameId)>,
    /// The parent, frame and id at each depth of recent stacks, which the next one mostly shares.
    recent: Vec<(StackId, FrameId, StackId)>,
}

impl Tree {
    /// `frames` run from the leaf outwards. Once the tree is full, a new stack gets `None`.
    pub fn intern(&mut self, root: StackId, frames: &[FrameId]) -> Option<StackId> {
        let mut node = root;
        for (depth, &frame) in frames.iter().rev().enumerate() {
            let parent = node;
            node = match self.recent.get(depth) {
                Some(&(above, known, id)) if (above, known) == (parent, frame) => id,
                _ => {
                    let id = self.child(parent, frame)?;
                    self.recent.truncate(depth);
                    self.recent.push((parent, frame, id));
                    id
                }
            };
        }
        Some(node)
    }

    fn child(&mut self, parent: StackId, frame: FrameId) -> Option<StackId> {
        if self.nodes.len() >= MAX_NODES {
            return self.nodes.get(&(parent, frame)).copied();
        }
        let next = StackId::ROOTS + self.nodes.len() as u32;
        Some(*self.nodes.entry((parent, frame)).or_insert_with(|| {
            self.fresh.push((next - parent.0, frame));
            StackId(next)
        }))
    }

    /// The nodes added since the last call, in records of a bounded size.
    pub fn take_fresh(&mut self) -> Vec<Stacks> {
        std::mem::take(&mut self.fresh)
            .chunks(1 << 16)
            .map(|nodes| Stacks { nodes: nodes.to_vec() })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_tree_still_knows_its_stacks_and_takes_no_more() {
        let mut tree = Tree::default();
        let mut intern = |leaf| tree.intern(StackId::WHOLE, &[FrameId(leaf), FrameId(0)]);
        let first: Vec<_> = (0..2000).map(&mut intern).collect();
        assert_eq!(first.iter().flatten().count(), MAX_NODES - 1);
        assert_eq!((0..2000).map(intern).collect::<Vec<_>>(), first);
    }
}
