//! Names the frames of a recording from debug files that its tracer did not have.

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

use super::{
    debuginfod::Servers,
    files::{Files, Known},
};

/// How many files of a folder are looked at.
const MAX_FILES: usize = 200_000;

pub struct Later<'a> {
    folders: &'a [PathBuf],
    /// The best file in them for each build id.
    index: OnceCell<FxHashMap<Vec<u8>, PathBuf>>,
    servers: Servers<'a>,
    modules: Vec<Module>,
    placements: FxHashMap<Vec<u8>, Vec<Segment>>,
    /// By build id.
    known: FxHashMap<Vec<u8>, Option<Known>>,
    files: Files,
    /// How many frames got names or lines.
    pub named: u64,
}

fn open(path: &Path) -> Option<Elf> {
    Elf::new(open_regular(path).ok()?)
}

impl<'a> Later<'a> {
    /// `tell` hears what is being fetched. The servers are those that `DEBUGINFOD_URLS` names.
    pub fn new(folders: &'a [PathBuf], tell: &'a dyn Fn(String)) -> Self {
        let (index, modules, placements, known, files, named) = Default::default();
        Self {
            folders,
            index,
            servers: Servers::new(tell),
            modules,
            placements,
            known,
            files,
            named,
        }
    }

    /// What went wrong with the servers and the files.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.servers.warnings.iter().chain(&self.files.warnings)
    }

    pub fn amend(&mut self, record: &mut Record) {
        match record {
            _ if self.folders.is_empty() && self.servers.is_empty() => {}
            Record::Module(module) => self.modules.push(module.clone()),
            Record::Placement(it) => {
                drop(self.placements.insert(it.build_id.clone(), it.segments.clone()))
            }
            Record::Frame(frame) if frame.symbols.iter().all(|it| it.line == 0) => {
                self.named += u64::from(self.name(frame).is_some())
            }
            _ => {}
        }
    }

    fn name(&mut self, frame: &mut Frame) -> Option<()> {
        let module = self
            .modules
            .get(frame.module?.0 as usize)
            .filter(|it| !it.build_id.is_empty())?
            .clone();
        if !self.known.contains_key(&module.build_id) {
            let known = self.find(&module).map(|elf| {
                let build_id = elf.supplement_id();
                let found =
                    build_id.and_then(|build_id| self.find(&Module { build_id, ..module.clone() }));
                self.files.know(Arc::new(Binary::apart(module.path.clone().into(), elf, found)))
            });
            self.known.insert(module.build_id.clone(), known);
        }
        let known = self.known.get_mut(&module.build_id)?.as_mut()?;
        let address = match self.placements.get(&module.build_id) {
            Some(segments) => segments.iter().find_map(|it| it.address_of(frame.offset)),
            // Only a file that still has its code has it at the same offsets.
            None => {
                known.binary.elf.address_of(frame.offset).filter(|_| known.binary.elf.has_code())
            }
        };
        let symbols = self.files.resolve(known, &[address?]).pop().filter(|it| !it.is_empty())?;
        let is_better = frame.symbols.is_empty() || symbols.iter().any(|it| it.line != 0);
        is_better.then(|| frame.symbols = symbols)
    }

    fn find(&mut self, module: &Module) -> Option<Elf> {
        let index = self.index.get_or_init(|| {
            let walks =
                self.folders.iter().flat_map(|it| WalkDir::new(it).into_iter().take(MAX_FILES));
            let files = walks.filter_map(|entry| {
                let path = entry.ok()?.into_path();
                let elf = open(&path)?;
                Some((
                    [".debug_info", ".symtab"].map(|it| elf.has_section(it)),
                    elf.has_code(),
                    elf.build_id,
                    path,
                ))
            });
            let mut files: Vec<_> = files.collect();
            files.sort();
            files.into_iter().filter(|it| it.0.contains(&true)).map(|it| (it.2, it.3)).collect()
        });
        index
            .get(&module.build_id)
            .and_then(|path| open(path))
            .or_else(|| self.servers.fetch(module))
    }
}
