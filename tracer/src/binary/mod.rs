//! Executables and libraries, held open so that they can be read after the process has gone or the
//! file has been replaced.

mod cfi;
mod debug_file;
mod demangle;
mod elf;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use rustc_hash::FxHashMap;

pub use self::{
    cfi::{Cfi, Rule},
    demangle::demangle,
    elf::{Elf, Function, Slot},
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
        let known = || self.shelves().by_key.get(&mapping.file).cloned();
        let stale = known();
        if stale.as_ref().is_some_and(|known| known.elf.is_unchanged()) {
            return Ok(stale);
        }
        // Without the lock, so that a slow disk holds up only the thread that needs this file.
        let Some(elf) = Elf::new(root.open_mapped(mapping)?) else { return Ok(None) };
        let debug = debug_file::find(&elf, &mapping.path, root);
        let shelves = &mut *self.shelves();
        let number = |binary: &Arc<Binary>| binary.number;
        let now = shelves.by_key.get(&mapping.file);
        if now.map(number) != stale.as_ref().map(number) {
            return Ok(now.cloned());
        }
        shelves.opened += 1;
        let (number, path) = (shelves.opened, mapping.path.clone());
        let binary = Arc::new(Binary { number, path, elf, debug, cfi: OnceLock::new() });
        shelves.by_key.insert(mapping.file, binary.clone());
        Ok(Some(binary))
    }

    /// Closes the files that nobody else holds.
    pub fn prune(&self) {
        self.shelves().by_key.retain(|_, binary| Arc::strong_count(binary) > 1);
    }

    pub fn len(&self) -> usize {
        self.shelves().by_key.len()
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
