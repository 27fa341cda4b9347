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
use tracer_linux::binary::{Binary, Function, gate::Layout};

use crate::{
    Settings,
    allocator::{self, AllocatorFunction, pool},
    arch::{Check, Entry, JUMP_BYTES, Needs, PatchSite},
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

/// The hooks that a process which was running already can do without.
const OF_COMMANDS_ONLY: [u32; 3] = [kind::EXECVE, kind::EXECVEAT, kind::FEXECVE];

pub fn is_for_mappings(kind: u32) -> bool {
    matches!(kind, kind::MMAP..=kind::BRK)
}

pub struct Hook {
    /// With the function's address in its file.
    pub info: Info,
    pub site: PatchSite,
    shape: Shape,
}

/// What is known of a function that lets its trampoline take a shorter way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Other,
    /// It frees its first argument, and belongs to a known allocator.
    Free,
    /// It is like `malloc` or `calloc`, and calls no other allocator function.
    Leaf,
    /// It is a `realloc` that does so only for a null pointer.
    LeafRealloc,
    /// It may throw, and this function of the file does the same but returns null.
    Replaced {
        function: u64,
        swapped: bool,
    },
}

/// What trampolines need to know of a process's gate.
#[derive(Clone, Copy)]
pub struct GateFacts {
    pub base: u64,
    pub layout: Layout,
    /// Every call is recorded, and none can be a pool's.
    pub is_exact: bool,
    /// The tests that a call may pass instead of entering the gate.
    pub check: Check,
}

impl Hook {
    /// Whether it is a known allocator's `malloc` or `calloc`.
    pub fn is_frequent(&self) -> bool {
        self.shape == Shape::Leaf
    }

    pub fn entry(&self, &GateFacts { base, layout, is_exact, check }: &GateFacts) -> Entry {
        let check = match self.shape {
            Shape::Replaced { function, swapped } => {
                return Entry::Substitute { function, swapped };
            }
            Shape::Free if is_exact => return Entry::Exact(base + layout.free_entry),
            Shape::Leaf if is_exact => return Entry::Exact(base + layout.allocate_entry),
            Shape::Free => Check { countdown: None, ..check },
            Shape::Leaf => Check { filter: false, ..check },
            Shape::LeafRealloc if check.countdown.is_some() => check,
            Shape::LeafRealloc | Shape::Other => Check::default(),
        };
        Entry::Gate(base + layout.hook_entry, check)
    }
}

/// Everything to hook in one file.
#[derive(Default)]
pub struct FileHooks {
    pub hooks: Vec<Hook>,
    pub allocators: Vec<Allocator>,
    pub pools: Vec<u32>,
    pub limits: Vec<Limit>,
    /// Why a function that the gate cannot do without cannot be hooked.
    pub obstacle: Option<String>,
    pub is_libc: bool,
}

/// How the gate gets into the processes whose files are planned.
#[derive(Clone, Copy)]
pub struct Circumstances<'a> {
    pub settings: &'a Settings,
    pub is_attaching: bool,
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
    shape: Shape,
}

impl FileHooks {
    pub fn plan(binary: &Arc<Binary>, how: Circumstances, pools: &mut pool::Search) -> Self {
        let Circumstances { settings, is_attaching } = how;
        let mut file = Self::default();
        if binary.is_gate() {
            return file;
        }
        // Only a loader makes the gate's unwind entries known, which an exception needs to pass it.
        let stops_exceptions = is_attaching || binary.elf.is_static;
        if settings.sampling != Sampling::Off {
            let plan = allocator::plan(binary, true);
            file.limits.extend(plan.limits);
            let all = &plan.functions;
            let wanted = all.iter().map(|it| allocator_function(binary, it, all, stops_exceptions));
            // With some of its functions missing, an allocator's figures would be wrong.
            if file.add_all(binary, wanted, is_attaching) {
                file.allocators.extend(plan.allocators);
            }
            for pool in pools.look_in(binary) {
                let may_throw = stops_exceptions && may_throw(binary);
                let wanted = pool.functions.iter().map(|it| {
                    ensure!(
                        !may_throw,
                        "an exception may pass through the pool in {}",
                        binary.path.display()
                    );
                    Ok(pool_function(it, pool.number, settings))
                });
                if file.add_all(binary, wanted, is_attaching) {
                    file.pools.push(pool.number);
                }
            }
        }
        let (runtime, is_libc) = runtime_functions(binary);
        file.is_libc = is_libc;
        let is_needed = |it: &Wanted| !(is_attaching && OF_COMMANDS_ONLY.contains(&it.kind));
        for wanted in runtime.into_iter().filter(is_needed) {
            let is_optional = is_attaching && !settings.mappings && is_for_mappings(wanted.kind);
            let limits = file.limits.len();
            file.add_all(binary, [Ok(wanted)].into_iter(), is_attaching);
            if is_optional {
                file.limits.truncate(limits);
            }
        }
        // Without this hook, the thread that ends a process would seem to exit before the others.
        if !file.has(kind::BEGIN_EXIT) && file.is_libc {
            file.hooks.retain(|hook| hook.info.kind != kind::THREAD_EXIT);
        }
        file
    }

    /// Whether the file has an allocator or a pool, even one that cannot be hooked.
    pub fn has_heap(&self) -> bool {
        !self.allocators.is_empty() || !self.pools.is_empty() || self.obstacle.is_some()
    }

    pub fn has(&self, kind: u32) -> bool {
        self.hooks.iter().any(|hook| hook.info.kind == kind)
    }

