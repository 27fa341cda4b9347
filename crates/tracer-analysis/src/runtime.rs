//! Tells the language runtime's frames and blocks from the program's.

use tracer_format::{model::Place, recording::KERNEL};

use crate::languages::is_native_runtime;

const RUNTIME_MODULES: &[&str] = &[
    KERNEL,
    "[vdso]",
    "libc.so",
    "libc-2.",
    "ld-linux",
    "ld-2.",
    "ld-musl",
    "libpthread",
    "libdl",
    "libnss_",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libstd-",
];

pub const ALLOCATOR_MODULES: &[&str] = &["libjemalloc", "libtcmalloc", "libmimalloc"];

/// Prefixes of names that belong to an allocator or a standard library wherever they are linked.
const RUNTIME_NAMES: &[&str] = &[
    "operator new",
    "std::",
    "__gnu_cxx::",
    "alloc::",
    "core::",
    "hashbrown::",
    "__rust",
    "__rdl_",
    "__rg_",
    "tikv_jemalloc",
    "jemallocator::",
    "mimalloc::",
    "_IO_",
    "__GI_",
    "__libc_",
    "_dl_",
    "_nl_",
    "__cxa_",
];

const RUNTIME_FUNCTIONS: &[&str] = &[
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "strdup",
    "strndup",
    "__strdup",
    "__strndup",
    "mmap",
    "mmap64",
    "__mmap",
    "__mmap64",
    "mremap",
    "munmap",
    "madvise",
    "brk",
    "sbrk",
];

/// Prefixes of the names of well-known wrappers, which say nothing of what a block is for.
const WRAPPERS: &[&str] = &[
    "xmalloc",
    "xcalloc",
    "xrealloc",
    "xstrdup",
    "zmalloc",
    "zcalloc",
    "zrealloc",
    "ztry",
    "g_malloc",
    "g_realloc",
    "CRYPTO_malloc",
    "CRYPTO_zalloc",
    "PyMem_",
    "_PyMem_",
];

const RUNTIME_SOURCES: &[&str] = &["/include/c++/", "/rustc/", "/rust/deps/", "/rustlib/src/"];

/// Substrings of the names of functions that keep blocks for the life of the process: stream buffers,
/// the tables of cached thread stacks, locales, time zones, name services, loaded libraries, exit
/// handlers, and the Rust runtime's own. Exported names come first, since they resolve everywhere.
const LONG_LIVED_ALLOCATORS: &[&str] = &[
    "_IO_file_doallocate",
    "_IO_wfile_doallocate",
    "_IO_doallocbuf",
    "_dl_allocate_tls",
    "__tls_get_addr",
    "setlocale",
    "textdomain",
    "dcgettext",
    "tzset",
    "localtime",
    "getpwuid",
    "getpwnam",
    "getgrgid",
    "getgrnam",
    "__nss_",
    "dlopen",
    "dlerror",
    "__cxa_atexit",
    "sync_with_stdio",
    "_dl_init",
    "_dl_non_dynamic_init",
    "_dl_map_object",
    "__tz_convert",
    "__new_exitfn",
    "__gconv_load_conf",
    "std::io::stdio::",
    "stack_overflow::thread_info",
];

/// A function with one of these in its name may belong to a custom allocator.
const POOL_WORDS: [&str; 6] = ["pool", "arena", "slab", "refill", "freelist", "free_list"];
/// A custom allocator calls `malloc` from within this many frames.
const POOL_FRAMES: usize = 3;

/// The C library and its loader.
pub fn is_libc(place: &Place) -> bool {
    ["libc.so", "libc-2.", "ld-", "libpthread"]
        .iter()
        .any(|module| place.module.starts_with(module))
}

/// Whether the frame is in the kernel, an allocator or a standard library.
pub fn in_runtime(place: &Place) -> bool {
    if place.language().is_some() {
        return false;
    }
    let name = function_path(&place.name);
    RUNTIME_MODULES.iter().chain(ALLOCATOR_MODULES).any(|module| place.module.starts_with(module))
        || RUNTIME_NAMES.iter().chain(WRAPPERS).any(|prefix| name.starts_with(prefix))
        || RUNTIME_FUNCTIONS.contains(&name)
        || RUNTIME_SOURCES.iter().any(|folder| place.file.contains(folder))
}

