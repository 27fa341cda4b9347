//! Finds glibc's arenas, and the stretches of chunks that each manages.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::{
    Cancelled,
    arch::{ADDRESS_END, PAGE_SIZE},
    image::{Image, RegionKind, Window},
    meter::Meter,
};

/// The fields of `malloc_state`, as offsets from `top`. These are the same from 2.27 on.
const LAST_BIN: u64 = 2032;
const NEXT: u64 = 2064;
const SYSTEM_MEM: u64 = 2088;
const END: u64 = 2104;
/// The offset of `top` with fast bins, and from 2.43 on without them.
const TOP_OFFSETS: [u64; 2] = [96, 8];
const FAST_BINS: u64 = 16;
const NONCONTIGUOUS: u64 = 2 << 32;
/// The size and alignment of a heap: the usual one, and with huge pages of 2 MiB and of 1 GiB.
const HEAP_SIZES: [u64; 3] = [64 << 20, 8 << 20, 4 << 30];
const MAX_ARENAS_AND_HEAPS: usize = 1 << 20;

/// Consecutive chunks.
pub struct Segment {
    pub range: Range<u64>,
    /// All that belongs to the allocator around the chunks: a heap's header and its unused end.
    pub extent: Range<u64>,
    pub is_main: bool,
}

#[derive(Default)]
pub struct Arenas {
    pub segments: Vec<Segment>,
    /// The main arena of each copy of the C library.
    pub states: Vec<Range<u64>>,
    pub fast_lists: Vec<u64>,
    /// The bytes that the arenas claim to have and that are in no segment.
    pub missing: u64,
    /// The total size of the chunks that have a mapping of their own, if it was found.
    pub mapped_bytes: Option<u64>,
}

pub fn find(image: &Image, meter: &mut Meter) -> Result<Arenas, Cancelled> {
    let data =
        image.layout.data_of(|it| it.is_writable && it.file().is_some_and(|it| !it.is_shared));
    let (mut stream, window) = (Window::streaming(image.memory), Window::random(image.memory));
    let mut finder =
        Finder { image, window, arenas: Arenas::default(), seen: FxHashSet::default() };
    for range in data.iter() {
        for address in range.step_by(8) {
            meter.advance(8)?;
            // The last bin is never used, so it is always an empty list. The map of bins follows.
            let mut is_empty_bin =
                |at: u64| [at, at + 8].iter().all(|&it| stream.word(it) == at - 16);
            if address > PAGE_SIZE && is_empty_bin(address) && !is_empty_bin(address + 16) {
                finder.try_main_arena(address - LAST_BIN);
            }
        }
    }
    let mut arenas = finder.arenas;
    arenas.segments.sort_unstable_by_key(|segment| segment.extent.start);
    arenas.segments.dedup_by(|later, earlier| later.extent.start < earlier.extent.end);
    Ok(arenas)
}

struct Finder<'a> {
    image: &'a Image<'a>,
    window: Window<'a>,
    arenas: Arenas,
    /// The arenas and heaps that were visited, since a damaged list may be a loop.
    seen: FxHashSet<u64>,
}

