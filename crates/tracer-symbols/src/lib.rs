//! Resolves stack frames to function names, inlined functions, source files and lines.
//!
//! [`Symbolizer`] does this during a trace, and [`OfflineSymbolizer`] does it for a finished
//! recording, from debug folders and debuginfod. Both leave the parsing of a target's DWARF to a
//! sandboxed child process, whose entry point is [`child::serve`]. Names of JIT-compiled code come
//! from perf maps and jitdump files, and names of kernel functions from kallsyms. [`LayoutReader`] has the same child
//! describe types, for the inspection of a heap.

pub mod child;
mod debuginfod;
mod generated;
pub mod http;
mod layouts;
mod linked_dwarf;
mod linked_files;
mod offline;
mod process;
mod protocol;
mod resolver;
mod sections;

use std::{collections::BTreeMap, sync::Arc};

use blazesym::symbolize::{self as blaze, Input, Symbolized, source};
use rustc_hash::FxHashMap;
use tracer_format::{
    escape,
    ids::{FrameId, ModuleId, ProcessId},
    recording::{Frame, KERNEL, Language, LateFrame, Module, Placement, Record, Symbol},
};
use tracer_linux::{
    binary::{Binary, CodeLocation, Elf},
    procfs::Root,
};

use self::{
    generated::{GeneratedCode, Name},
    resolver::{RegisteredBinary, Resolver},
};
pub use self::{
    layouts::{Layout, LayoutReader, Location, Pointer, Wanted},
    offline::OfflineSymbolizer,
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
    /// The modules that are no files: the kernel, and each language.
    without_files: FxHashMap<&'static str, ModuleId>,
    generated: GeneratedCode,
    /// How many frames have been named.
    frames: u32,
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
                CodeLocation::Python(symbol) => {
                    self.with_name((Some(Language::Python), symbol), &mut records)
                }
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
            let ids = batch.frames.iter().map(|&at| FrameId(self.frames + at as u32));
            let names = self.generated.name(process, root, ids.zip(batch.addresses));
            for (at, name) in batch.frames.into_iter().zip(names) {
                name.into_iter().for_each(|name| frames[at] = self.with_name(name, &mut records));
            }
        }
        self.frames += frames.len() as u32;
        records.extend(frames.into_iter().map(Record::from));
        records
    }

    /// For a process that has ended, or for all at the end of the trace. Returns records for the
    /// generated code whose names have come late.
    pub fn finish(&mut self, only: Option<ProcessId>) -> Vec<Record> {
        let mut records = Vec::new();
        for (id, name) in self.generated.finish(only) {
            let frame = self.with_name(name, &mut records);
            records.push(LateFrame { id, frame }.into());
        }
        records
    }

    fn with_name(&mut self, (language, symbol): Name, records: &mut Vec<Record>) -> Frame {
        let module = language.map(|it| self.module_without_file(it.module(), records));
        Frame { module, offset: 0, symbols: vec![symbol] }
    }

    fn module_without_file(&mut self, path: &'static str, records: &mut Vec<Record>) -> ModuleId {
        let id = self.next_module();
        *self.without_files.entry(path).or_insert_with(|| {
            records.push(Module { path: path.into(), build_id: Vec::new() }.into());
            id
        })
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
        ModuleId((self.modules.len() + self.without_files.len()) as u32)
    }

    /// Kernel frames get the suffix `_[k]`, which flame graph tools recognise.
    fn in_kernel(&mut self, address: u64, records: &mut Vec<Record>) -> Frame {
        let module = Some(self.module_without_file(KERNEL, records));
        let source = source::Kernel { vmlinux: blazesym::MaybeDefault::None, ..Default::default() };
        let name = match self.blaze.symbolize_single(&source.into(), Input::AbsAddr(address)) {
            // kallsyms has no sizes, so unlisted code would otherwise get the nearest name before
            // it.
            Ok(Symbolized::Sym(symbol)) if symbol.offset < MAX_KERNEL_FUNCTION_BYTES => {
                format!("{}_[k]", symbol.name)
            }
            _ => KERNEL.into(),
        };
        Frame { module, offset: 0, symbols: vec![Symbol::named(name)] }
    }
}
