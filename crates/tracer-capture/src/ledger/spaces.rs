//! Who mapped each part of each process's address space, and how much of that is resident.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId},
    recording::{Backing, Census, Layer, Pages, Record},
};
use tracer_linux::residency::{Look, Survey};

use super::{journal::Owner, layers::Journals};
use crate::event::RegionEvent;

/// The kernel joins neighbours, so its own limit of 65,530 mappings is none on these.
const MAX_REGIONS: usize = 1 << 21;

#[derive(Clone, Copy)]
struct Region {
    end: u64,
    owner: Owner,
    backing: Backing,
    born: Nanos,
}

type Resident = FxHashMap<(Backing, Owner), u64>;

#[derive(Default)]
struct Space {
    /// By start. None overlaps another.
    regions: BTreeMap<u64, Region>,
    /// As of the last survey.
    resident: Resident,
    /// When that was begun.
    surveyed: Nanos,
    overflowed: bool,
    journals: Journals,
}

impl Space {
    fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = (u64, Region)> {
        let before = self.regions.range(..range.end).rev().map(|(&start, &region)| (start, region));
        before.take_while(|(_, region)| region.end > range.start && !range.is_empty())
    }

    fn map(&mut self, time: Nanos, range: Range<u64>, backing: Backing, owner: Owner) {
        self.unmap(time, &range, Nanos::MAX);
        if self.regions.len() >= MAX_REGIONS {
            self.overflowed = true;
        } else if !range.is_empty() {
            self.journals.of(Layer::Mapped(backing)).allocated(
                time,
                owner,
                Amount::exact(1, range.end - range.start),
            );
            self.regions.insert(range.start, Region { end: range.end, owner, backing, born: time });
        }
    }

    /// Takes `range` out of the regions that were born by `latest`.
    fn unmap(&mut self, time: Nanos, range: &Range<u64>, latest: Nanos) {
        let hit: Vec<_> = self.overlapping(range).filter(|it| it.1.born <= latest).collect();
        for (start, region) in hit {
            self.regions.remove(&start);
            let below =
                (start < range.start).then_some((start, Region { end: range.start, ..region }));
            let above = (region.end > range.end).then_some((range.end, region));
            let journal = self.journals.of(Layer::Mapped(region.backing));
            let bytes = region.end.min(range.end) - start.max(range.start);
            journal.freed(
                region.owner,
                Amount::exact(below.or(above).is_none().into(), bytes),
                false,
            );
            if below.and(above).is_some() {
                journal.allocated(time, region.owner, Amount::exact(1, 0));
            }
            self.regions.extend(below.into_iter().chain(above));
        }
    }

    fn release(&mut self, time: Nanos, range: &Range<u64>, owner: Owner) {
        if !range.is_empty() {
            self.journals.of(Layer::Released).allocated(
                time,
                owner,
                Amount::exact(1, range.end - range.start),
            );
        }
    }

    fn survey(&mut self, began: Nanos, time: Nanos, survey: &Survey) -> Pages {
        let (status, mut resident) = (survey.status, Resident::default());
        let mut pages = Pages {
            file: status.file,
            shared: status.shared,
            huge: survey.huge,
            arenas: survey.arenas,
            ..Pages::default()
        };
        pages.resident = status.anonymous + status.file + status.shared;
        let mut last_end = 0;
        for area in &survey.areas {
            // Word of an `munmap` may have been lost, and must not show as a leak.
            self.unmap(time, &(last_end..area.range.start), began);
            last_end = area.range.end;
            let mut unclaimed = area.resident_in(&area.range);
            for (start, region) in
                self.overlapping(&area.range).take_while(|_| !area.pages.is_empty())
            {
                let bytes = area.resident_in(&(start..region.end));
                *resident.entry((region.backing, region.owner)).or_default() += bytes;
                unclaimed -= bytes;
            }

            *match area.look {
                Look::Heap => &mut pages.heap,
                Look::Stack => &mut pages.stacks,
                Look::File => &mut pages.file,
                Look::Statics => &mut pages.statics,
                Look::Unknown => &mut pages.unknown,
            } += unclaimed;
        }
        resident.retain(|_, bytes| *bytes > 0);
        let before = std::mem::replace(&mut self.resident, resident);
        for ((backing, owner), amount) in excess(&before, &self.resident) {
            self.journals.of(Layer::Resident(backing)).freed(owner, amount, false);
        }
        for ((backing, owner), amount) in excess(&self.resident, &before) {
            self.journals.of(Layer::Resident(backing)).allocated(time, owner, amount);
        }
        pages
    }
}

