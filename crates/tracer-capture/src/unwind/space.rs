//! Which file is mapped as code at each address of one process, at the current point in its events.

use std::{collections::BTreeMap, ops::Range};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Region {
    end: u64,
    offset: u64,
    module: usize,
}

#[derive(Clone, Default)]
pub struct Space(BTreeMap<u64, Region>);

impl Space {
    /// The module and the file offset.
    pub fn find(&self, address: u64) -> Option<(usize, u64)> {
        let (start, region) =
            self.0.range(..=address).next_back().filter(|it| address < it.1.end)?;
        Some((region.module, region.offset.wrapping_add(address - start)))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.0.range(..range.end).next_back().is_some_and(|(_, region)| region.end > range.start)
    }

    pub fn map(&mut self, range: Range<u64>, offset: u64, module: usize) {
        self.unmap(&range);
        if !range.is_empty() {
            self.0.insert(range.start, Region { end: range.end, offset, module });
        }
    }

    /// Returns whether anything was there.
    pub fn unmap(&mut self, range: &Range<u64>) -> bool {
        let hit =
            self.0.range(..range.end).rev().take_while(|(_, region)| region.end > range.start);
        let hit: Vec<_> = hit.map(|(&start, &region)| (start, region)).collect();
        for &(start, region) in &hit {
            self.0.remove(&start);
            if start < range.start {
                self.0.insert(start, Region { end: range.start, ..region });
            }
            if region.end > range.end {
                let offset = region.offset.wrapping_add(range.end - start);
                self.0.insert(range.end, Region { offset, ..region });
            }
        }
        !hit.is_empty()
    }

    pub fn renumber(&mut self, mut new: impl FnMut(usize) -> usize) {
        self.0.values_mut().for_each(|region| region.module = new(region.module));
    }

    /// Lays `other` over this.
    pub fn cover_with(&mut self, other: &Self) {
        for (&start, region) in &other.0 {
            self.map(start..region.end, region.offset, region.module);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapping_over_the_middle_keeps_both_ends_at_their_offsets() {
        let mut space = Space::default();
        space.map(0x1000..0x5000, 0x100, 1);
        space.map(0x2000..0x3000, 0, 2);
        assert!(space.unmap(&(0x4000..0x9000)));
        let found = [0xfff, 0x1001, 0x2001, 0x3001, 0x4000].map(|address| space.find(address));
        assert_eq!(found, [None, Some((1, 0x101)), Some((2, 1)), Some((1, 0x2101)), None]);
    }
}
