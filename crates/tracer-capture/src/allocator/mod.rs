//! Finds the allocators in a binary, and plans where their probes go.

pub mod pool;
mod x86_64;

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
    binary::{Binary, Function},
    sys::process::thread_time,
};

#[cfg(any(test, feature = "fuzzing"))]
pub use self::arch::check_entry_site;
use self::x86_64 as arch;

const LONGEST_FUNCTION: u64 = 1 << 20;
/// No file has this many symbols with the names of allocators' functions.
const MAX_NAMED: usize = 1024;

/// The CPU time at which the reading of one file's code is given up.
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

/// A probe's place in its file.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The function that it is for.
    pub name: String,
    pub offset: u64,
    pub site: Site,
}

/// The probes of one binary. Attached in the order of these fields, and each list in its own order,
/// no block can be seen allocated before its free could be.
#[derive(Default)]
pub struct Plan {
    /// Instructions that return from the functions that must not get a return probe.
    pub exits: Vec<Probe>,
    /// The entries of those functions, and of the ones that only free.
    pub entries: Vec<Probe>,
    /// Entries that get a return probe too.
    pub calls: Vec<Probe>,
    pub allocators: BTreeSet<Allocator>,
    pub functions: Vec<Found>,
    pub limits: Vec<Limit>,
    /// These are attached last.
    pub pools: Vec<pool::Found>,
}

impl Plan {
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.exits.iter().chain(&self.entries).chain(&self.calls)
    }
}

/// A function of an allocator.
pub struct Found {
    /// The shortest of its names.
    pub name: String,
    names: Vec<String>,
    pub function: Function,
    pub signature: Signature,
    pub allocator: Allocator,
}

impl Found {
    pub fn code(&self, binary: &Binary) -> Option<Vec<u8>> {
        binary.elf.loaded(self.function.address, self.function.size.min(LONGEST_FUNCTION))
    }

    /// It calls no other function of an allocator.
    pub fn is_leaf(&self) -> bool {
        let plain = match self.name.as_str() {
            "malloc" | "je_malloc" | "_rjem_malloc" | "tc_malloc" | "mi_malloc" => true,
            name => name == "calloc" && self.allocator == Allocator::Glibc,
        };
        plain && !self.signature.throws && self.allocator != Allocator::Custom
    }

    /// It is a `realloc` that calls no other function that allocates, unless it is given null or
    /// memory has run out.
    pub fn is_leaf_with_block(&self) -> bool {
        matches!(self.name.as_str(), "realloc" | "je_realloc" | "_rjem_realloc")
            && matches!(self.allocator, Allocator::Glibc | Allocator::Jemalloc)
    }

    /// With the arguments where they are at its entry.
    pub fn site(&self) -> Site {
        let Signature { op, pointer, size, count, .. } = self.signature;
        let [pointer, size, count] = [pointer, size, count].map(|it| it.unwrap_or(0) as u8);
        let (counted, allocator) = (self.signature.count.is_some(), self.allocator as u8);
        Site { pointer, size, count, counted, allocator, ..Site::new(op) }
    }

    /// For a function that may throw, the one among `all` that does the same and returns null
    /// instead, and whether that takes its first two arguments the other way round.
    pub fn twin<'a>(&self, all: &'a [Self]) -> Option<(&'a Self, bool)> {
        let (name, swapped) = allocator_names::twin(&self.name, self.signature);
        let fits = |it: &&Self| it.names.iter().any(|it| it == name) && !it.signature.throws;
        Some((all.iter().find(fits)?, swapped))
    }
}

/// `return_probes` says whether the kernel's can be used at all.
pub fn plan(binary: &Binary, return_probes: bool) -> Plan {
    let (mut plan, mut found, deadline) = (Plan::default(), find(binary), Deadline::new());
    // What frees comes first, and `realloc` frees too.
    found.sort_by_key(|it| {
        (it.signature.op != Op::Free, matches!(it.signature.op, Op::Alloc | Op::AllocInto))
    });
    for function in &found {
        if !deadline.has_passed()
            && add(&mut plan, binary, function, return_probes, deadline).is_some()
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
    if elf.has_section(".go.buildinfo") || elf.has_section(".note.go.buildid") {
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

/// One entry for each function, however many names it has.
fn find(binary: &Binary) -> Vec<Found> {
    let (mut named, mut present, mut loader) = (Vec::new(), BTreeSet::new(), false);
    binary.symbols(|name, function| {
        let Ok(name) = str::from_utf8(name) else { return };
        present.extend(allocator_names::marker(name));
        loader |= name == "_rtld_global";
        if let (Some(function), Some((signature, owner))) =
            (function, allocator_names::look_up(name))
            && named.len() < MAX_NAMED
        {
            named.push((name.to_owned(), function, signature, owner));
        }
    });
    // glibc's loader has a small allocator of its own for the time before libc is ready.
    if loader || binary.is_gate() {
        return Vec::new();
    }
    let defines = |wanted: &str| named.iter().find(|it| it.0 == wanted).map(|it| it.1);
    let is_malloc = |name| defines(name).is_some() && defines(name) == defines("malloc");
    let replacement = [Allocator::Jemalloc, Allocator::Tcmalloc, Allocator::Mimalloc];
    let replacement = replacement.into_iter().find(|it| present.contains(it));
    let libc = [Allocator::Glibc, Allocator::Musl].into_iter().find(|it| present.contains(it));
    // Both are in one file where a static program links a prefixed allocator beside its libc's.
    let takes_over = libc.is_none()
        || defines("mallocx").is_some()
        || is_malloc("tc_malloc")
        || is_malloc("mi_malloc");
    let of_file = replacement.filter(|_| takes_over).or(libc).unwrap_or(Allocator::Custom);
    let has_pair = defines("malloc").is_some() && defines("free").is_some();

    let mut found: BTreeMap<u64, Found> = BTreeMap::new();
    for (name, function, signature, owner) in named {
        let allocator = match owner {
            Owner::Named(allocator) => Some(allocator).filter(|it| present.contains(it)),
            Owner::Operator => {
                replacement.or((of_file == Allocator::Custom && has_pair).then_some(of_file))
            }
            // A libc's `reallocarray` calls its `realloc`.
            Owner::File if name == "reallocarray" && Some(of_file) == libc => None,
            // Alone, these names are a compatibility layer or a function that means something else.
            Owner::File => Some(of_file).filter(|&it| it != Allocator::Custom || has_pair),
        };
        let Some(allocator) = allocator else { continue };
        let known = found.entry(function.address).or_insert(Found {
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

fn add(
    plan: &mut Plan,
    binary: &Binary,
    found: &Found,
    return_probes: bool,
    deadline: Deadline,
) -> Option<()> {
    let Found { name, function, signature, allocator, .. } = found;
    let code = found.code(binary)?;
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
    // A return probe replaces the return address. An exception that meets it aborts the program,
    // and we cannot know that an unfamiliar allocator throws none.
    if signature.op == Op::Free {
        plan.entries.push(probe(entry.address, site)?);
    } else if return_probes && !signature.throws && *allocator != Allocator::Custom {
        site.leaf = found.is_leaf();
        plan.calls.push(probe(entry.address, site)?);
    } else {
        let exits = arch::exits(binary, function.address, deadline)?;
        site.yields = signature.throws || exits.escapes;
        plan.entries.push(probe(entry.address, site)?);
        for (address, arch::Exit { register, stepped }) in exits.returns {
            plan.exits.push(probe(
                address,
                Site { pointer: register, stepped, ..Site::new(Op::Return) },
            )?);
        }
    }
    Some(())
}
