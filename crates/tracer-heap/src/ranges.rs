//! Sets of addresses.

use std::ops::Range;

/// Sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    /// `range` must not start before the last range does.
    pub fn push(&mut self, range: Range<u64>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => self.0.push(range),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    pub fn bytes(&self) -> u64 {
        self.iter().map(|range| range.end - range.start).sum()
    }

    /// The parts of the set that lie in `outer`.
    pub fn within(&self, outer: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|range| range.end <= outer.start);
        let parts =
            self.0[first..].iter().map(move |it| it.start.max(outer.start)..it.end.min(outer.end));
        parts.take_while(|part| !part.is_empty())
    }

    pub fn bytes_within(&self, outer: Range<u64>) -> u64 {
        self.within(outer).map(|range| range.end - range.start).sum()
    }

    pub fn contains(&self, address: u64) -> bool {
        self.within(address..address.saturating_add(1)).next().is_some()
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for mut range in self.iter() {
            for cut in other.within(range.clone()) {
                rest.push(range.start..cut.start);
                range.start = cut.end;
            }
            rest.push(range);
        }
        rest
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<T: IntoIterator<Item = Range<u64>>>(ranges: T) -> Self {
        let (mut sorted, mut set) = (Vec::from_iter(ranges), Self::default());
        sorted.sort_unstable_by_key(|range| range.start);
        sorted.into_iter().for_each(|range| set.push(range));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn touching_ranges_merge_and_a_cut_splits_them() {
        let set = Ranges::from_iter([20..30, 0..10, 10..12, 5..5, 22..25]);
        assert_eq!(set.0, [0..12, 20..30]);
        assert_eq!(set.without(&Ranges::from_iter([2..4, 11..21])).0, [0..2, 4..11, 21..30]);
        assert_eq!((set.bytes_within(8..22), set.contains(12), set.contains(20)), (6, false, true));
    }
}
