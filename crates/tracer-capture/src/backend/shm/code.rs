//! The code that a process has mapped, and the patches that lead its hooked functions to the gate.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use tracer_common::shm::{
    PATCH_WORDS,
    hook::{Patch, TRAMPOLINE_BYTES, TRAMPOLINES, action, kind},
    rule,
};
use tracer_format::recording::Limit;
use tracer_linux::{
    binary::{
        Binary, Library, MAX_MAPPED,
        gate::{Role, ShmLayout},
    },
    procfs::{self, Mapping, MapsEntry, Root},
};

use super::{
    hooks::{FileHooks, Hook},
    shared::Common,
};
use crate::{
    Settings,
    arch::{HookCode, HookSpec},
    event::CodeAlias,
    inject::free_address_near,
};

const TABLE_BYTES: u64 = (TRAMPOLINES * TRAMPOLINE_BYTES) as u64;
const MAX_TABLES: usize = 64;
/// How many slots of a table are tried for one function. The second differs in two bytes of the jump.
const SLOTS_TRIED: usize = 3;
const MAX_UNREADABLE_NAMED: usize = 4;

/// A process's code at one moment. A forked child shares its parent's.
pub struct Code {
    pub id: u64,
    pub root: Arc<Root>,
    pub mappings: Vec<Mapping>,
    /// Sorted by address.
    pub modules: Vec<Module>,
    pub aliases: Vec<CodeAlias>,
    pub files: Vec<LoadedFile>,
    tables: Vec<Table>,
}

pub struct Module {
    pub range: Range<u64>,
    pub key_offset: u64,
}

/// A binary at the addresses where the process has it.
#[derive(Clone)]
pub struct LoadedFile {
    binary: Arc<Binary>,
    bias: u64,
    pub hooks: Arc<FileHooks>,
}

/// Room for trampolines.
#[derive(Clone)]
struct Table {
    address: u64,
    used: usize,
}

/// The result of reading a process's mappings.
pub struct Examined {
    pub code: Code,
    /// The files that are new to the process.
    pub new: Vec<Arc<FileHooks>>,
    pub unreadable: Vec<Limit>,
    pub patches: Vec<u64>,
}

pub struct Planner {
    pub settings: Settings,
    pub layout: ShmLayout,
    pub library: Arc<Library>,
    common: Arc<Common>,
    /// By the binary's number.
    files: FxHashMap<usize, (Weak<Binary>, Arc<FileHooks>)>,
    last_id: u64,
}

impl Planner {
    pub fn new(
        settings: Settings,
        layout: ShmLayout,
        library: Arc<Library>,
        common: Arc<Common>,
    ) -> Self {
        Self { settings, layout, library, common, files: FxHashMap::default(), last_id: 0 }
    }

    /// Reads the mappings through thread `tid`, and plans the patches of the files that `known` lacks.
    pub fn examine(&mut self, tid: u32, known: Option<&Code>) -> Result<Examined> {
        let lines = procfs::lines(tid).context("its mappings cannot be read")?;
        let root =
            known.map_or_else(|| Root::of(tid).map(Arc::new), |known| Ok(known.root.clone()))?;
        let gate = lines
            .iter()
            .find(|it| Role::of(&it.path) == Some(Role::SharedMemory) && it.allows(b'x'));
        let gate = gate.context("it has exited")?.range.start;
        let own_table = || vec![Table { address: gate + self.layout.trampolines, used: 0 }];
        let (aliases, tables) = known.map_or_else(
            || (Vec::new(), own_table()),
            |it| (it.aliases.clone(), it.tables.clone()),
        );
        self.last_id += 1;
        let (mappings, modules, files) = Default::default();
        let mut code = Code { id: self.last_id, root, mappings, modules, aliases, files, tables };
        let (mut new, mut unreadable) = (Vec::new(), Vec::new());
        let mut patcher = Patcher {
            lines: &lines,
            gate_entry: gate + self.layout.hook_entry,
            steps: Default::default(),
        };
        for (line, mapping) in
            lines.iter().filter_map(|line| Some((line, line.code()?))).take(MAX_MAPPED)
        {
            let binary = match self.library.open(&code.root, &mapping) {
                Ok(Some(binary)) => binary,
                Err(error) if error.kind() != std::io::ErrorKind::Unsupported => {
                    let is_new = known.is_none_or(|known| !known.mappings.contains(&mapping));
                    unreadable.extend(is_new.then(|| {
                        Limit::NotProbed(format!(
                            "{} cannot be read ({error}), so any allocator in it is missed",
                            mapping.path.display()
                        ))
                    }));
                    code.mappings.push(mapping);
                    continue;
                }
                _ => continue,
            };
            code.modules.push(Module::of(&mapping, &binary));
            if let Some(file) = self.load(binary, &mapping).filter(|_| line.allows(b'p')) {
                let is_this = |other: &LoadedFile| {
                    other.binary.number == file.binary.number && other.bias == file.bias
                };
                if !code.files.iter().any(is_this) {
                    if known.is_none_or(|known| !known.files.iter().any(is_this)) {
                        file.hooks
                            .hooks
                            .iter()
                            .try_for_each(|hook| patcher.add(&mut code, hook, file.bias))?;
                        new.push(file.hooks.clone());
                    }
                    code.files.push(file);
                }
            }
            code.mappings.push(mapping);
        }
        // The gate copies a stack that passes through an extra table, since that has no rules.
        let extra = code.tables[1..].iter().map(|table| table.address..table.address + TABLE_BYTES);
        code.modules.extend(extra.map(|range| Module { range, key_offset: rule::NO_KEYS }));
        code.modules.sort_by_key(|module| module.range.start);
        unreadable.truncate(MAX_UNREADABLE_NAMED);
        let patches = patcher.steps.concat();
        ensure!(patches.len() < PATCH_WORDS, "it has too many functions to redirect");
        Ok(Examined { code, new, unreadable, patches })
    }

