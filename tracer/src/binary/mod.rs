//! Executables and libraries, held open so that they can be read after the process has gone or the
//! file has been replaced.

mod cfi;
mod debug_file;
mod elf;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use rustc_hash::FxHashMap;

pub use self::{
    cfi::{Cfi, Rule},
    elf::{Elf, Function},
};
use crate::procfs::{FileKey, Mapping, Root};

pub struct Binary {
    /// Unique among the binaries of one [`Library`].
    pub number: usize,
    /// As the target sees it.
    pub path: PathBuf,
    pub elf: Elf,
    /// The symbols that were stripped from it.
    pub debug: Option<Elf>,
    cfi: OnceLock<Cfi>,
}

impl Binary {
    /// As [`Elf::symbols`], with those of the debug file.
    pub fn symbols(&self, mut visit: impl FnMut(&[u8], Option<Function>)) {
        self.debug.iter().chain([&self.elf]).for_each(|elf| elf.symbols(&mut visit));
    }

    pub fn cfi(&self) -> &Cfi {
        self.cfi.get_or_init(|| Cfi::read(&self.elf, self.debug.as_ref()))
    }
}

/// The binaries of all targets, each opened once.
#[derive(Default)]
pub struct Library(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    by_key: FxHashMap<FileKey, Arc<Binary>>,
    opened: usize,
}

impl Library {
    /// Gives `None` for a file that is no ELF of our architecture, such as a JIT compiler's memory.
    pub fn open(&self, root: &Root, mapping: &Mapping) -> io::Result<Option<Arc<Binary>>> {
        let mut shelves = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = shelves.by_key.get(&mapping.file)
            && known.elf.is_unchanged()
        {
            return Ok(Some(known.clone()));
        }
        shelves.opened += 1;
        let binary = Elf::new(root.open_mapped(mapping)?).map(|elf| {
            let debug = debug_file::find(&elf, &mapping.path, root);
            Arc::new(Binary {
                number: shelves.opened,
                path: mapping.path.clone(),
                elf,
                debug,
                cfi: OnceLock::new(),
            })
        });
        shelves.by_key.extend(binary.clone().map(|binary| (mapping.file, binary)));
        Ok(binary)
    }
}
