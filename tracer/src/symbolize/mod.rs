//! Names a frame: its function, the functions inlined there, and their files and lines.

mod perf_map;

use std::{os::unix::ffi::OsStrExt, sync::Arc};

use blazesym::symbolize::{self as blaze, CodeInfo, Input, Sym, Symbolized, source};
use rustc_hash::FxHashMap;

use self::perf_map::PerfMap;
use crate::{
    binary::{Binary, Elf},
    ids::{ModuleId, ProcessId},
    inert,
    procfs::{Root, path_of},
    recording::{Frame, Module, Record, Symbol},
};

struct Known {
    id: ModuleId,
    /// blazesym knows a file by its descriptor's number, which must not pass to another file.
    _binary: Arc<Binary>,
    /// Where to look, best first. One that fails is dropped.
    sources: Vec<source::Source<'static>>,
}

#[derive(Default)]
pub struct Symbolizer {
    blaze: blaze::Symbolizer,
    modules: FxHashMap<usize, Known>,
    perf_maps: FxHashMap<ProcessId, PerfMap>,
}

impl Symbolizer {
    /// The frame's record, after its module's if that is new.
    pub fn in_file(&mut self, binary: &Arc<Binary>, offset: u64, records: &mut Vec<Record>) {
        let id = ModuleId(self.modules.len() as u32);
        let known = self.modules.entry(binary.number).or_insert_with(|| {
            let path = inert::text(&binary.path);
            records.push(Module { path, build_id: binary.elf.build_id.clone() }.into());
            let debug = binary.debug.iter().map(|debug| source(debug, true));
            let sources =
                debug.chain([true, false].map(|dwarf| source(&binary.elf, dwarf))).collect();
            Known { id, _binary: binary.clone(), sources }
        });
        let mut symbols = Vec::new();
        let intact =
            binary.elf.is_unchanged() && binary.debug.as_ref().is_none_or(Elf::is_unchanged);
        if let Some(address) = binary.elf.address_of(offset).filter(|_| intact) {
            known.sources.retain(|source| {
                if !symbols.is_empty() {
                    return true;
                }
                match self.blaze.symbolize_single(source, Input::VirtOffset(address)) {
                    Ok(Symbolized::Sym(symbol)) => symbols = spell(&symbol),
                    Ok(Symbolized::Unknown(_)) => {}
                    Err(error) => {
                        log::debug!("symbols of {}: {error:#}", binary.path.display());
                        return false;
                    }
                }
                true
            });
        }
        records.push(Frame { module: Some(known.id), offset, symbols }.into());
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

fn spell(symbol: &Sym) -> Vec<Symbol> {
    // A symbol of unknown size is only the nearest one, unless line information backs it.
    if symbol.name.is_empty()
        || (symbol.size.is_none() && symbol.offset > 0 && symbol.code_info.is_none())
    {
        return Vec::new();
    }
    let inlined = symbol.inlined.iter().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
    let all = [(&symbol.name, symbol.code_info.as_deref())].into_iter().chain(inlined);
    all.map(|(name, code): (_, Option<&CodeInfo>)| Symbol {
        // glibc's debug data knows its functions by their internal aliases.
        name: name.strip_prefix("__GI_").unwrap_or(name).to_owned(),
        file: code
            .map(|code| inert::bytes(code.to_path().as_os_str().as_bytes()))
            .unwrap_or_default(),
        line: code.and_then(|code| code.line).unwrap_or(0),
    })
    .collect()
}
