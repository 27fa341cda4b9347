//! The fuzz targets. Random bytes would never look like a heap, so the input of [`walkers`] is a
//! list of changes to a small process that has one of each structure.

use std::collections::BTreeMap;

use tracer_linux::procfs::in_memory;

use crate::{
    Block, Control, Inspection, Request,
    arch::PAGE_SIZE,
    core_file,
    image::{Image, Layout, MappedFile, MemoryCopy, Piece, Region, RegionKind, Thread},
    modules::Modules,
    proof::Suspects,
    reading::{Context, Reading},
    summary::{Gaps, summarize},
};

const LIBC: u64 = 0x7f00_1000_0000;
const BREAK: u64 = 0x5500_0000_0000;
const HEAP: u64 = 0x7f00_0400_0000;
const MAPPED: u64 = 0x7f00_2000_0000;
const META_AREA: u64 = 0x7f00_3000_0000;
const GROUP: u64 = 0x7f00_4000_0000;
const STACK: u64 = 0x7f00_5000_0000;
/// Each is one page.
const PAGES: [u64; 7] = [BREAK, HEAP, LIBC, MAPPED, META_AREA, GROUP, STACK];
const KEY: u64 = 0x1234_5678_9abc_def1;

/// The words of the process. Five blocks are reachable, and three are lost.
fn sample() -> BTreeMap<u64, u64> {
    let mut words = BTreeMap::new();
    let mut put = |address: u64, values: &[u64]| {
        words.extend((address..).step_by(8).zip(values.iter().copied()))
    };
    let (main, other) = (LIBC + 256, HEAP + 48);
    for (arena, top, next) in [(main, BREAK + 0x390, other), (other, HEAP + 0x8f0, main)] {
        put(arena + 96, &[top]);
        put(arena + 2128, &[arena + 2112, arena + 2112, 0, 0, next, 0, 0, PAGE_SIZE]);
    }
    put(LIBC + 64, &[PAGE_SIZE, PAGE_SIZE, BREAK, 64]);
    // A thread's cache, then chunks that are cached, fast, free, held, lost, and the top.
    put(BREAK, &[0, 0x291]);
    put(BREAK + 16 + 128, &[BREAK + 0x2a0]);
    put(BREAK + 0x290, &[0, 0x21, BREAK >> 12, KEY, 0, 0x21, BREAK >> 12]);
    put(main + 16, &[BREAK + 0x2b0]);
    put(BREAK + 0x2d0, &[0, 0x41, BREAK + 0x360]);
    put(BREAK + 0x310, &[0x40, 0x40, HEAP + 0x8e0]);
    put(BREAK + 0x350, &[0, 0x21, BREAK + 0x380, 0, 0, 0x21, BREAK + 0x360, 0, 0, 0xc71]);
    put(HEAP, &[other, 0, PAGE_SIZE]);
    put(HEAP + 0x8d0, &[0, 0x25, MAPPED + 16, 0, 0, 0x711]);
    put(MAPPED, &[0, PAGE_SIZE | 2]);
    // Of musl's four slots, the last is free.
    put(META_AREA, &[KEY, 0, 101, 0, 0, GROUP, 8, 3 | 1 << 6 | 1 << 12]);
    put(GROUP, &[META_AREA + 24, 0, GROUP + 48, 0, 0, 1 << 40, 0, 0, 0, 2 << 40]);
    put(STACK + 512, &[BREAK + 0x320, GROUP + 16]);
    put(STACK + 1024, &[STACK + 1024, 0, STACK + 1024, STACK, PAGE_SIZE]);
    put(STACK + 1024 + 0x2d0, &[7]);
    words
}

