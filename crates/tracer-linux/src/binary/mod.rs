//! Executables and libraries, held open so that they can be read after the process has gone or the
//! file has been replaced.

mod cfi;
mod debug_file;
mod demangle;
mod elf;
pub mod gate;
mod headers;
mod python;

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError},
};

use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;
use tracer_format::{
    ids::ProcessId,
    recording::{Language, Symbol},
};

pub use self::{
    cfi::{Cfi, Rule},
    demangle::demangle,
    elf::{Elf, Function, Slot, Variable},
    python::Python,
};
use crate::procfs::{FileKey, Mapping, Root, RootId, in_memory};

/// The limit on open files.
const MAX_BINARIES: usize = 16_384;
/// The limit on executable file mappings in one process.
pub const MAX_MAPPED: usize = 4096;

/// Where a stack frame's code is. The unwinder finds it, and the symbolizer names it.
pub enum CodeLocation {
    /// A file and the offset in it.
    InFile(Arc<Binary>, u64),
    /// An address in code that no file backs, such as a JIT compiler's output.
    Generated(ProcessId, u64),
    Kernel(u64),
    /// A line of Python, which the interpreter has named.
    Python(Symbol),
}

pub struct Binary {
    /// Unique among the binaries of one [`Library`].
    pub number: usize,
    /// The path as the target sees it.
    pub path: PathBuf,
    pub elf: Elf,
    /// The separate debug file, which has the symbols that were stripped from the binary.
    pub debug: Option<Elf>,
    /// The dwz supplementary file, which has debug data shared with other binaries.
    pub supplement: Option<Elf>,
    /// Where its split DWARF is looked for, if it may have any.
    root: Option<Root>,
    cfi: OnceLock<Cfi>,
    python: OnceLock<Option<Result<Python, String>>>,
    /// One clone of the [`Library`]'s token for each open file. The reference count is the number
    /// of open files.
    _open_file_tokens: Vec<Arc<()>>,
}

impl Binary {
    /// Creates a binary that belongs to no [`Library`].
    pub fn standalone(path: PathBuf, elf: Elf, supplement: Option<Elf>) -> Self {
        let supplement =
            supplement.or_else(|| Some(debug_file::supplement(&elf, &path, None)?.elf));
        let (root, cfi, python, _open_file_tokens) = Default::default();
        Self { number: 0, path, elf, debug: None, supplement, root, cfi, python, _open_file_tokens }
    }

    /// As [`Elf::symbols`], with those of the debug file.
    pub fn symbols(&self, mut visit: impl FnMut(&[u8], Option<Function>)) {
        self.debug.iter().chain([&self.elf]).for_each(|elf| elf.symbols(&mut visit));
    }

    /// The file that has the binary's DWARF, if any has.
    pub fn with_dwarf(&self) -> &Elf {
        self.debug.as_ref().unwrap_or(&self.elf)
    }

    /// The `.dwp` file beside the binary.
    pub fn split_package(&self) -> Option<Elf> {
        let root = self.root.as_ref()?;
        Elf::of_any_machine(root.open(&root.within(&self.path).with_added_extension("dwp")).ok()?)
    }

    /// The `.dwo` file that the compiler has written to `path`, or else one beside the binary.
    pub fn split_unit(&self, path: &Path) -> Option<Elf> {
        let root = self.root.as_ref()?;
        let beside = root.within(&self.path).with_file_name(path.file_name()?);
        Elf::of_any_machine(root.open(path).or_else(|_| root.open(&beside)).ok()?)
    }

    /// Whether this is glibc's dynamic loader.
    pub fn is_loader(&self) -> bool {
        self.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"))
    }

    pub fn is_gate(&self) -> bool {
        self.elf.has_section(tracer_common::shm::SECTION)
    }

    /// The CPython in this file, or a clause that says why its frames cannot be read.
    pub fn python(&self) -> Option<Result<&Python, &String>> {
        self.python.get_or_init(|| Python::find(&self.elf, &self.path)).as_ref().map(Result::as_ref)
    }

