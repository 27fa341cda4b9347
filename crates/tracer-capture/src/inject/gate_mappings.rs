//! Finds the copies of the gate's library in a process, chooses addresses for new copies, and
//! allocates trampolines in them.
//!
//! Each copy has a table of trampolines. One copy is the gate itself. Extra copies are mapped only
//! for their tables, when the gate's own table is full or out of a jump's reach from an allocator.

use std::{ops::Range, path::Path, sync::OnceLock};

use anyhow::{Context, Result, ensure};
use tracer_common::gate::{self, TRAMPOLINE_BYTES, TRAMPOLINES};
use tracer_linux::{
    arch::PAGE_SIZE,
    binary::{
        Elf,
        gate::{LIBRARY, Layout, Role},
    },
    procfs::{self, Mapping, MapsEntry, Memory},
};

use super::{remote_syscall::NewMapping, view::ProcessView};
use crate::arch::{self, MAX_USER_ADDRESS, PLACEMENT_STRIDE, Trampoline, TrampolineSpec};

/// The kernel usually refuses mappings at lower addresses.
const MIN_ADDRESS: u64 = 1 << 20;
/// The space left free on both sides of a mapping between the heap and the stack. It is more than
/// either will ever need. A static program may have no other gap in its address space.
const ROOM_TO_GROW: u64 = 1 << 44;
/// The limit on copies of the library in one process.
const MAX_COPIES: usize = 32;

/// The layout of the library that is embedded in this build.
pub fn embedded_layout() -> Result<&'static Layout> {
    static LAYOUT: OnceLock<Layout> = OnceLock::new();
    if let Some(layout) = LAYOUT.get() {
        return Ok(layout);
    }
    let layout = Elf::new(procfs::in_memory(LIBRARY)?).as_ref().and_then(Layout::of);
    let layout = layout.context("the embedded gate is damaged")?;
    Ok(LAYOUT.get_or_init(|| layout))
}

/// The trampolines of one copy of the library. An unused trampoline is all zeros.
struct TrampolineTable {
    address: u64,
    bytes: Vec<u8>,
}

/// The room for one trampoline in a table.
struct TableSlot<'a> {
    /// An index into [`GateMappings::tables`].
    table: usize,
    address: u64,
    bytes: &'a [u8],
}

/// A gate that the process already has.
struct ExistingGate {
    mapping: Mapping,
    layout: Layout,
}

/// The copies of the library in one process, both existing and planned.
pub struct GateMappings {
    /// The process's `/proc/PID/maps`.
    lines: Vec<MapsEntry>,
    tables: Vec<TrampolineTable>,
    /// The address of the gate's library, to which the offsets in `layout` are relative.
    pub base: u64,
    pub layout: Layout,
    /// The gate's code mapping, or `None` if the gate is not mapped yet.
    pub mapping: Option<Mapping>,
    /// The copies that still have to be mapped.
    pub missing: Vec<NewMapping>,
    /// The trampolines that still have to be written.
    pub unwritten: Vec<Trampoline>,
}

impl GateMappings {
    /// Reads the process's mappings. If it has no gate, plans one close to the address `near`.
    pub fn of(view: &ProcessView, memory: &Memory, near: u64) -> Result<Self> {
        let (embedded, lines) = (embedded_layout()?, procfs::lines(view.task)?);
        ensure!(!lines.is_empty(), "the process has exited");
        let read = |address| {
            Some(TrampolineTable {
                address,
                bytes: memory.read(address, TRAMPOLINES * TRAMPOLINE_BYTES).ok()?,
            })
        };
        let mut found = find_gate(view, &lines, memory, embedded);
        let table = found
            .as_ref()
            .and_then(|gate| read(gate.mapping.range.start + gate.layout.trampolines));
        found = found.filter(|_| table.is_some());
        let extra = lines.iter().filter(|it| Role::of(&it.path) == Some(Role::ExtraTrampolines));
        let extra =
            extra.take(MAX_COPIES).filter_map(|it| read(it.range.start + embedded.trampolines));
        let tables = table.into_iter().chain(extra).collect();
        let (mapping, layout) =
            found.map_or((None, embedded.clone()), |gate| (Some(gate.mapping), gate.layout));
        let base = mapping.as_ref().map_or(0, |it| it.range.start);
        let (missing, unwritten) = Default::default();
        let mut mappings = Self { lines, tables, base, layout, mapping, missing, unwritten };
        if mappings.mapping.is_none() {
            let nearest = mappings.free_ranges(Role::Gate, near)?.into_iter().next();
            let new_mapping = nearest.context("the process has no room for the gate")?;
            mappings.base = new_mapping.code.start;
            mappings.add(new_mapping)?;
        }
        Ok(mappings)
    }

    /// Returns an identical trampoline that the process already has, or else allocates a new one.
    pub fn trampoline(&mut self, spec: &TrampolineSpec) -> Result<Trampoline> {
        let existing = self
            .slots()
            .filter(|slot| arch::is_trampoline_of(slot.bytes, spec.function))
            .find_map(|slot| {
                Trampoline::assemble(spec, slot.address).filter(|new| new.bytes == slot.bytes)
            });
        if let Some(trampoline) = existing {
            return Ok(trampoline);
        }
        let in_free_slot = self
            .slots()
            .filter(|slot| slot.bytes.iter().all(|&byte| byte == 0))
            .find_map(|slot| Some((slot.table, Trampoline::assemble(spec, slot.address)?)));
        let (index, trampoline) = match in_free_slot {
            Some(found) => found,
            None => (self.tables.len(), self.add_extra_table(spec)?),
        };
        let table = &mut self.tables[index];
        let offset = (trampoline.address - table.address) as usize;
        table.bytes[offset..][..TRAMPOLINE_BYTES].copy_from_slice(&trampoline.bytes);
        self.unwritten.push(trampoline.clone());
        Ok(trampoline)
    }

