//! Decides which of the unreached blocks are proved lost. Doubt means reachable.
//!
//! One reading is proof if nothing ran meanwhile. Otherwise a pointer can move from memory that is
//! yet to be read into memory that has been. So a block must be unreached, and unchanged, in several
//! readings. Where some pointers may still be hidden, the largest lost structures of each type are
//! excused, one for each such pointer. The count that remains for a type is then a lower bound.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};

use crate::{
    HolderKind,
    graph::{Edge, Edges, Field, Root, Tier},
    image::{Memory, Window},
    mark::{Head, Marks},
    reading::Reading,
};

/// How much of a block's contents its fingerprint covers.
const FINGERPRINTED_BYTES: u64 = 1024;
/// A moving pointer escapes a reading with a probability of about 1/e at most. That this many of one
/// type escape all readings, and that no other of that type is caught, is as good as impossible.
const MOVING_POINTERS: u64 = 16;
/// For each head that was caught in the last reading, so many more may have escaped. That allows for
/// a probability of 0.8.
const ESCAPED_PER_CAUGHT: u64 = 4;

/// How many pointers the kernel is taken to hold where they cannot be read.
pub const KERNEL_POINTERS: u64 = 1024;

/// The blocks that have been unreached in all readings so far.
#[derive(Default)]
pub struct Suspects {
    /// Sorted. `None` before the first reading.
    fingerprints: Option<Vec<u64>>,
    /// The fingerprint and the type of each head among them.
    heads: Vec<(u64, u32)>,
    /// How many heads of each type the last reading has cleared.
    caught: FxHashMap<u32, u64>,
}

/// What a reading cannot have seen.
#[derive(Clone, Copy, Default)]
pub struct Blindness {
    /// The reading is not of one moment.
    pub is_smeared: bool,
    /// How many pointers may be in registers or in the kernel, unread.
    pub hidden_pointers: u64,
    /// Any number of pointers may be hidden.
    pub is_total: bool,
}

/// A reading whose blocks are all marked.
pub struct Judged {
    pub reading: Reading,
    pub marks: Marks,
    heads: Vec<Head>,
    /// The position in the order at which the lost blocks begin.
    first_lost: usize,
}

impl Suspects {
    /// Marks a reading, and keeps only the suspects that it does not clear. With `may_be_cached`,
    /// the blocks come from the allocator's headers, and some may be free.
    pub fn narrow(
        &mut self,
        mut reading: Reading,
        memory: &dyn Memory,
        may_be_cached: bool,
        is_smeared: bool,
    ) -> Judged {
        let (name, kind, edges) = ("an unknown root".into(), HolderKind::Unknown, Edges::default());
        let marks = Marks::from_roots(&reading.graph);
        reading.graph.roots.push(Root { name, kind, tier: Tier::Doubtful, variable: None, edges });
        let (mut window, mut unreached, mut doubtful) =
            (Window::streaming(memory), Vec::new(), Vec::new());
        // An exact list of blocks is of a process that no longer runs, so no block can change.
        let may_change = may_be_cached || is_smeared;
        for (index, block) in
            (0..).zip(reading.blocks.iter()).filter(|&(it, _)| may_change && marks.is_unreached(it))
        {
            let [link, key] = [0, 8].map(|offset| window.word(block.address + offset));
            let mut hasher = FxHasher::default();
            (block.address, block.size).hash(&mut hasher);
            let contents =
                block.address..block.address + block.size.min(FINGERPRINTED_BYTES) / 8 * 8;
            contents.step_by(8).for_each(|address| window.word(address).hash(&mut hasher));
            let (fingerprint, facts) = (hasher.finish(), &reading.facts);
            let is_free = facts.cache_marks.has_key(key)
                || is_smeared && facts.cache_marks.has_fast_link(block, link, &reading.blocks)
                || facts.uncertain.binary_search(&block.address).is_ok();
            let is_new = self
                .fingerprints
                .as_ref()
                .is_some_and(|it| it.binary_search(&fingerprint).is_err());
            match is_new || may_be_cached && is_free {
                true => doubtful.push(index),
                false => unreached.push((index, fingerprint)),
            }
        }
        let mut judged =
            Judged { first_lost: marks.order.len(), reading, marks, heads: Vec::new() };
        judged.excuse(doubtful);

        unreached.retain(|&(index, _)| judged.marks.tiers[index as usize] == Tier::Lost);
        let mut fingerprints: Vec<u64> =
            unreached.iter().map(|&(_, fingerprint)| fingerprint).collect();
        fingerprints.sort_unstable();
        self.caught.clear();
        for (_, kind) in
            self.heads.drain(..).filter(|(it, _)| fingerprints.binary_search(it).is_err())
        {
            *self.caught.entry(kind).or_default() += 1;
        }
        self.heads.extend(judged.heads.iter().filter_map(|head| {
            let at = unreached.binary_search_by_key(&head.block, |&(index, _)| index).ok()?;
            Some((unreached[at].1, judged.reading.types[head.block as usize]))
        }));
        self.fingerprints = may_change.then_some(fingerprints);
        judged
    }

    /// Excuses the lost structures that hidden pointers could explain.
    pub fn settle(self, judged: &mut Judged, blindness: Blindness) {
        let allowance = |kind: u32| {
            let caught = self.caught.get(&kind).copied().unwrap_or(0);
            let moving = if blindness.is_smeared || caught > 0 { MOVING_POINTERS } else { 0 };
            match blindness.is_total {
                true => u64::MAX,
                false => blindness.hidden_pointers + moving + ESCAPED_PER_CAUGHT * caught,
            }
        };
        judged.heads.sort_unstable_by_key(|head| std::cmp::Reverse(head.bytes));
        let mut left = FxHashMap::default();
        let excused = judged.heads.iter().map(|head| head.block).filter(|&block| {
            let kind = judged.reading.types[block as usize];
            let left = left.entry(kind).or_insert_with(|| allowance(kind));
            left.checked_sub(1).inspect(|&less| *left = less).is_some()
        });
        let excused: Vec<u32> = excused.collect();
        if !excused.is_empty() {
            judged.excuse(excused);
        }
    }
}

impl Judged {
    pub fn has_lost_blocks(&self) -> bool {
        !self.heads.is_empty()
    }

    /// Marks these blocks and what hangs from them as doubtful, and the remaining ones as lost.
    fn excuse(&mut self, blocks: Vec<u32>) {
        let (graph, marks) = (&mut self.reading.graph, &mut self.marks);
        let unknown = graph.roots.len() - 1;
        marks.undo(self.first_lost);
        for target in blocks {
            if marks.is_unreached(target) {
                graph.roots[unknown].edges.push(Edge { target, field: Field::INTERIOR });
                marks.mark(graph, target, graph.blocks() + unknown as u32, Tier::Doubtful);
            }
        }
        self.first_lost = marks.order.len();
        self.heads = marks.mark_lost(graph, &self.reading.blocks);
    }

    /// The reading as it was before it was marked.
    pub fn into_reading(mut self) -> Reading {
        self.reading.graph.roots.pop();
        self.reading
    }
}