fn excess(of: &Resident, over: &Resident) -> impl Iterator<Item = ((Backing, Owner), Amount)> {
    let all =
        of.iter().map(|(key, bytes)| (*key, bytes.saturating_sub(*over.get(key).unwrap_or(&0))));
    all.filter(|it| it.1 > 0).map(|(key, bytes)| (key, Amount::exact(0, bytes)))
}

#[derive(Default)]
pub struct Spaces {
    spaces: FxHashMap<ProcessId, Space>,
    records: Vec<Record>,
}

impl Spaces {
    pub fn open(&mut self, process: ProcessId) {
        self.spaces.insert(process, Space::default());
    }

    pub fn close(&mut self, process: ProcessId, time: Nanos) {
        if let Some(mut space) = self.spaces.remove(&process) {
            space.journals.close(process, time, &mut self.records);
        }
    }

    /// Returns whether a mapping was lost, since the process has too many.
    pub fn apply(
        &mut self,
        process: ProcessId,
        time: Nanos,
        event: RegionEvent,
        owner: Owner,
    ) -> bool {
        let Some(space) = self.spaces.get_mut(&process) else { return false };
        match event {
            RegionEvent::Map(range, backing) => space.map(time, range, backing, owner),
            RegionEvent::Unmap(range, began) => {
                space.unmap(time, &range, began);
                space.release(time, &range, owner);
            }
            // Like `realloc`, it ends one mapping and makes another.
            RegionEvent::Move { from, to, began } => {
                let old = space.overlapping(&(from.start..from.start.saturating_add(1))).next();
                space.unmap(time, &from, began);
                space.map(time, to, old.map_or(Backing::Anonymous, |it| it.1.backing), owner);
            }
            RegionEvent::Discard(range) => space.release(time, &range, owner),
        }
        std::mem::take(&mut space.overflowed)
    }

    /// The events up to `time`, when the survey was done, must have been applied.
    pub fn survey(&mut self, process: ProcessId, began: Nanos, time: Nanos, survey: &Survey) {
        // One that was held up can be overtaken by the last look at a process that exits.
        if let Some(space) = self.spaces.get_mut(&process).filter(|it| it.surveyed <= began) {
            space.surveyed = began;
            let pages = space.survey(began, time, survey);
            space.journals.close(process, time, &mut self.records);
            self.records.push(Census { process, time, pages }.into());
        }
    }

    /// Lets `visit` change the stack of each region. The tick must have been closed.
    pub fn each_owner(&mut self, visit: &mut dyn FnMut(&mut Owner)) {
        for space in self.spaces.values_mut() {
            space.regions.values_mut().for_each(|region| visit(&mut region.owner));
            let renamed = space.resident.drain().map(|((backing, mut owner), bytes)| {
                visit(&mut owner);
                ((backing, owner), bytes)
            });
            space.resident = renamed.collect();
        }
    }

    /// Closes the tick.
    pub fn tick(&mut self, time: Nanos) -> Vec<Record> {
        for (&process, space) in &mut self.spaces {
            space.journals.close(process, time, &mut self.records);
        }
        std::mem::take(&mut self.records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survey_that_was_overtaken_by_a_later_one_is_dropped() {
        let (mut spaces, process) = (Spaces::default(), ProcessId(1));
        spaces.open(process);
        spaces.survey(process, 20, 30, &Survey::default());
        spaces.survey(process, 10, 40, &Survey::default());
        assert!(matches!(&spaces.tick(50)[..], [Record::Census(Census { time: 30, .. })]));
    }
}