    /// Adds all of the functions, or else none and a limit that says why. Returns which it was.
    fn add_all(
        &mut self,
        binary: &Binary,
        mut wanted: impl Iterator<Item = Result<Wanted>>,
        is_running: bool,
    ) -> bool {
        let (before, mut kind) = (self.hooks.len(), kind::ALLOCATE);
        let added = wanted.try_for_each(|wanted| {
            let wanted = wanted?;
            kind = wanted.kind;
            let context =
                || format!("{} in {} cannot be redirected", wanted.name, binary.path.display());
            self.add(binary, &wanted, is_running).with_context(context)
        });
        let Err(error) = added else { return true };
        self.hooks.truncate(before);
        log::debug!("{error:#}");
        // Through these two the gate learns of a seccomp filter in time to turn itself off.
        if kind <= kind::POOL_GIVE || matches!(kind, kind::PRCTL | kind::SYSCALL) {
            self.obstacle.get_or_insert(format!("{error:#}"));
        }
        // The other hooks of a running process only make the gate faster or its stacks cheaper.
        if !is_running || kind <= kind::BRK {
            self.limits
                .push(Limit::NotProbed(format!("{error:#}; as root, --engine probe traces it")));
        }
        false
    }

    fn add(&mut self, binary: &Binary, wanted: &Wanted, is_running: bool) -> Result<()> {
        let &Wanted { function, kind, size, throws, shape, .. } = wanted;
        let needs = Needs {
            is_running,
            keeps_arguments: matches!(kind, kind::POOL_TAKE | kind::POOL_GIVE),
            ignores_null: kind == kind::FREE && wanted.site.pointer == 0,
            throws,
            // Libraries lie at the top of the mapped addresses, and the heap grows up from a program.
            prefers_below: binary.elf.address_of(0) == Some(0) && !is_library(binary),
        };
        let site = PatchSite::plan(binary, function, needs)?;
        let end = |site: &PatchSite| site.at.saturating_add(JUMP_BYTES as u64);
        let overlaps =
            |it: &Hook| it.info.function < end(&site) && function.address < end(&it.site);
        ensure!(!self.hooks.iter().any(overlaps), "it is, or overlaps, another traced function");
        let cookie = wanted.site.cookie(0).0 as u32;
        let info = Info { kind, cookie, original: 0, function: function.address, size };
        self.hooks.push(Hook { info, site, shape });
        Ok(())
    }
}

fn is_library(binary: &Binary) -> bool {
    binary.path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"))
}

/// Whether the file has C++ or Rust code that can start to unwind.
fn may_throw(binary: &Binary) -> bool {
    let mut found = false;
    binary.symbols(|name, _| {
        found |= matches!(name, b"__gxx_personality_v0" | b"rust_eh_personality")
    });
    found
}

fn allocator_function(
    binary: &Binary,
    found: &AllocatorFunction,
    all: &[AllocatorFunction],
    stops_exceptions: bool,
) -> Result<Wanted> {
    let (throws, site) = (found.signature.throws, found.site());
    let shape = match site.op {
        _ if throws && stops_exceptions => replacement(binary, found, all)?,
        _ if found.allocator == Allocator::Custom => Shape::Other,
        Op::Free if site.pointer == 0 => Shape::Free,
        _ if found.is_leaf() => Shape::Leaf,
        _ if found.is_leaf_realloc() => Shape::LeafRealloc,
        _ => Shape::Other,
    };
    Ok(Wanted {
        name: found.name.clone(),
        function: found.function,
        kind: if site.op == Op::Free { kind::FREE } else { kind::ALLOCATE },
        site: Site { leaf: found.is_leaf(), defers_to_nested_call: throws, ..site },
        size: 0,
        throws: throws || found.allocator == Allocator::Custom,
        shape,
    })
}

/// Only in these allocators' own libraries is `new` known to do nothing more than its non-throwing
/// variant.
fn replacement(
    binary: &Binary,
    found: &AllocatorFunction,
    all: &[AllocatorFunction],
) -> Result<Shape> {
    let name = binary.path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_known =
        ["libjemalloc", "libtcmalloc", "libmimalloc"].iter().any(|it| name.starts_with(it));
    let variant = found.nothrow_variant(all).filter(|_| is_known).with_context(|| {
        format!("an exception may pass through {} in {}", found.name, binary.path.display())
    })?;
    Ok(Shape::Replaced { function: variant.found.function.address, swapped: variant.swapped })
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
        shape: Shape::Other,
    }
}

/// Only libc and the loader count. A sanitizer has functions of the same names, which call libc's.
/// Also returns whether the file is a libc.
fn runtime_functions(binary: &Binary) -> (Vec<Wanted>, bool) {
    let mut is_libc = false;
    let names = || RUNTIME_FUNCTIONS.iter().flat_map(|(_, names)| names.iter());
    let mut found: BTreeMap<&str, Option<Function>> = names().map(|&name| (name, None)).collect();
    // Until 2.34, glibc had its threads in a library of their own.
    let mut is_runtime =
        binary.path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"libpthread"));
    binary.symbols(|name, function| {
        let Ok(name) = str::from_utf8(name) else { return };
        is_libc |= is_libc_marker(name);
        is_runtime |=
            is_libc || name == "_rtld_global" && function.is_none() && !binary.elf.is_static;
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
            shape: Shape::Other,
        })
    });
    (wanted.collect(), is_libc)
}
