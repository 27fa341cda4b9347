//! A process as the rest of the crate sees it, whether it is alive or in a core.

use std::{ops::Range, path::PathBuf};

use tracer_linux::procfs::FileKey;

use crate::{
    arch::{ADDRESS_END, PAGE_SIZE},
    ranges::Ranges,
};

pub trait Memory {
    /// Fills `pages` from `address` on. Both are whole pages. Memory without data reads as zeros.
    fn read(&self, address: u64, pages: &mut [u8]);
}

/// One mapping. It ends at or below [`ADDRESS_END`].
#[derive(Clone)]
pub struct Region {
    pub range: Range<u64>,
    pub kind: RegionKind,
    pub is_writable: bool,
    pub is_executable: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub enum RegionKind {
    Anonymous,
    /// The memory below the program break.
    Break,
    MainStack,
    File(MappedFile),
}

#[derive(Clone, PartialEq, Eq)]
pub struct MappedFile {
    pub path: PathBuf,
    pub offset: u64,
    /// A core has only the path.
    pub key: Option<FileKey>,
    pub is_shared: bool,
}

impl Region {
    pub fn file(&self) -> Option<&MappedFile> {
        match &self.kind {
            RegionKind::File(file) => Some(file),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Layout {
    /// Sorted, and without overlaps.
    pub regions: Vec<Region>,
    /// The pages that the process may have written. No other page can hold a pointer to a block.
    pub data: Ranges,
    /// The bytes that belong in `data` and cannot be read.
    pub unreadable: u64,
}

impl Layout {
    pub fn region_at(&self, address: u64) -> Option<&Region> {
        let at = self.regions.partition_point(|region| region.range.end <= address);
        self.regions.get(at).filter(|region| region.range.contains(&address))
    }

    /// The data in the regions that `is_wanted` accepts.
    pub fn data_of(&self, is_wanted: impl Fn(&Region) -> bool) -> Ranges {
        let regions = self.regions.iter().filter(|region| is_wanted(region));
        regions.flat_map(|region| self.data.within(region.range.clone())).collect()
    }
}

#[derive(Clone, Default)]
pub struct Thread {
    pub name: String,
    /// The lowest address of the stack that is in use, if that is known.
    pub stack_start: Option<u64>,
    pub registers: Vec<u64>,
    /// The thread may be inside the allocator, where it refers to a block by the block's header.
    pub may_be_allocating: bool,
    /// The innermost frames at the moment of `registers`, if the thread has run on since.
    pub frames: Vec<u64>,
}

pub struct Image<'a> {
    pub memory: &'a dyn Memory,
    pub layout: &'a Layout,
    pub threads: &'a [Thread],
    /// The words that the kernel holds for the process.
    pub kernel_words: &'a [u64],
}

/// Reads words through a buffer of consecutive pages.
pub struct Window<'a> {
    memory: &'a dyn Memory,
    start: u64,
    words: Vec<u64>,
}

impl<'a> Window<'a> {
    /// For reading from low addresses to high ones.
    pub fn streaming(memory: &'a dyn Memory) -> Self {
        Self::with_pages(memory, 32)
    }

    /// For following pointers.
    pub fn random(memory: &'a dyn Memory) -> Self {
        Self::with_pages(memory, 1)
    }

    fn with_pages(memory: &'a dyn Memory, pages: u64) -> Self {
        Self { memory, start: ADDRESS_END, words: vec![0; (pages * PAGE_SIZE / 8) as usize] }
    }

    /// At least one word, from the aligned word that holds `address` on.
    #[inline]
    pub fn words_from(&mut self, address: u64) -> &[u64] {
        let address = address.min(ADDRESS_END);
        if address.wrapping_sub(self.start) / 8 >= self.words.len() as u64 {
            self.start = address / PAGE_SIZE * PAGE_SIZE;
            self.memory.read(self.start, bytemuck::cast_slice_mut(&mut self.words));
        }
        &self.words[((address - self.start) / 8) as usize..]
    }

    #[inline]
    pub fn word(&mut self, address: u64) -> u64 {
        self.words_from(address)[0]
    }

    /// The word at `offset` from an address that may be any number.
    pub fn field(&mut self, address: u64, offset: u64) -> u64 {
        self.word(address.saturating_add(offset))
    }

    /// Calls `visit` with the address and the words of each piece of `range`.
    #[inline]
    pub fn pieces<E>(
        &mut self,
        range: Range<u64>,
        mut visit: impl FnMut(u64, &[u64]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut address = range.start & !7;
        while address < range.end {
            let words = self.words_from(address);
            let len = (words.len() as u64).min((range.end - address).div_ceil(8));
            visit(address, &words[..len as usize])?;
            address += len * 8;
        }
        Ok(())
    }
}

/// The words of `bytes`, with zeros after the last byte.
pub fn words_of(bytes: &[u8]) -> Vec<u64> {
    let mut words = vec![0; bytes.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
    words
}

/// Memory that is held in the tracer.
#[derive(Default)]
pub struct MemoryCopy {
    pub pieces: Vec<Piece>,
    pub bytes: Vec<u8>,
}

/// Addresses whose bytes start at `offset` in a buffer or a file.
pub struct Piece {
    pub range: Range<u64>,
    pub offset: u64,
}

impl Piece {
    /// Fills `buffer` from sorted `pieces`, by calling `read` with an offset and a part to fill.
    pub fn gather(
        pieces: &[Self],
        address: u64,
        buffer: &mut [u8],
        mut read: impl FnMut(u64, &mut [u8]),
    ) {
        buffer.fill(0);
        let end = address + buffer.len() as u64;
        let first = pieces.partition_point(|piece| piece.range.end <= address);
        for piece in pieces[first..].iter().take_while(|piece| piece.range.start < end) {
            let (from, to) = (piece.range.start.max(address), piece.range.end.min(end));
            let part = &mut buffer[(from - address) as usize..(to - address) as usize];
            read(piece.offset + (from - piece.range.start), part);
        }
    }
}

impl Memory for MemoryCopy {
    fn read(&self, address: u64, pages: &mut [u8]) {
        Piece::gather(&self.pieces, address, pages, |offset, part| {
            part.copy_from_slice(&self.bytes[offset as usize..][..part.len()]);
        });
    }
}
