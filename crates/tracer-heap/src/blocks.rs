//! The blocks of a heap in the order of their addresses, and the block that an address points into.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::{
    Block,
    arch::{ADDRESS_BITS, ADDRESS_END},
};

/// An entry holds a block's address above its size. The largest size means "see `large`".
const SIZE_BITS: u32 = u64::BITS - ADDRESS_BITS;
const LARGE: u64 = (1 << SIZE_BITS) - 1;
/// The directory has an entry for each cell of this many bytes.
const CELL: u64 = 2048;
/// A block that starts further than this after the previous one begins a new span.
const MAX_GAP: u64 = 128 << 10;

#[derive(Default)]
pub struct BlockList {
    entries: Vec<u64>,
    /// Sizes by address.
    large: FxHashMap<u64, u64>,
}

impl BlockList {
    pub fn push(&mut self, Block { address, size }: Block) {
        if address.saturating_add(size) < ADDRESS_END {
            self.entries.push(address << SIZE_BITS | size.min(LARGE));
            if size >= LARGE {
                self.large.insert(address, size);
            }
        }
    }

    #[inline]
    fn unpack(&self, entry: u64) -> Block {
        let (address, size) = (entry >> SIZE_BITS, entry & LARGE);
        Block { address, size: if size == LARGE { self.large[&address] } else { size } }
    }
}

/// Blocks that lie close together.
struct Span {
    start: u64,
    /// The end of the last block.
    end: u64,
    /// The span's part of the directory.
    cells: Range<usize>,
}

pub struct Blocks {
    list: BlockList,
    spans: Vec<Span>,
    /// The index of the first block that starts in or after each cell. Each span has one more entry
    /// for its end.
    directory: Vec<u32>,
}

impl Blocks {
    /// A block that overlaps an earlier one is left out.
    pub fn new(mut list: BlockList) -> Self {
        let mut entries = std::mem::take(&mut list.entries);
        entries.sort_unstable();
        let mut end = 0;
        entries.retain(|&entry| {
            let block = list.unpack(entry);
            let is_apart = block.address >= end;
            end = if is_apart { block.reach().end } else { end };
            is_apart
        });
        entries.shrink_to_fit();
        let (mut spans, mut directory, mut index) = (Vec::new(), Vec::new(), 0);
        for run in entries.chunk_by(|a, b| (b >> SIZE_BITS) - (a >> SIZE_BITS) <= MAX_GAP) {
            let (start, first_cell) = (run[0] >> SIZE_BITS, directory.len());
            for entry in run {
                let cell = ((entry >> SIZE_BITS) - start) / CELL;
                directory.resize(first_cell + cell as usize + 1, index);
                index += 1;
            }
            directory.push(index);
            let end = list.unpack(run[run.len() - 1]).reach().end;
            spans.push(Span { start, end, cells: first_cell..directory.len() });
        }
        list.entries = entries;
        Self { list, spans, directory }
    }

    pub fn len(&self) -> usize {
        self.list.entries.len()
    }

    #[inline]
    pub fn get(&self, index: u32) -> Block {
        self.list.unpack(self.list.entries[index as usize])
    }

    pub fn iter(&self) -> impl Iterator<Item = Block> {
        self.list.entries.iter().map(|&entry| self.list.unpack(entry))
    }

    /// Ranges that cover all blocks.
    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.spans.iter().map(|span| span.start..span.end)
    }

    /// The index of the block that `address` points into.
    #[inline]
    pub fn find(&self, address: u64) -> Option<u32> {
        let span = self.spans.get(self.spans.partition_point(|span| span.end <= address))?;
        let cells = &self.directory[span.cells.clone()];
        let cell = ((address.checked_sub(span.start)? / CELL) as usize).min(cells.len() - 2);
        let near = &self.list.entries[cells[cell] as usize..cells[cell + 1] as usize];
        let index = cells[cell] + near.partition_point(|it| it >> SIZE_BITS <= address) as u32 - 1;
        self.get(index).reach().contains(&address).then_some(index)
    }

    pub fn starting_at(&self, address: u64) -> Option<u32> {
        self.find(address).filter(|&index| self.get(index).address == address)
    }

    pub fn retain(self, mut is_kept: impl FnMut(usize) -> bool) -> Self {
        let (mut list, mut indices) = (self.list, 0..);
        list.entries.retain(|_| indices.next().is_some_and(&mut is_kept));
        Self::new(list)
    }
}

impl Block {
    pub(crate) fn range(self) -> Range<u64> {
        self.address..self.address + self.size
    }

    /// The addresses that point to the block. An empty block has one too.
    fn reach(self) -> Range<u64> {
        self.address..self.address + self.size.max(1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn lookup_agrees_with_a_linear_search(shapes in vec((0..20u32, 0..20u32, 0..9u64), 1..40)) {
            let (mut list, mut all, mut address) = (BlockList::default(), Vec::new(), 4096);
            for (gap, size, odd) in shapes {
                let block = Block { address: address + (1 << gap) - 1, size: (1 << size) - 1 + odd };
                address = block.reach().end;
                all.push(block);
            }
            all.iter().rev().for_each(|&block| list.push(block));
            let blocks = Blocks::new(list);
            for Range { start, end } in all.iter().map(|block| block.reach()) {
                for address in [start - 1, start, start.midpoint(end), end - 1, end] {
                    let expected = all.iter().position(|block| block.reach().contains(&address));
                    prop_assert_eq!(blocks.find(address), expected.map(|index| index as u32));
                }
            }
        }
    }
}
