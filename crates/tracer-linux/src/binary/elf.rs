//! Reads an ELF file with `pread`. A mapping would raise `SIGBUS` if the file were truncated.

use std::{
    ffi::OsStr,
    fs::File,
    ops::Range,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
    path::PathBuf,
    time::SystemTime,
};

use object::{
    LittleEndian as LE, StringTable,
    elf::{self, FileHeader64, Rela64, Sym64},
    read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader, Sym},
};
use tracer_format::recording::Segment;

use super::headers::Headers;
use crate::arch::{ELF_MACHINE, page_size};

/// Limits that only a malformed or hostile file exceeds.
const MAX_READ: u64 = 1 << 30;
const MAX_SEGMENTS: usize = 256;
const MAX_SECTIONS: usize = 8192;
const MAX_SECTION_NAME_LEN: usize = 64;
const MAX_BUILD_ID_LEN: usize = 256;
/// A read of this size is always allowed, because some file systems report no block count.
const ALWAYS_PLAUSIBLE: u64 = 64 << 20;

struct Section {
    name: Vec<u8>,
    kind: u32,
    address: u64,
    /// Empty if its bytes are absent or compressed.
    bytes: Range<u64>,
    link: usize,
}

/// A function that a file defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    pub address: u64,
    pub size: u64,
}

/// A data object that a file defines.
#[derive(Clone, Copy)]
pub struct Variable {
    /// For a thread-local variable, the offset in the file's block of such variables.
    pub address: u64,
    pub size: u64,
    pub is_thread_local: bool,
}

/// The symbol that a GOT slot refers to.
pub struct Slot {
    pub names: Vec<Vec<u8>>,
    /// The function's address, if this file defines the function.
    pub function: Option<u64>,
}

pub struct Elf {
    pub file: File,
    pub build_id: Vec<u8>,
    /// The file is an executable that needs no dynamic loader.
    pub is_static: bool,
    stamp: Option<Stamp>,
    pub segments: Vec<Segment>,
    /// The address at which the last segment ends in memory, with its `.bss`.
    pub end: u64,
    /// The size of the block of thread-local variables, with the padding that aligns it.
    pub thread_local_bytes: u64,
    /// The file offsets of the executable segments.
    code: Vec<Range<u64>>,
    sections: Vec<Section>,
    /// The address and size of `.eh_frame_hdr`, which is known even without section headers.
    pub(super) eh_frame_hdr: Option<(u64, u64)>,
}

/// Changes when a file is overwritten in place.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: SystemTime,
}

fn stamp(file: &File) -> Option<Stamp> {
    let metadata = file.metadata().ok()?;
    Some(Stamp { len: metadata.len(), modified: metadata.modified().ok()? })
}

impl Elf {
    /// Returns `None` unless the file is an ELF file of our architecture.
    pub fn new(file: File) -> Option<Self> {
        Self::of_machines(file, &[ELF_MACHINE])
    }

    /// For the symbols of a recording, which may come from the other architecture.
    pub fn of_any_machine(file: File) -> Option<Self> {
        Self::of_machines(file, &[elf::EM_X86_64, elf::EM_AARCH64])
    }

    fn of_machines(file: File, machines: &[u16]) -> Option<Self> {
        let data = &Headers::of(&file);
        let header = FileHeader64::<LE>::parse(data)
            .ok()
            .filter(|header| machines.contains(&header.e_machine(LE)))?;
        let programs = header.program_headers(LE, data).ok()?;
        let of_type = |kind| programs.iter().filter(move |program| program.p_type(LE) == kind);
        let segments = of_type(elf::PT_LOAD)
            .take(MAX_SEGMENTS)
            .map(|load| Segment {
                address: load.p_vaddr(LE),
                offset: load.p_offset(LE),
                len: load.p_filesz(LE),
            })
            .collect();
        let table = header.sections(LE, data).unwrap_or_default();
        let sections = table.iter().take(MAX_SECTIONS).map(|section| {
            let name = table.section_name(LE, section).unwrap_or_default();
            let plain = section.sh_flags(LE) & u64::from(elf::SHF_COMPRESSED) == 0;
            let (offset, len) = section.file_range(LE).filter(|_| plain).unwrap_or_default();
            Section {
                name: name[..name.len().min(MAX_SECTION_NAME_LEN)].to_vec(),
                kind: section.sh_type(LE),
                address: section.sh_addr(LE),
                bytes: offset..offset.saturating_add(len),
                link: section.sh_link(LE) as usize,
            }
        });
        let sections = sections.collect();
        let notes = table.iter().filter_map(|section| section.notes(LE, data).ok()?);
        let notes =
            notes.chain(programs.iter().filter_map(|program| program.notes(LE, data).ok()?));
        let build_id = notes.flat_map(|notes| notes.map_while(Result::ok)).find_map(|note| {
            (note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)
                .then(|| note.desc().iter().copied().take(MAX_BUILD_ID_LEN).collect())
        });
        let dynamic =
            programs.iter().filter_map(|program| program.dynamic(LE, data).ok()?).flatten();
        let mut flags = dynamic
            .filter(|entry| entry.d_tag.get(LE) == elf::DT_FLAGS_1)
            .map(|entry| entry.d_val.get(LE));
        let program = header.e_type(LE) == elf::ET_EXEC
            || flags.any(|bits| bits & u64::from(elf::DF_1_PIE) != 0);
        let is_static = program && of_type(elf::PT_INTERP).next().is_none();
        let eh_frame_hdr = of_type(elf::PT_GNU_EH_FRAME)
            .next()
            .map(|header| (header.p_vaddr(LE), header.p_filesz(LE)));
        let (stamp, build_id) = (stamp(&file), build_id.unwrap_or_default());
        let ends = of_type(elf::PT_LOAD).map(|it| it.p_vaddr(LE).saturating_add(it.p_memsz(LE)));
        let end = ends.max().unwrap_or(0);
        let code = of_type(elf::PT_LOAD)
            .take(MAX_SEGMENTS)
            .filter(|it| it.p_flags(LE) & (elf::PF_X | elf::PF_W) == elf::PF_X);
        let code = code
            .map(|it| it.p_offset(LE)..it.p_offset(LE).saturating_add(it.p_filesz(LE)))
            .collect();
        let thread_local_bytes = of_type(elf::PT_TLS)
            .find_map(|block| block.p_memsz(LE).checked_next_multiple_of(block.p_align(LE).max(1)))
            .unwrap_or(0);
        Some(Self {
            file,
            build_id,
            is_static,
            stamp,
            segments,
            end,
            thread_local_bytes,
            code,
            sections,
            eh_frame_hdr,
        })
    }