    /// Plans an extra copy of the library within reach of the function, and assembles the
    /// trampoline in its table.
    fn add_extra_table(&mut self, spec: &TrampolineSpec) -> Result<Trampoline> {
        ensure!(self.tables.len() < MAX_COPIES, "the gate has no room for more trampolines");
        let table_offset = embedded_layout()?.trampolines;
        let usable = self.free_ranges(Role::ExtraTrampolines, spec.function)?.into_iter().find_map(
            |new_mapping| {
                let mut addresses =
                    (new_mapping.code.start + table_offset..).step_by(TRAMPOLINE_BYTES).take(2);
                Some((addresses.find_map(|it| Trampoline::assemble(spec, it))?, new_mapping))
            },
        );
        let (trampoline, new_mapping) =
            usable.context("there is no room for a trampoline within reach of the function")?;
        self.add(new_mapping).map(|()| trampoline)
    }

    fn slots(&self) -> impl Iterator<Item = TableSlot<'_>> {
        self.tables.iter().enumerate().flat_map(|(index, table)| {
            let addresses = (table.address..).step_by(TRAMPOLINE_BYTES);
            addresses
                .zip(table.bytes.chunks(TRAMPOLINE_BYTES))
                .map(move |(address, bytes)| TableSlot { table: index, address, bytes })
        })
    }

    fn add(&mut self, new_mapping: NewMapping) -> Result<()> {
        let address = new_mapping.code.start + embedded_layout()?.trampolines;
        self.tables
            .push(TrampolineTable { address, bytes: vec![0; TRAMPOLINES * TRAMPOLINE_BYTES] });
        self.missing.push(new_mapping);
        Ok(())
    }

    /// The free address ranges for a new copy, nearest to `near` first.
    fn free_ranges(&self, role: Role, near: u64) -> Result<Vec<NewMapping>> {
        let layout = embedded_layout()?;
        let code = layout.code_end.next_multiple_of(PAGE_SIZE);
        let len = match role {
            Role::Gate => layout.memory + size_of::<gate::Memory>() as u64,
            _ => code + PAGE_SIZE,
        };
        let planned = self.missing.iter().map(|it| it.code.start..it.data.end);
        let starts = free_addresses(&self.lines, planned, near, len);
        let new_mapping =
            |start| NewMapping { role, code: start..start + code, data: start + code..start + len };
        Ok(starts.into_iter().map(new_mapping).collect())
    }
}

/// Addresses at which `len` bytes are free, nearest to `near` first. Each lies at the top of a gap, so
/// that a heap below it can still grow, and far from the stack.
pub fn free_address_near(
    lines: &[MapsEntry],
    near: u64,
    len: u64,
) -> impl Iterator<Item = u64> + use<> {
    free_addresses(lines, std::iter::empty(), near, len).into_iter()
}

fn free_addresses(
    lines: &[MapsEntry],
    planned: impl Iterator<Item = Range<u64>>,
    near: u64,
    len: u64,
) -> Vec<u64> {
    let lines = lines.iter().map(|it| (it.range.clone(), it.path == Path::new("[stack]")));
    let taken = lines.chain(planned.map(|range| (range, false)));
    let mut taken: Vec<_> = taken.filter(|(range, _)| range.start < MAX_USER_ADDRESS).collect();
    taken.sort_by_key(|(range, _)| range.start);
    let (mut floor, mut starts) = (MIN_ADDRESS, Vec::new());
    for (range, is_stack) in taken {
        let room = if is_stack { ROOM_TO_GROW } else { 0 };
        let below =
            (0..4).filter_map(|nth| range.start.checked_sub(room + len + nth * PLACEMENT_STRIDE));
        starts.extend(below.filter(|&start| start >= floor + room));
        floor = floor.max(range.end);
    }
    starts.sort_by_key(|start| start.abs_diff(near));
    starts
}

/// Finds a usable gate. A gate that a tracer mapped is preferred to a preloaded one, because
/// existing jumps may lead to it.
fn find_gate(
    view: &ProcessView,
    lines: &[MapsEntry],
    memory: &Memory,
    embedded: &Layout,
) -> Option<ExistingGate> {
    // A tracer that died may have left the library's file unfilled.
    let is_intact = |base: u64| {
        let table =
            embedded.trampolines..embedded.trampolines + (TRAMPOLINES * TRAMPOLINE_BYTES) as u64;
        let is_same = |((at, now), &was): ((u64, u8), _)| {
            now == was || at == embedded.site || table.contains(&at)
        };
        let code = memory.read(base, embedded.code_end as usize);
        code.is_ok_and(|code| (0..).zip(code).zip(LIBRARY).all(is_same))
    };
    let injected = lines.iter().filter(|it| Role::of(&it.path) == Some(Role::Gate));
    let injected = injected.take(MAX_COPIES).filter(|it| is_intact(it.range.start));
    let injected = injected
        .filter_map(|it| Some(ExistingGate { mapping: it.code()?, layout: embedded.clone() }));
    let preloaded = view
        .code
        .iter()
        .filter(|(mapping, _)| mapping.offset == 0 && Role::of(&mapping.path).is_none());
    let preloaded = preloaded.filter_map(|(mapping, binary)| {
        Some(ExistingGate { mapping: mapping.clone(), layout: Layout::of(&binary.elf)? })
    });
    injected.chain(preloaded).find(|ExistingGate { mapping, layout }| {
        let is_writable = |at| lines.iter().any(|it| it.range.contains(&at) && it.allows(b'w'));
        let start = mapping.range.start + layout.memory;
        is_writable(start) && is_writable(start + size_of::<gate::Memory>() as u64 - 1)
    })
}
