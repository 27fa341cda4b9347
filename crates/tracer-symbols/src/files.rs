//! Names addresses in binaries, from the best of their sources that can be read.

use std::{cell::OnceCell, sync::Arc};

use tracer_format::{escape, recording::Symbol};
use tracer_linux::binary::{Binary, Function};

use super::{
    reader::{self, Question},
    warden::Warden,
};

/// A source that has failed this often is broken as a whole, and each try would parse it again.
const MAX_FAILURES: u32 = 16;
const ADDRESSES_A_QUESTION: usize = 256;
/// The bytes of all names and paths. Later frames stay unresolved.
const MAX_TEXT: usize = 1 << 30;
const MAX_MISSPELT: usize = 1024;

/// Where names can come from.
#[derive(Clone, Copy)]
struct Source {
    /// The debug file, or else the binary.
    separate: bool,
    /// Its DWARF, or else its symbol table.
    dwarf: bool,
}

/// The best comes first.
const SOURCES: [Source; 4] = [
    Source { separate: true, dwarf: true },
    Source { separate: false, dwarf: true },
    Source { separate: true, dwarf: false },
    Source { separate: false, dwarf: false },
];

/// A binary, and how its sources have fared.
pub struct Known {
    pub binary: Arc<Binary>,
    number: u64,
    /// Of each of [`SOURCES`].
    failures: [u32; SOURCES.len()],
    /// The functions whose names are not UTF-8, which blazesym refuses.
    misspelt: OnceCell<Vec<(Function, String)>>,
}

impl Known {
    fn misspelt(&self, address: u64) -> Option<Symbol> {
        let functions = self.misspelt.get_or_init(|| {
            let mut functions = Vec::new();
            self.binary.symbols(|name, function| {
                let is_wanted = functions.len() < MAX_MISSPELT && str::from_utf8(name).is_err();
                let function = function.filter(|_| is_wanted);
                functions.extend(function.map(|it| (it, reader::bounded(escape::bytes(name)))));
            });
            functions
        });
        let (_, name) =
            functions.iter().find(|(it, _)| address.wrapping_sub(it.address) < it.size)?;
        Some(Symbol::named(name.clone()))
    }
}

#[derive(Default)]
pub struct Files {
    warden: Warden,
    known: u64,
    text: usize,
    /// Each is a sentence on a file that could not be read.
    pub warnings: Vec<String>,
}

impl Files {
    pub fn know(&mut self, binary: Arc<Binary>) -> Known {
        self.known += 1;
        Known { binary, number: self.known, failures: [0; _], misspelt: OnceCell::new() }
    }

    /// The functions at each address, outermost first, or none.
    pub fn resolve(&mut self, known: &mut Known, addresses: &[u64]) -> Vec<Vec<Symbol>> {
        let Binary { elf, debug, .. } = &*known.binary.clone();
        let mut names = vec![Vec::new(); addresses.len()];
        if !elf.is_unchanged() || debug.as_ref().is_some_and(|it| !it.is_unchanged()) {
            return names;
        }
        let pieces =
            addresses.chunks(ADDRESSES_A_QUESTION).zip(names.chunks_mut(ADDRESSES_A_QUESTION));
        for (addresses, names) in pieces {
            (0..SOURCES.len()).for_each(|source| self.ask(known, source, addresses, names));
        }
        names
    }

    /// Fills in those of `names` that are still empty.
    fn ask(
        &mut self,
        known: &mut Known,
        source: usize,
        addresses: &[u64],
        names: &mut [Vec<Symbol>],
    ) {
        let (binary, Source { separate, dwarf }) = (known.binary.clone(), SOURCES[source]);
        let Some(elf) = (if separate { binary.debug.as_ref() } else { Some(&binary.elf) }) else {
            return;
        };
        let open = addresses.iter().copied().zip(names).filter(|it| it.1.is_empty());
        let (addresses, names): (Vec<_>, Vec<_>) = open.unzip();
        if names.is_empty() || known.failures[source] >= MAX_FAILURES || self.text > MAX_TEXT {
            return;
        }
        let supplement = binary.supplement.as_ref().filter(|_| elf.has_section(".debug_info"));
        let files: Vec<_> = [elf].into_iter().chain(supplement).collect();
        let question = Question { file: known.number * 2 + u64::from(separate), dwarf, addresses };
        let answers = self.warden.ask(&files, &question).unwrap_or_else(|reason| {
            known.failures[source] = MAX_FAILURES;
            let (what, lost) =
                if dwarf { ("debug data", "lines") } else { ("symbol table", "names") };
            let path = escape::text(&binary.path);
            self.warnings.push(format!(
                "the {what} of {path} is passed over, since {reason}; its frames have no {lost}"
            ));
            Vec::new()
        });
        for ((answer, address), name) in answers.into_iter().zip(question.addresses).zip(names) {
            match answer.or_else(|error| known.misspelt(address).map(|it| vec![it]).ok_or(error)) {
                Ok(symbols) => *name = symbols,
                Err(error) => {
                    log::debug!(
                        "symbols of {}",
                        escape::text(format!("{}: {error}", binary.path.display()))
                    );
                    known.failures[source] += 1;
                }
            }
            self.text += name
                .iter()
                .map(|it| size_of::<Symbol>() + it.name.len() + it.file.len())
                .sum::<usize>();
        }
    }
}