    /// False once the file has been overwritten in place with something else.
    pub fn is_unchanged(&self) -> bool {
        let again = || self.file.try_clone().ok().and_then(Self::new);
        stamp(&self.file) == self.stamp
            || (!self.build_id.is_empty()
                && again().is_some_and(|now| now.build_id == self.build_id))
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| segment.address_of(offset))
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.locate(address).map(|bytes| bytes.start)
    }

    /// The file offsets of the read-only code that begins in the same page as `offset`.
    pub fn code_segment(&self, offset: u64) -> Option<Range<u64>> {
        let parts = self.code.iter().filter(|it| it.start / page_size() == offset / page_size());
        parts.cloned().reduce(|all, it| all.start.min(it.start)..all.end.max(it.end))
    }

    /// The file offsets from `address` to the end of its segment.
    fn locate(&self, address: u64) -> Option<Range<u64>> {
        let segment = self
            .segments
            .iter()
            .find(|segment| address.wrapping_sub(segment.address) < segment.len)?;
        let start = segment.offset.checked_add(address.wrapping_sub(segment.address))?;
        Some(start..segment.offset.checked_add(segment.len)?)
    }

    /// The disk space that the file uses. Holes in a sparse file do not count.
    pub fn bytes_on_disk(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.blocks().saturating_mul(512))
    }

    /// An upper bound on the file's real contents, allowing for a compressing file system. A longer
    /// file is mostly holes.
    pub(super) fn plausible_bytes(&self) -> u64 {
        self.bytes_on_disk().saturating_mul(8).saturating_add(ALWAYS_PLAUSIBLE)
    }

    fn read(&self, bytes: Range<u64>) -> Option<Vec<u8>> {
        let len = bytes.end.checked_sub(bytes.start)?;
        let is_sane = len <= ALWAYS_PLAUSIBLE || len <= self.plausible_bytes().min(MAX_READ);
        let mut buffer =
            (is_sane && bytes.end <= self.stamp?.len).then(|| vec![0; len as usize])?;
        self.file.read_exact_at(&mut buffer, bytes.start).ok().map(|()| buffer)
    }

    /// Up to `len` of the bytes that are loaded at `address`.
    pub fn loaded(&self, address: u64, len: u64) -> Option<Vec<u8>> {
        let bytes = self.locate(address)?;
        self.read(bytes.start..bytes.end.min(bytes.start.saturating_add(len)))
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.sections.iter().any(|section| section.name == name.as_bytes())
    }

    /// False for a debug file that was split from its binary.
    pub fn has_code(&self) -> bool {
        self.sections.iter().any(|section| section.name == b".text" && !section.bytes.is_empty())
    }

    /// The address and contents of a section.
    pub fn section(&self, name: &str) -> Option<(u64, Vec<u8>)> {
        let section = self
            .sections
            .iter()
            .find(|section| section.name == name.as_bytes() && !section.bytes.is_empty())?;
        Some((section.address, self.read(section.bytes.clone())?))
    }

    /// The bodies of a section's notes of one type.
    pub fn notes(&self, section: &str, kind: u32) -> Vec<Vec<u8>> {
        let bytes = self.section(section).map(|(_, bytes)| bytes).unwrap_or_default();
        let notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes).into_iter().flatten();
        let notes = notes.map_while(Result::ok).filter(|note| note.n_type(LE) == kind);
        notes.map(|note| note.desc().to_vec()).collect()
    }

    /// The path of the dwz supplementary file, and its build id if the link has one.
    pub(super) fn supplement(&self) -> Option<(PathBuf, Vec<u8>)> {
        let (link, has_id) = match self.section(".gnu_debugaltlink") {
            Some((_, link)) => (link, true),
            // The path follows a two-byte version and a flag.
            None => (self.section(".debug_sup")?.1.get(3..)?.to_vec(), false),
        };
        let (name, id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
        let id = id.iter().copied().skip(1).take(if has_id { MAX_BUILD_ID_LEN } else { 0 });
        Some((OsStr::from_bytes(name).into(), id.collect()))
    }

    pub fn supplement_id(&self) -> Option<Vec<u8>> {
        self.supplement().map(|(_, id)| id).filter(|id| !id.is_empty())
    }

    /// Visits each symbol with the section number of its table and its index there. ELF allows only
    /// one table of each kind.
    fn each_symbol(&self, mut visit: impl FnMut((usize, usize), &[u8], &Sym64<LE>)) {
        let first =
            |kind| self.sections.iter().enumerate().find(|(_, section)| section.kind == kind);
        for (number, table) in [elf::SHT_DYNSYM, elf::SHT_SYMTAB].into_iter().filter_map(first) {
            let names =
                self.sections.get(table.link).and_then(|names| self.read(names.bytes.clone()));
            let (Some(symbols), Some(mut names)) = (self.read(table.bytes.clone()), names) else {
                continue;
            };
            names.last_mut().into_iter().for_each(|last| *last = 0);
            // Symbols may share a name. The budget stops a hostile file from giving every symbol
            // one huge name, which would take quadratic time.
            let mut budget = 16 * (names.len() + symbols.len());
            let names = StringTable::new(&names[..], 0, names.len() as u64);
            for (index, symbol) in entries::<Sym64<LE>>(&symbols).iter().enumerate() {
                let name = symbol.name(LE, names).unwrap_or_default();
                let Some(left) = budget.checked_sub(name.len()) else { break };
                budget = left;
                visit((number, index), name, symbol);
            }
        }
    }

    /// Calls `visit` with each defined symbol of both tables. Data objects come with no function.
    pub fn symbols(&self, mut visit: impl FnMut(&[u8], Option<Function>)) {
        self.each_symbol(|_, name, symbol| {
            if !symbol.is_undefined(LE) {
                visit(name, function(symbol));
            }
        });
    }

    /// Calls `visit` with each data object of both tables.
    pub fn variables(&self, mut visit: impl FnMut(&[u8], Variable)) {
        self.each_symbol(|_, name, symbol| {
            let is_thread_local = symbol.st_type() == elf::STT_TLS;
            if (is_thread_local || symbol.st_type() == elf::STT_OBJECT) && !symbol.is_undefined(LE)
            {
                let (address, size) = (symbol.st_value(LE), symbol.st_size(LE));
                visit(name, Variable { address, size, is_thread_local });
            }
        });
    }

    /// Whether the file defines or imports this symbol.
    pub fn mentions(&self, wanted: &str) -> bool {
        let mut is_found = false;
        self.each_symbol(|_, name, _| is_found |= name == wanted.as_bytes());
        is_found
    }

    /// What the loader puts in the GOT slot at `address`.
    pub fn slot(&self, address: u64) -> Option<Slot> {
        let tables = self.sections.iter().filter(|section| section.kind == elf::SHT_RELA);
        let (table, relocation) = tables.take(4).find_map(|table| {
            let bytes = self.read(table.bytes.clone())?;
            let mut relocations = entries::<Rela64<LE>>(&bytes).iter();
            Some((table.link, *relocations.find(|entry| entry.r_offset.get(LE) == address)?))
        })?;
        let mut slot = Slot { names: Vec::new(), function: None };
        self.each_symbol(|place, name, symbol| {
            let matches = match relocation.r_sym(LE, false) as usize {
                // With no symbol, the addend is an IFUNC resolver, which picks the code at run
                // time.
                0 => {
                    symbol.st_type() == elf::STT_GNU_IFUNC
                        && symbol.st_value(LE) == relocation.r_addend.get(LE) as u64
                }
                index => place == (table, index),
            };
            if matches {
                slot.names.push(name.to_vec());
                slot.function = function(symbol).map(|function| function.address);
            }
        });
        Some(slot)
    }
}

fn function(symbol: &Sym64<LE>) -> Option<Function> {
    let defined = symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(LE);
    defined.then(|| Function { address: symbol.st_value(LE), size: symbol.st_size(LE) })
}

fn entries<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_all_bytes(bytes).unwrap_or_default()
}
