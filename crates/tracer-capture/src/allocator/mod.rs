//! Finds the allocators in a binary, and plans where their probes go.

pub mod pool;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tracer_common::site::{Op, Site};
use tracer_format::{
    allocator_names::{self, Owner, Signature},
    recording::{Allocator, Limit},
};
use tracer_linux::{
    binary::{Binary, Elf, Function},
    sys::process::thread_time,
};

use crate::arch;
#[cfg(any(test, feature = "fuzzing"))]
pub use crate::arch::check_entry_site;

/// A limit on the symbols in one file that are named like allocator functions. No real file reaches
/// it.
const MAX_SYMBOLS: usize = 1024;

/// The thread's CPU time at which the analysis of one file's code is abandoned.
#[derive(Clone, Copy)]
struct Deadline(Duration);

impl Deadline {
    fn new() -> Self {
        Self(thread_time() + Duration::from_secs(10))
    }

    fn has_passed(self) -> bool {
        thread_time() > self.0
    }
}

/// A uprobe to attach, at an offset in its file.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The name of the probed function.
    pub name: String,
    pub offset: u64,
    pub site: Site,
}

/// The probes for one binary. They must be attached in the order of these fields, and each list in
/// its own order, so that an allocation is never observed while its free could be missed.
#[derive(Default)]
pub struct Plan {
    /// Instructions that return from the functions that must not get a return probe.
    pub exits: Vec<Probe>,
    /// The entries of the functions that are probed at `exits`, and of the functions that only
    /// free.
    pub entries: Vec<Probe>,
    /// Entries that get a return probe too.
    pub calls: Vec<Probe>,
    pub allocators: BTreeSet<Allocator>,
    pub functions: Vec<AllocatorFunction>,
    pub limits: Vec<Limit>,
    /// The probes of custom pools, which are attached last.
    pub pools: Vec<pool::PoolProbes>,
}

impl Plan {
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.exits.iter().chain(&self.entries).chain(&self.calls)
    }
}

/// A function of an allocator.
pub struct AllocatorFunction {
    /// The shortest of the function's symbol names.
    pub name: String,
    names: Vec<String>,
    pub function: Function,
    pub signature: Signature,
    pub allocator: Allocator,
}

/// A function that does the work of a throwing function, but returns null on failure.
#[derive(Clone, Copy)]
pub struct NothrowVariant<'a> {
    pub found: &'a AllocatorFunction,
    /// The function takes its first two arguments in the opposite order.
    pub swapped: bool,
}

impl AllocatorFunction {
    /// Whether the function is known to call no other allocator function.
    pub fn is_leaf(&self) -> bool {
        let plain = match self.name.as_str() {
            "malloc" | "je_malloc" | "_rjem_malloc" | "tc_malloc" | "mi_malloc" => true,
            name => name == "calloc" && self.allocator == Allocator::Glibc,
        };
        plain && !self.signature.throws && self.allocator != Allocator::Custom
    }

    /// Whether this is a `realloc` that calls no other allocating function, unless it is passed
    /// null or memory has run out.
    pub fn is_leaf_realloc(&self) -> bool {
        matches!(self.name.as_str(), "realloc" | "je_realloc" | "_rjem_realloc")
            && matches!(self.allocator, Allocator::Glibc | Allocator::Jemalloc)
    }

    /// Describes the function for a probe on its first instruction.
    pub fn site(&self) -> Site {
        let Signature { op, pointer, size, count, .. } = self.signature;
        let [pointer, size, count] = [pointer, size, count].map(|it| it.unwrap_or(0) as u8);
        let (counted, allocator) = (self.signature.count.is_some(), self.allocator as u8);
        Site { pointer, size, count, counted, allocator, ..Site::new(op) }
    }

    /// For a function that may throw, finds the equivalent in `all` that returns null instead.
    pub fn nothrow_variant<'a>(&self, all: &'a [Self]) -> Option<NothrowVariant<'a>> {
        let (name, swapped) = allocator_names::non_throwing_variant(&self.name, self.signature)?;
        let fits = |it: &&Self| it.names.iter().any(|it| it == name) && !it.signature.throws;
        Some(NothrowVariant { found: all.iter().find(fits)?, swapped })
    }
}

/// Plans the probes for the allocators in `binary`. `return_probes` says whether the kernel's
/// return probes are usable.
pub fn plan(binary: &Binary, return_probes: bool) -> Plan {
    let (mut plan, mut found, deadline) = (Plan::default(), find(binary), Deadline::new());
    // Functions that free are attached first, then `realloc`, then those that only allocate.
    found.sort_by_key(|it| (it.signature.op != Op::Free, !it.site().cookie(0).replaces()));
    for function in &found {
        if !deadline.has_passed()
            && add_probes(&mut plan, binary, function, return_probes, deadline).is_some()
        {
            plan.allocators.insert(function.allocator);
        } else {
            // With some of its functions missing, an allocator's figures would be wrong.
            let reason = format!(
                "the code of {} in {} cannot be read",
                function.name,
                binary.path.display()
            );
            return Plan { limits: vec![Limit::NotProbed(reason)], ..Plan::default() };
        }
    }
    plan.exits.sort_by_key(|exit| exit.offset);
    plan.exits.dedup_by_key(|exit| exit.offset);
    let elf = &binary.elf;
    if is_go(elf) {
        plan.limits.push(Limit::GoHeap);
    } else if found.is_empty()
        && elf.is_static
        && !elf.has_section(".symtab")
        && binary.debug.is_none()
    {
        plan.limits.push(Limit::NoSymbols);
    }
    plan.functions = found;
    plan
}

