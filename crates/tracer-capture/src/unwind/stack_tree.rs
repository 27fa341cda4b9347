//! Gives each distinct stack an id. Stacks share their common outer frames.

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{FrameId, StackId},
    recording::Stacks,
};

/// Without a limit, a recursion whose stacks never repeat would use up all memory.
const MAX_NODES: usize = if cfg!(test) { 1000 } else { 1 << 24 };

#[derive(Clone, Copy)]
struct Node {
    parent: StackId,
    frame: FrameId,
    id: StackId,
}

#[derive(Default)]
pub struct StackTree {
    nodes: FxHashMap<(StackId, FrameId), StackId>,
    /// The parent and the frame of each node, in the order of their ids.
    links: Vec<(StackId, FrameId)>,
    /// How many of those have been recorded.
    recorded: usize,
    /// The node at each depth of recent stacks. The next stack usually shares most of them, which
    /// saves hash lookups.
    recent: Vec<Node>,
}

impl StackTree {
    /// Returns the id of a stack, whose `frames` are ordered innermost first. Returns `None` for a
    /// new stack once the tree is full.
    pub fn intern(&mut self, root: StackId, frames: &[FrameId]) -> Option<StackId> {
        let mut node = root;
        for (depth, &frame) in frames.iter().rev().enumerate() {
            let parent = node;
            node = match self.recent.get(depth) {
                Some(known) if known.parent == parent && known.frame == frame => known.id,
                _ => {
                    let id = self.child(parent, frame)?;
                    self.recent.truncate(depth);
                    self.recent.push(Node { parent, frame, id });
                    id
                }
            };
        }
        Some(node)
    }

    #[inline]
    pub fn child(&mut self, parent: StackId, frame: FrameId) -> Option<StackId> {
        if self.nodes.len() >= MAX_NODES {
            return self.nodes.get(&(parent, frame)).copied();
        }
        let next = StackId::ROOTS + self.nodes.len() as u32;
        Some(*self.nodes.entry((parent, frame)).or_insert_with(|| {
            self.links.push((parent, frame));
            StackId(next)
        }))
    }

    /// The frames of a stack, innermost first.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = FrameId> {
        let link = |stack: StackId| self.links.get(stack.0.checked_sub(StackId::ROOTS)? as usize);
        std::iter::successors(link(stack), move |(parent, _)| link(*parent))
            .map(|&(_, frame)| frame)
    }

    /// The nodes added since the last call, in records of a bounded size.
    pub fn take_new(&mut self) -> Vec<Stacks> {
        let first = std::mem::replace(&mut self.recorded, self.links.len());
        let mut ids = StackId::ROOTS + first as u32..;
        let records = self.links[first..].chunks(1 << 16).map(|links| {
            let nodes =
                links.iter().zip(&mut ids).map(|(&(parent, frame), id)| (id - parent.0, frame));
            Stacks { nodes: nodes.collect() }
        });
        records.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_tree_still_knows_its_stacks_and_takes_no_more() {
        let mut tree = StackTree::default();
        let mut intern = |leaf| tree.intern(StackId::WHOLE, &[FrameId(leaf), FrameId(0)]);
        let first: Vec<_> = (0..2000).map(&mut intern).collect();
        assert_eq!(first.iter().flatten().count(), MAX_NODES - 1);
        assert_eq!((0..2000).map(intern).collect::<Vec<_>>(), first);
    }
}
