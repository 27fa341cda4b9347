//! One pass over the anonymous memory outside glibc's arenas, for structures that no list leads to.

use std::ops::Range;

use super::{glibc, musl};
use crate::{
    Cancelled,
    arch::{self, GLIBC_TID_OFFSET, MAX_ABOVE_THREAD_BLOCK, PAGE_SIZE},
    image::{Image, Window},
    meter::Meter,
    ranges::Ranges,
};

/// glibc's and musl's `struct pthread` are both smaller than this.
const THREAD_BLOCK_BYTES: u64 = 2560;
const MAX_STACK_BYTES: u64 = 4 << 30;
/// Each address that holds itself costs a search, and a table of empty lists has many.
const MAX_SEARCHES_PER_PAGE: usize = 16;

/// The C library's block for a thread.
pub struct ThreadBlock {
    pub range: Range<u64>,
    /// Where the thread's stack starts. The main thread's stack is elsewhere.
    pub stack_start: Option<u64>,
    /// The thread has ended, and glibc keeps its stack for another.
    pub has_ended: bool,
    /// Where the thread's variables begin, if they lie above the block.
    pub locals_above: Option<u64>,
}

#[derive(Default)]
pub struct Survey {
    pub mapped_chunks: Vec<glibc::MappedChunk>,
    pub meta_areas: Vec<u64>,
    pub thread_blocks: Vec<ThreadBlock>,
}

pub fn survey(
    image: &Image,
    memory: &Ranges,
    with_mapped_chunks: bool,
    meter: &mut Meter,
) -> Result<Survey, Cancelled> {
    let anonymous = image.layout.regions.iter().filter(|region| region.file().is_none());
    let anonymous: Ranges = anonymous.map(|region| region.range.clone()).collect();
    let (mut window, mut near) = (Window::streaming(image.memory), Window::random(image.memory));
    let (mut survey, mut chunk_end) = (Survey::default(), 0);
    for range in memory.iter() {
        for page in (range.start.next_multiple_of(PAGE_SIZE)..range.end).step_by(PAGE_SIZE as usize)
        {
            meter.advance(PAGE_SIZE)?;
            if page < chunk_end {
                continue;
            }
            let words = &window.words_from(page)[..(PAGE_SIZE / 8) as usize];
            let chunk = glibc::MappedChunk::at(page, words).filter(|chunk| {
                with_mapped_chunks
                    && anonymous.within(chunk.mapping.clone()).next() == Some(chunk.mapping.clone())
            });
            if let Some(chunk) = chunk {
                chunk_end = chunk.mapping.end;
                survey.mapped_chunks.push(chunk);
            } else if musl::is_meta_area(words) {
                survey.meta_areas.push(page);
            } else {
                // A thread's block has a word that holds its own address. An empty list has that
                // address twice.
                let pairs = (page..).step_by(8).zip(words.windows(2));
                let own = pairs.filter(|&(address, pair)| pair[0] == address && pair[1] != address);
                let own = own.take(MAX_SEARCHES_PER_PAGE);
                survey.thread_blocks.extend(own.filter_map(|(at, _)| thread_block(&mut near, at)));
            }
        }
    }
    Ok(survey)
}

fn thread_block(window: &mut Window, address: u64) -> Option<ThreadBlock> {
    let glibc = arch::glibc_thread_block(window, address);
    let (is_glibc, address) = (glibc.is_some(), glibc.unwrap_or(address));
    // Both libraries store the start and the size of the stack's mapping side by side.
    let stack = (address..address + THREAD_BLOCK_BYTES).step_by(8).find_map(|field| {
        let start = window.word(field);
        if start == 0 || start >= address || !start.is_multiple_of(PAGE_SIZE) {
            return None;
        }
        let size = Some(window.word(field + 8)).filter(|&size| size <= MAX_STACK_BYTES)?;
        (address + 1..=address + MAX_ABOVE_THREAD_BLOCK)
            .contains(&(start + size))
            .then_some(start..start + size)
    });
    // The kernel clears the id when the thread ends, and `pthread_join` then sets it to -1.
    let has_ended = is_glibc && window.word(address + GLIBC_TID_OFFSET) as i32 <= 0;
    let end = stack.as_ref().map_or(address + THREAD_BLOCK_BYTES, |stack| stack.end);
    let stack_start = stack.map(|stack| stack.start);
    (is_glibc || stack_start.is_some()).then(|| ThreadBlock {
        range: address..end,
        stack_start,
        has_ended,
        locals_above: arch::THREAD_LOCALS_ARE_ABOVE
            .then(|| first_locals(window, address, is_glibc))
            .flatten(),
    })
}

/// The block ends with a pointer to the table of each file's variables, and the first file's follow
/// closely. An entry has two words in glibc and one in musl, and the first entry is a count.
fn first_locals(window: &mut Window, block: u64, is_glibc: bool) -> Option<u64> {
    let fields =
        if is_glibc { block + 0x400..block + THREAD_BLOCK_BYTES } else { block + 8..block + 256 };
    fields.step_by(8).find_map(|field| {
        let table =
            Some(window.word(field)).filter(|&it| it >= PAGE_SIZE && it.is_multiple_of(8))?;
        let first = window.field(table, if is_glibc { 16 } else { 8 });
        (field + 16..field + 256).contains(&first).then_some(first)
    })
}
