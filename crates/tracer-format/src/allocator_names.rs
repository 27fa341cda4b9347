//! Recognizes allocator functions by their symbol names.

use tracer_common::site::Op;

use crate::recording::Allocator;

/// What an allocator function does, and the zero-based positions of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    pub op: Op,
    pub pointer: Option<usize>,
    pub size: Option<usize>,
    pub count: Option<usize>,
    /// The function runs the program's new-handler, so an exception or `longjmp` may unwind through
    /// it.
    pub throws: bool,
}

const fn signature(op: Op, pointer: Option<usize>, size: Option<usize>) -> Signature {
    Signature { op, pointer, size, count: None, throws: false }
}

const FREE: Signature = signature(Op::Free, Some(0), None);
const MALLOC: Signature = signature(Op::Alloc, None, Some(0));
const CALLOC: Signature = Signature { count: Some(1), ..MALLOC };
const MEMALIGN: Signature = signature(Op::Alloc, None, Some(1));
const POSIX_MEMALIGN: Signature = signature(Op::AllocInto, Some(0), Some(2));
const REALLOC: Signature = signature(Op::Realloc, Some(0), Some(1));
const REALLOCARRAY: Signature = Signature { count: Some(2), ..REALLOC };
const NEW: Signature = Signature { throws: true, ..MALLOC };

/// The C library's function names. Other allocators export the same names with a prefix.
fn standard(name: &str) -> Option<Signature> {
    Some(match name {
        "malloc" | "valloc" | "pvalloc" => MALLOC,
        "calloc" => CALLOC,
        "memalign" | "aligned_alloc" => MEMALIGN,
        "posix_memalign" => POSIX_MEMALIGN,
        "realloc" => REALLOC,
        "reallocarray" => REALLOCARRAY,
        "reallocf" => Signature { op: Op::ReallocOrFree, ..REALLOC },
        "free" | "cfree" | "vfree" | "free_sized" | "free_aligned_sized" => FREE,
        // Google's tcmalloc has this one of jemalloc's functions too.
        "sdallocx" => FREE,
        _ => return None,
    })
}

fn jemalloc(name: &str) -> Option<Signature> {
    Some(match name {
        "mallocx" => MALLOC,
        "rallocx" => REALLOC,
        "xallocx" => Signature { op: Op::Resize, ..REALLOC },
        "dallocx" => FREE,
        _ => return None,
    })
}

fn tcmalloc(name: &str) -> Option<Signature> {
    Some(match name {
        "malloc_skip_new_handler" => MALLOC,
        _ if name.starts_with("new") => NEW,
        _ if name.starts_with("delete") => FREE,
        _ => return None,
    })
}

/// The `mi_heap_*` functions are left out, because `mi_heap_destroy` frees their blocks without a
/// call for each block.
fn mimalloc(name: &str) -> Option<Signature> {
    let name = name.strip_suffix("_at").unwrap_or(name);
    Some(match name.strip_suffix("_aligned").unwrap_or(name) {
        "malloc" | "zalloc" | "malloc_small" | "zalloc_small" => MALLOC,
        "umalloc" | "uzalloc" | "umalloc_small" | "uzalloc_small" => MALLOC,
        "calloc" | "mallocn" | "ucalloc" => CALLOC,
        "realloc" | "rezalloc" | "urealloc" => REALLOC,
        "reallocn" | "recalloc" => REALLOCARRAY,
        "free" | "free_size" | "free_small" | "ufree" => FREE,
        "strdup" | "strndup" => signature(Op::CopyString, None, None),
        "new" => NEW,
        // These are `noexcept`, so an exception from the new-handler ends the program anyway.
        "new_nothrow" | "new_aligned_nothrow" => MALLOC,
        "new_n" => Signature { throws: true, ..CALLOC },
        "new_realloc" => Signature { throws: true, ..REALLOC },
        "new_reallocn" => Signature { throws: true, ..REALLOCARRAY },
        _ => return None,
    })
}

fn returns_size(name: &str) -> bool {
    let prefixes = ["__size_returning_new", "tcmalloc_size_returning_operator_new"];
    let forms = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix));
    forms.is_some_and(|it| {
        it.split('_').all(|it| matches!(it, "" | "aligned" | "hot" | "cold" | "nothrow"))
    })
}