    /// Returns `None` if the mapping is a part of the file that lacks its first hooked function.
    fn load(&mut self, binary: Arc<Binary>, mapping: &Mapping) -> Option<LoadedFile> {
        let hooks = self.hooks_of(&binary);
        let Some(first) = hooks.hooks.first().map(|hook| hook.info.function) else {
            return Some(LoadedFile { binary, bias: 0, hooks });
        };
        let inside = binary.elf.offset_of(first)?.checked_sub(mapping.offset)?;
        let address =
            mapping.range.start.checked_add(inside).filter(|it| mapping.range.contains(it))?;
        Some(LoadedFile { binary, bias: address.wrapping_sub(first), hooks })
    }

    fn hooks_of(&mut self, binary: &Arc<Binary>) -> Arc<FileHooks> {
        if !self.files.contains_key(&binary.number) {
            self.files.retain(|_, (binary, _)| binary.strong_count() > 0);
        }
        let plan = || FileHooks::plan(binary, &self.settings, &mut self.common.pools());
        self.files
            .entry(binary.number)
            .or_insert_with(|| (Arc::downgrade(binary), Arc::new(plan())))
            .1
            .clone()
    }
}

impl Module {
    fn of(mapping: &Mapping, binary: &Binary) -> Self {
        let Mapping { range, offset, .. } = mapping;
        let fits =
            rule::key(binary.number, offset.saturating_add(range.end - range.start)).is_some();
        let key = rule::key(binary.number, *offset).filter(|_| fits);
        Self {
            range: range.clone(),
            key_offset: key.map_or(rule::NO_KEYS, |key| key.wrapping_sub(range.start)),
        }
    }
}

/// Collects [`Patch`]es.
struct Patcher<'a> {
    lines: &'a [MapsEntry],
    gate_entry: u64,
    /// The checks, the trampolines and the jumps, which are applied in this order.
    steps: [Vec<u64>; 3],
}

fn push(list: &mut Vec<u64>, action: u32, address: u64, bytes: &[u8]) {
    list.extend(bytemuck::cast::<_, [u64; 2]>(Patch { action, len: bytes.len() as u32, address }));
    let start = list.len();
    list.resize(start + bytes.len().div_ceil(8), 0);
    bytemuck::cast_slice_mut(&mut list[start..])[..bytes.len()].copy_from_slice(bytes);
}

impl Patcher<'_> {
    fn add(&mut self, code: &mut Code, Hook { info, site }: &Hook, bias: u64) -> Result<()> {
        let spec = HookSpec { info: *info, site, bias, gate_entry: self.gate_entry };
        let place_in = |table: &mut Table| {
            let (slot, address, hook) =
                (table.used..TRAMPOLINES).take(SLOTS_TRIED).find_map(|slot| {
                    let address = table.address + (slot * TRAMPOLINE_BYTES) as u64;
                    Some((slot, address, HookCode::assemble(&spec, address)?))
                })?;
            table.used = slot + 1;
            Some((address, hook))
        };
        let at = site.at.wrapping_add(bias);
        let [checks, trampolines, jumps] = &mut self.steps;
        let (address, hook) = match code.tables.iter_mut().find_map(place_in) {
            Some(placed) => placed,
            None => {
                let is_free = |&start: &u64| {
                    code.tables.iter().all(|it| it.address.abs_diff(start) >= TABLE_BYTES)
                };
                let free = free_address_near(self.lines, at, TABLE_BYTES).filter(is_free);
                let mut tables = free.map(|address| Table { address, used: 0 });
                let found = tables.find_map(|mut table| Some((place_in(&mut table)?, table)));
                let found = found.filter(|_| code.tables.len() < MAX_TABLES);
                let (placed, table) =
                    found.context("there is no room for a trampoline near an allocator")?;
                push(checks, action::MAP, table.address, &[]);
                code.tables.push(table);
                placed
            }
        };
        push(trampolines, action::WRITE, address, &hook.trampoline);
        // Another tool's breakpoint on a first instruction that stays in place does no harm.
        let displaced = &site.bytes[(site.at - info.function) as usize..];
        match info.kind {
            // A debugger may have its breakpoint here. New libraries then go unnoticed.
            kind::LOADER => push(jumps, action::IF_UNCHANGED, at, displaced),
            _ => push(checks, action::EXPECT, at, displaced),
        }
        push(jumps, action::WRITE, at, &hook.jump);
        code.aliases.extend(hook.aliases);
        Ok(())
    }
}
