//! What an inspection found in one process's heap.
//!
//! Blocks that have no allocation stack get a stack of names, such as a type or the path from a
//! root, so that every view and format can show them.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};

use super::{Owner, Stacks};
use crate::{
    amount::Amount,
    escape,
    ids::{Nanos, StackId, ThreadId},
    recording::{self, InspectionSummary, MAX_HOLDER_DEPTH, Reach, TypeTotals},
};

#[derive(Clone)]
pub struct Inspection {
    pub time: Nanos,
    pub summary: InspectionSummary,
    /// The largest first.
    pub types: Vec<TypeTotals>,
    /// A parent comes before its children.
    pub holders: Vec<Holder>,
    pub groups: Vec<BlockGroup>,
}

#[derive(Clone)]
pub struct Holder {
    pub name: String,
    pub parent: Option<usize>,
    /// The largest first.
    pub children: Vec<usize>,
    /// The names from the root to this holder.
    pub path: StackId,
    pub own: Amount,
    /// With all descendants: what would be freed if this holder let go.
    pub retained: Amount,
    pub may_be_stale: bool,
}

/// Blocks that have the same origin and were found in the same state.
#[derive(Clone)]
pub struct BlockGroup {
    /// Untraced blocks have [`ThreadId::UNKNOWN`], and their type in place of a stack.
    pub owner: Owner,
    pub reach: Reach,
    pub amount: Amount,
    /// The index of the root that holds them, for traced blocks that are reachable.
    pub root: Option<usize>,
    /// The stacks of the other lost blocks from which each of these can be reached.
    pub under: Vec<StackId>,
}

impl Inspection {
    /// The threads and stacks of the traced blocks must have been checked.
    pub(super) fn new(record: recording::Inspection, stacks: &mut Stacks) -> Result<Self> {
        let recording::Inspection {
            time, mut summary, mut types, holders, traced, untraced, ..
        } = record;
        summary.doubts.iter_mut().for_each(|doubt| doubt.text = escape::text(&doubt.text));
        types.iter_mut().for_each(|totals| totals.name = escape::text(&totals.name));
        let (holders, mut groups) = (build_tree(holders, stacks)?, Vec::new());
        for recording::TracedBlocks { thread, stack, reach, amount, root, under } in traced {
            let root = root.map(|index| index as usize);
            ensure!(root.is_none_or(|it| it < holders.len()), "blocks name an unknown holder");
            groups.push(BlockGroup { owner: (thread, stack), reach, amount, root, under });
        }
        for recording::UntracedBlocks { type_index, head_type, reach, amount } in untraced {
            let mut add = |parent, index: u32| {
                let totals = types.get(index as usize).context("blocks name an unknown type");
                totals.map(|totals| stacks.add_name(parent, &totals.name))
            };
            let head = head_type.filter(|&head| head != type_index).map(|head| add(None, head));
            let owner = (ThreadId::UNKNOWN, add(head.transpose()?, type_index)?);
            groups.push(BlockGroup { owner, reach, amount, root: None, under: Vec::new() });
        }
        types.sort_by_key(|totals| Reverse((totals.all.bytes, totals.all.blocks)));
        Ok(Self { time, summary, types, holders, groups })
    }

    /// The roots that hold something, the largest first.
    pub fn roots(&self) -> Vec<&Holder> {
        let is_root = |it: &&Holder| it.parent.is_none() && !it.retained.is_empty();
        let mut roots: Vec<_> = self.holders.iter().filter(is_root).collect();
        roots.sort_by_key(|root| Reverse(root.retained.bytes));
        roots
    }

    /// The names from `root` inwards, for as long as one child holds half of the root's bytes.
    pub fn main_path<'a>(&'a self, root: &'a Holder) -> Vec<&'a str> {
        let next = |holder: &&Holder| {
            let largest = &self.holders[*holder.children.first()?];
            (largest.retained.bytes >= root.retained.bytes.div_ceil(2)).then_some(largest)
        };
        std::iter::successors(Some(root), next).map(|holder| holder.name.as_str()).collect()
    }

    /// Keeps the blocks whose owners are `kept`, with each thread replaced by its `group`. Types and
    /// holders are not known by owner, and stay whole.
    pub(super) fn filter(
        &mut self,
        kept: &mut dyn FnMut(Owner) -> bool,
        group: &dyn Fn(ThreadId) -> ThreadId,
    ) {
        let before = self.groups.len();
        self.groups.retain(|blocks| kept(blocks.owner));
        for BlockGroup { owner: (thread, _), .. } in &mut self.groups {
            *thread = group(*thread);
        }
        if self.groups.len() < before {
            let total = |is_lost| {
                let groups = self.groups.iter().filter(|it| it.reach.is_lost() == is_lost);
                groups.map(|it| it.amount).sum()
            };
            (self.summary.leaked, self.summary.reachable) = (total(true), total(false));
        }
    }

    pub(super) fn footprint(&self) -> usize {
        size_of_val(&self.types[..])
            + size_of_val(&self.groups[..])
            + self.holders.len() * (size_of::<Holder>() + MAX_HOLDER_DEPTH * size_of::<usize>())
    }
}

fn build_tree(records: Vec<recording::Holder>, stacks: &mut Stacks) -> Result<Vec<Holder>> {
    let (mut holders, mut depths) = (Vec::<Holder>::new(), Vec::new());
    for recording::Holder { parent, name, own, may_be_stale } in records {
        let (parent, name) = (parent.map(|index| index as usize), escape::text(name));
        ensure!(parent.is_none_or(|it| it < holders.len()), "a holder names an unknown parent");
        let depth = parent.map_or(1, |parent| depths[parent] + 1);
        ensure!(depth <= MAX_HOLDER_DEPTH, "its holders are more than {MAX_HOLDER_DEPTH} deep");
        depths.push(depth);
        let path = stacks.add_name(parent.map(|parent| holders[parent].path), &name);
        let children = Vec::new();
        holders.push(Holder { name, parent, children, path, own, retained: own, may_be_stale });
    }
    for index in (0..holders.len()).rev() {
        let mut children = std::mem::take(&mut holders[index].children);
        children.sort_by_key(|&child| (Reverse(holders[child].retained.bytes), child));
        holders[index].children = children;
        if let Holder { parent: Some(parent), retained, .. } = holders[index] {
            holders[parent].retained += retained;
            holders[parent].children.push(index);
        }
    }
    Ok(holders)
}
