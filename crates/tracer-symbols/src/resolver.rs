//! Resolves addresses in binaries to symbols, using the best source that can be read.

use std::{cell::OnceCell, sync::Arc};

use tracer_format::{escape, recording::Symbol};
use tracer_linux::binary::{Binary, Function};

use crate::{
    linked_files::LinkedFiles,
    process::SymbolizerProcess,
    protocol::{Lookup, Query, Request, truncate_name},
};

/// A source that has failed this often is treated as broken, since each attempt would parse it
/// again.
const MAX_FAILURES: u32 = 16;
const ADDRESSES_PER_REQUEST: usize = 256;
/// The memory limit for all names and paths. Frames stay unresolved once it is reached.
const MAX_SYMBOL_BYTES: usize = 1 << 30;
const MAX_NON_UTF8_NAMES: usize = 1024;

/// Where names can come from.
#[derive(Clone, Copy)]
struct Source {
    /// True for the separate debug file, false for the binary itself.
    separate: bool,
    /// True for DWARF, false for the symbol table.
    dwarf: bool,
}

/// In order of preference.
const SOURCES: [Source; 4] = [
    Source { separate: true, dwarf: true },
    Source { separate: false, dwarf: true },
    Source { separate: true, dwarf: false },
    Source { separate: false, dwarf: false },
];

/// A binary, with the state that the [`Resolver`] keeps for it.
pub struct RegisteredBinary {
    pub binary: Arc<Binary>,
    number: u64,
    /// The number of failures of each of [`SOURCES`].
    failures: [u32; SOURCES.len()],
    may_have_linked_files: bool,
    /// The functions whose names are not UTF-8, which blazesym refuses.
    non_utf8_names: OnceCell<Vec<(Function, String)>>,
}

impl RegisteredBinary {
    fn non_utf8_symbol(&self, address: u64) -> Option<Symbol> {
        let functions = self.non_utf8_names.get_or_init(|| {
            let mut functions = Vec::new();
            self.binary.symbols(|name, function| {
                let is_wanted =
                    functions.len() < MAX_NON_UTF8_NAMES && str::from_utf8(name).is_err();
                let function = function.filter(|_| is_wanted);
                functions.extend(
                    function.map(|function| (function, truncate_name(escape::bytes(name)))),
                );
            });
            functions
        });
        let (_, name) = functions
            .iter()
            .find(|(function, _)| address.wrapping_sub(function.address) < function.size)?;
        Some(Symbol::named(name.clone()))
    }
}

#[derive(Default)]
pub struct Resolver {
    process: SymbolizerProcess,
    registered: u64,
    symbol_bytes: usize,
    /// One sentence for each file that could not be read.
    pub warnings: Vec<String>,
}

impl Resolver {
    pub fn register(&mut self, binary: Arc<Binary>) -> RegisteredBinary {
        self.registered += 1;
        RegisteredBinary {
            binary,
            number: self.registered,
            failures: [0; _],
            may_have_linked_files: true,
            non_utf8_names: OnceCell::new(),
        }
    }

    /// The functions at each address, outermost first. An unresolved address has none.
    pub fn resolve(&mut self, entry: &mut RegisteredBinary, addresses: &[u64]) -> Vec<Vec<Symbol>> {
        let Binary { elf, debug, .. } = &*entry.binary.clone();
        let mut names = vec![Vec::new(); addresses.len()];
        if !elf.is_unchanged() || debug.as_ref().is_some_and(|debug| !debug.is_unchanged()) {
            return names;
        }
        let batches =
            addresses.chunks(ADDRESSES_PER_REQUEST).zip(names.chunks_mut(ADDRESSES_PER_REQUEST));
        for (addresses, names) in batches {
            (0..SOURCES.len())
                .for_each(|source| self.resolve_from(entry, source, addresses, names));
            if entry.may_have_linked_files && self.symbol_bytes <= MAX_SYMBOL_BYTES {
                let (process, binary) = (&mut self.process, &*entry.binary);
                let file = entry.number * 2 + u64::from(debug.is_some());
                let entries = addresses.iter().copied().zip(&mut *names).collect();
                entry.may_have_linked_files =
                    LinkedFiles { process, binary, file }.improve(entries).is_some();
            }
            self.symbol_bytes += (names.iter().flatten())
                .map(|symbol| size_of::<Symbol>() + symbol.name.len() + symbol.file.len())
                .sum::<usize>();
        }
        names
    }

    /// Fills in the entries of `names` that are still empty, from one source.
    fn resolve_from(
        &mut self,
        entry: &mut RegisteredBinary,
        source: usize,
        addresses: &[u64],
        names: &mut [Vec<Symbol>],
    ) {
        let (binary, Source { separate, dwarf }) = (entry.binary.clone(), SOURCES[source]);
        let Some(elf) = (if separate { binary.debug.as_ref() } else { Some(&binary.elf) }) else {
            return;
        };
        let unresolved =
            addresses.iter().copied().zip(names).filter(|(_, symbols)| symbols.is_empty());
        let (addresses, names): (Vec<_>, Vec<_>) = unresolved.unzip();
        if names.is_empty()
            || entry.failures[source] >= MAX_FAILURES
            || self.symbol_bytes > MAX_SYMBOL_BYTES
        {
            return;
        }
        let supplement = binary.supplement.as_ref().filter(|_| elf.has_section(".debug_info"));
        let files: Vec<_> = [elf].into_iter().chain(supplement).collect();
        let file = entry.number * 2 + u64::from(separate);
        let query = Query::Symbols(Request { file, dwarf, addresses: addresses.clone() });
        let is_valid = |lookups: &Vec<Lookup>| lookups.len() == addresses.len();
        let lookups =
            self.process.request(&files, file, &query, is_valid).unwrap_or_else(|reason| {
                entry.failures[source] = MAX_FAILURES;
                let (what, lost) =
                    if dwarf { ("debug data", "lines") } else { ("symbol table", "names") };
                let path = escape::text(&binary.path);
                self.warnings.push(format!(
                    "the {what} of {path} is skipped because {reason}; its frames have no {lost}"
                ));
                Vec::new()
            });
        for ((lookup, address), name) in lookups.into_iter().zip(addresses).zip(names) {
            match lookup.or_else(|error| {
                entry.non_utf8_symbol(address).map(|symbol| vec![symbol]).ok_or(error)
            }) {
                Ok(symbols) => *name = symbols,
                Err(error) => {
                    log::debug!(
                        "symbols of {}",
                        escape::text(format!("{}: {error}", binary.path.display()))
                    );
                    entry.failures[source] += 1;
                }
            }
        }
    }
}
