//! Infers who owns a mapping from the stack that created it.

use std::sync::LazyLock;

use tracer_format::{allocator_names, model::Place, recording::Backing};

use crate::{
    languages::is_of_objects,
    runtime::{ALLOCATOR_MODULES, is_libc},
};

const ALLOCATOR_NAMES: [&str; 12] = [
    "je_",
    "_rjem_",
    "mi_",
    "_mi_",
    "tcmalloc::",
    "TCMalloc_",
    "__libc_malloc",
    "__libc_calloc",
    "_int_",
    "sysmalloc",
    "tcache_init",
    "operator new",
];
/// The names of libc's system call wrappers, without leading or trailing underscores and digits.
const WRAPPERS: [&str; 7] = ["mmap", "mremap", "brk", "sbrk", "syscall", "munmap", "madvise"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MappingOwner {
    Program,
    Allocator,
    /// `pthread_create`, for the new thread's stack.
    Threads,
    /// The loader, or libc for data such as a locale.
    Runtime,
    /// The stack was lost, or ends at the system call, as it does in musl.
    Unknown,
}

impl MappingOwner {
    pub fn of(places: &[&Place], backing: Backing) -> Self {
        if is_of_objects(places) {
            return Self::Program;
        }
        let mut native = places.iter().rev().filter(|place| place.language().is_none());
        let by_name = native.find_map(|place| {
            let in_allocator = allocator_names::look_up(&place.name).is_some()
                || ALLOCATOR_NAMES.iter().any(|it| place.name.starts_with(it))
                || ALLOCATOR_MODULES.iter().any(|it| place.module.starts_with(it));
            let for_thread = place.name.trim_start_matches('_').starts_with("pthread_create");
            in_allocator.then_some(Self::Allocator).or(for_thread.then_some(Self::Threads))
        });
        let is_wrapper = |place: &Place| {
            WRAPPERS.contains(&place.name.trim_matches(|it: char| it == '_' || it.is_ascii_digit()))
        };
        // libc's own frames have no names without its debug file, and only its allocator maps
        // anonymous memory.
        let caller = places.iter().rev().skip(1).find(|place| !is_wrapper(place));
        by_name.unwrap_or(match caller {
            _ if places.iter().any(|it| it.module.starts_with("ld-linux"))
                && caller.is_none_or(|it| is_libc(it)) =>
            {
                Self::Runtime
            }
            Some(caller) if is_libc(caller) && backing == Backing::Anonymous => Self::Allocator,
            Some(caller) if is_libc(caller) => Self::Runtime,
            Some(caller) if caller.name.starts_with('[') => Self::Unknown,
            None if places.iter().all(|it| it.name.starts_with('[')) => Self::Unknown,
            _ => Self::Program,
        })
    }

    /// The pseudo-frame that reports put at the root of a stack that is not the program's own.
    pub fn marker(self) -> Option<&'static Place> {
        static MARKERS: LazyLock<[Place; 3]> =
            LazyLock::new(|| ["[allocator]", "[thread stacks]", "[runtime]"].map(Place::marker));
        match self {
            Self::Program | Self::Unknown => None,
            Self::Allocator => Some(&MARKERS[0]),
            Self::Threads => Some(&MARKERS[1]),
            Self::Runtime => Some(&MARKERS[2]),
        }
    }
}
