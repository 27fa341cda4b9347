//! The copies of the gate's library in one process: those that are there, and where more can go.

use std::{path::Path, sync::OnceLock};

use anyhow::{Context, Result, ensure};
use tracer_common::gate::{self, CELL_BYTES, CELLS};
use tracer_linux::{
    binary::{
        Elf,
        gate::{LIBRARY, Layout, Role},
    },
    procfs::{self, Line, Mapping, Memory, PAGE},
};

use super::{
    View,
    cell::{self, Recipe, Trampoline},
    loan::Extent,
};

/// No mapping is allowed below this, as a rule.
const LOWEST: u64 = 1 << 20;
/// The addresses that a process gets without asking for more.
const HIGHEST: u64 = 1 << 47;
/// More than a stack or a heap will ever take. A static program may have no other gap than theirs.
const ROOM_TO_GROW: u64 = 1 << 44;
/// A step that changes each of the upper bytes of a jump.
const STRIDE: u64 = 0x0602_0000;
const MAX_HOMES: usize = 32;

pub fn own_layout() -> Result<&'static Layout> {
    static LAYOUT: OnceLock<Layout> = OnceLock::new();
    if let Some(layout) = LAYOUT.get() {
        return Ok(layout);
    }
    let layout = Elf::new(procfs::in_memory(LIBRARY)?).as_ref().and_then(Layout::of);
    let layout = layout.context("the embedded gate is damaged")?;
    Ok(LAYOUT.get_or_init(|| layout))
}

struct Home {
    /// The address of its cells, and what they hold.
    address: u64,
    cells: Vec<u8>,
}

pub struct Homes {
    lines: Vec<Line>,
    homes: Vec<Home>,
    /// Where the gate's library begins, and where things are from there.
    pub base: u64,
    pub layout: Layout,
    /// `None` if it has yet to be mapped.
    pub mapping: Option<Mapping>,
    /// What has yet to be mapped.
    pub missing: Vec<Extent>,
    /// The cells that have yet to be written.
    pub unwritten: Vec<(u64, Vec<u8>)>,
}

impl Homes {
    /// If the process has no gate, one is planned `near` an address.
    pub fn of(view: &View, memory: &Memory, near: u64) -> Result<Self> {
        let (own, lines) = (own_layout()?, procfs::lines(view.task)?);
        ensure!(!lines.is_empty(), "it has exited");
        let read =
            |address| Some(Home { address, cells: memory.read(address, CELLS * CELL_BYTES).ok()? });
        let mut found = find_gate(view, &lines, memory, own);
        let home = found.as_ref().and_then(|(it, layout)| read(it.range.start + layout.cells));
        found = found.filter(|_| home.is_some());
        let annexes = lines.iter().filter(|it| Role::of(&it.path) == Some(Role::Annex));
        let annexes = annexes.take(MAX_HOMES).filter_map(|it| read(it.range.start + own.cells));
        let homes = home.into_iter().chain(annexes).collect();
        let (mapping, layout) = found.map_or((None, own.clone()), |it| (Some(it.0), it.1));
        let base = mapping.as_ref().map_or(0, |it| it.range.start);
        let (missing, unwritten) = Default::default();
        let mut homes = Self { lines, homes, base, layout, mapping, missing, unwritten };
        if homes.mapping.is_none() {
            let place = homes.places(Role::Gate, near)?.into_iter().next();
            let extent = place.context("it has no room for the gate")?;
            homes.base = extent.code.start;
            homes.add(extent)?;
        }
        Ok(homes)
    }

    /// A cell that is there already, or else a free one.
    pub fn cell(&mut self, recipe: &Recipe) -> Result<Trampoline> {
        let cells = || {
            self.homes.iter().enumerate().flat_map(|(number, home)| {
                let addresses = (home.address..).step_by(CELL_BYTES);
                addresses.zip(home.cells.chunks(CELL_BYTES)).map(move |it| (number, it.0, it.1))
            })
        };
        let mut known = cells().filter(|it| cell::serves(it.2, recipe.function));
        let same = known.find_map(|(_, address, bytes)| {
            Trampoline::assemble(recipe, address).filter(|cell| cell.bytes == bytes)
        });
        if let Some(cell) = same {
            return Ok(cell);
        }
        let mut free = cells().filter(|it| it.2.iter().all(|&byte| byte == 0));
        let fitting = free.find_map(|it| Some((it.0, Trampoline::assemble(recipe, it.1)?)));
        drop((known, free));
        let (number, cell) = match fitting {
            Some(fitting) => fitting,
            None => (self.homes.len(), self.annex(recipe)?),
        };
        let home = &mut self.homes[number];
        home.cells[(cell.address - home.address) as usize..][..CELL_BYTES]
            .copy_from_slice(&cell.bytes);
        self.unwritten.push((cell.address, cell.bytes.clone()));
        Ok(cell)
    }

