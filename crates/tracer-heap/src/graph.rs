//! The pointers from roots to blocks and between blocks.
//!
//! A *node* is the index of a block, or the number of blocks plus the index of a root.

use tracer_symbols::Location;

use crate::{
    HolderKind,
    scan::{Form, Hit},
};

/// Nodes and edges are counted in 31 bits.
pub const MAX_COUNT: usize = i32::MAX as usize - 1;

/// Blocks are reached tier by tier, and belong to the first tier that reaches them. So a stale word
/// on a stack does not take a block from the variable that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Variables,
    Stacks,
    OtherRoots,
    /// Reached only through a [`Form::Weak`] pointer.
    Weak,
    Doubtful,
    Lost,
    Unreached,
}

/// Where in its block or variable a pointer to the start of a block lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Field(u16);

impl Field {
    pub const WEAK: Self = Self(u16::MAX);
    /// The pointer does not lead to the start of its block, so it says nothing of the block's type.
    pub const INTERIOR: Self = Self(u16::MAX - 1);
    /// The offset is too large to store.
    pub const FAR: Self = Self(u16::MAX - 2);

    /// `start` is the address of the block or variable that holds the pointer.
    pub fn of(hit: Hit, start: u64) -> Self {
        match hit.form {
            Form::Start => {
                Self((hit.place.saturating_sub(start) / 8).min(Self::FAR.0.into()) as u16)
            }
            Form::Interior => Self::INTERIOR,
            Form::Weak => Self::WEAK,
        }
    }

    pub fn offset(self) -> Option<u64> {
        (self.0 < Self::FAR.0).then_some(u64::from(self.0) * 8)
    }
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub target: u32,
    pub field: Field,
}

#[derive(Default)]
pub struct Edges {
    targets: Vec<u32>,
    fields: Vec<Field>,
}

impl Edges {
    #[inline]
    pub fn push(&mut self, Edge { target, field }: Edge) {
        self.targets.push(target);
        self.fields.push(field);
    }

    pub fn len(&self) -> usize {
        self.targets.len()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct VariableId {
    pub module: usize,
    pub location: Location,
}

pub struct Root {
    pub name: String,
    pub kind: HolderKind,
    pub tier: Tier,
    pub variable: Option<VariableId>,
    pub edges: Edges,
}

pub struct Graph {
    /// Where each block's edges start, and where the last block's end.
    pub starts: Vec<u32>,
    pub edges: Edges,
    pub roots: Vec<Root>,
}

impl Graph {
    pub fn blocks(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    pub fn root(&self, node: u32) -> Option<&Root> {
        self.roots.get(node.checked_sub(self.blocks())? as usize)
    }

    pub fn root_nodes(&self) -> impl Iterator<Item = (u32, &Root)> {
        (self.blocks()..).zip(&self.roots)
    }

    /// The edges of a node, without the first `skipped`.
    #[inline]
    pub fn edges_after(&self, node: u32, skipped: usize) -> impl Iterator<Item = Edge> {
        let (edges, start, end) = match self.root(node) {
            Some(root) => (&root.edges, 0, root.edges.len()),
            None => (
                &self.edges,
                self.starts[node as usize] as usize,
                self.starts[node as usize + 1] as usize,
            ),
        };
        let both =
            edges.targets[start + skipped..end].iter().zip(&edges.fields[start + skipped..end]);
        both.map(|(&target, &field)| Edge { target, field })
    }

    #[inline]
    pub fn edges(&self, node: u32) -> impl Iterator<Item = Edge> {
        self.edges_after(node, 0)
    }
}
