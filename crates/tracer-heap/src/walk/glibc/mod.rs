//! glibc's allocator, from 2.30 on.

mod arena;
mod caches;
mod chunks;

use std::ops::Range;

use tracer_format::recording::Allocator;

pub use self::caches::CacheMarks;
use self::{
    arena::Arenas,
    caches::Caches,
    chunks::{HEADER, IS_MAPPED, Walker},
};
use super::{Facts, Found};
use crate::{
    Block, Cancelled, arch::PAGE_SIZE, blocks::Blocks, image::Image, meter::Meter, ranges::Ranges,
};

/// A walk of which the arenas are done.
pub struct Glibc {
    /// The memory of all segments.
    pub extent: Ranges,
    arenas: Arenas,
    caches: Caches,
}

pub(super) fn walk_arenas(
    image: &Image,
    may_change: bool,
    found: &mut Found,
    meter: &mut Meter,
) -> Result<Glibc, Cancelled> {
    let (arenas, mut caches) = (arena::find(image, meter)?, Caches::default());
    let mut walker = Walker::new(image, may_change);
    for segment in &arenas.segments {
        walker.walk(segment, found, &mut caches, meter)?;
    }
    found.owned.extend(arenas.states.iter().cloned());
    found.facts.damaged = found.facts.damaged.saturating_add(arenas.missing);
    found.facts.allocator = (!arenas.states.is_empty()).then_some(Allocator::Glibc);
    let extent = arenas.segments.iter().map(|segment| segment.extent.clone()).collect();
    Ok(Glibc { extent, arenas, caches })
}

/// A chunk that has a mapping of its own.
pub struct MappedChunk {
    pub mapping: Range<u64>,
    /// How far into the mapping the chunk starts, in order to align its block.
    offset: u64,
}

impl MappedChunk {
    /// Reads the header from the first page of a mapping. The header's first word is its offset. Newer
    /// releases leave 16 bytes out of the size, and mark huge pages in the offset.
    pub fn at(page: u64, words: &[u64]) -> Option<Self> {
        let mut offsets = [0].into_iter().chain((5..=12).map(|bits| (1 << bits) - HEADER));
        offsets.find_map(|offset| {
            let (stored, header) = (words[offset as usize / 8], words[offset as usize / 8 + 1]);
            let len = offset + Some(header & !15).filter(|&size| size < 1 << 47)?;
            let is_whole =
                len.is_multiple_of(PAGE_SIZE) || (len + HEADER).is_multiple_of(PAGE_SIZE);
            (stored & !1 == offset && header & 15 == IS_MAPPED && is_whole && len > offset + HEADER)
                .then(|| Self { mapping: page..page + len.next_multiple_of(PAGE_SIZE), offset })
        })
    }
}

impl Glibc {
    pub fn may_have_mapped_chunks(&self) -> bool {
        !self.arenas.states.is_empty() && self.arenas.mapped_bytes != Some(0)
    }

    /// Other data may look like a header. A chunk is certain if the total is the allocator's own, or
    /// if its size leads exactly to the end of a mapping or to another chunk.
    pub(super) fn add_mapped_chunks(&self, chunks: &[MappedChunk], found: &mut Found) {
        let total = chunks.iter().map(|chunk| chunk.mapping.end - chunk.mapping.start).sum();
        for (index, MappedChunk { mapping, offset }) in chunks.iter().enumerate() {
            let address = mapping.start + offset + HEADER;
            found.blocks.push(Block { address, size: mapping.end - address });
            found.owned.push(address - HEADER..mapping.end);
            let region_end = found.layout.region_at(mapping.start).map(|region| region.range.end);
            let next_start = chunks.get(index + 1).map(|next| next.mapping.start);
            if self.arenas.mapped_bytes != Some(total)
                && ![region_end, next_start].contains(&Some(mapping.end))
            {
                found.facts.uncertain.push(address);
            }
        }
    }

    pub fn remove_cached(
        self,
        image: &Image,
        blocks: Blocks,
        facts: &mut Facts,
        meter: &mut Meter,
    ) -> Result<Blocks, Cancelled> {
        self.caches.remove(image, &self.arenas.fast_lists, blocks, facts, meter)
    }
}