    /// The language whose runtime is in this file.
    pub fn language(&self) -> Option<Language> {
        match self.path.file_name()?.as_encoded_bytes().split(|&byte| byte == b'.').next()? {
            b"node" | b"nodejs" | b"libnode" => Some(Language::JavaScript),
            b"libjvm" => Some(Language::Java),
            _ => self.python().map(|_| Language::Python),
        }
    }

    /// The call frame information. It is empty while other binaries' tables use up the memory
    /// limit.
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
pub struct Library(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// The key has a root if debug files came from that root. A debug file decides where probes go,
    /// so one that a container supplies must apply only inside that container.
    binaries: FxHashMap<(FileKey, Option<RootId>), Arc<Binary>>,
    opened: usize,
    open_file_token: Arc<()>,
}

impl Library {
    /// Returns `None` unless the file is an ELF file of our architecture. A JIT compiler's memfd,
    /// for example, is not.
    pub fn open(&self, root: &Root, mapping: &Mapping) -> io::Result<Option<Arc<Binary>>> {
        // Every copy of our own library shares an entry.
        let ours = gate::is_own_memfd(&mapping.path).then_some(gate::LIBRARY);
        let own_key =
            |library: &[u8]| FileKey { major: u32::MAX, minor: 0, inode: library.as_ptr() as u64 };
        let key = ours.map_or(mapping.file, own_key);
        let lookup = |cache: &Cache| {
            [root.id, None].into_iter().find_map(|id| cache.binaries.get(&(key, id)).cloned())
        };
        let cached = lookup(&self.cache());
        if cached.as_ref().is_some_and(|known| known.elf.is_unchanged()) {
            return Ok(cached);
        }
        // The lock is not held here, so that a slow disk blocks only the thread that needs this
        // file.
        let file = ours.map_or_else(|| root.open_mapped(mapping), in_memory);
        let Some(elf) = Elf::new(file?) else { return Ok(None) };
        self.make_room()?;
        let path = root.within(&mapping.path);
        let debug = debug_file::find(&elf, &path, root);
        let (with_dwarf, path) =
            debug.as_ref().map_or((&elf, &path), |found| (&found.elf, &found.path));
        let supplement = debug_file::supplement(with_dwarf, path, Some(root));
        let own_root =
            with_dwarf.has_section(".debug_addr").then(|| root.try_clone()).transpose()?;
        let root_id =
            root.id.filter(|_| debug.iter().chain(&supplement).any(|found| found.is_from_target));
        let cache = &mut *self.cache();
        let (number, now) = (|binary: &Arc<Binary>| binary.number, lookup(cache));
        if now.as_ref().map(number) != cached.as_ref().map(number) {
            return Ok(now);
        }
        cache.opened += 1;
        let (number, path, (cfi, python)) =
            (cache.opened, mapping.path.clone(), Default::default());
        let [debug, supplement] = [debug, supplement].map(|found| Some(found?.elf));
        let files = 1 + debug.iter().chain(&supplement).count() + own_root.iter().count();
        let _open_file_tokens = vec![cache.open_file_token.clone(); files];
        let binary = Arc::new(Binary {
            number,
            path,
            elf,
            debug,
            supplement,
            root: own_root,
            cfi,
            python,
            _open_file_tokens,
        });
        cache.binaries.remove(&(key, root.id));
        cache.binaries.insert((key, root_id), binary.clone());
        Ok(Some(binary))
    }

    /// Enforces the limit on open files. Half of our descriptors are reserved for probes and other
    /// uses.
    fn make_room(&self) -> io::Result<()> {
        let limit = (getrlimit(Resource::RLIMIT_NOFILE)?.0 as usize / 2).min(MAX_BINARIES);
        if self.open_files() >= limit {
            self.prune();
        }
        match self.open_files() < limit {
            true => Ok(()),
            false => Err(io::Error::other(format!("{limit} binaries are open already"))),
        }
    }

    /// Closes the binaries that are no longer in use.
    pub fn prune(&self) {
        self.cache().binaries.retain(|_, binary| Arc::strong_count(binary) > 1);
    }

    /// How many files are open, with those of binaries that have been replaced but are still in
    /// use.
    pub fn open_files(&self) -> usize {
        Arc::strong_count(&self.cache().open_file_token) - 1
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
