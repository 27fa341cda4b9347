//! Folds the dominator tree into a tree of names that a person can read.
//!
//! Blocks of one type below one node share a node. A block joins a node above it that has its type,
//! so a list or a tree of any length is one node.

use rustc_hash::FxHashMap;

use crate::{
    Amount, Holder, HolderKind, Type,
    blocks::Blocks,
    dominators::SHARED,
    graph::Root,
    mark::{Marks, NO_PARENT},
};

const MAX_DEPTH: usize = 12;
/// Beyond this, a block that would need a new inner node joins the node above.
const MAX_NODES: usize = 1 << 16;
/// About so many inner nodes are kept. The smallest others are merged into their parents.
const KEPT_NODES: usize = 4000;

struct Builder<'a> {
    types: &'a [Type],
    nodes: Vec<Holder>,
    tops: FxHashMap<(String, HolderKind), u32>,
    /// The node for a type below a node.
    below: FxHashMap<(u32, u32), u32>,
    /// The node for what each node's root shares with others.
    shared: FxHashMap<u32, u32>,
}

impl Builder<'_> {
    fn add(&mut self, parent: Option<u32>, name: String, kind: HolderKind, is_leaked: bool) -> u32 {
        let (own, retained) = (Amount::default(), Amount::default());
        self.nodes.push(Holder { parent, name, kind, own, retained, is_leaked });
        self.nodes.len() as u32 - 1
    }

    fn top(&mut self, name: String, kind: HolderKind) -> u32 {
        let key = (name, kind);
        self.tops.get(&key).copied().unwrap_or_else(|| {
            let node = self.add(None, key.0.clone(), kind, false);
            self.tops.insert(key, node);
            node
        })
    }

    fn ancestors(&self, node: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(node), |&node| self.nodes[node as usize].parent)
    }

    /// A lost head has [`NO_PARENT`].
    fn child(&mut self, parent: u32, type_index: u32) -> u32 {
        if let Some(&known) = self.below.get(&(parent, type_index)) {
            return known;
        }
        let (name, kind) = (&self.types[type_index as usize].name, HolderKind::Blocks(type_index));
        let node = match self.nodes.get(parent as usize) {
            None => self.add(None, name.clone(), kind, true),
            Some(&Holder { kind: HolderKind::Blocks(_), .. }) if self.nodes.len() >= MAX_NODES => {
                return parent;
            }
            Some(&Holder { is_leaked, .. }) => {
                let same = self.ancestors(parent).find(|&it| self.nodes[it as usize].kind == kind);
                let same = same.or((self.ancestors(parent).count() >= MAX_DEPTH).then_some(parent));
                same.unwrap_or_else(|| self.add(Some(parent), name.clone(), kind, is_leaked))
            }
        };
        self.below.insert((parent, type_index), node);
        node
    }

    /// The node for blocks that the root above `node` shares with other roots. What lost heads share
    /// goes to the first of them.
    fn shared_with(&mut self, node: u32) -> u32 {
        if let Some(&known) = self.shared.get(&node) {
            return known;
        }
        let top = self.ancestors(node).last().unwrap_or(node);
        let shared = match &self.nodes[top as usize] {
            Holder { kind: HolderKind::Shared | HolderKind::Blocks(_), .. } => top,
            Holder { name, .. } => self.top(format!("{name} and other roots"), HolderKind::Shared),
        };
        self.shared.insert(node, shared);
        shared
    }
}

/// `marks.parents` must hold the immediate dominators, and is left with each block's node.
pub fn fold(
    marks: &mut Marks,
    blocks: &Blocks,
    block_types: &[u32],
    types: &[Type],
    roots: &[Root],
) -> Vec<Holder> {
    let (tops, below, shared) = Default::default();
    let mut builder = Builder { types, nodes: Vec::new(), tops, below, shared };
    let mut root_nodes = vec![None; roots.len()];
    // A dominator is always reached before the blocks that it dominates.
    for &block in &marks.order {
        let entry = marks.parents[block as usize];
        let dominator = (entry & !SHARED) as usize;
        let mut above = match dominator.checked_sub(blocks.len()) {
            _ if entry == NO_PARENT => NO_PARENT,
            Some(root) => *root_nodes[root]
                .get_or_insert_with(|| builder.top(roots[root].name.clone(), roots[root].kind)),
            None => marks.parents[dominator],
        };
        if entry & SHARED != 0 {
            above = builder.shared_with(above);
        }
        let node = builder.child(above, block_types[block as usize]);
        builder.nodes[node as usize].own += Amount::block(blocks.get(block).size);
        marks.parents[block as usize] = node;
    }
    let mut nodes = builder.nodes;
    for index in (0..nodes.len()).rev() {
        let own = nodes[index].own;
        nodes[index].retained += own;
        if let Holder { parent: Some(parent), retained, .. } = nodes[index] {
            nodes[parent as usize].retained += retained;
        }
    }
    let (nodes, new_indices) = prune(nodes);
    marks.parents.iter_mut().for_each(|node| *node = new_indices[*node as usize]);
    nodes
}

/// Returns the nodes that are kept, and where each old node has gone.
fn prune(nodes: Vec<Holder>) -> (Vec<Holder>, Vec<u32>) {
    let mut sizes: Vec<u64> = nodes.iter().map(|node| node.retained.bytes).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let too_small = sizes.get(KEPT_NODES).copied();
    let (mut kept, mut new_indices) = (Vec::<Holder>::new(), Vec::<u32>::new());
    for mut node in nodes {
        node.parent = node.parent.map(|parent| new_indices[parent as usize]);
        let inner_parent =
            node.parent.filter(|&it| matches!(kept[it as usize].kind, HolderKind::Blocks(_)));
        match inner_parent.filter(|_| Some(node.retained.bytes) <= too_small) {
            Some(parent) => {
                kept[parent as usize].own += node.own;
                new_indices.push(parent);
            }
            None => {
                new_indices.push(kept.len() as u32);
                // A root that only shares its blocks has no children, so nothing refers to it.
                kept.extend((node.retained.blocks > 0).then_some(node));
            }
        }
    }
    (kept, new_indices)
}
