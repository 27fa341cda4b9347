//! Passes the symbolizer process the files that a binary's DWARF refers to, and takes the names from them.

use std::{collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use tracer_format::recording::Symbol;
use tracer_linux::binary::{Binary, Elf};

use crate::{
    process::SymbolizerProcess,
    protocol::{Linked, LinkedLookup, Query, Request, UNNAMED},
};

/// An address, and the symbols that are known for it.
type Entry<'a> = (u64, &'a mut Vec<Symbol>);

pub struct LinkedFiles<'a> {
    pub process: &'a mut SymbolizerProcess,
    pub binary: &'a Binary,
    /// The number of the file with the DWARF, as in a [`Request`].
    pub file: u64,
}

impl LinkedFiles<'_> {
    /// Returns `None` if it is of no use to ask about this binary again.
    pub fn improve(&mut self, mut entries: Vec<Entry>) -> Option<()> {
        let binary = self.binary;
        if let Some(supplement) = &binary.supplement {
            entries.retain(|(_, symbols)| symbols.iter().any(|it| it.name == UNNAMED));
            return self.ask(entries, Linked::Supplement, Some(supplement)).map(drop);
        }
        binary.with_dwarf().has_section(".debug_addr").then_some(())?;
        let package = binary.split_package();
        let second = if package.is_some() { Linked::Package } else { Linked::Nothing };
        for (path, entries) in self.ask(entries, second, package.as_ref())? {
            if let Some(unit) = binary.split_unit(Path::new(OsStr::from_bytes(&path))) {
                self.ask(entries, Linked::Unit(path), Some(&unit))?;
            }
        }
        Some(())
    }

    /// Returns the entries that need a `.dwo` file, by its path.
    fn ask<'a>(
        &mut self,
        entries: Vec<Entry<'a>>,
        kind: Linked,
        second: Option<&Elf>,
    ) -> Option<BTreeMap<Vec<u8>, Vec<Entry<'a>>>> {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        if entries.is_empty() {
            return Some(waiting);
        }
        let files = Vec::from_iter([self.binary.with_dwarf()].into_iter().chain(second));
        let addresses = entries.iter().map(|&(address, _)| address).collect();
        let query = Query::LinkedSymbols(Request { file: self.file, dwarf: true, addresses }, kind);
        let lookups: Vec<LinkedLookup> =
            self.process.request(&files, self.file, &query, |_| true).ok()?;
        (lookups.len() == entries.len()).then_some(())?;
        for ((address, symbols), lookup) in entries.into_iter().zip(lookups) {
            match lookup {
                LinkedLookup::Needs(path) => {
                    waiting.entry(path).or_default().push((address, symbols))
                }
                LinkedLookup::Found(mut found) if !found.is_empty() => {
                    // The symbol table has the whole name of the outermost function.
                    if let Some(known) = symbols.first().filter(|it| it.name != UNNAMED) {
                        found[0].name.clone_from(&known.name);
                    }
                    if found[0].name != UNNAMED {
                        *symbols = found;
                    }
                }
                LinkedLookup::Found(_) => {}
            }
        }
        Some(waiting)
    }
}