pub fn is_go(elf: &Elf) -> bool {
    elf.has_section(".go.buildinfo") || elf.has_section(".note.go.buildid")
}

/// Finds the allocator functions in a binary. A function with several names is listed once.
fn find(binary: &Binary) -> Vec<AllocatorFunction> {
    let (mut named, mut present, mut loader) = (Vec::new(), BTreeSet::new(), false);
    binary.symbols(|name, function| {
        let Ok(name) = str::from_utf8(name) else { return };
        present.extend(allocator_names::marker(name));
        loader |= name == "_rtld_global";
        if let (Some(function), Some((signature, owner))) =
            (function, allocator_names::look_up(name))
            && named.len() < MAX_SYMBOLS
        {
            named.push((name.to_owned(), function, signature, owner));
        }
    });
    // CPython has a copy of mimalloc, which it uses only on request, and through inlined code.
    if binary.python().is_some() {
        present.remove(&Allocator::Mimalloc);
    }
    // glibc's loader has a small private allocator that it uses until libc is ready, and the gate's
    // functions only forward. Neither is traced.
    if loader || binary.is_gate() {
        return Vec::new();
    }
    let defines = |wanted: &str| {
        named.iter().find(|(name, ..)| name == wanted).map(|&(_, function, ..)| function)
    };
    let is_malloc = |name| defines(name).is_some() && defines(name) == defines("malloc");
    let replacement = [Allocator::Jemalloc, Allocator::Tcmalloc, Allocator::Mimalloc];
    let replacement = replacement.into_iter().find(|it| present.contains(it));
    let libc = [Allocator::Glibc, Allocator::Musl].into_iter().find(|it| present.contains(it));
    // A static program can link a prefixed allocator next to its libc's. `malloc` then remains
    // libc's.
    let takes_over = libc.is_none()
        || defines("mallocx").is_some()
        || is_malloc("tc_malloc")
        || is_malloc("mi_malloc");
    let of_file = replacement.filter(|_| takes_over).or(libc).unwrap_or(Allocator::Custom);
    let has_pair = defines("malloc").is_some() && defines("free").is_some();

    let mut found: BTreeMap<u64, AllocatorFunction> = BTreeMap::new();
    for (name, function, signature, owner) in named {
        let allocator = match owner {
            Owner::Named(allocator) => Some(allocator).filter(|it| present.contains(it)),
            Owner::Operator => {
                replacement.or((of_file == Allocator::Custom && has_pair).then_some(of_file))
            }
            // A libc's `reallocarray` calls its `realloc`.
            Owner::File if name == "reallocarray" && Some(of_file) == libc => None,
            // Without both `malloc` and `free`, such a name is a compatibility layer or an
            // unrelated function.
            Owner::File => Some(of_file).filter(|&it| it != Allocator::Custom || has_pair),
        };
        let Some(allocator) = allocator else { continue };
        let known = found.entry(function.address).or_insert(AllocatorFunction {
            name: name.clone(),
            names: Vec::new(),
            function,
            signature,
            allocator,
        });
        known.signature.throws |= signature.throws;
        known.names.push(name.clone());
        if name.len() < known.name.len() {
            known.name = name;
        }
    }
    found.into_values().collect()
}

/// Adds the probes of one function to the plan. Returns `None` if its code cannot be analysed.
fn add_probes(
    plan: &mut Plan,
    binary: &Binary,
    found: &AllocatorFunction,
    return_probes: bool,
    deadline: Deadline,
) -> Option<()> {
    let AllocatorFunction { name, function, signature, allocator, .. } = found;
    let code = arch::function_code(binary, *function)?;
    let entry = arch::entry_site(
        &code,
        function.address,
        [signature.pointer, signature.size, signature.count],
    );
    let [pointer, size, count] = entry.registers;
    let mut site = Site { pointer, size, count, stepped: entry.stepped, ..found.site() };
    let probe = |address, site| {
        Some(Probe { name: name.clone(), offset: binary.elf.offset_of(address)?, site })
    };
    // A return probe replaces the return address, so an exception that unwinds through the function
    // aborts the program. An unfamiliar allocator might throw too. Such functions are probed at
    // their return instructions instead.
    if signature.op == Op::Free {
        plan.entries.push(probe(entry.address, site)?);
    } else if return_probes && !signature.throws && *allocator != Allocator::Custom {
        site.leaf = found.is_leaf();
        plan.calls.push(probe(entry.address, site)?);
    } else {
        let exits = arch::exit_sites(binary, function.address, || deadline.has_passed())?;
        site.defers_to_nested_call = signature.throws || exits.escapes;
        plan.entries.push(probe(entry.address, site)?);
        for (address, arch::ExitSite { register, stepped }) in exits.returns {
            plan.exits.push(probe(
                address,
                Site { pointer: register, stepped, ..Site::new(Op::Return) },
            )?);
        }
    }
    Some(())
}
