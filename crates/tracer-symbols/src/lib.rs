//! Resolves stack frames to function names, inlined functions, source files and lines.
//!
//! [`Symbolizer`] does this during a trace, and [`OfflineSymbolizer`] does it for a finished
//! recording, from debug folders and debuginfod. Both leave the parsing of a target's DWARF to a
//! sandboxed child process, whose entry point is [`child::serve`]. Names of JIT-compiled code come
//! from perf maps, and names of kernel functions from kallsyms. [`LayoutReader`] has the same child
//! describe types, for the inspection of a heap.

pub mod child;
mod debuginfod;
pub mod http;
mod layouts;
mod offline;
mod perf_map;
mod process;
mod protocol;
mod resolver;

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

pub use self::{
    layouts::{Layout, LayoutReader, Location, Pointer, Wanted},
    offline::OfflineSymbolizer,
};
use self::{
    perf_map::PerfMaps,
    resolver::{RegisteredBinary, Resolver},
};

const MAX_KERNEL_FUNCTION_BYTES: usize = 128 << 10;

struct KnownModule {
    id: ModuleId,
    binary: RegisteredBinary,
}

/// The addresses to resolve in one binary or process, and the index of the frame that each is for.
#[derive(Default)]
struct Batch {
    frames: Vec<usize>,
    addresses: Vec<u64>,
}

impl Batch {
    fn push(&mut self, frame: usize, address: u64) {
        self.frames.push(frame);
        self.addresses.push(address);
    }
}

/// Turns code locations into the module and frame records of a recording.
#[derive(Default)]
pub struct Symbolizer {
    resolver: Resolver,
    /// Keyed by [`Binary::number`].
    modules: FxHashMap<usize, KnownModule>,
    /// Used only for the kernel. A target cannot forge kernel symbols, so they need no sandbox.
    blaze: blaze::Symbolizer,
    kernel: Option<ModuleId>,
    perf_maps: PerfMaps,
}

impl Symbolizer {
    /// Returns records for the modules not seen before, followed by one frame for each location.
    /// `roots` has the root folder of each process with generated code among the locations.
    pub fn name(
        &mut self,
        locations: Vec<CodeLocation>,
        roots: &FxHashMap<ProcessId, Arc<Root>>,
    ) -> Vec<Record> {
        let (mut records, mut frames) = (Vec::new(), Vec::new());
        let mut in_files: BTreeMap<usize, Batch> = BTreeMap::new();
        let mut generated: BTreeMap<ProcessId, Batch> = BTreeMap::new();
        for (at, frame) in locations.into_iter().enumerate() {
            frames.push(match frame {
                CodeLocation::InFile(binary, offset) => {
                    if let Some(address) = binary.elf.address_of(offset) {
                        in_files.entry(binary.number).or_default().push(at, address);
                    }
                    Frame {
                        module: Some(self.module(binary, &mut records)),
                        offset,
                        symbols: Vec::new(),
                    }
                }
                CodeLocation::Kernel(address) => self.in_kernel(address, &mut records),
                // The address is left out of the record: it means nothing outside the process.
                CodeLocation::Generated(process, address) => {
                    generated.entry(process).or_default().push(at, address);
                    Frame { module: None, offset: 0, symbols: Vec::new() }
                }
            });
        }
        for (number, batch) in in_files {
            let Some(module) = self.modules.get_mut(&number) else { continue };
            let names = self.resolver.resolve(&mut module.binary, &batch.addresses);
            batch
                .frames
                .into_iter()
                .zip(names)
                .for_each(|(at, symbols)| frames[at].symbols = symbols);
        }
        for (process, batch) in generated {
            let Some(root) = roots.get(&process) else { continue };
            let map = self.perf_maps.of(process, root);
            for (at, address) in batch.frames.into_iter().zip(batch.addresses) {
                frames[at].symbols.extend(map.find(address).map(Symbol::named));
            }
        }
        records.extend(frames.into_iter().map(Record::from));
        records
    }

    /// Frees the perf map of a process that has ended.
    pub fn forget(&mut self, process: ProcessId) {
        self.perf_maps.forget(process);
    }

    /// Warnings about the files that could not be read since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.resolver.warnings)
    }

    fn module(&mut self, binary: Arc<Binary>, records: &mut Vec<Record>) -> ModuleId {
        let id = self.next_module();
        let known = self.modules.entry(binary.number).or_insert_with(|| {
            let path = escape::text(&binary.path);
            let Elf { build_id, segments, .. } = &binary.elf;
            let placement = Placement { build_id: build_id.clone(), segments: segments.clone() };
            records.extend((!build_id.is_empty()).then_some(placement.into()));
            records.push(Module { path, build_id: build_id.clone() }.into());
            KnownModule { id, binary: self.resolver.register(binary) }
        });
        known.id
    }

    fn next_module(&self) -> ModuleId {
        ModuleId(self.modules.len() as u32 + u32::from(self.kernel.is_some()))
    }

    /// Kernel frames get the suffix `_[k]`, which flame graph tools recognise.
    fn in_kernel(&mut self, address: u64, records: &mut Vec<Record>) -> Frame {
        if self.kernel.is_none() {
            self.kernel = Some(self.next_module());
            records.push(Module { path: KERNEL.into(), build_id: Vec::new() }.into());
        }
        let source = source::Kernel { vmlinux: blazesym::MaybeDefault::None, ..Default::default() };
        let name = match self.blaze.symbolize_single(&source.into(), Input::AbsAddr(address)) {
            // kallsyms has no sizes, so unlisted code would otherwise get the nearest name before
            // it.
            Ok(Symbolized::Sym(symbol)) if symbol.offset < MAX_KERNEL_FUNCTION_BYTES => {
                format!("{}_[k]", symbol.name)
            }
            _ => KERNEL.into(),
        };
        Frame { module: self.kernel, offset: 0, symbols: vec![Symbol::named(name)] }
    }
}
