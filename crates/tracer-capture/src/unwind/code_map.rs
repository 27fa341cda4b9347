//! Tracks which file is mapped as code at each address of one process, as of the event being
//! processed.

use std::{collections::BTreeMap, ops::Range};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Region {
    end: u64,
    offset: u64,
    module: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileOffset {
    pub module: usize,
    pub offset: u64,
}

#[derive(Clone, Default)]
pub struct CodeMap {
    /// Keyed by start address. Regions do not overlap.
    regions: BTreeMap<u64, Region>,
}

impl CodeMap {
    /// The position in a file that is mapped at `address`.
    pub fn find(&self, address: u64) -> Option<FileOffset> {
        let (start, region) = self
            .regions
            .range(..=address)
            .next_back()
            .filter(|(_, region)| address < region.end)?;
        Some(FileOffset {
            module: region.module,
            offset: region.offset.wrapping_add(address - start),
        })
    }

    pub fn len(&self) -> usize {
        self.regions.len()
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.regions
            .range(..range.end)
            .next_back()
            .is_some_and(|(_, region)| region.end > range.start)
    }

    pub fn map(&mut self, range: Range<u64>, offset: u64, module: usize) {
        self.unmap(&range);
        if !range.is_empty() {
            self.regions.insert(range.start, Region { end: range.end, offset, module });
        }
    }

    /// Returns whether anything was mapped in the range.
    pub fn unmap(&mut self, range: &Range<u64>) -> bool {
        let overlapping = self
            .regions
            .range(..range.end)
            .rev()
            .take_while(|(_, region)| region.end > range.start);
        let overlapping: Vec<_> = overlapping.map(|(&start, &region)| (start, region)).collect();
        for &(start, region) in &overlapping {
            self.regions.remove(&start);
            if start < range.start {
                self.regions.insert(start, Region { end: range.start, ..region });
            }
            if region.end > range.end {
                let offset = region.offset.wrapping_add(range.end - start);
                self.regions.insert(range.end, Region { offset, ..region });
            }
        }
        !overlapping.is_empty()
    }

    pub fn renumber(&mut self, mut new: impl FnMut(usize) -> usize) {
        self.regions.values_mut().for_each(|region| region.module = new(region.module));
    }

    /// Adds the mappings of `other`, which replace any that they overlap.
    pub fn overlay(&mut self, other: &Self) {
        for (&start, region) in &other.regions {
            self.map(start..region.end, region.offset, region.module);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapping_over_the_middle_keeps_both_ends_at_their_offsets() {
        let mut map = CodeMap::default();
        map.map(0x1000..0x5000, 0x100, 1);
        map.map(0x2000..0x3000, 0, 2);
        assert!(map.unmap(&(0x4000..0x9000)));
        let found = [0xfff, 0x1001, 0x2001, 0x3001, 0x4000].map(|address| map.find(address));
        let at = |module, offset| Some(FileOffset { module, offset });
        assert_eq!(found, [None, at(1, 0x101), at(2, 1), at(1, 0x2101), None]);
    }
}
