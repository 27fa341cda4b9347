//! Finds the functions of a binary that the gate hooks, and where in each the jump goes.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use tracer_common::{
    shm::hook::{Info, SIZE_IS_ARGUMENT, kind},
    site::{Op, Site},
};
use tracer_format::{
    allocator_names,
    recording::{Allocator, Limit, Sampling},
};
use tracer_linux::binary::{Binary, Function};

use crate::{
    Settings,
    allocator::{self, pool},
    arch::{JUMP_BYTES, PatchSite},
};

/// The functions of libc and of the loader. Of each line's names, the first that a file has is hooked.
const RUNTIME_FUNCTIONS: [(u32, &[&str]); 18] = [
    (kind::MMAP, &["mmap", "__mmap"]),
    (kind::MUNMAP, &["munmap", "__munmap"]),
    (kind::MREMAP, &["mremap", "__mremap"]),
    (kind::MADVISE, &["madvise", "__madvise"]),
    (kind::BRK, &["__brk", "brk"]),
    (kind::SYSCALL, &["syscall"]),
    (kind::PRCTL, &["prctl", "__prctl"]),
    (kind::FORK, &["_Fork", "fork"]),
    (kind::EXECVE, &["execve", "__execve"]),
    (kind::EXECVEAT, &["execveat"]),
    (kind::FEXECVE, &["fexecve"]),
    (kind::THREAD_START, &["__ctype_init"]),
    (kind::THREAD_EXIT, &["__call_tls_dtors", "__nptl_deallocate_tsd"]),
    // In musl every thread ends here. In glibc the main thread can end only here.
    (kind::THREAD_EXIT, &["pthread_exit", "__pthread_exit"]),
    (kind::THREAD_NAME, &["pthread_setname_np"]),
    (kind::BEGIN_EXIT, &["exit"]),
    (kind::EXIT, &["_Exit", "_exit"]),
    (kind::LOADER, &["_dl_debug_state"]),
];

pub struct Hook {
    /// With the function's address in its file.
    pub info: Info,
    pub site: PatchSite,
}

/// Everything to hook in one file.
#[derive(Default)]
pub struct FileHooks {
    pub hooks: Vec<Hook>,
    pub allocators: Vec<Allocator>,
    pub pools: Vec<u32>,
    pub limits: Vec<Limit>,
}

fn is_libc_marker(name: &str) -> bool {
    matches!(allocator_names::marker(name), Some(Allocator::Glibc | Allocator::Musl))
}

pub fn has_libc(binary: &Binary) -> bool {
    let mut found = false;
    binary.symbols(|name, _| found |= str::from_utf8(name).is_ok_and(is_libc_marker));
    found
}

/// A function to hook, whose patch site is not planned yet.
struct Wanted {
    name: String,
    function: Function,
    kind: u32,
    site: Site,
    size: u64,
    /// An exception or a cancellation may unwind through it.
    throws: bool,
}

impl FileHooks {
    pub fn plan(binary: &Arc<Binary>, settings: &Settings, pools: &mut pool::Search) -> Self {
        let mut file = Self::default();
        if binary.is_gate() {
            return file;
        }
        if settings.sampling != Sampling::Off {
            let plan = allocator::plan(binary, true);
            file.limits.extend(plan.limits);
            // With some of its functions missing, an allocator's figures would be wrong.
            if file.add_all(binary, plan.functions.iter().map(allocator_function).collect()) {
                file.allocators.extend(plan.allocators);
            }
            for pool in pools.look_in(binary) {
                let wanted =
                    pool.functions.iter().map(|it| pool_function(it, pool.number, settings));
                if file.add_all(binary, wanted.collect()) {
                    file.pools.push(pool.number);
                }
            }
        }
        for wanted in runtime_functions(binary) {
            file.add_all(binary, vec![wanted]);
        }
        file
    }