impl Finder<'_> {
    /// `top` is the address of that field.
    fn try_main_arena(&mut self, top: u64) {
        const MAX_COPIES: usize = 16;
        let first = self.window.word(top + NEXT);
        let mut offsets = TOP_OFFSETS.into_iter();
        let Some(offset) = offsets
            .find(|&offset| first == top - offset || self.heap_size(first, offset).is_some())
        else {
            return;
        };
        if self.arenas.states.len() >= MAX_COPIES {
            return;
        }
        let main = top - offset;
        self.arenas.states.push(main..top + END);
        self.add_fast_lists(main, offset);
        self.add_main_segment(main, top);
        let mut arena = first;
        while let Some(heap_size) = self.heap_size(arena, offset) {
            if self.seen.len() > MAX_ARENAS_AND_HEAPS || !self.seen.insert(arena) {
                break;
            }
            self.add_fast_lists(arena, offset);
            self.add_heaps(arena, arena + offset, heap_size);
            arena = self.window.word(arena + offset + NEXT);
        }
    }

    /// Any other arena follows the header of its first heap. Each heap names its arena.
    fn heap_size(&mut self, arena: u64, top_offset: u64) -> Option<u64> {
        let is_placed = matches!(arena % HEAP_SIZES[1], 32 | 48) && arena < ADDRESS_END;
        let top = is_placed.then(|| self.window.word(arena + top_offset))?;
        let last_bin = arena + top_offset + LAST_BIN;
        (self.window.word(last_bin) == last_bin - 16).then_some(())?;
        HEAP_SIZES.into_iter().find(|&size| {
            let heap = top / size * size;
            arena % size <= 48
                && self.window.word(heap) == arena
                && top - heap < self.window.field(heap, 16)
        })
    }

    fn add_fast_lists(&mut self, arena: u64, top_offset: u64) {
        let heads = (FAST_BINS..top_offset).step_by(8).map(|at| self.window.word(arena + at));
        self.arenas.fast_lists.extend(heads.filter(|&head| head != 0));
    }

    /// The main arena ends with its top chunk, and knows its size.
    fn add_main_segment(&mut self, arena: u64, top_field: u64) {
        let (top, size) = (self.window.word(top_field), self.window.word(top_field + SYSTEM_MEM));
        let end = top.saturating_add(self.window.field(top, 8) & !15);
        let layout = self.image.layout;
        // The end may be newer than the layout.
        let is_mapped = |it: &Range<u64>| {
            !it.is_empty() && it.end < ADDRESS_END && layout.region_at(it.start).is_some()
        };
        let is_contiguous = self.window.word(arena) & NONCONTIGUOUS == 0;
        let range = Some(end.saturating_sub(size)..end).filter(|it| is_contiguous && is_mapped(it));
        // `brk` has failed and the arena goes on in mappings, or the top chunk is damaged or moving.
        let range = range.or_else(|| {
            let mut parts = layout.regions.iter().filter(|region| region.kind == RegionKind::Break);
            let first = parts.next().filter(|_| size != 0)?;
            Some(first.range.start..parts.next_back().unwrap_or(first).range.end)
        });
        let found = range.as_ref().map_or(0, |range| range.end - range.start);
        self.arenas.missing += size.min(ADDRESS_END).saturating_sub(found);
        let Some(extent) = range else { return };
        if let Some(bytes) = self.mapped_bytes(arena, extent.start) {
            *self.arenas.mapped_bytes.get_or_insert(0) += bytes;
        }
        let range = extent.start.next_multiple_of(16)..extent.end;
        self.arenas.segments.push(Segment { range, extent, is_main: true });
    }

    /// `malloc_par` lies near the main arena. It has the size of the mapped chunks and its peak, the
    /// start of the main arena's memory, and the number of lists in a thread's cache.
    fn mapped_bytes(&mut self, arena: u64, heap_start: u64) -> Option<u64> {
        const REACH: u64 = 16 << 10;
        (arena.saturating_sub(REACH)..arena + REACH).step_by(8).find_map(|address| {
            (self.window.word(address + 16) == heap_start).then_some(())?;
            let [bytes, peak, lists] = [0, 8, 24].map(|offset| self.window.word(address + offset));
            let are_sizes =
                bytes <= peak && peak < ADDRESS_END && (bytes | peak).is_multiple_of(PAGE_SIZE);
            (are_sizes && (1..=64).contains(&lists)).then_some(bytes)
        })
    }

    /// A heap's header holds its arena, the heap before it, and its size.
    fn add_heaps(&mut self, arena: u64, top_field: u64, heap_size: u64) {
        let mut heap = self.window.word(top_field) / heap_size * heap_size;
        let mut missing = self.window.word(top_field + SYSTEM_MEM).min(ADDRESS_END);
        while heap.is_multiple_of(heap_size)
            && self.window.word(heap) == arena
            && self.seen.insert(heap)
        {
            let size = self.window.word(heap + 16).min(heap_size);
            let start = match arena.wrapping_sub(heap) < heap_size {
                true => (top_field + END).next_multiple_of(16),
                false => heap + arena % heap_size,
            };
            if start < heap + size {
                let (range, extent) = (start..heap + size, heap..heap + heap_size);
                self.arenas.segments.push(Segment { range, extent, is_main: false });
                missing = missing.saturating_sub(size);
            }
            heap = self.window.word(heap + 8);
        }
        self.arenas.missing = self.arenas.missing.saturating_add(missing);
    }
}
