//! The chunks in thread caches and fast bins. They are free, although their headers say otherwise.
//!
//! The first word of such a block links to the next. From 2.32 on it is masked with the number of
//! its own page. In a thread cache the second word is a key: the address of the cache before 2.34,
//! and since then a random number.

use rustc_hash::FxHashSet;

use super::chunks::HEADER;
use crate::{
    Block, Cancelled,
    blocks::Blocks,
    image::{Image, Window},
    meter::Meter,
    walk::Facts,
};

const SMALL_BINS: u64 = 64;
const MAX_FAST_BLOCK: u64 = 168;
const MAX_CACHE_LIST: usize = u16::MAX as usize;
const MAX_KEYS: usize = 1 << 16;

/// The number of lists in a thread's cache of this size. It has a 16-bit count and a pointer for
/// each. 2.42 adds lists for large chunks. The chunk may be 16 bytes larger than was asked for.
fn lists_in_cache(block_size: u64) -> Option<u64> {
    [SMALL_BINS, SMALL_BINS + 12].into_iter().find(|lists| {
        let usable = (lists * 10 + 8).next_multiple_of(16) - 8;
        block_size == usable || block_size == usable + 16
    })
}

fn unmask(address: u64, link: u64) -> u64 {
    link ^ address >> 12
}

/// Recognizes a cached chunk by its contents, for when its list could not be followed.
#[derive(Default)]
pub struct CacheMarks {
    keys: FxHashSet<u64>,
    is_masked: bool,
    has_fast_lists: bool,
}

impl CacheMarks {
    pub fn has_key(&self, second_word: u64) -> bool {
        self.keys.contains(&second_word)
    }

    /// A block in use may pass this test too, if the program has never written to it.
    pub fn has_fast_link(&self, block: Block, first_word: u64, blocks: &Blocks) -> bool {
        let masked = unmask(block.address, first_word);
        let leads_on = |chunk: u64| {
            let next = blocks.starting_at(chunk.wrapping_add(HEADER));
            next.is_some_and(|next| blocks.get(next).size == block.size)
        };
        self.has_fast_lists
            && block.size <= MAX_FAST_BLOCK
            && (masked == 0 || leads_on(masked) || (!self.is_masked && leads_on(first_word)))
    }
}

#[derive(Default)]
pub struct Caches {
    /// The blocks that have the size of a thread's cache.
    candidates: Vec<Block>,
    marks: CacheMarks,
}

impl Caches {
    #[inline]
    pub fn note(&mut self, block: Block, link: u64, key: u64) {
        if lists_in_cache(block.size).is_some() {
            self.candidates.push(block);
        }
        if unmask(block.address, link) == 0 {
            self.marks.is_masked = true;
            if key >> 48 != 0 && self.marks.keys.len() < MAX_KEYS {
                self.marks.keys.insert(key);
            }
        }
    }

    /// Removes the cached chunks, and the caches themselves.
    pub fn remove(
        mut self,
        image: &Image,
        fast_lists: &[u64],
        blocks: Blocks,
        facts: &mut Facts,
        meter: &mut Meter,
    ) -> Result<Blocks, Cancelled> {
        let (mut caches, window) = (Window::random(image.memory), Window::random(image.memory));
        let mut lists = Lists {
            window,
            blocks: &blocks,
            is_removed: vec![false; blocks.len()],
            steps_left: 4 * blocks.len(),
        };
        let mut is_cache = Vec::new();
        for &cache in &self.candidates {
            meter.advance(cache.size)?;
            let count = lists_in_cache(cache.size).unwrap_or(0);
            let heads = (0..count).map(|bin| caches.word(cache.address + 2 * count + 8 * bin));
            let heads: Vec<_> = (0..).zip(heads).filter(|&(_, head)| head != 0).collect();
            let fits = |&(bin, head): &(u64, u64)| {
                let size = blocks.starting_at(head).map(|index| blocks.get(index).size);
                size.is_some_and(|size| bin >= SMALL_BINS || size == 24 + 16 * bin)
            };
            // A list may change under us, so one bad head does not disprove the cache.
            let fitting = heads.iter().filter(|head| fits(head));
            let keys: Vec<_> =
                fitting.filter_map(|&(_, head)| lists.remove_cached(head, cache.address)).collect();
            if !keys.is_empty() && keys.len() == heads.len() {
                is_cache.extend(blocks.starting_at(cache.address));
            }
            self.marks.keys.extend(keys);
            if !self.marks.is_masked && !heads.is_empty() && heads.iter().any(fits) {
                self.marks.keys.insert(cache.address);
            }
        }
        for &head in fast_lists {
            lists.remove_fast(head, meter)?;
        }
        let mut is_removed = lists.is_removed;
        for (block, _) in blocks.iter().zip(&is_removed).filter(|&(_, &is_removed)| is_removed) {
            facts.add_free(image.layout, block.address - 8..block.range().end);
        }
        is_cache.into_iter().for_each(|index| is_removed[index as usize] = true);
        facts.cache_marks = CacheMarks { has_fast_lists: !fast_lists.is_empty(), ..self.marks };
        Ok(blocks.retain(|index| !is_removed[index]))
    }
}

struct Lists<'a> {
    window: Window<'a>,
    blocks: &'a Blocks,
    is_removed: Vec<bool>,
    /// Bounds the work on lists that only look like a cache's.
    steps_left: usize,
}

impl Lists<'_> {
    /// Removes a list of a thread cache if it is sound to its end, and returns its key.
    fn remove_cached(&mut self, head: u64, cache: u64) -> Option<u64> {
        let key = Some(self.window.word(head + 8)).filter(|&key| key != 0)?;
        let members = self.cached(head, key, true);
        let members =
            members.or_else(|| (key == cache).then(|| self.cached(head, key, false))?)?;
        members.into_iter().for_each(|index| self.is_removed[index as usize] = true);
        Some(key)
    }

    fn cached(&mut self, mut address: u64, key: u64, is_masked: bool) -> Option<Vec<u32>> {
        let mut members = Vec::new();
        while address != 0 {
            self.steps_left = self.steps_left.checked_sub(1)?;
            members.push(self.blocks.starting_at(address)?);
            if self.window.word(address + 8) != key || members.len() > MAX_CACHE_LIST {
                return None;
            }
            let link = self.window.word(address);
            address = if is_masked { unmask(address, link) } else { link };
        }
        Some(members)
    }

    /// The links of a fast bin point to headers. Of the two readings of a link, only the right one
    /// leads to a chunk.
    fn remove_fast(&mut self, head: u64, meter: &mut Meter) -> Result<(), Cancelled> {
        let blocks = self.blocks;
        let at = |chunk: u64| blocks.starting_at(chunk.wrapping_add(HEADER));
        let Some(size) = at(head).map(|first| blocks.get(first).size) else { return Ok(()) };
        let fitting =
            |chunk| at(chunk).filter(|&it| blocks.get(it).size == size && size <= MAX_FAST_BLOCK);
        let mut next = fitting(head);
        while let Some(index) = next.filter(|&index| !self.is_removed[index as usize]) {
            meter.advance(size)?;
            self.is_removed[index as usize] = true;
            let address = blocks.get(index).address;
            let link = self.window.word(address);
            next = fitting(unmask(address, link)).or_else(|| fitting(link));
        }
        Ok(())
    }
}
