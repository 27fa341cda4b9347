//! Executables and libraries, held open so that they can be read after the process has gone or the
//! file has been replaced.

mod cfi;
mod debug_file;
mod demangle;
mod elf;
pub mod gate;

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
use crate::procfs::{FileKey, Mapping, Root, in_memory};

/// Stands for every copy of the gate that we have mapped into a process.
const OWN_GATE: FileKey = FileKey { major: u32::MAX, minor: 0, inode: 0 };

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
    /// One that is in no [`Library`].
    pub fn apart(path: PathBuf, elf: Elf) -> Self {
        Self { number: 0, path, elf, debug: None, cfi: OnceLock::new() }
    }

    /// As [`Elf::symbols`], with those of the debug file.
    pub fn symbols(&self, mut visit: impl FnMut(&[u8], Option<Function>)) {
        self.debug.iter().chain([&self.elf]).for_each(|elf| elf.symbols(&mut visit));
    }

    pub fn is_gate(&self) -> bool {
        self.elf.has_section(tracer_common::gate::SECTION)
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
        let is_ours = gate::Role::of(&mapping.path).is_some();
        let key = if is_ours { OWN_GATE } else { mapping.file };
        let stale = self.shelves().by_key.get(&key).cloned();
        if stale.as_ref().is_some_and(|known| known.elf.is_unchanged()) {
            return Ok(stale);
        }
        // Without the lock, so that a slow disk holds up only the thread that needs this file.
        let file = if is_ours { in_memory(gate::LIBRARY) } else { root.open_mapped(mapping) };
        let Some(elf) = Elf::new(file?) else { return Ok(None) };
        let debug = debug_file::find(&elf, &mapping.path, root);
        let shelves = &mut *self.shelves();
        let number = |binary: &Arc<Binary>| binary.number;
        let now = shelves.by_key.get(&key);
        if now.map(number) != stale.as_ref().map(number) {
            return Ok(now.cloned());
        }
        shelves.opened += 1;
        let (number, path) = (shelves.opened, mapping.path.clone());
        let binary = Arc::new(Binary { number, path, elf, debug, cfi: OnceLock::new() });
        shelves.by_key.insert(key, binary.clone());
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
