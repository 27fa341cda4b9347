//! Finds room for trampolines within a jump's reach of their functions.

use std::{ops::RangeInclusive, path::Path};

use anyhow::{Context, Result};
use tracer_common::shm::hook::{Info, TABLE_BYTES, TRAMPOLINE_BYTES, TRAMPOLINES};
use tracer_linux::{arch::page_size, procfs::MapsEntry};

use crate::arch::{self, MAX_USER_ADDRESS, PLACEMENT_STRIDE, Trampoline, TrampolineSpec};

/// The kernel usually refuses mappings at lower addresses.
const MIN_ADDRESS: u64 = 1 << 20;
/// The space left free on both sides of a mapping between the heap and the stack. It is more than
/// either will ever need. A static program may have no other gap in its address space.
const ROOM_TO_GROW: u64 = 1 << 44;
/// The space left below the stack by a table that can lie nowhere else.
const STACK_ROOM: u64 = 1 << 30;
/// The kernel leaves at least twice this between the libraries and the stack.
const MIN_STACK_GAP: u64 = 64 << 20;
/// The first slot of the gate's own table lists up to this many others.
pub const MAX_EXTRA_TABLES: usize = 32;
/// How many slots of a table are tried for one function. The second differs in two bytes of the jump.
const SLOTS_TRIED: usize = 3;

#[derive(Clone)]
struct Table {
    address: u64,
    used: usize,
    /// What an earlier trace has left in the first slots.
    earlier: Vec<u8>,
}

/// The gate's own table, and any others that were mapped for functions out of its reach.
#[derive(Clone, Default)]
pub struct Tables(Vec<Table>);

impl Table {
    fn slot(&self, index: usize) -> u64 {
        self.address + (index * TRAMPOLINE_BYTES) as u64
    }

    /// A thread may still be in a trampoline from an earlier trace, so only the same code can go there.
    fn reuse(&self, spec: &TrampolineSpec) -> Option<Trampoline> {
        let function = spec.info.function.wrapping_add(spec.bias);
        self.earlier.chunks_exact(TRAMPOLINE_BYTES).enumerate().find_map(|(index, old)| {
            let info: Info = bytemuck::pod_read_unaligned(&old[..size_of::<Info>()]);
            let new =
                (info.function == function).then(|| Trampoline::assemble(spec, self.slot(index)));
            new?.filter(|new| arch::is_same_trampoline(old, &new.bytes))
        })
    }

    fn append(&mut self, spec: &TrampolineSpec) -> Option<Trampoline> {
        let starts = spec.starts().unwrap_or(0..=u64::MAX);
        let slots = (self.used..TRAMPOLINES).filter(|&index| starts.contains(&self.slot(index)));
        let mut slots = slots.take(SLOTS_TRIED);
        let (index, placed) =
            slots.find_map(|index| Some((index, Trampoline::assemble(spec, self.slot(index))?)))?;
        self.used = index + 1;
        Some(placed)
    }
}

impl Tables {
    /// Adds a table that is mapped, and holds `contents` unless that is empty. The first slot stays free.
    pub fn add(&mut self, address: u64, mut contents: Vec<u8>) {
        let last = contents.iter().rposition(|&byte| byte != 0).unwrap_or(0);
        let used = last / TRAMPOLINE_BYTES + 1;
        contents.truncate(used * TRAMPOLINE_BYTES);
        self.0.push(Table { address, used, earlier: contents });
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|table| table.address)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.addresses().any(|start| address.wrapping_sub(start) < TABLE_BYTES)
    }

    /// Returns `None` if no table within reach has room.
    pub fn place(&mut self, spec: &TrampolineSpec) -> Option<Trampoline> {
        let reused = self.0.iter().find_map(|table| table.reuse(spec));
        reused.or_else(|| self.0.iter_mut().find_map(|table| table.append(spec)))
    }

    /// An address for a new table in which [`Self::place`] will succeed.
    pub fn find_room(&self, spec: &TrampolineSpec, lines: &[MapsEntry]) -> Result<u64> {
        let is_usable = |&address: &u64| {
            self.addresses().all(|other| other.abs_diff(address) >= TABLE_BYTES)
                && Table { address, used: 1, earlier: Vec::new() }.append(spec).is_some()
        };
        let free = match spec.starts() {
            None => free_addresses_near(lines, spec.site.at.wrapping_add(spec.bias), TABLE_BYTES),
            Some(starts) => free_addresses_covering(lines, starts),
        };
        let found = free.into_iter().find(is_usable).filter(|_| self.0.len() <= MAX_EXTRA_TABLES);
        found.context("there is no room for a trampoline near an allocator")
    }
}

/// Free addresses for a table that has some part in `starts`.
fn free_addresses_covering(lines: &[MapsEntry], starts: RangeInclusive<u64>) -> Vec<u64> {
    let is_free = |&address: &u64| {
        let next = lines.get(lines.partition_point(|line| line.range.end <= address));
        let room =
            |line: &MapsEntry| if line.path == Path::new("[stack]") { STACK_ROOM } else { 0 };
        (MIN_ADDRESS..MAX_USER_ADDRESS).contains(&address)
            && next.is_some_and(|line| address + TABLE_BYTES + room(line) <= line.range.start)
    };
    let pages =
        starts.start().saturating_sub(TABLE_BYTES) / page_size()..=starts.end() / page_size();
    // The highest would have few slots within the range, which other functions may share.
    let (high, low): (Vec<_>, Vec<_>) = pages
        .map(|page| page * page_size())
        .rev()
        .filter(is_free)
        .partition(|address| address + TABLE_BYTES > *starts.end());
    low.into_iter().chain(high.into_iter().rev()).collect()
}

/// Addresses at which `len` bytes are free, nearest to `near` first. Each lies at the top of a gap, so
/// that a heap below it can still grow, and far from the stack. The last resort is directly above the
/// highest library, since the libraries may lie too close together for a short jump to reach a gap.
pub fn free_addresses_near(lines: &[MapsEntry], near: u64, len: u64) -> Vec<u64> {
    let len = len.next_multiple_of(page_size());
    let (mut floor, mut starts, mut above_libraries) = (MIN_ADDRESS, Vec::new(), Vec::new());
    for line in lines.iter().filter(|line| line.range.start < MAX_USER_ADDRESS) {
        let is_stack = line.path == Path::new("[stack]");
        let room = if is_stack { ROOM_TO_GROW } else { 0 };
        let below = |nth: u64| line.range.start.checked_sub(room + len + nth * PLACEMENT_STRIDE);
        starts.extend((0..4).filter_map(below).filter(|&start| start >= floor + room));
        if is_stack
            && (MIN_STACK_GAP..ROOM_TO_GROW).contains(&line.range.start.saturating_sub(floor + len))
        {
            above_libraries.push(floor);
        }
        floor = floor.max(line.range.end);
    }
    starts.sort_by_key(|start| start.abs_diff(near));
    [starts, above_libraries].concat()
}