/// The global `operator new` and `operator delete`, without the placement forms. Those of Google's
/// tcmalloc may take a hint of how hot the block is, and may return its size beside its address.
fn operator(name: &str) -> Option<Signature> {
    if returns_size(name) {
        return Some(NEW);
    }
    let hints = ["12__hot_cold_t", "N8tcmalloc10hot_cold_tE"];
    let name = hints.iter().find_map(|hint| name.strip_suffix(hint)).unwrap_or(name);
    let (signature, rest) = match name.split_at_checked(4)? {
        ("_Znw" | "_Zna", rest) => (NEW, rest.strip_prefix('m')?),
        ("_Zdl" | "_Zda", rest) => {
            (FREE, rest.strip_prefix("Pv").map(|it| it.strip_prefix('m').unwrap_or(it))?)
        }
        _ => return None,
    };
    let rest = rest.strip_prefix("St11align_val_t").unwrap_or(rest);
    matches!(rest, "" | "RKSt9nothrow_t").then_some(signature)
}

/// The non-throwing function of the same allocator that can serve a call of the throwing function
/// `name`, and whether that function takes an alignment as its first argument.
pub fn non_throwing_variant(name: &str, signature: Signature) -> Option<(&'static str, bool)> {
    Some(match (signature.op, signature.count) {
        _ if returns_size(name) => return None,
        (Op::Realloc, None) => ("mi_realloc", false),
        (Op::Realloc, Some(_)) => ("mi_reallocn", false),
        (_, Some(_)) => ("mi_mallocn", false),
        // mimalloc can be built without the standard names.
        _ if name == "mi_new" => ("mi_malloc", false),
        _ if name == "mi_new_aligned" => ("mi_memalign", true),
        _ if name.contains("align") => ("memalign", true),
        _ => ("malloc", false),
    })
}

/// Which allocator a function belongs to, as far as its name tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Named(Allocator),
    /// A standard name, which belongs to whichever allocator the ELF file contains.
    File,
    /// A C++ operator. The standard library's version calls `malloc`, so that version needs no
    /// probe.
    Operator,
}

pub fn look_up(name: &str) -> Option<(Signature, Owner)> {
    type Extras = fn(&str) -> Option<Signature>;
    const PREFIXES: [(&str, Allocator, Extras); 4] = [
        ("je_", Allocator::Jemalloc, jemalloc),
        ("_rjem_", Allocator::Jemalloc, jemalloc),
        ("tc_", Allocator::Tcmalloc, tcmalloc),
        ("mi_", Allocator::Mimalloc, mimalloc),
    ];
    for (prefix, allocator, extras) in PREFIXES {
        if let Some(rest) = name.strip_prefix(prefix) {
            return standard(rest).or_else(|| extras(rest)).map(|it| (it, Owner::Named(allocator)));
        }
    }
    let of = |owner| move |signature| (signature, owner);
    standard(name)
        .map(of(Owner::File))
        .or_else(|| jemalloc(name).map(of(Owner::Named(Allocator::Jemalloc))))
        .or_else(|| operator(name).map(of(Owner::Operator)))
}

/// The allocator whose presence in a file this symbol proves. A prefix alone proves nothing, since
/// any program could use it.
pub fn marker(name: &str) -> Option<Allocator> {
    Some(match name {
        "mallocx"
        | "je_mallocx"
        | "_rjem_mallocx"
        | "je_malloc_default"
        | "_rjem_je_malloc_default" => Allocator::Jemalloc,
        "je_malloc_conf" | "_rjem_malloc_conf" => Allocator::Jemalloc,
        "tc_malloc_size" | "tc_version" => Allocator::Tcmalloc,
        "mi_process_init" | "_mi_malloc_generic" => Allocator::Mimalloc,
        "gnu_get_libc_version" | "_int_malloc" => Allocator::Glibc,
        "__dls3" | "__libc_malloc_impl" | "__malloc_replaced" | "__init_libc" => Allocator::Musl,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_and_member_operators_are_not_allocators() {
        for name in
            ["_ZnwmPv", "_ZdlPvS_", "_ZN3FoonwEm", "_ZnwmR5Arena", "xmalloc", "mi_heap_malloc"]
        {
            assert_eq!(look_up(name), None, "{name}");
        }
        assert_eq!(look_up("_ZnamSt11align_val_tRKSt9nothrow_t"), Some((NEW, Owner::Operator)));
        assert_eq!(look_up("_ZdlPvmSt11align_val_t"), Some((FREE, Owner::Operator)));
        assert_eq!(
            look_up("mi_aligned_alloc"),
            Some((MEMALIGN, Owner::Named(Allocator::Mimalloc)))
        );
        assert_eq!(
            look_up("mi_malloc_aligned_at"),
            Some((MALLOC, Owner::Named(Allocator::Mimalloc)))
        );
    }
}
