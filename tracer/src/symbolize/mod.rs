//! Names a frame: its function, the functions inlined there, and their files and lines.

mod debuginfod;
mod later;
mod perf_map;

use std::{cell::OnceCell, os::unix::ffi::OsStrExt, sync::Arc};

use blazesym::symbolize::{self as blaze, CodeInfo, Input, Sym, Symbolized, source};
use rustc_hash::FxHashMap;

pub use self::later::Later;
use self::perf_map::PerfMap;
use crate::{
    binary::{Binary, Elf, Function, demangle},
    ids::{ModuleId, ProcessId},
    inert,
    procfs::{Root, path_of},
    recording::{Frame, KERNEL, Module, Placement, Record, Symbol},
};

/// A source that has failed this often is broken as a whole, and each try would parse it again.
const MOST_FAILURES: u32 = 16;

const LONGEST_KERNEL_FUNCTION: usize = 128 << 10;

struct Known {
    id: ModuleId,
    /// blazesym knows a file by its descriptor's number, which must not pass to another file.
    binary: Arc<Binary>,
    /// Where to look, best first, and how often each has failed.
    sources: Vec<(source::Source<'static>, u32)>,
    /// The functions whose names are not UTF-8, which blazesym refuses.
    misspelt: OnceCell<Vec<(Function, String)>>,
}

impl Known {
    fn new(id: ModuleId, binary: Arc<Binary>) -> Self {
        let debug = binary.debug.iter().map(|debug| source(debug, true));
        let sources = debug.chain([true, false].map(|dwarf| source(&binary.elf, dwarf)));
        let sources = sources.map(|source| (source, 0)).collect();
        Self { id, binary, sources, misspelt: OnceCell::new() }
    }

    fn resolve(&mut self, blaze: &blaze::Symbolizer, address: u64) -> Option<Vec<Symbol>> {
        let Self { binary, sources, misspelt, .. } = self;
        for (source, failures) in sources.iter_mut().filter(|source| source.1 < MOST_FAILURES) {
            match blaze.symbolize_single(source, Input::VirtOffset(address)) {
                Ok(Symbolized::Sym(symbol)) if is_certain(&symbol) => return Some(spell(&symbol)),
                Ok(_) => {}
                Err(error) => {
                    let mut functions = misspelt.get_or_init(|| misspelt_functions(binary)).iter();
                    if let Some((_, name)) =
                        functions.find(|(it, _)| address.wrapping_sub(it.address) < it.size)
                    {
                        return Some(vec![Symbol {
                            name: name.clone(),
                            file: String::new(),
                            line: 0,
                        }]);
                    }
                    log::debug!("symbols of {}: {error:#}", binary.path.display());
                    *failures += 1;
                }
            }
        }
        None
    }
}

fn misspelt_functions(binary: &Binary) -> Vec<(Function, String)> {
    let mut functions = Vec::new();
    binary.symbols(|name, function| {
        functions.extend(
            function.filter(|_| str::from_utf8(name).is_err()).map(|it| (it, inert::bytes(name))),
        );
    });
    functions
}

#[derive(Default)]
pub struct Symbolizer {
    blaze: blaze::Symbolizer,
    modules: FxHashMap<usize, Known>,
    kernel: Option<ModuleId>,
    perf_maps: FxHashMap<ProcessId, PerfMap>,
}

impl Symbolizer {
    /// The frame's record, after its module's if that is new.
    pub fn in_file(&mut self, binary: &Arc<Binary>, offset: u64, records: &mut Vec<Record>) {
        let id = self.next_module();
        let known = self.modules.entry(binary.number).or_insert_with(|| {
            let path = inert::text(&binary.path);
            let Elf { build_id, segments, .. } = &binary.elf;
            let placement = Placement { build_id: build_id.clone(), segments: segments.clone() };
            records.extend((!build_id.is_empty()).then_some(placement.into()));
            records.push(Module { path, build_id: build_id.clone() }.into());
            Known::new(id, binary.clone())
        });
        let intact =
            binary.elf.is_unchanged() && binary.debug.as_ref().is_none_or(Elf::is_unchanged);
        let address = binary.elf.address_of(offset).filter(|_| intact);
        let symbols =
            address.and_then(|address| known.resolve(&self.blaze, address)).unwrap_or_default();
        records.push(Frame { module: Some(known.id), offset, symbols }.into());
    }

    fn next_module(&self) -> ModuleId {
        ModuleId(self.modules.len() as u32 + u32::from(self.kernel.is_some()))
    }

    /// The frame's record, after the kernel's module's if that is new. Flame graph tools know the
    /// suffix as the mark of a kernel frame.
    pub fn in_kernel(&mut self, address: u64, records: &mut Vec<Record>) {
        if self.kernel.is_none() {
            self.kernel = Some(self.next_module());
            records.push(Module { path: KERNEL.into(), build_id: Vec::new() }.into());
        }
        let source = source::Kernel { vmlinux: blazesym::MaybeDefault::None, ..Default::default() };
        let name = match self.blaze.symbolize_single(&source.into(), Input::AbsAddr(address)) {
            // kallsyms has no sizes, so code that it does not list would get the last name before it.
            Ok(Symbolized::Sym(symbol)) if symbol.offset < LONGEST_KERNEL_FUNCTION => {
                format!("{}_[k]", symbol.name)
            }
            _ => KERNEL.into(),
        };
        let symbols = vec![Symbol { name, file: String::new(), line: 0 }];
        records.push(Frame { module: self.kernel, offset: 0, symbols }.into());
    }

    /// The address is left out of the record: it means nothing outside the process.
    pub fn generated(&mut self, process: ProcessId, root: Option<&Root>, address: u64) -> Record {
        let name =
            root.and_then(|root| self.perf_maps.entry(process).or_default().name(root, address));
        let symbols = name.map(|name| Symbol { name, file: String::new(), line: 0 });
        Frame { module: None, offset: 0, symbols: symbols.into_iter().collect() }.into()
    }
}

fn source(elf: &Elf, dwarf: bool) -> source::Source<'static> {
    source::Elf { debug_syms: dwarf, ..source::Elf::new(path_of(&elf.file)) }.into()
}

/// A symbol of unknown size is only the nearest one, unless line information backs it.
fn is_certain(symbol: &Sym) -> bool {
    !symbol.name.is_empty()
        && (symbol.size.is_some() || symbol.offset == 0 || symbol.code_info.is_some())
}

fn spell(symbol: &Sym) -> Vec<Symbol> {
    let inlined = symbol.inlined.iter().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
    let all = [(&symbol.name, symbol.code_info.as_deref())].into_iter().chain(inlined);
    all.map(|(name, code): (_, Option<&CodeInfo>)| Symbol {
        // glibc's debug data knows its functions by their internal aliases.
        name: demangle(name.strip_prefix("__GI_").unwrap_or(name)),
        file: code
            .map(|code| inert::bytes(code.to_path().as_os_str().as_bytes()))
            .unwrap_or_default(),
        line: code.and_then(|code| code.line).unwrap_or(0),
    })
    .collect()
}