    /// Adds all of the functions, or else none and a limit that says why. Returns which it was.
    fn add_all(&mut self, binary: &Binary, wanted: Vec<Wanted>) -> bool {
        let before = self.hooks.len();
        let added = wanted.iter().try_for_each(|it| {
            let context =
                || format!("{} in {} cannot be redirected", it.name, binary.path.display());
            self.add(binary, it).with_context(context)
        });
        let Err(error) = added else { return true };
        self.hooks.truncate(before);
        self.limits.push(Limit::NotProbed(format!("{error:#}; as root, --engine probe traces it")));
        false
    }

    fn add(&mut self, binary: &Binary, wanted: &Wanted) -> Result<()> {
        let &Wanted { function, kind, size, throws, .. } = wanted;
        let site = PatchSite::for_hook(binary, function, throws)?;
        let end = |site: &PatchSite| site.at.saturating_add(JUMP_BYTES as u64);
        let overlaps =
            |it: &Hook| it.info.function < end(&site) && function.address < end(&it.site);
        ensure!(!self.hooks.iter().any(overlaps), "it is, or overlaps, another traced function");
        let cookie = wanted.site.cookie(0).0 as u32;
        self.hooks.push(Hook {
            info: Info { kind, cookie, original: 0, function: function.address, size },
            site,
        });
        Ok(())
    }
}

fn allocator_function(found: &allocator::AllocatorFunction) -> Wanted {
    let throws = found.signature.throws;
    Wanted {
        name: found.name.clone(),
        function: found.function,
        kind: if found.signature.op == Op::Free { kind::FREE } else { kind::ALLOCATE },
        site: Site { leaf: found.is_leaf(), defers_to_nested_call: throws, ..found.site() },
        size: 0,
        throws: throws || found.allocator == Allocator::Custom,
    }
}

fn pool_function(found: &pool::PoolFunction, number: u32, settings: &Settings) -> Wanted {
    let spec = &settings.pools[number as usize];
    let side = if found.takes { &spec.take } else { &spec.give };
    let (size_argument, size) = match side.size {
        pool::Size::Argument(index) => (index as u8, SIZE_IS_ARGUMENT),
        pool::Size::Fixed(bytes) => (0, bytes),
    };
    let op = if side.pointer.is_some() { Op::AllocInto } else { Op::Alloc };
    let (pointer, allocator) = (side.pointer.unwrap_or(0) as u8, number as u8);
    Wanted {
        name: side.name.to_string(),
        function: found.function,
        kind: if found.takes { kind::POOL_TAKE } else { kind::POOL_GIVE },
        site: Site { pointer, size: size_argument, allocator, ..Site::new(op) },
        size,
        throws: true,
    }
}

/// Only libc and the loader count. A sanitizer has functions of the same names, which call libc's.
fn runtime_functions(binary: &Binary) -> Vec<Wanted> {
    let names = || RUNTIME_FUNCTIONS.iter().flat_map(|(_, names)| names.iter());
    let mut found: BTreeMap<&str, Option<Function>> = names().map(|&name| (name, None)).collect();
    // Until 2.34, glibc had its threads in a library of their own.
    let mut is_runtime =
        binary.path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"libpthread"));
    binary.symbols(|name, function| {
        let Ok(name) = str::from_utf8(name) else { return };
        is_runtime |= is_libc_marker(name)
            || name == "_rtld_global" && function.is_none() && !binary.elf.is_static;
        // Global symbols come last, so one of those wins over a local function of the same name.
        if let (Some(entry), Some(_)) = (found.get_mut(name), function) {
            *entry = function;
        }
    });
    let wanted = RUNTIME_FUNCTIONS.iter().filter(|_| is_runtime).filter_map(|&(kind, names)| {
        let (name, function) = names.iter().find_map(|&name| Some((name, found[name]?)))?;
        Some(Wanted {
            name: name.into(),
            function,
            kind,
            site: Site::new(Op::Free),
            size: 0,
            throws: false,
        })
    });
    wanted.collect()
}
