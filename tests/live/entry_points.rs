//! No function of an installed allocator makes or frees a block unseen, unless that is known.

use std::{collections::BTreeSet, fs, path::Path};

use object::{Object, ObjectSymbol, SymbolKind};
use tracer_format::allocator_names::look_up;

use crate::harness::*;

/// The reason, and the parts of the names that it applies to.
const SET_ASIDE: [(&str, &str); 7] = [
    ("a heap of mimalloc can free its blocks without a call for each", "mi_heap_ mi_theap_"),
    ("it may fill the caller's buffer instead of a block", "mi_realpath"),
    ("it leaves a block where it is", "mi_expand mi__expand"),
    (
        "it calls a traced function",
        "reallocarr _aligned_malloc mi_aligned_recalloc mi_aligned_offset_recalloc mbsdup wcsdup \
         dupenv_s __libc_memalign __libc_valloc __libc_pvalloc __posix_memalign",
    ),
    (
        "it gives figures or changes a setting",
        "_size nallocx sallocx stats mallinfo malloc_info mallopt mallctl malloc_trim _new_mode \
         mi_register_ MallocExtension_ MallocHook_ Getenv",
    ),
    (
        "it takes memory from the kernel, which mappings cover",
        "SystemAlloc SystemCommit SystemRelease sysalloc",
    ),
    ("it makes no block for the program", "mi_subproc_new mi_unsafe_heap_ pthread_key_delete"),
];

/// In a libc, only these names belong to the allocator.
const OF_LIBC: &str = "malloc calloc realloc valloc memalign aligned_alloc free_sized free_aligned";
const OF_ALLOCATORS: &str =
    "alloc free dup new delete memalign expand realpath _znw _zna _zdl _zda";

fn has_any(name: &str, parts: &str) -> bool {
    parts.split_whitespace().any(|part| name.contains(part))
}

fn unexplained(library: &Path, parts: &str) -> Vec<String> {
    let bytes = fs::read(library).unwrap();
    let file = object::File::parse(&bytes[..]).unwrap();
    let functions =
        file.dynamic_symbols().filter(|it| it.is_definition() && it.kind() == SymbolKind::Text);
    let functions = Vec::from_iter(functions.map(|it| (it.name().unwrap(), it.address())));
    let traced = functions.iter().filter(|(name, _)| look_up(name).is_some());
    let traced = BTreeSet::from_iter(traced.map(|&(_, address)| address));
    assert!(traced.len() >= 6, "{}", library.display());
    let is_member = |name: &str| ["_ZN", "_ZS", "_ZZ"].iter().any(|it| name.starts_with(it));
    let left = functions.into_iter().filter(|&(name, address)| {
        has_any(&name.to_lowercase(), parts)
            && !is_member(name)
            && !traced.contains(&address)
            && !SET_ASIDE.iter().any(|(_, parts)| has_any(name, parts))
    });
    left.map(|(name, _)| format!("{name} in {}", library.display())).collect()
}

#[test]
fn each_exported_function_is_traced_or_set_aside_with_a_reason() {
    let system = Path::new("/usr/lib/x86_64-linux-gnu");
    let libraries = [
        (system.join("libc.so.6"), OF_LIBC),
        ("/lib/ld-musl-x86_64.so.1".into(), OF_LIBC),
        (system.join("libjemalloc.so.2"), OF_ALLOCATORS),
        (system.join("libmimalloc.so.2"), OF_ALLOCATORS),
        (system.join("libtcmalloc_minimal.so.4"), OF_ALLOCATORS),
        (programs().join("libmimalloc-conda.so"), OF_ALLOCATORS),
        (programs().join("libtcmalloc_minimal-conda.so"), OF_ALLOCATORS),
    ];
    let left = Vec::from_iter(libraries.iter().flat_map(|(path, parts)| unexplained(path, parts)));
    assert!(left.is_empty(), "{left:#?}");
}

fn assert_two_made_and_one_freed(traced: &Traced, cases: &[(&str, u64)]) {
    let (allocated, live) = (traced.view("allocated"), traced.view("live"));
    for &(function, size) in cases {
        let expected = [(2, 2 * size), (1, size)];
        assert_eq!([allocated.of(function), live.of(function)], expected, "{function}");
    }
}

#[test]
pub fn sized_frees_and_the_new_of_googles_tcmalloc_are_exact() {
    let cases = [
        ("by_free_sized", 101),
        ("by_free_aligned_sized", 102),
        ("by_sdallocx", 103),
        ("by_size_returning_new", 104),
        ("by_hot_cold_new", 105),
    ];
    assert_two_made_and_one_freed(&run_exact("newer_calls-own sized"), &cases);
}

#[test]
pub fn newer_functions_of_mimalloc_are_exact_under_run_and_attach() {
    let cases = [
        ("by_strdup", 12),
        ("by_strndup", 7),
        ("by_umalloc", 101),
        ("by_ucalloc", 102),
        ("by_urealloc", 103),
        ("by_umalloc_aligned", 104),
        ("by_uzalloc_aligned", 105),
        ("by_umalloc_small", 106),
    ];
    assert_two_made_and_one_freed(&run_exact("newer_calls mimalloc"), &cases);
    let mut target = Running::ready("newer_calls mimalloc 1");
    let attached = attach("--sample all", target.pid());
    target.finish();
    assert_two_made_and_one_freed(&attached.wait(), &cases);
}
