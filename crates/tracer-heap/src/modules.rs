//! The executable and the libraries of a process: their variables, their classes, and what they
//! reveal of its allocator and runtime.

use std::{
    cell::OnceCell,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    sync::Arc,
};

use tracer_format::{allocator_names, escape, recording::Allocator};
use tracer_linux::{
    binary::{Binary, Library, MAX_MAPPED, Variable, demangle},
    procfs::{FileKey, Mapping, Root},
};
use tracer_symbols::Location;

use crate::{
    arch::{ADDRESS_END, PAGE_SIZE},
    graph::VariableId,
    image::{Layout, MappedFile, Memory, Region, Window},
};

const MAX_NAME_LEN: usize = 4096;
/// The variables of these libraries seldom hold a program's data, but often a stale pointer to it.
const SYSTEM_LIBRARIES: [&str; 7] =
    ["libc.so", "libc-", "ld-", "libpthread", "libstdc++", "libc++", "libgcc_s"];
const ALLOCATOR_LIBRARIES: [&str; 3] = ["libjemalloc", "libtcmalloc", "libmimalloc"];

pub struct Symbol {
    pub variable: Variable,
    name: Box<[u8]>,
}

impl Symbol {
    pub fn name(&self) -> String {
        let name = String::from_utf8_lossy(&self.name);
        // A linker appends a version, and a C compiler numbers the static variables of functions.
        let name = name.split('@').next().unwrap_or_default();
        let numbered = name.rsplit_once('.').filter(|(_, number)| number.parse::<u64>().is_ok());
        let name = demangle(numbered.map_or(name, |(name, _)| name).trim_end_matches(".llvm"));
        escape::text(name.replace("[abi:cxx11]", ""))
    }

    pub fn id(&self, module: usize) -> VariableId {
        let Variable { address, is_thread_local, .. } = self.variable;
        VariableId { module, location: Location { address, is_thread_local } }
    }

    /// Whether this is one of the streams of a statically linked glibc.
    pub fn is_stream(&self) -> bool {
        self.name.starts_with(b"_IO_")
    }
}

pub struct Module {
    pub binary: Arc<Binary>,
    pub range: Range<u64>,
    /// What the loader has added to the file's addresses.
    pub bias: u64,
    pub name: String,
    /// Sorted by address, with the thread-local ones last.
    symbols: OnceCell<Vec<Symbol>>,
}