/// Skips the return type of a C++ template function, and the bracket of a Rust `<T as Trait>`.
fn function_path(name: &str) -> &str {
    let name = name.trim_start_matches(['<', '&']);
    let (mut depth, mut start) = (0, 0);
    for (at, character) in name.char_indices() {
        match character {
            '<' => depth += 1,
            '>' if depth == 0 => return name,
            '>' => depth -= 1,
            '(' if depth == 0 => break,
            ' ' if depth == 0 && !name[..at].ends_with("operator") => start = at + 1,
            _ => {}
        }
    }
    &name[start..]
}

/// Whether the frame is one of the program's own functions.
pub fn in_program(place: &Place) -> bool {
    !in_runtime(place) && !place.name.starts_with('[') && place.name != "_start"
}

/// Whether the frame is of a kind that only leads to the program's code, at the start of a stack.
pub fn is_start_up(place: &Place) -> bool {
    let is_interpreter =
        place.language().is_none() && !place.module.is_empty() && is_native_runtime(place);
    !in_program(place) || is_interpreter || function_path(&place.name).starts_with("tokio::")
}

/// The index of the innermost frame outside the allocator, the standard library and any interpreter,
/// else the leaf's.
pub fn innermost_program_frame(places: &[&Place]) -> usize {
    let is_native = places.iter().all(|place| place.language().is_none());
    let own = places.iter().rposition(|it| in_program(it) && (is_native || !is_native_runtime(it)));
    let outside_kernel = || places.iter().rposition(|place| !place.in_kernel());
    own.or_else(outside_kernel).unwrap_or(places.len().saturating_sub(1))
}

/// Whether the innermost frames are named like those of a custom allocator.
pub fn resembles_pool(places: &[&Place]) -> bool {
    let mut names = places.iter().rev().take(POOL_FRAMES).map(|place| place.name.to_lowercase());
    names.any(|name| POOL_WORDS.iter().any(|word| name.contains(word)))
}

pub fn is_stream_buffer(places: &[&Place]) -> bool {
    places.last().is_some_and(|leaf| leaf.name.ends_with("_IO_file_doallocate"))
}

/// Whether the runtime keeps the blocks of this stack on purpose.
pub fn is_runtime_owned(places: &[&Place]) -> bool {
    let runtime = || places.iter().rev().take_while(|place| in_runtime(place));
    // The loader runs libstdc++'s constructor, which sets an emergency pool aside for exceptions.
    let loader = places.first().is_some_and(|root| root.module.starts_with("ld-"));
    (loader && runtime().count() == places.len())
        || places.last().is_some_and(|leaf| leaf.name.contains("eh_alloc.cc"))
        || runtime().any(|place| LONG_LIVED_ALLOCATORS.iter().any(|name| place.name.contains(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each frame is `module!name`.
    fn stack(frames: &[&str]) -> Vec<Place> {
        let place = |frame: &&str| {
            let (module, name) = frame.split_once('!').unwrap();
            Place { name: name.into(), file: String::new(), line: 0, module: module.into() }
        };
        frames.iter().map(place).collect()
    }

    #[test]
    fn innermost_program_frame_skips_the_standard_library() {
        let places = stack(&[
            "app!main",
            "app!std::vector<int> app::load<int>(int)",
            "app!void std::vector<int, std::allocator<int> >::_M_realloc_insert<int>(int&&)",
            "app!<alloc::alloc::Global as core::alloc::Allocator>::allocate",
            "app!operator new(unsigned long)",
            "libc.so.6!libc.so.6+0x1234",
        ]);
        assert_eq!(innermost_program_frame(&places.iter().collect::<Vec<_>>()), 1);
    }

    #[test]
    fn block_of_a_constructor_that_dlopen_runs_is_not_the_runtimes() {
        let kept = |frames| is_runtime_owned(&stack(frames).iter().collect::<Vec<_>>());
        assert!(kept(&["app!main", "libc.so.6!dlopen", "ld-linux-x86-64.so.2!ld+0x1"]));
        assert!(!kept(&["app!main", "libc.so.6!dlopen", "plugin.so!setup"]));
        assert!(!kept(&["app!main", "libc.so.6!strdup"]));
    }
}
