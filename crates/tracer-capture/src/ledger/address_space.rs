//! Tracks which thread and stack mapped each part of each process's address space, and how much of
//! each part is resident.

use std::ops::Range;

use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Backing, Census, Layer, Pages, Record},
};
use tracer_linux::residency::{AreaKind, PageScan};

use super::deltas::{LayerDeltas, Owner};
use crate::event::RegionEvent;

/// The kernel merges adjacent mappings and this module does not, so the kernel's limit of 65,530
/// mappings does not bound the number of regions.
const MAX_REGIONS: usize = 1 << 21;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Region {
    /// Keeps `RangeMap` from merging adjacent mappings that are otherwise equal.
    id: u32,
    owner: Owner,
    backing: Backing,
    mapped_at: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ResidentKey {
    backing: Backing,
    owner: Owner,
}

type Resident = FxHashMap<ResidentKey, u64>;

#[derive(Default)]
struct AddressSpace {
    regions: RangeMap<u64, Region>,
    last_id: u32,
    /// The resident bytes found by the latest residency scan.
    resident: Resident,
    /// When that scan began.
    last_scan_began: Nanos,
    overflowed: bool,
    layers: LayerDeltas,
}

impl AddressSpace {
    fn map(&mut self, time: Nanos, range: Range<u64>, backing: Backing, owner: Owner) {
        self.unmap(time, &range, Nanos::MAX);
        if self.regions.len() >= MAX_REGIONS {
            self.overflowed = true;
        } else if !range.is_empty() {
            self.layers.of(Layer::Mapped(backing)).allocated(
                time,
                owner,
                Amount::exact(1, range.end - range.start),
            );
            self.last_id = self.last_id.wrapping_add(1);
            self.regions
                .insert(range, Region { id: self.last_id, owner, backing, mapped_at: time });
        }
    }

    /// Removes `range` from the regions that were mapped no later than `latest`.
    fn unmap(&mut self, time: Nanos, range: &Range<u64>, latest: Nanos) {
        if range.is_empty() {
            return;
        }
        let affected =
            self.regions.overlapping(range).filter(|(_, region)| region.mapped_at <= latest);
        let affected: Vec<_> = affected.map(|(extent, &region)| (extent.clone(), region)).collect();
        for (extent, region) in affected {
            let removed = extent.start.max(range.start)..extent.end.min(range.end);
            let deltas = self.layers.of(Layer::Mapped(region.backing));
            let amount = Amount::exact((removed == extent).into(), removed.end - removed.start);
            deltas.freed(region.owner, amount, false);
            // A hole in the middle splits one mapping into two.
            if extent.start < removed.start && removed.end < extent.end {
                deltas.allocated(time, region.owner, Amount::exact(1, 0));
            }
            self.regions.remove(removed);
        }
    }

    fn release(&mut self, time: Nanos, range: &Range<u64>, owner: Owner) {
        if !range.is_empty() {
            self.layers.of(Layer::Released).allocated(
                time,
                owner,
                Amount::exact(1, range.end - range.start),
            );
        }
    }

    fn apply_scan(&mut self, began: Nanos, time: Nanos, scan: &PageScan) -> Pages {
        let (status, mut resident) = (scan.status, Resident::default());
        let mut pages = Pages {
            file: status.file,
            shared: status.shared,
            huge: scan.huge,
            arenas: scan.arenas,
            ..Pages::default()
        };
        pages.resident = status.anonymous + status.file + status.shared;
        let mut last_end = 0;
        for area in &scan.areas {
            // Drop any region in the gap before this area. Its `munmap` event was lost, and it must
            // not show as a leak.
            self.unmap(time, &(last_end..area.range.start), began);
            last_end = area.range.end;
            let mut unclaimed = area.resident_in(&area.range);
            for (extent, &Region { backing, owner, .. }) in
                self.regions.overlapping(&area.range).take_while(|_| !area.pages.is_empty())
            {
                let bytes = area.resident_in(extent);
                *resident.entry(ResidentKey { backing, owner }).or_default() += bytes;
                unclaimed -= bytes;
            }

            *match area.kind {
                AreaKind::Heap => &mut pages.heap,
                AreaKind::Stack => &mut pages.stacks,
                AreaKind::File => &mut pages.file,
                AreaKind::Statics => &mut pages.statics,
                AreaKind::Unknown => &mut pages.unknown,
            } += unclaimed;
        }
        pages.unknown = pages.unknown.saturating_sub(scan.added_anonymous);
        resident.retain(|_, bytes| *bytes > 0);
        let before = std::mem::replace(&mut self.resident, resident);
        for (ResidentKey { backing, owner }, amount) in excess(&before, &self.resident) {
            self.layers.of(Layer::Resident(backing)).freed(owner, amount, false);
        }
        for (ResidentKey { backing, owner }, amount) in excess(&self.resident, &before) {
            self.layers.of(Layer::Resident(backing)).allocated(time, owner, amount);
        }
        pages
    }
}

/// The entries of `of` that are larger than in `over`, each with the difference.
fn excess(of: &Resident, over: &Resident) -> impl Iterator<Item = (ResidentKey, Amount)> {
    let all =
        of.iter().map(|(key, bytes)| (*key, bytes.saturating_sub(*over.get(key).unwrap_or(&0))));
    all.filter(|&(_, bytes)| bytes > 0).map(|(key, bytes)| (key, Amount::exact(0, bytes)))
}

#[derive(Default)]
pub struct AddressSpaces {
    spaces: FxHashMap<ProcessId, AddressSpace>,
    records: Vec<Record>,
}

impl AddressSpaces {
    pub fn open(&mut self, process: ProcessId) {
        self.spaces.insert(process, AddressSpace::default());
    }

    /// Each with the stack that mapped it.
    pub fn anonymous_mappings(&self, process: ProcessId) -> Vec<(Range<u64>, StackId)> {
        let regions = self.spaces.get(&process).into_iter().flat_map(|space| space.regions.iter());
        let anonymous = regions.filter(|(_, region)| region.backing == Backing::Anonymous);
        anonymous.map(|(range, region)| (range.clone(), region.owner.stack)).collect()
    }

    pub fn close(&mut self, process: ProcessId, time: Nanos) {
        if let Some(mut space) = self.spaces.remove(&process) {
            space.layers.close(process, time, &mut self.records);
        }
    }

    /// Returns whether a mapping was dropped because the process has too many regions.
    pub fn apply(
        &mut self,
        process: ProcessId,
        time: Nanos,
        event: RegionEvent,
        (thread, stack): (ThreadId, StackId),
    ) -> bool {
        let owner = Owner { thread, stack };
        let Some(space) = self.spaces.get_mut(&process) else { return false };
        match event {
            RegionEvent::Map(range, backing) => space.map(time, range, backing, owner),
            RegionEvent::Unmap(range, began) => {
                space.unmap(time, &range, began);
                space.release(time, &range, owner);
            }
            // Like `realloc`, `mremap` counts as the end of one mapping and the start of another.
            RegionEvent::Move { from, to, began } => {
                let backing = space.regions.get(&from.start).map(|region| region.backing);
                space.unmap(time, &from, began);
                space.map(time, to, backing.unwrap_or(Backing::Anonymous), owner);
            }
            RegionEvent::Discard(range) => space.release(time, &range, owner),
        }
        std::mem::take(&mut space.overflowed)
    }

    /// Applies a residency scan that ran from `began` to `time`. All events up to `time` must have
    /// been applied.
    pub fn apply_scan(&mut self, process: ProcessId, began: Nanos, time: Nanos, scan: &PageScan) {
        // Ignore a delayed scan that was overtaken by the final scan of an exiting process.
        if let Some(space) =
            self.spaces.get_mut(&process).filter(|space| space.last_scan_began <= began)
        {
            space.last_scan_began = began;
            let pages = space.apply_scan(began, time, scan);
            space.layers.close(process, time, &mut self.records);
            self.records.push(Census { process, time, pages }.into());
        }
    }

    /// Lets `visit` change the stack id of each region. The current tick must have been closed.
    pub fn for_each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        for space in self.spaces.values_mut() {
            // `RangeMap` gives no mutable access to its values, so the map is rebuilt.
            for (extent, mut region) in std::mem::take(&mut space.regions) {
                region.owner.update(visit);
                space.regions.insert(extent, region);
            }
            let resident = space.resident.drain().map(|(mut key, bytes)| {
                key.owner.update(visit);
                (key, bytes)
            });
            space.resident = resident.collect();
        }
    }

    /// Closes the tick.
    pub fn tick(&mut self, time: Nanos) -> Vec<Record> {
        for (&process, space) in &mut self.spaces {
            space.layers.close(process, time, &mut self.records);
        }
        std::mem::take(&mut self.records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_mappings_stay_separate_and_a_hole_splits_a_mapping() {
        let (mut space, owner) =
            (AddressSpace::default(), Owner { thread: ThreadId(1), stack: StackId::LOST });
        space.map(1, 0..30, Backing::Anonymous, owner);
        space.map(1, 30..40, Backing::Anonymous, owner);
        space.map(5, 40..50, Backing::Anonymous, owner);
        space.unmap(6, &(10..20), 6);
        space.unmap(6, &(25..25), 6);
        // The third mapping is newer than this call, and stays.
        space.unmap(6, &(30..50), 4);
        let extents: Vec<_> = space.regions.iter().map(|(extent, _)| extent.clone()).collect();
        assert_eq!(extents, [0..10, 20..30, 40..50]);
        let tick = space.layers.of(Layer::Mapped(Backing::Anonymous)).close(ProcessId(1), 7);
        let change = &tick.unwrap().changes[0];
        assert_eq!((change.allocated, change.freed), (Amount::exact(4, 50), Amount::exact(1, 20)));
    }

    #[test]
    fn scan_that_was_overtaken_by_a_later_one_is_dropped() {
        let (mut spaces, process) = (AddressSpaces::default(), ProcessId(1));
        spaces.open(process);
        spaces.apply_scan(process, 20, 30, &PageScan::default());
        spaces.apply_scan(process, 10, 40, &PageScan::default());
        assert!(matches!(&spaces.tick(50)[..], [Record::Census(Census { time: 30, .. })]));
    }
}
