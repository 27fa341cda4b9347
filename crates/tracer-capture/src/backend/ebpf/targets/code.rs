//! The binaries that a process has mapped as code.

use std::{io, sync::Arc};

use rustc_hash::FxHashMap;
use tracer_format::recording::Limit;
use tracer_linux::{
    binary::{Binary, MAX_MAPPED},
    procfs::{self, Mapping, Root},
};

use super::{Target, Targets};
use crate::capture::prober::Subject;

/// How many files that cannot be read are named, at each look.
const MAX_NAMED: usize = 4;

impl Targets {
    /// Those of `mappings` that are of binaries. What cannot be read gets a caveat.
    pub(super) fn open_code(
        &self,
        target: &Target,
        root: &Root,
        mappings: &[Mapping],
    ) -> Vec<(Mapping, Arc<Binary>)> {
        let (mut opened, mut code, mut failures) = (FxHashMap::default(), Vec::new(), Vec::new());
        for mapping in mappings {
            let open = || match target.examined.get(&mapping.file) {
                _ if code.len() >= MAX_MAPPED => {
                    Err(io::Error::other(format!("{MAX_MAPPED} binaries are mapped before it")))
                }
                Some(known) if known.elf.is_unchanged() => Ok(Some(known.clone())),
                _ => self.library.open(root, mapping),
            };
            match opened.get(&mapping.file).cloned().map_or_else(open, Ok) {
                Ok(binary) => {
                    opened.insert(mapping.file, binary.clone());
                    code.extend(binary.map(|it| (mapping.clone(), it)));
                }
                // What is no regular file, such as a graphics driver's memory, holds no allocator.
                Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
                Err(error) => failures.push((mapping, error)),
            }
        }
        if self.scope.heap && !failures.is_empty() {
            let Subject { id, anchor, .. } = target.subject;
            let now = procfs::mappings(anchor).unwrap_or_default();
            let stays = |it: &Mapping| {
                now.binary_search_by_key(&it.range.start, |it| it.range.start)
                    .is_ok_and(|at| now[at] == *it)
            };
            for (mapping, error) in failures.into_iter().filter(|it| stays(it.0)).take(MAX_NAMED) {
                let path = mapping.path.display();
                let reason =
                    format!("{path} cannot be read ({error}), so any allocator in it is missed");
                self.caveat(id, Limit::NotProbed(reason));
            }
        }
        code
    }

    /// Returns those that are new to it, and lets go of those that it no longer needs.
    pub(super) fn note_examined(
        &mut self,
        target: &mut Target,
        code: &[(Mapping, Arc<Binary>)],
    ) -> Vec<Arc<Binary>> {
        let mut before = std::mem::take(&mut target.examined);
        let mut fresh = Vec::new();
        for (mapping, binary) in code {
            let known = target.examined.insert(mapping.file, binary.clone());
            if known.or(before.remove(&mapping.file)).is_none_or(|it| it.number != binary.number) {
                fresh.push(binary.clone());
            }
        }
        // Probes stay on a file that is unmapped, and are there when it comes back.
        let is_probed = |binary: &Binary| target.hooks.iter().any(|it| it.is_in(binary));
        target.examined.extend(before.into_iter().filter(|it| is_probed(&it.1)));
        fresh
    }
}