    fn annex(&mut self, recipe: &Recipe) -> Result<Trampoline> {
        ensure!(self.homes.len() < MAX_HOMES, "the gate has no more cells");
        let cells = own_layout()?.cells;
        let fitting = self.places(Role::Annex, recipe.function)?.into_iter().find_map(|extent| {
            let mut addresses = (extent.code.start + cells..).step_by(CELL_BYTES).take(2);
            Some((addresses.find_map(|it| Trampoline::assemble(recipe, it))?, extent))
        });
        let (cell, extent) = fitting.context("there is no room within reach of its code")?;
        self.add(extent).map(|()| cell)
    }

    fn add(&mut self, extent: Extent) -> Result<()> {
        let address = extent.code.start + own_layout()?.cells;
        self.homes.push(Home { address, cells: vec![0; CELLS * CELL_BYTES] });
        self.missing.push(extent);
        Ok(())
    }

    /// The nearest first. They lie at the top of a gap, so that the heap below can still grow, and
    /// far from the stack.
    fn places(&self, role: Role, near: u64) -> Result<Vec<Extent>> {
        let layout = own_layout()?;
        let code = layout.code_end.next_multiple_of(PAGE);
        let len = match role {
            Role::Gate => layout.memory + size_of::<gate::Memory>() as u64,
            Role::Annex => code + PAGE,
        };
        let lines = self.lines.iter().map(|it| (it.range.clone(), it.path == Path::new("[stack]")));
        let planned = self.missing.iter().map(|it| (it.code.start..it.data.end, false));
        let mut taken: Vec<_> = lines.chain(planned).filter(|it| it.0.start < HIGHEST).collect();
        taken.sort_by_key(|it| it.0.start);
        let (mut floor, mut starts) = (LOWEST, Vec::new());
        for (range, is_stack) in taken {
            let room = if is_stack { ROOM_TO_GROW } else { 0 };
            let below = (0..4).filter_map(|nth| range.start.checked_sub(room + len + nth * STRIDE));
            starts.extend(below.filter(|&start| start >= floor + room));
            floor = floor.max(range.end);
        }
        starts.sort_by_key(|start| start.abs_diff(near));
        let extent =
            |start| Extent { role, code: start..start + code, data: start + code..start + len };
        Ok(starts.into_iter().map(extent).collect())
    }
}

/// One that we have mapped goes before one that was preloaded, since jumps may lead to it.
fn find_gate(
    view: &View,
    lines: &[Line],
    memory: &Memory,
    own: &Layout,
) -> Option<(Mapping, Layout)> {
    // A tracer that died may have left it empty.
    let is_whole = |base: u64| {
        let cells = own.cells..own.cells + (CELLS * CELL_BYTES) as u64;
        let is_same =
            |((at, now), &was): ((u64, u8), _)| now == was || at == own.site || cells.contains(&at);
        let code = memory.read(base, own.code_end as usize);
        code.is_ok_and(|code| (0..).zip(code).zip(LIBRARY).all(is_same))
    };
    let ours = lines.iter().filter(|it| Role::of(&it.path) == Some(Role::Gate));
    let ours = ours.take(MAX_HOMES).filter(|it| is_whole(it.range.start));
    let ours = ours.filter_map(|it| Some((it.code()?, own.clone())));
    let loaded = view.code.iter().filter(|it| it.0.offset == 0);
    let loaded = loaded.filter(|it| Role::of(&it.0.path).is_none());
    let loaded = loaded.filter_map(|it| Some((it.0.clone(), Layout::of(&it.1.elf)?)));
    ours.chain(loaded).find(|(mapping, layout)| {
        let is_writable = |at| lines.iter().any(|it| it.range.contains(&at) && it.allows(b'w'));
        let start = mapping.range.start + layout.memory;
        is_writable(start) && is_writable(start + size_of::<gate::Memory>() as u64 - 1)
    })
}
