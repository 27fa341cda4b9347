//! Lays the request stub, and a detour to it for each function, out in a file's spare bytes.
//!
//! A thread may still be in this code long after a trace, so it is never erased. The next trace writes
//! the same bytes, with other arguments.

use std::{io, ops::Range};

use tracer_common::shm::request_page::StubArguments;
use tracer_linux::{binary::gate::Layout, procfs::Memory};

use super::sites::{Jump, Site};
use crate::{
    arch::Detour,
    backend::shm::{code::Code, spare_code},
};

/// A range of spare bytes. It ends with the stub and its arguments, and the detours lie below those.
pub struct Cave {
    range: Range<u64>,
    stub: u64,
    arguments: u64,
    /// The address of each site that has a detour here, in the order of the detours.
    users: Vec<u64>,
}

impl Cave {
    /// The caves of a process, the largest first.
    pub fn all(code: &Code, layout: &Layout) -> Vec<Self> {
        let ranges = code.files.iter().flat_map(|file| spare_code::of(&file.mapping, &file.binary));
        let mut caves: Vec<_> = ranges.filter_map(|range| Self::new(range, layout)).collect();
        caves.sort_by_key(|cave| std::cmp::Reverse(cave.stub - cave.range.start));
        caves
    }

    fn new(range: Range<u64>, layout: &Layout) -> Option<Self> {
        let arguments = (range.end / 8 * 8).checked_sub(size_of::<StubArguments>() as u64)?;
        let stub = arguments.checked_sub(layout.request_stub.len() as u64)?;
        let cave = Self { range, stub, arguments, users: Vec::new() };
        cave.slot(0).map(|_| cave)
    }

    fn slot(&self, index: usize) -> Option<u64> {
        let slot = (self.stub / Detour::BYTES).checked_sub(index as u64 + 1)? * Detour::BYTES;
        (slot >= self.range.start).then_some(slot)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.range.contains(&address)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.range == other.range
    }

    pub fn is_used(&self) -> bool {
        !self.users.is_empty()
    }

    /// The arguments of the stub, if this build of tracer has written one here.
    pub fn read_arguments(&self, memory: &Memory, layout: &Layout) -> Option<StubArguments> {
        let has_stub =
            memory.read(self.stub, layout.request_stub.len()).ok()? == layout.request_stub;
        memory.get(self.arguments).ok().filter(|_| has_stub)
    }

    pub fn write_stub(
        &self,
        memory: &Memory,
        layout: &Layout,
        arguments: StubArguments,
    ) -> io::Result<()> {
        memory.set(self.arguments, arguments)?;
        memory.write(self.stub, layout.request_stub)
    }

    /// Finds the site a detour here, if there is room within its reach.
    pub fn place(&mut self, site: &Site) -> Option<Placed> {
        let known = self.users.iter().position(|&user| user == site.address());
        let address = self.slot(known.unwrap_or(self.users.len()))?;
        let Detour { bytes, jump } =
            Detour::assemble(&site.hook().site, site.file.bias, address, self.stub)?;
        self.users.extend(known.is_none().then(|| site.address()));
        Some(Placed { address, bytes, jump })
    }
}

pub struct Placed {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub jump: Jump,
}