impl Module {
    pub fn is_system_library(&self) -> bool {
        SYSTEM_LIBRARIES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    pub fn is_allocator_library(&self) -> bool {
        ALLOCATOR_LIBRARIES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    pub fn variable_at(&self, address: u64) -> Option<&Symbol> {
        self.symbol_at(false, address.wrapping_sub(self.bias))
    }

    pub fn thread_local_at(&self, offset: u64) -> Option<&Symbol> {
        self.symbol_at(true, offset)
    }

    fn symbol_at(&self, is_thread_local: bool, address: u64) -> Option<&Symbol> {
        let place = |symbol: &Symbol| (symbol.variable.is_thread_local, symbol.variable.address);
        let symbols = self.symbols.get_or_init(|| {
            let mut symbols = Vec::new();
            for elf in [&self.binary.elf].into_iter().chain(&self.binary.debug) {
                elf.variables(|name, variable| {
                    let name = name[..name.len().min(MAX_NAME_LEN)].into();
                    symbols.extend((variable.size > 0).then_some(Symbol { variable, name }));
                });
            }
            // Of several names for one variable, the shortest is the public one.
            symbols.sort_by_key(|symbol| (place(symbol), symbol.name.len()));
            symbols.dedup_by_key(|symbol| place(symbol));
            symbols
        });
        let after = symbols.partition_point(|symbol| place(symbol) <= (is_thread_local, address));
        symbols[..after].last().filter(|Symbol { variable, .. }| {
            variable.is_thread_local == is_thread_local
                && address - variable.address < variable.size
        })
    }
}

#[derive(Default)]
pub struct Modules {
    /// Sorted by address.
    pub all: Vec<Module>,
    /// The index of the executable.
    pub program: Option<usize>,
    /// The paths of the binaries that could not be opened.
    pub missing: Vec<String>,
}

impl Modules {
    /// `root` is the process's, or ours for a core.
    pub fn open(layout: &Layout, memory: &dyn Memory, root: &Root, program: &Path) -> Self {
        let (library, mut modules) = (Library::default(), Self::default());
        let first_parts = layout.regions.iter().enumerate().filter_map(|(index, region)| {
            let file = region.file().filter(|file| file.offset == 0 && !file.is_shared)?;
            let is_same_file =
                |other: &&Region| other.file().is_some_and(|it| it.path == file.path);
            // A core does not say which of the mappings that it leaves out are executable.
            let mut parts = layout.regions[index..].iter().take(8).filter(is_same_file);
            parts.any(|part| part.is_executable || part.is_writable).then_some((region, file))
        });
        for (region, file) in first_parts.take(MAX_MAPPED) {
            if modules.at(region.range.start).is_some() {
                continue;
            }
            match open_binary(&library, root, region, file, layout, memory) {
                Ok(Some(binary)) => {
                    let bias =
                        region.range.start.wrapping_sub(binary.elf.address_of(0).unwrap_or(0));
                    let range = region.range.start
                        ..bias.wrapping_add(binary.elf.end).clamp(region.range.end, ADDRESS_END);
                    let name = escape::text(file.path.file_name().unwrap_or_default());
                    if file.path == program {
                        modules.program.get_or_insert(modules.all.len());
                    }
                    modules.all.push(Module {
                        binary,
                        range,
                        bias,
                        name,
                        symbols: OnceCell::new(),
                    });
                }
                Ok(None) => {}
                Err(_) if file.path.to_string_lossy().starts_with("/memfd:") => {}
                Err(_) => modules.missing.push(escape::text(&file.path)),
            }
        }
        modules
    }

    #[inline]
    pub fn index_at(&self, address: u64) -> Option<usize> {
        let index = self.all.partition_point(|module| module.range.end <= address);
        self.all.get(index).filter(|module| module.range.contains(&address)).map(|_| index)
    }

    pub fn at(&self, address: u64) -> Option<&Module> {
        self.index_at(address).map(|index| &self.all[index])
    }

    /// The class of an object whose first word is `pointer`. The name comes from a file, never
    /// from the process's memory.
    pub fn class_of(&self, pointer: u64, layout: &Layout, window: &mut Window) -> Option<String> {
        let mut word = |address: u64| {
            let module = self.at(address)?;
            if layout.data.contains(address) {
                return Some(window.word(address));
            }
            let bytes = module.binary.elf.loaded(address.wrapping_sub(module.bias), 8)?;
            Some(u64::from_le_bytes(bytes.try_into().ok()?))
        };
        // In front of a vtable's functions are the offset to the start of the object, and the class's
        // `type_info`. That holds a vtable pointer and the mangled name.
        (pointer.is_multiple_of(8) && word(pointer.checked_sub(16)?)? == 0).then_some(())?;
        let mangled = match word(pointer - 8)? {
            0 => {
                let symbol = self.at(pointer)?.variable_at(pointer - 16)?;
                symbol.name.strip_prefix(b"_ZTV")?.split(|&byte| byte == b'@').next()?.to_vec()
            }
            info => {
                self.at(word(info)?)?;
                let name = word(info + 8)?;
                let module = self.at(name)?;
                let bytes = module
                    .binary
                    .elf
                    .loaded(name.wrapping_sub(module.bias), MAX_NAME_LEN as u64)?;
                let bytes = bytes.split(|&byte| byte == 0).next()?;
                let bytes = bytes.strip_prefix(b"*").unwrap_or(bytes);
                matches!(bytes.first()?, b'1'..=b'9' | b'N' | b'S' | b'Z')
                    .then(|| bytes.to_vec())?
            }
        };
        let name = demangle(&format!("_ZTS{}", str::from_utf8(&mangled).ok()?));
        name.strip_prefix("typeinfo name for ").map(escape::text)
    }

    /// What the symbols of all modules reveal.
    pub fn traits(&self) -> Traits {
        let mut traits = Traits::default();
        for Module { binary, .. } in &self.all {
            if binary.elf.has_section(".go.buildinfo") || binary.elf.has_section(".gopclntab") {
                traits.runtime = Some("Go");
            }
            binary.elf.symbols(|name, _| {
                let Ok(name) = str::from_utf8(name) else { return };
                match allocator_names::marker(name) {
                    Some(Allocator::Glibc | Allocator::Musl) | None => {}
                    other => traits.other_allocator = other,
                }
                traits.runtime = traits.runtime.or_else(|| collected_runtime(name));
            });
        }
        traits
    }

    pub fn use_epoll(&self) -> bool {
        let mut own = self.all.iter().filter(|module| !module.is_system_library());
        own.any(|module| module.binary.elf.mentions("epoll_ctl"))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// An allocator whose structures cannot be walked.
    pub other_allocator: Option<Allocator>,
    /// A runtime that compresses or encodes pointers.
    pub runtime: Option<&'static str>,
}

fn collected_runtime(symbol: &str) -> Option<&'static str> {
    Some(match symbol {
        "JNI_CreateJavaVM" => "The JVM",
        "coreclr_initialize" | "mono_jit_init" => ".NET",
        "JSGlobalContextCreate" => "JavaScriptCore",
        "GC_malloc" => "The Boehm collector",
        _ if symbol.starts_with("_ZN2v87Isolate3New") => "V8",
        _ if symbol.starts_with("_Z13JS_NewContext") => "SpiderMonkey",
        _ => return None,
    })
}

/// A core has no inode numbers, but holds the first page of each binary, with its build id.
fn open_binary(
    library: &Library,
    root: &Root,
    region: &Region,
    file: &MappedFile,
    layout: &Layout,
    memory: &dyn Memory,
) -> std::io::Result<Option<Arc<Binary>>> {
    let key = match file.key {
        Some(key) => key,
        None => {
            let metadata = std::fs::metadata(&file.path)?;
            FileKey {
                major: (metadata.dev() >> 32) as u32,
                minor: metadata.dev() as u32,
                inode: metadata.ino(),
            }
        }
    };
    let mapping =
        Mapping { range: region.range.clone(), offset: 0, file: key, path: file.path.clone() };
    let Some(binary) = library.open(root, &mapping)? else { return Ok(None) };
    if file.key.is_none() && layout.data.contains(region.range.start) {
        let (mut mapped, mut stored) = ([0; PAGE_SIZE as usize], [0; PAGE_SIZE as usize]);
        memory.read(region.range.start, &mut mapped);
        let len = binary.elf.file.read_at(&mut stored, 0)?;
        if mapped[..len] != stored[..len] {
            return Err(std::io::ErrorKind::InvalidData.into());
        }
    }
    Ok(Some(binary))
}
