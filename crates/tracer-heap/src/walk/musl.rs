//! The allocator of musl 1.2.1 and later.
//!
//! Blocks are the slots of *groups*. Each group has a record of five words in a *meta area*, which
//! is one page, and begins with the address of that record. A small group lies in a slot of a
//! larger one.

use std::ops::Range;

use tracer_format::recording::Allocator;

use super::Found;
use crate::{
    Block, Cancelled,
    arch::{ADDRESS_END, PAGE_SIZE},
    image::{Image, Window},
    meter::Meter,
};

const UNIT: u64 = 16;
/// The last bytes of a slot are the header of the next.
const HEADER: u64 = 4;
const AREA_HEADER: u64 = 24;
const RECORD: u64 = 40;
const RECORDS_PER_AREA: u64 = (PAGE_SIZE - AREA_HEADER) / RECORD;

/// An area begins with the process's secret, the next area, and the number of its records.
pub fn is_meta_area(words: &[u64]) -> bool {
    words[0] != 0 && words[1].is_multiple_of(PAGE_SIZE) && words[2] == RECORDS_PER_AREA
}

/// The size of each class's slots, in units.
const CLASS_UNITS: [u64; 48] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127, 146,
    170, 204, 255, 292, 340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047, 2340, 2730,
    3276, 4095, 4680, 5460, 6552, 8191,
];

struct Group {
    start: u64,
    stride: u64,
    slots: u64,
    free_slots: u32,
}

impl Group {
    fn read(records: &mut Window, headers: &mut Window, record: u64) -> Option<Self> {
        let [start, masks, bits] = [16, 24, 32].map(|offset| records.word(record + offset));
        if start == 0 || !start.is_multiple_of(UNIT) || headers.word(start) != record {
            return None;
        }
        let (slots, class, pages) = ((bits & 31) + 1, bits >> 6 & 63, bits >> 12);
        let stride = match pages {
            1.. if slots == 1 => pages * PAGE_SIZE - UNIT,
            _ => CLASS_UNITS.get(class as usize)? * UNIT,
        };
        let free_slots = masks as u32 | (masks >> 32) as u32;
        (start.saturating_add(stride * slots) < ADDRESS_END).then_some(Self {
            start,
            stride,
            slots,
            free_slots,
        })
    }

    fn slot(&self, index: u64) -> Range<u64> {
        let start = self.start + UNIT + index * self.stride;
        start..start + self.stride - HEADER
    }
}

pub fn walk(
    image: &Image,
    areas: &[u64],
    found: &mut Found,
    meter: &mut Meter,
) -> Result<(), Cancelled> {
    let (mut records, mut window) = (Window::random(image.memory), Window::random(image.memory));
    let mut groups = Vec::new();
    for &area in areas {
        meter.advance(PAGE_SIZE)?;
        let before = groups.len();
        let all = (0..RECORDS_PER_AREA).map(|index| area + AREA_HEADER + index * RECORD);
        groups.extend(all.filter_map(|record| Group::read(&mut records, &mut window, record)));
        if groups.len() > before {
            found.owned.push(area..area + PAGE_SIZE);
            found.facts.allocator.get_or_insert(Allocator::Musl);
        }
    }
    groups.sort_unstable_by_key(|group| group.start);
    let holds_group = |slot: &Range<u64>| {
        let next = groups.get(groups.partition_point(|group| group.start < slot.start));
        next.is_some_and(|group| group.start < slot.end)
    };
    for group in &groups {
        meter.advance(group.stride)?;
        found.owned.push(group.start..group.slot(group.slots - 1).end + HEADER);
        for index in 0..group.slots {
            let slot = group.slot(index);
            if group.free_slots >> index & 1 != 0 {
                found.facts.add_free(found.layout, slot);
            } else if !holds_group(&slot) {
                let whole = Block { address: slot.start, size: slot.end - slot.start };
                found.blocks.push(block_in(&mut window, slot, index).unwrap_or(whole));
            }
        }
    }
    Ok(())
}

/// The block may start some units into its slot, and its header says how much is left after it.
/// The header's second byte holds the slot's index, and that amount in its top three bits.
fn block_in(window: &mut Window, slot: Range<u64>, index: u64) -> Option<Block> {
    const MOVED: u64 = 7;
    const STORED_AT_END: u64 = 5;
    let mut header = |address: u64| window.word(address - 8) >> 32;
    let first = header(slot.start);
    let address = slot.start + if first >> 13 & 7 == MOVED { (first >> 16) * UNIT } else { 0 };
    let own = Some(header(address)).filter(|own| own >> 8 & 31 == index)?;
    let unused = match own >> 13 & 7 {
        STORED_AT_END => window.word(slot.end - 4) & u64::from(u32::MAX),
        unused => unused,
    };
    Some(Block { address, size: slot.end.checked_sub(address + unused)? })
}
