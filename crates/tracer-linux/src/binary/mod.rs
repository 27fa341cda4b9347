//! Executables and libraries, held open so that they can be read after the process has gone or the
//! file has been replaced.

mod cfi;
mod debug_file;
mod demangle;
mod elf;
pub mod gate;
mod headers;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError},
};

use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;
use tracer_format::ids::ProcessId;

pub use self::{
    cfi::{Cfi, Rule},
    demangle::demangle,
    elf::{Elf, Function, Slot},
};
use crate::procfs::{FileKey, Mapping, Realm, Root, in_memory};

/// Stands for every copy of the gate that we have mapped into a process.
const OWN_GATE: FileKey = FileKey { major: u32::MAX, minor: 0, inode: 0 };
/// How many files are held open, and how many pieces of them one process may have mapped as code.
const MAX_BINARIES: usize = 16_384;
pub const MAX_MAPPED: usize = 4096;

/// Where a stack frame's code is. The unwinder finds it, and the symbolizer names it.
pub enum CodeLocation {
    /// A file and the offset in it.
    InFile(Arc<Binary>, u64),
    /// An address in code that no file holds, such as a JIT compiler's.
    Generated(ProcessId, u64),
    Kernel(u64),
}

pub struct Binary {
    /// Unique among the binaries of one [`Library`].
    pub number: usize,
    /// As the target sees it.
    pub path: PathBuf,
    pub elf: Elf,
    /// The symbols that were stripped from it.
    pub debug: Option<Elf>,
    /// What its debug data shares with other files.
    pub supplement: Option<Elf>,
    cfi: OnceLock<Cfi>,
    /// One for each of its files, by which its [`Library`] counts them.
    _tickets: Vec<Arc<()>>,
}

impl Binary {
    /// One that is in no [`Library`].
    pub fn apart(path: PathBuf, elf: Elf, supplement: Option<Elf>) -> Self {
        let supplement =
            supplement.or_else(|| Some(debug_file::supplement(&elf, &path, None)?.elf));
        let (cfi, _tickets) = Default::default();
        Self { number: 0, path, elf, debug: None, supplement, cfi, _tickets }
    }

    /// As [`Elf::symbols`], with those of the debug file.
    pub fn symbols(&self, mut visit: impl FnMut(&[u8], Option<Function>)) {
        self.debug.iter().chain([&self.elf]).for_each(|elf| elf.symbols(&mut visit));
    }

    pub fn is_gate(&self) -> bool {
        self.elf.has_section(tracer_common::gate::SECTION)
    }

    /// Empty while those of other binaries take all the room.
    pub fn cfi(&self) -> &Cfi {
        static NONE: LazyLock<Cfi> = LazyLock::new(Cfi::default);
        if self.cfi.get().is_none() && !Cfi::has_room() {
            return &NONE;
        }
        self.cfi.get_or_init(|| Cfi::read(&self.elf, self.debug.as_ref()))
    }
}

/// The binaries of all targets, each opened once.
#[derive(Default)]
pub struct Library(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    /// A debug file says where probes go. One that a container brings counts only in there.
    by_key: FxHashMap<(FileKey, Option<Realm>), Arc<Binary>>,
    opened: usize,
    ticket: Arc<()>,
}

impl Library {
    /// Gives `None` for a file that is no ELF of our architecture, such as a JIT compiler's memory.
    pub fn open(&self, root: &Root, mapping: &Mapping) -> io::Result<Option<Arc<Binary>>> {
        let is_ours = gate::Role::of(&mapping.path).is_some();
        let key = if is_ours { OWN_GATE } else { mapping.file };
        let look = |shelves: &Shelves| {
            [root.realm, None].into_iter().find_map(|it| shelves.by_key.get(&(key, it)).cloned())
        };
        let stale = look(&self.shelves());
        if stale.as_ref().is_some_and(|known| known.elf.is_unchanged()) {
            return Ok(stale);
        }
        // Without the lock, so that a slow disk holds up only the thread that needs this file.
        let file = if is_ours { in_memory(gate::LIBRARY) } else { root.open_mapped(mapping) };
        let Some(elf) = Elf::new(file?) else { return Ok(None) };
        self.make_room()?;
        let path = root.within(&mapping.path);
        let debug = debug_file::find(&elf, &path, root);
        let (with_dwarf, path) = debug.as_ref().map_or((&elf, &path), |it| (&it.elf, &it.path));
        let supplement = debug_file::supplement(with_dwarf, path, Some(root));
        let realm = root.realm.filter(|_| debug.iter().chain(&supplement).any(|it| it.is_theirs));
        let shelves = &mut *self.shelves();
        let (number, now) = (|binary: &Arc<Binary>| binary.number, look(shelves));
        if now.as_ref().map(number) != stale.as_ref().map(number) {
            return Ok(now);
        }
        shelves.opened += 1;
        let (number, path, cfi) = (shelves.opened, mapping.path.clone(), OnceLock::new());
        let [debug, supplement] = [debug, supplement].map(|it| Some(it?.elf));
        let _tickets = vec![shelves.ticket.clone(); 1 + debug.iter().chain(&supplement).count()];
        let binary = Arc::new(Binary { number, path, elf, debug, supplement, cfi, _tickets });
        shelves.by_key.remove(&(key, root.realm));
        shelves.by_key.insert((key, realm), binary.clone());
        Ok(Some(binary))
    }

    /// Half of our descriptors are left for probes and all else.
    fn make_room(&self) -> io::Result<()> {
        let most = (getrlimit(Resource::RLIMIT_NOFILE)?.0 as usize / 2).min(MAX_BINARIES);
        if self.open_files() >= most {
            self.prune();
        }
        match self.open_files() < most {
            true => Ok(()),
            false => Err(io::Error::other(format!("{most} binaries are open already"))),
        }
    }

    /// Closes the files that nobody else holds.
    pub fn prune(&self) {
        self.shelves().by_key.retain(|_, binary| Arc::strong_count(binary) > 1);
    }

    /// How many files are open, with those of binaries that have been replaced but are still in use.
    pub fn open_files(&self) -> usize {
        Arc::strong_count(&self.shelves().ticket) - 1
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