fn inspect(words: &BTreeMap<u64, u64>, choice: u8) -> Inspection {
    let (mut layout, mut memory) = (Layout::default(), MemoryCopy::default());
    for start in PAGES {
        let file = MappedFile { path: "libc".into(), offset: 0, key: None, is_shared: false };
        let kind = match start {
            LIBC => RegionKind::File(file),
            BREAK => RegionKind::Break,
            _ => RegionKind::Anonymous,
        };
        let (range, offset) = (start..start + PAGE_SIZE, memory.bytes.len());
        memory.bytes.resize(offset + PAGE_SIZE as usize, 0);
        for (address, word) in words.range(range.clone()) {
            memory.bytes[offset + (address - start) as usize..][..8]
                .copy_from_slice(&word.to_le_bytes());
        }
        memory.pieces.push(Piece { range: range.clone(), offset: offset as u64 });
        layout.data.push(range.clone());
        layout.regions.push(Region { range, kind, is_writable: true, is_executable: false });
    }
    let threads = [Thread { stack_start: Some(STACK + 256), ..Default::default() }];
    let image = Image { memory: &memory, layout: &layout, threads: &threads, kernel_words: &[] };
    let pointers = words.values().filter(|&&word| word > PAGE_SIZE);
    let blocks: Vec<_> =
        pointers.map(|&address| Block { address, size: address >> 3 & 63 }).collect();
    let [may_change, is_exact] = [1, 2].map(|bit| choice & bit != 0);
    let request =
        Request { blocks: &blocks, is_exact, skip_debug_info: true, ..Default::default() };
    let (control, mut suspects) = (Control::none(), Suspects::default());
    let mut context = Context::new(&request, &control, Modules::default());
    let reading = Reading::take(&mut context, &image, may_change).expect("a small heap");
    let judged = suspects.narrow(reading, &memory, !is_exact, may_change);
    let gaps = Gaps { damaged: judged.reading.facts.damaged, ..Default::default() };
    summarize(context, suspects, judged, gaps).expect("nothing cancels")
}

/// The input is a byte that chooses the kind of reading, and changes of eleven bytes each: a word
/// of the process, how to read the value, and the value.
pub fn walkers(input: &[u8]) {
    let Some((&choice, changes)) = input.split_first() else { return };
    let address =
        |index: u16| PAGES[usize::from(index >> 9) % PAGES.len()] + u64::from(index & 511) * 8;
    let mut words = sample();
    for &[low, high, form, ref value @ ..] in changes.as_chunks::<11>().0 {
        let (place, value) = (address(u16::from_le_bytes([low, high])), u64::from_le_bytes(*value));
        let value = match form % 4 {
            0 => value,
            1 => value % 0x2000,
            2 => address(value as u16),
            _ => address(value as u16) ^ place >> 12,
        };
        words.insert(place, value);
    }
    check(&inspect(&words, choice));
}

/// The input is a core.
pub fn core(input: &[u8]) {
    let file = in_memory(input).expect("a file in memory");
    core_file::inspect(file, None, &Control::none()).iter().for_each(check);
}

/// Every block must be counted once in the totals, the types and the holders.
fn check(inspection: &Inspection) {
    let Inspection { leaked, reachable, types, holders, .. } = inspection;
    let tops = |is_leaked| {
        let tops = holders.iter().filter(|it| it.parent.is_none() && it.is_leaked == is_leaked);
        tops.map(|it| it.retained.bytes).sum::<u64>()
    };
    assert_eq!((tops(true), tops(false)), (leaked.bytes, reachable.bytes));
    assert_eq!(types.iter().map(|it| it.all.bytes).sum::<u64>(), leaked.bytes + reachable.bytes);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Limit;

    #[test]
    fn sample_has_its_known_blocks_and_leaks() {
        let inspection = inspect(&sample(), 0);
        assert_eq!((inspection.reachable.blocks, inspection.leaked.blocks), (5, 3));
        assert_eq!(inspection.limits, []);
    }

    #[test]
    fn blocks_behind_a_damaged_header_are_roots() {
        let mut words = sample();
        words.insert(BREAK + 0x318, u64::MAX - 1);
        let inspection = inspect(&words, 0);
        assert_eq!(inspection.limits, [Limit::Damaged(PAGE_SIZE - 0x310)]);
        assert_eq!(inspection.leaked.blocks, 1);
    }
}
