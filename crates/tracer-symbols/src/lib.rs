//! Names a frame: its function, the functions inlined there, and their files and lines.

mod debuginfod;
mod files;
pub mod http;
mod later;
mod perf_map;
pub mod reader;
mod warden;

use std::{collections::BTreeMap, sync::Arc};

use blazesym::symbolize::{self as blaze, Input, Symbolized, source};
use rustc_hash::FxHashMap;
use tracer_format::{
    escape,
    ids::{ModuleId, ProcessId},
    recording::{Frame, KERNEL, Module, Placement, Record, Symbol},
};
use tracer_linux::{
    binary::{Binary, CodeLocation, Elf},
    procfs::Root,
};

pub use self::later::Later;
use self::{
    files::{Files, Known},
    perf_map::PerfMaps,
};

const LONGEST_KERNEL_FUNCTION: usize = 128 << 10;

#[derive(Default)]
pub struct Symbolizer {
    files: Files,
    /// By the number of their binary.
    modules: FxHashMap<usize, (ModuleId, Known)>,
    /// Only for the kernel, whose symbols no target can make.
    blaze: blaze::Symbolizer,
    kernel: Option<ModuleId>,
    perf_maps: PerfMaps,
}

impl Symbolizer {
    /// The records of the modules that are new, and then those of the frames. `roots` are of the
    /// processes whose generated code is among them.
    pub fn name(
        &mut self,
        new: Vec<CodeLocation>,
        roots: &FxHashMap<ProcessId, Arc<Root>>,
    ) -> Vec<Record> {
        let (mut records, mut frames) = (Vec::new(), Vec::new());
        // By binary or process: the places in `frames` and the addresses to name there.
        let mut in_files: BTreeMap<usize, (Vec<usize>, Vec<u64>)> = BTreeMap::new();
        let mut generated: BTreeMap<ProcessId, (Vec<usize>, Vec<u64>)> = BTreeMap::new();
        for (at, frame) in new.into_iter().enumerate() {
            frames.push(match frame {
                CodeLocation::InFile(binary, offset) => {
                    let address = binary.elf.address_of(offset);
                    in_files.entry(binary.number).or_default().extend(address.map(|it| (at, it)));
                    Frame {
                        module: Some(self.module(binary, &mut records)),
                        offset,
                        symbols: Vec::new(),
                    }
                }
                CodeLocation::Kernel(address) => self.in_kernel(address, &mut records),
                // The address is left out of the record: it means nothing outside the process.
                CodeLocation::Generated(process, address) => {
                    generated.entry(process).or_default().extend([(at, address)]);
                    Frame { module: None, offset: 0, symbols: Vec::new() }
                }
            });
        }
        for (number, (places, addresses)) in in_files {
            let Some((_, known)) = self.modules.get_mut(&number) else { continue };
            let names = self.files.resolve(known, &addresses);
            places.into_iter().zip(names).for_each(|(at, symbols)| frames[at].symbols = symbols);
        }
        for (process, (places, addresses)) in generated {
            let Some(root) = roots.get(&process) else { continue };
            let map = self.perf_maps.of(process, root);
            for (at, address) in places.into_iter().zip(addresses) {
                frames[at].symbols.extend(map.find(address).map(Symbol::named));
            }
        }
        records.extend(frames.into_iter().map(Record::from));
        records
    }

    /// For a process that has ended.
    pub fn forget(&mut self, process: ProcessId) {
        self.perf_maps.forget(process);
    }

    /// On the files that could not be read since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.files.warnings)
    }

    fn module(&mut self, binary: Arc<Binary>, records: &mut Vec<Record>) -> ModuleId {
        let id = self.next_module();
        let known = self.modules.entry(binary.number).or_insert_with(|| {
            let path = escape::text(&binary.path);
            let Elf { build_id, segments, .. } = &binary.elf;
            let placement = Placement { build_id: build_id.clone(), segments: segments.clone() };
            records.extend((!build_id.is_empty()).then_some(placement.into()));
            records.push(Module { path, build_id: build_id.clone() }.into());
            (id, self.files.know(binary))
        });
        known.0
    }

    fn next_module(&self) -> ModuleId {
        ModuleId(self.modules.len() as u32 + u32::from(self.kernel.is_some()))
    }

    /// Flame graph tools know the suffix as the mark of a kernel frame.
    fn in_kernel(&mut self, address: u64, records: &mut Vec<Record>) -> Frame {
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
        Frame { module: self.kernel, offset: 0, symbols: vec![Symbol::named(name)] }
    }
}
