//! Finds the pointers to blocks in a piece of memory. Any word that could be one counts.

use std::ops::Range;

use crate::{
    Cancelled,
    arch::{ADDRESS_BITS, ADDRESS_END},
    blocks::Blocks,
    image::Window,
    meter::Meter,
};

/// A pointer, and the block that it points into.
#[derive(Clone, Copy)]
pub struct Hit {
    /// Where the pointer is.
    pub place: u64,
    pub target: u32,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Start,
    Interior,
    /// Tagged or unaligned. Such a pointer keeps its block, but is often an accident, so it names
    /// the holder only of a block to which no other kind leads.
    Weak,
}

const HIGH_PARTS: usize = (ADDRESS_END >> 32) as usize;

pub struct Scanner<'a> {
    blocks: &'a Blocks,
    /// For each 4 GiB of addresses, whether a block lies there. This rejects most words at once.
    has_blocks: Box<[bool; HIGH_PARTS]>,
    /// The extent of the blocks below 4 GiB, whose addresses look like ordinary numbers.
    low: Range<u64>,
}

impl<'a> Scanner<'a> {
    pub fn new(blocks: &'a Blocks) -> Self {
        let (mut has_blocks, mut low) = (Box::new([false; HIGH_PARTS]), None::<Range<u64>>);
        for extent in blocks.extents() {
            has_blocks[(extent.start >> 32) as usize..=((extent.end - 1) >> 32) as usize]
                .fill(true);
            if extent.start >> 32 == 0 {
                low = Some(low.map_or(extent.start, |low| low.start)..extent.end);
            }
        }
        has_blocks[0] = false;
        Self { blocks, has_blocks, low: low.unwrap_or(0..0) }
    }

    pub fn scan(
        &self,
        window: &mut Window,
        range: Range<u64>,
        meter: &mut Meter,
        mut visit: impl FnMut(Hit),
    ) -> Result<(), Cancelled> {
        let (mut previous, end) = (None, range.end.next_multiple_of(8));
        window.pieces(range, |address, words| {
            self.scan_piece(address, words, previous, &mut visit);
            previous = words.last().copied();
            meter.advance(8 * words.len() as u64)
        })?;
        previous.into_iter().for_each(|last| self.scan_between(end - 8, last, 0, &mut visit));
        Ok(())
    }

    /// For words that are not in memory, such as registers.
    pub fn scan_words(&self, words: &[u64], mut visit: impl FnMut(Hit)) {
        self.scan_piece(0, words, None, &mut visit);
    }

    #[inline]
    fn scan_piece(
        &self,
        address: u64,
        words: &[u64],
        mut previous: Option<u64>,
        visit: &mut impl FnMut(Hit),
    ) {
        for (index, &word) in words.iter().enumerate() {
            let place = address + 8 * index as u64;
            if let Some(previous) = previous.filter(|&previous| previous | word != 0) {
                self.scan_between(place - 8, previous, word, visit);
            }
            previous = Some(word);
            if self.may_point(word) {
                self.try_aligned(place, word, visit);
            }
        }
    }

    #[inline(always)]
    fn may_point(&self, word: u64) -> bool {
        self.has_blocks[(word >> 32) as usize % HIGH_PARTS]
            | ((word % ADDRESS_END).wrapping_sub(self.low.start) < self.low.end - self.low.start)
    }

    fn try_aligned(&self, place: u64, word: u64, visit: &mut impl FnMut(Hit)) {
        let address = word % ADDRESS_END;
        let Some(target) = self.blocks.find(address) else { return };
        let form = match (word >> ADDRESS_BITS, address - self.blocks.get(target).address) {
            (0, 0) => Form::Start,
            (0, _) => Form::Interior,
            (_, offset) if offset < 16 || address >> 32 != 0 => Form::Weak,
            _ => return,
        };
        visit(Hit { place, target, form });
    }

    /// Tries the seven unaligned words that begin in `first`.
    #[inline(always)]
    fn scan_between(&self, place: u64, first: u64, second: u64, visit: &mut impl FnMut(Hit)) {
        let words: [u64; 7] =
            std::array::from_fn(|at| first >> (8 + 8 * at) | second << (56 - 8 * at));
        let is_high = |word: u64| self.has_blocks[(word >> 32) as usize % HIGH_PARTS];
        if self.low.is_empty() && !words.iter().fold(false, |any, &word| any | is_high(word)) {
            return;
        }
        for word in words {
            // A small number that is read at the wrong offset often falls inside a low block.
            let target = match is_high(word) {
                true => self.blocks.find(word % ADDRESS_END),
                false if self.low.contains(&word) => self.blocks.starting_at(word),
                false => continue,
            };
            target.into_iter().for_each(|target| visit(Hit { place, target, form: Form::Weak }));
        }
    }
}
