//! Finds, for each lost block, the stacks of the other lost blocks from which it can be reached.
//!
//! A suppression also covers what hangs from a block that it matches. Suppressions are chosen when
//! the report is made, so the recording must have this relation.

use rustc_hash::FxHashMap;
use tracer_format::ids::StackId;
use tracer_heap::LostEdge;

/// Further stacks are left out of a set, so a suppression may cover less than it should, never more.
const MAX_STACKS: usize = 64;
/// Once there are this many distinct sets, no set grows any more.
const MAX_SETS: usize = 100_000;

type SetIndex = u32;

pub struct LostAncestors {
    /// Each is sorted, and the first is empty.
    sets: Vec<Vec<StackId>>,
    numbers: FxHashMap<Vec<StackId>, SetIndex>,
    unions: FxHashMap<(SetIndex, SetIndex, StackId), SetIndex>,
    by_block: Vec<SetIndex>,
}

impl LostAncestors {
    pub fn find(
        edges: &mut [LostEdge],
        blocks: usize,
        stack_of: impl Fn(usize) -> StackId,
    ) -> Self {
        let (numbers, unions) = Default::default();
        let by_block = vec![0; if edges.is_empty() { 0 } else { blocks }];
        let mut all = Self { sets: vec![Vec::new()], numbers, unions, by_block };
        edges.sort_unstable_by_key(|edge| edge.from);
        let mut pending: Vec<_> =
            edges.chunk_by(|one, other| one.from == other.from).map(|run| run[0].from).collect();
        while let Some(from) = pending.pop() {
            let first = edges.partition_point(|edge| edge.from < from);
            for &LostEdge { to, .. } in edges[first..].iter().take_while(|edge| edge.from == from) {
                let [above, before] = [from, to].map(|block| all.by_block[block as usize]);
                let after = all.union(before, above, stack_of(from as usize));
                if after != before {
                    all.by_block[to as usize] = after;
                    pending.push(to);
                }
            }
        }
        all
    }

    /// A set only ever grows, which ends the search.
    fn union(&mut self, own: SetIndex, other: SetIndex, stack: StackId) -> SetIndex {
        if let Some(&known) = self.unions.get(&(own, other, stack)) {
            return known;
        }
        let mut set = self.sets[own as usize].clone();
        for &stack in [&stack].into_iter().chain(&self.sets[other as usize]) {
            if let (Err(at), true) = (set.binary_search(&stack), set.len() < MAX_STACKS) {
                set.insert(at, stack);
            }
        }
        let index = match self.numbers.get(&set) {
            Some(&index) => index,
            None if self.sets.len() >= MAX_SETS => return own,
            None => {
                self.sets.push(set.clone());
                *self.numbers.entry(set).or_insert(self.sets.len() as SetIndex - 1)
            }
        };
        *self.unions.entry((own, other, stack)).or_insert(index)
    }

    /// Blocks with the same ancestors have the same index.
    pub fn set_of(&self, block: usize) -> SetIndex {
        self.by_block.get(block).copied().unwrap_or(0)
    }

    pub fn stacks(&self, set: SetIndex) -> &[StackId] {
        &self.sets[set as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_are_passed_down_chains_and_around_cycles_but_not_up() {
        let pairs = [(1, 2), (0, 1), (2, 3), (3, 2), (4, 3)];
        let mut edges = pairs.map(|(from, to)| LostEdge { from, to });
        let found = LostAncestors::find(&mut edges, 6, |block| StackId(block as u32));
        let of = |block| Vec::from_iter(found.stacks(found.set_of(block)).iter().map(|it| it.0));
        assert_eq!([0, 1, 4, 5].map(of), [vec![], vec![0], vec![], vec![]]);
        assert_eq!([2, 3].map(of), [[0, 1, 2, 3, 4]; 2]);
    }
}
