//! Symbolizes a finished recording, with debug files that were not available during the trace.

use std::{
    cell::OnceCell,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustc_hash::FxHashMap;
use tracer_format::recording::{Frame, Module, Record, Segment};
use tracer_linux::{
    binary::{Binary, Elf},
    procfs::open_regular,
};
use walkdir::WalkDir;

use crate::{
    debuginfod::Servers,
    resolver::{RegisteredBinary, Resolver},
};

/// The limit on entries examined below each folder.
const MAX_FILES: usize = 200_000;

pub struct OfflineSymbolizer<'a> {
    folders: &'a [PathBuf],
    /// The best file in `folders` for each build id. Built on first use.
    index: OnceCell<FxHashMap<Vec<u8>, PathBuf>>,
    servers: Servers<'a>,
    modules: Vec<Module>,
    placements: FxHashMap<Vec<u8>, Vec<Segment>>,
    /// By build id. `None` if no file was found.
    binaries: FxHashMap<Vec<u8>, Option<RegisteredBinary>>,
    resolver: Resolver,
    /// How many frames got names or lines.
    pub named: u64,
}

fn open(path: &Path) -> Option<Elf> {
    Elf::of_any_machine(open_regular(path).ok()?)
}

impl<'a> OfflineSymbolizer<'a> {
    /// Searches `folders`, then the servers in `DEBUGINFOD_URLS`. `on_progress` receives a line of
    /// text as downloads proceed.
    pub fn new(folders: &'a [PathBuf], on_progress: &'a dyn Fn(String)) -> Self {
        let (index, modules, placements, binaries, resolver, named) = Default::default();
        Self {
            folders,
            index,
            servers: Servers::new(on_progress),
            modules,
            placements,
            binaries,
            resolver,
            named,
        }
    }

    /// What went wrong with the servers and the files.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.servers.warnings.iter().chain(&self.resolver.warnings)
    }

    /// Call this with each record in order. It adds symbols to frames that have no line numbers.
    pub fn amend(&mut self, record: &mut Record) {
        match record {
            _ if self.folders.is_empty() && self.servers.is_empty() => {}
            Record::Module(module) => self.modules.push(module.clone()),
            Record::Placement(placement) => {
                drop(self.placements.insert(placement.build_id.clone(), placement.segments.clone()))
            }
            Record::Frame(frame) if frame.symbols.iter().all(|symbol| symbol.line == 0) => {
                self.named += u64::from(self.name(frame).is_some())
            }
            _ => {}
        }
    }

    fn name(&mut self, frame: &mut Frame) -> Option<()> {
        let module = self
            .modules
            .get(frame.module?.0 as usize)
            .filter(|module| !module.build_id.is_empty())?
            .clone();
        if !self.binaries.contains_key(&module.build_id) {
            let entry = self.find(&module).map(|elf| {
                let build_id = elf.supplement_id();
                let found =
                    build_id.and_then(|build_id| self.find(&Module { build_id, ..module.clone() }));
                self.resolver.register(Arc::new(Binary::standalone(
                    module.path.clone().into(),
                    elf,
                    found,
                )))
            });
            self.binaries.insert(module.build_id.clone(), entry);
        }
        let entry = self.binaries.get_mut(&module.build_id)?.as_mut()?;
        let address = match self.placements.get(&module.build_id) {
            Some(segments) => segments.iter().find_map(|segment| segment.address_of(frame.offset)),
            // File offsets match the original binary's only if this file still has its code.
            None => {
                entry.binary.elf.address_of(frame.offset).filter(|_| entry.binary.elf.has_code())
            }
        };
        let symbols = self
            .resolver
            .resolve(entry, &[address?])
            .pop()
            .filter(|symbols| !symbols.is_empty())?;
        let is_better = frame.symbols.is_empty() || symbols.iter().any(|symbol| symbol.line != 0);
        is_better.then(|| frame.symbols = symbols)
    }

    fn find(&mut self, module: &Module) -> Option<Elf> {
        let index = self.index.get_or_init(|| index_folders(self.folders));
        index
            .get(&module.build_id)
            .and_then(|path| open(path))
            .or_else(|| self.servers.fetch(module))
    }
}

/// A file that may supply symbols. The fields are ordered so that a better file compares greater.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    has_dwarf: bool,
    has_symbol_table: bool,
    has_code: bool,
    build_id: Vec<u8>,
    path: PathBuf,
}

/// Finds the best file for each build id.
fn index_folders(folders: &[PathBuf]) -> FxHashMap<Vec<u8>, PathBuf> {
    let entries = folders.iter().flat_map(|top| WalkDir::new(top).into_iter().take(MAX_FILES));
    let candidates = entries.filter_map(|entry| {
        let path = entry.ok()?.into_path();
        let elf = open(&path)?;
        Some(Candidate {
            has_dwarf: elf.has_section(".debug_info"),
            has_symbol_table: elf.has_section(".symtab"),
            has_code: elf.has_code(),
            build_id: elf.build_id,
            path,
        })
    });
    let mut candidates: Vec<_> =
        candidates.filter(|file| file.has_dwarf || file.has_symbol_table).collect();
    // A later entry replaces an earlier one in the map.
    candidates.sort();
    candidates.into_iter().map(|file| (file.build_id, file.path)).collect()
}
