//! Opens the binaries that a process has mapped as code.

use std::{io, sync::Arc};

use rustc_hash::FxHashMap;
use tracer_format::recording::Limit;
use tracer_linux::{
    binary::{Binary, Library, MAX_MAPPED},
    procfs::{self, FileKey, Mapping, Root},
};

use super::prober::Hook;

/// How many unreadable files are named each time that a process is examined.
const MAX_NAMED: usize = 4;

/// The binaries that one process maps or has probes in. A binary keeps its number while it is here.
#[derive(Default)]
pub struct OpenBinaries(FxHashMap<FileKey, Arc<Binary>>);

#[derive(Default)]
pub struct Opened<'a> {
    pub code: Vec<(Mapping, Arc<Binary>)>,
    failures: Vec<(&'a Mapping, io::Error)>,
}

impl OpenBinaries {
    /// Opens those of `mappings` that are binaries.
    pub fn open<'a>(&self, library: &Library, root: &Root, mappings: &'a [Mapping]) -> Opened<'a> {
        let (mut by_file, mut opened) = (FxHashMap::default(), Opened::default());
        for mapping in mappings {
            let open = || match self.0.get(&mapping.file) {
                _ if opened.code.len() >= MAX_MAPPED => {
                    Err(io::Error::other(format!("{MAX_MAPPED} binaries are mapped before it")))
                }
                Some(known) if known.elf.is_unchanged() => Ok(Some(known.clone())),
                _ => library.open(root, mapping),
            };
            match by_file.get(&mapping.file).cloned().map_or_else(open, Ok) {
                Ok(binary) => {
                    by_file.insert(mapping.file, binary.clone());
                    opened.code.extend(binary.map(|binary| (mapping.clone(), binary)));
                }
                // Only a regular file can hold an allocator. This may be a graphics driver's memory.
                Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
                Err(error) => opened.failures.push((mapping, error)),
            }
        }
        opened
    }

    /// Keeps the binaries of `code` and of `hooks`, drops the others, and returns the new ones.
    pub fn keep(&mut self, code: &[(Mapping, Arc<Binary>)], hooks: &[Hook]) -> Vec<Arc<Binary>> {
        let mut before = std::mem::take(&mut self.0);
        let mut new = Vec::new();
        for (mapping, binary) in code {
            let known =
                self.0.insert(mapping.file, binary.clone()).or(before.remove(&mapping.file));
            if known.is_none_or(|known| known.number != binary.number) {
                new.push(binary.clone());
            }
        }
        // Probes stay on a file that is unmapped, and apply again if it is mapped again.
        let is_probed = |binary: &Binary| hooks.iter().any(|hook| hook.is_in(binary));
        self.0.extend(before.into_iter().filter(|(_, binary)| is_probed(binary)));
        new
    }
}

impl Opened<'_> {
    /// Names the files that could not be read and that the process of thread `tid` still maps.
    pub fn caveats(&self, tid: u32) -> impl Iterator<Item = Limit> {
        let current = if self.failures.is_empty() { None } else { procfs::mappings(tid).ok() };
        let current = current.unwrap_or_default();
        let is_mapped = move |mapping: &Mapping| {
            let found = current.binary_search_by_key(&mapping.range.start, |it| it.range.start);
            found.is_ok_and(|index| current[index] == *mapping)
        };
        let lasting = self.failures.iter().filter(move |(mapping, _)| is_mapped(mapping));
        lasting.take(MAX_NAMED).map(|(mapping, error)| {
            let path = mapping.path.display();
            Limit::NotProbed(format!(
                "{path} cannot be read ({error}), so any allocator in it is missed"
            ))
        })
    }
}
