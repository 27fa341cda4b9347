//! The code that a process has mapped, and the functions to hook in it.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use tracer_common::{
    python::Interpreter,
    shm::{hook::kind, rule},
};
use tracer_format::{
    ids::ProcessId,
    recording::{Limit, PoolProbed, Probed},
};
use tracer_linux::{
    binary::{Binary, Library, MAX_MAPPED, Python, gate::Layout},
    procfs::{self, Mapping, MapsEntry, Root},
};

use super::{
    hooks::{Circumstances, FileHooks, Hook},
    shared::Common,
    tables::Tables,
};
use crate::{
    Settings,
    arch::{Entry, TrampolineSpec},
    backend::Outbox,
    event::CodeAlias,
};

const MAX_UNREADABLE_NAMED: usize = 4;

/// A process's code at one moment. A forked child shares its parent's.
#[derive(Clone)]
pub struct Code {
    pub id: u64,
    pub root: Arc<Root>,
    pub mappings: Vec<Mapping>,
    /// Sorted by address.
    pub modules: Vec<Module>,
    pub files: Vec<LoadedFile>,
    /// These two are taken over from the process's earlier code.
    pub aliases: Vec<CodeAlias>,
    pub tables: Tables,
}

#[derive(Clone)]
pub struct Module {
    pub range: Range<u64>,
    pub key_offset: u64,
}

/// A binary at the addresses where the process has it.
#[derive(Clone)]
pub struct LoadedFile {
    pub binary: Arc<Binary>,
    pub mapping: Mapping,
    pub bias: u64,
    pub hooks: Arc<FileHooks>,
}

/// The result of reading a process's mappings.
pub struct Examined {
    pub code: Code,
    /// The files that are new to the process.
    pub new: Vec<LoadedFile>,
    pub unreadable: Vec<Limit>,
    pub lines: Vec<MapsEntry>,
}

impl LoadedFile {
    pub fn is_same(&self, other: &Self) -> bool {
        (self.binary.number, self.bias) == (other.binary.number, other.bias)
    }

    pub fn spec<'a>(&self, hook: &'a Hook, entry: Entry) -> TrampolineSpec<'a> {
        TrampolineSpec { info: hook.info, site: &hook.site, bias: self.bias, entry }
    }

    /// Records what is traced in this file of `process`, and what is not.
    pub fn announce(&self, process: ProcessId, outbox: &Outbox) {
        let FileHooks { allocators, pools, limits, .. } = &*self.hooks;
        allocators
            .iter()
            .for_each(|&allocator| outbox.note(process, Probed { process, allocator }));
        pools.iter().for_each(|&pool| outbox.note(process, PoolProbed { process, pool }));
        limits.iter().for_each(|limit| outbox.caveat(process, limit.clone()));
    }
}

impl Code {
    /// Whether the gate hears of each new thread. If not, a thread could begin with a copy of its
    /// parent's countdown, as in musl, and so trampolines must not count.
    pub fn announces_threads(&self) -> bool {
        let mut libcs = self.files.iter().filter(|file| file.hooks.is_libc);
        libcs.all(|file| file.hooks.has(kind::THREAD_START))
    }

    pub fn interpreter(&self) -> Option<Interpreter> {
        self.files.iter().find_map(|file| Python::loaded(&file.binary, &file.mapping))
    }

    /// Makes the gate copy any stack that passes through this code, which has no rules.
    pub fn add_ruleless(&mut self, range: Range<u64>) {
        let after = self.modules.partition_point(|module| module.range.end <= range.start);
        if self.modules.get(after).is_none_or(|next| next.range.start >= range.end) {
            self.modules.insert(after, Module { range, key_offset: rule::NO_KEYS });
        }
    }
}

pub struct Planner {
    pub settings: Settings,
    pub layout: Layout,
    pub library: Arc<Library>,
    common: Arc<Common>,
    /// By the binary's number.
    files: FxHashMap<usize, (Weak<Binary>, Arc<FileHooks>)>,
    last_id: u64,
}

impl Planner {
    pub fn new(settings: Settings, library: Arc<Library>, common: Arc<Common>) -> Result<Self> {
        let (layout, files) = (Layout::embedded()?, FxHashMap::default());
        Ok(Self { settings, layout, library, common, files, last_id: 0 })
    }

    /// Reads the mappings through thread `tid`, and plans the hooks of their files.
    pub fn examine(&mut self, tid: u32, known: Option<&Code>) -> Result<Examined> {
        let lines = procfs::lines(tid).context("its mappings cannot be read")?;
        ensure!(!lines.is_empty(), "it has exited");
        let root =
            known.map_or_else(|| Root::of(tid).map(Arc::new), |known| Ok(known.root.clone()))?;
        let (aliases, tables) =
            known.map(|it| (it.aliases.clone(), it.tables.clone())).unwrap_or_default();
        self.last_id += 1;
        let (mappings, modules, files) = Default::default();
        let mut code = Code { id: self.last_id, root, mappings, modules, aliases, files, tables };
        let (mut new, mut unreadable) = (Vec::new(), Vec::new());
        for (line, mapping) in
            lines.iter().filter_map(|line| Some((line, line.code()?))).take(MAX_MAPPED)
        {
            let binary = match self.library.open(&code.root, &mapping) {
                Ok(Some(binary)) => binary,
                Err(error)
                    if error.kind() != std::io::ErrorKind::Unsupported && !line.is_gate() =>
                {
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
            if let Some(file) = self.load(binary, &mapping).filter(|_| line.allows(b'p'))
                && !code.files.iter().any(|other| other.is_same(&file))
            {
                let is_known = |known: &Code| known.files.iter().any(|other| other.is_same(&file));
                new.extend((!known.is_some_and(is_known)).then(|| file.clone()));
                code.files.push(file);
            }
            code.mappings.push(mapping);
        }
        unreadable.truncate(MAX_UNREADABLE_NAMED);
        Ok(Examined { code, new, unreadable, lines })
    }

    /// Returns `None` if the mapping is a part of the file that lacks its first hooked function.
    fn load(&mut self, binary: Arc<Binary>, mapping: &Mapping) -> Option<LoadedFile> {
        let hooks = self.hooks_of(&binary);
        let Some(first) = hooks.hooks.first().map(|hook| hook.info.function) else {
            return Some(LoadedFile { binary, mapping: mapping.clone(), bias: 0, hooks });
        };
        let inside = binary.elf.offset_of(first)?.checked_sub(mapping.offset)?;
        let address =
            mapping.range.start.checked_add(inside).filter(|it| mapping.range.contains(it))?;
        Some(LoadedFile {
            binary,
            mapping: mapping.clone(),
            bias: address.wrapping_sub(first),
            hooks,
        })
    }

    fn hooks_of(&mut self, binary: &Arc<Binary>) -> Arc<FileHooks> {
        if !self.files.contains_key(&binary.number) {
            self.files.retain(|_, (binary, _)| binary.strong_count() > 0);
        }
        let how =
            Circumstances { settings: &self.settings, is_attaching: self.common.is_attaching };
        let plan = || FileHooks::plan(binary, how, &mut self.common.pools());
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
