//! Follows the chunks of one segment.
//!
//! A chunk begins with two words: the size of the previous chunk if that is free, and its own size
//! with three flags. The block is the rest, together with the first word of the next chunk.

use super::{arena::Segment, caches::Caches};
use crate::{
    Block, Cancelled,
    image::{Image, Window},
    meter::Meter,
    walk::Found,
};

pub const HEADER: u64 = 16;
const MIN_CHUNK: u64 = 32;
const PREVIOUS_IN_USE: u64 = 1;
pub const IS_MAPPED: u64 = 2;
const NOT_IN_MAIN_ARENA: u64 = 4;
/// So many good chunks in a row show that a search has found the chain again. Data that looks like
/// a header may lead into the chain, so the first half of them is not trusted.
const CHUNKS_TO_RESUME: usize = 64;
/// The limit on the chunks that all searches together may try.
const MAX_SEARCH_STEPS: u64 = 1 << 20;

enum Chunk {
    InUse(u64),
    Free(u64),
    /// The top chunk, or the markers that end a heap.
    Last,
    /// The markers in front of memory that the program has taken with `sbrk` itself.
    Fence,
    Bad,
}

#[inline]
fn chunk_at(window: &mut Window, segment: &Segment, address: u64, header: u64) -> Chunk {
    let (size, left) = (header & !15, segment.range.end.saturating_sub(address));
    let foreign_flags = 8 | IS_MAPPED | if segment.is_main { NOT_IN_MAIN_ARENA } else { 0 };
    if header & foreign_flags != 0 || size > left || size == 0 {
        return Chunk::Bad;
    }
    let is_end_marker = !segment.is_main && left - size == HEADER;
    if left - size < HEADER || is_end_marker {
        return Chunk::Last;
    }
    let (previous_size, next) = (window.word(address + size), window.word(address + size + 8));
    match next & PREVIOUS_IN_USE {
        _ if size < MIN_CHUNK && next & !15 == HEADER => Chunk::Fence,
        _ if size < MIN_CHUNK => Chunk::Bad,
        0 if previous_size == size => Chunk::Free(size),
        0 => Chunk::Bad,
        _ => Chunk::InUse(size),
    }
}

pub struct Walker<'a> {
    image: &'a Image<'a>,
    window: Window<'a>,
    may_change: bool,
    search_steps: u64,
}

impl<'a> Walker<'a> {
    pub fn new(image: &'a Image<'a>, may_change: bool) -> Self {
        Self { image, window: Window::streaming(image.memory), may_change, search_steps: 0 }
    }

    pub fn walk(
        &mut self,
        segment: &Segment,
        found: &mut Found,
        caches: &mut Caches,
        meter: &mut Meter,
    ) -> Result<(), Cancelled> {
        let (mut address, mut owned_from) = (segment.range.start, segment.extent.start);
        loop {
            let [header, link, key] = [8, 16, 24].map(|offset| self.window.word(address + offset));
            let size = match chunk_at(&mut self.window, segment, address, header) {
                Chunk::InUse(size) => {
                    let block = Block { address: address + HEADER, size: size - 8 };
                    caches.note(block, link, key);
                    found.blocks.push(block);
                    size
                }
                Chunk::Free(size) => {
                    found.facts.add_free(found.layout, address..address + size);
                    size
                }
                Chunk::Last => {
                    found.facts.add_free(found.layout, address..segment.range.end);
                    found.owned.push(owned_from..segment.extent.end);
                    return Ok(());
                }
                problem => {
                    found.owned.push(owned_from..address);
                    let is_fence = matches!(problem, Chunk::Fence);
                    let next = match is_fence || self.may_change {
                        true => self.search(segment, address + MIN_CHUNK, is_fence, meter)?,
                        false => None,
                    };
                    owned_from = next.unwrap_or(segment.range.end);
                    found.facts.damaged += if is_fence { 0 } else { owned_from - address };
                    if next.is_none() {
                        return Ok(());
                    }
                    owned_from - address
                }
            };
            address += size;
            meter.advance(size)?;
        }
    }

    /// The address of the next chunk that can be trusted.
    fn search(
        &mut self,
        segment: &Segment,
        from: u64,
        is_after_fence: bool,
        meter: &mut Meter,
    ) -> Result<Option<u64>, Cancelled> {
        let mut ahead = Window::random(self.image.memory);
        for range in self.image.layout.data.within(from..segment.range.end) {
            for address in
                (range.start.next_multiple_of(HEADER)..range.end).step_by(HEADER as usize)
            {
                meter.advance(HEADER)?;
                let header = self.window.word(address + 8);
                if header < MIN_CHUNK || header > segment.range.end - address + 15 {
                    continue;
                }
                if self.search_steps > MAX_SEARCH_STEPS {
                    return Ok(None);
                }
                let (mut chain, mut header) = (vec![address], header);
                while let Some(&last) = chain.last().filter(|_| chain.len() < CHUNKS_TO_RESUME) {
                    self.search_steps += 1;
                    match chunk_at(&mut ahead, segment, last, header) {
                        Chunk::InUse(size) | Chunk::Free(size) => {
                            chain.push(last + size);
                            header = ahead.word(last + size + 8);
                        }
                        Chunk::Last => return Ok(Some(last)),
                        Chunk::Fence if is_after_fence && chain.len() > 1 => return Ok(Some(last)),
                        Chunk::Fence | Chunk::Bad => chain.clear(),
                    }
                }
                if let Some(&trusted) = chain.get(CHUNKS_TO_RESUME / 2) {
                    return Ok(Some(trusted));
                }
            }
        }
        Ok(None)
    }
}
