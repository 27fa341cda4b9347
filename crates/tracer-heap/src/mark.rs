//! Marks the blocks that roots lead to, and finds the heads of the structures that are left.

use crate::{
    blocks::Blocks,
    graph::{Edge, Field, Graph, Tier},
};

/// The parent of a lost head.
pub const NO_PARENT: u32 = i32::MAX as u32;

pub struct Marks {
    pub tiers: Vec<Tier>,
    /// The node from which each block was first reached.
    pub parents: Vec<u32>,
    /// The blocks in the order in which they were reached, which is breadth first in each tier.
    pub order: Vec<u32>,
}

/// A block that only its own cycle points to, if anything does.
pub struct Head {
    pub block: u32,
    /// With all that hangs from it and from no head before it.
    pub bytes: u64,
}

impl Marks {
    pub fn from_roots(graph: &Graph) -> Self {
        let count = graph.blocks() as usize;
        let mut marks = Self {
            tiers: vec![Tier::Unreached; count],
            parents: vec![NO_PARENT; count],
            order: Vec::with_capacity(count),
        };
        for tier in [Tier::Variables, Tier::Stacks, Tier::OtherRoots] {
            let start = marks.order.len();
            for (node, _) in graph.root_nodes().filter(|(_, root)| root.tier == tier) {
                marks.follow(graph, node, tier);
            }
            marks.spread(graph, start, tier);
        }
        if marks.order.len() < count {
            graph.root_nodes().for_each(|(node, _)| marks.follow(graph, node, Tier::Weak));
            marks.spread(graph, 0, Tier::Weak);
        }
        marks
    }

    #[inline]
    fn follow(&mut self, graph: &Graph, node: u32, tier: Tier) {
        for Edge { target, field } in graph.edges(node) {
            if self.is_unreached(target) && (field != Field::WEAK || tier >= Tier::Weak) {
                self.reach(target, node, tier);
            }
        }
    }

    fn reach(&mut self, block: u32, parent: u32, tier: Tier) {
        (self.tiers[block as usize], self.parents[block as usize]) = (tier, parent);
        self.order.push(block);
    }

    /// Follows the blocks from position `next` of the order on.
    fn spread(&mut self, graph: &Graph, mut next: usize, tier: Tier) {
        while let Some(&block) = self.order.get(next) {
            self.follow(graph, block, tier);
            next += 1;
        }
    }

    #[inline]
    pub fn is_unreached(&self, block: u32) -> bool {
        self.tiers[block as usize] == Tier::Unreached
    }

    /// Marks an unreached block and all that hangs from it.
    pub fn mark(&mut self, graph: &Graph, block: u32, parent: u32, tier: Tier) {
        let start = self.order.len();
        self.reach(block, parent, tier);
        self.spread(graph, start, tier);
    }

    /// Forgets all but the first `kept` blocks of the order.
    pub fn undo(&mut self, kept: usize) {
        self.order.drain(kept..).for_each(|block| self.tiers[block as usize] = Tier::Unreached);
    }

    /// Marks all remaining blocks as lost.
    ///
    /// A first round starts from any block that is still unreached. No start is reached from an
    /// earlier one, so in reverse order each start that is still unreached is a head.
    pub fn mark_lost(&mut self, graph: &Graph, blocks: &Blocks) -> Vec<Head> {
        let (kept, mut starts, mut heads) = (self.order.len(), Vec::new(), Vec::new());
        for block in 0..graph.blocks() {
            if self.is_unreached(block) {
                starts.push(block);
                self.mark(graph, block, NO_PARENT, Tier::Lost);
            }
        }
        self.undo(kept);
        for block in starts.into_iter().rev() {
            if self.is_unreached(block) {
                let start = self.order.len();
                self.mark(graph, block, NO_PARENT, Tier::Lost);
                let bytes = self.order[start..].iter().map(|&it| blocks.get(it).size).sum();
                heads.push(Head { block, bytes });
            }
        }
        heads
    }

    /// Whether an edge decides who holds its target. One from a later tier does not.
    #[inline]
    pub fn counts(&self, graph: &Graph, source: u32, edge: Edge) -> bool {
        let from = graph.root(source).map_or_else(|| self.tiers[source as usize], |root| root.tier);
        match self.tiers[edge.target as usize] {
            Tier::Weak => from <= Tier::Weak,
            to => from == to && (edge.field != Field::WEAK || to > Tier::Weak),
        }
    }
}
