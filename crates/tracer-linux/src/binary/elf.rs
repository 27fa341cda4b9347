//! Reads an ELF file by position, never through a mapping that a truncation could turn into SIGBUS.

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
use crate::procfs::PAGE;

/// No honest file goes beyond these.
const MAX_READ: u64 = 1 << 30;
const MAX_SEGMENTS: usize = 256;
const MAX_SECTIONS: usize = 8192;
const LONGEST_SECTION_NAME: usize = 64;
const LONGEST_BUILD_ID: usize = 256;
/// Some file systems count no blocks.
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

pub struct Slot {
    pub names: Vec<Vec<u8>>,
    /// Its address, if this file defines it.
    pub function: Option<u64>,
}

pub struct Elf {
    pub file: File,
    pub build_id: Vec<u8>,
    /// It is a program that needs no dynamic loader.
    pub is_static: bool,
    stamp: Option<(u64, SystemTime)>,
    pub segments: Vec<Segment>,
    sections: Vec<Section>,
    /// The address and size of `.eh_frame_hdr`, which is known even without section headers.
    pub(super) eh_frame_hdr: Option<(u64, u64)>,
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let metadata = file.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

impl Elf {
    /// `None` unless it is an ELF file of our architecture.
    pub fn new(file: File) -> Option<Self> {
        let data = &Headers::of(&file);
        let header =
            FileHeader64::<LE>::parse(data).ok().filter(|it| it.e_machine(LE) == elf::EM_X86_64)?;
        let programs = header.program_headers(LE, data).ok()?;
        let of_type = |kind| programs.iter().filter(move |program| program.p_type(LE) == kind);
        let segments = of_type(elf::PT_LOAD)
            .take(MAX_SEGMENTS)
            .map(|it| Segment {
                address: it.p_vaddr(LE),
                offset: it.p_offset(LE),
                len: it.p_filesz(LE),
            })
            .collect();
        let table = header.sections(LE, data).unwrap_or_default();
        let sections = table.iter().take(MAX_SECTIONS).map(|section| {
            let name = table.section_name(LE, section).unwrap_or_default();
            let plain = section.sh_flags(LE) & u64::from(elf::SHF_COMPRESSED) == 0;
            let (offset, len) = section.file_range(LE).filter(|_| plain).unwrap_or_default();
            Section {
                name: name[..name.len().min(LONGEST_SECTION_NAME)].to_vec(),
                kind: section.sh_type(LE),
                address: section.sh_addr(LE),
                bytes: offset..offset.saturating_add(len),
                link: section.sh_link(LE) as usize,
            }
        });
        let sections = sections.collect();
        let notes = table.iter().filter_map(|it| it.notes(LE, data).ok()?);
        let notes = notes.chain(programs.iter().filter_map(|it| it.notes(LE, data).ok()?));
        let build_id = notes.flat_map(|notes| notes.map_while(Result::ok)).find_map(|note| {
            (note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)
                .then(|| note.desc().iter().copied().take(LONGEST_BUILD_ID).collect())
        });
        let dynamic = programs.iter().filter_map(|it| it.dynamic(LE, data).ok()?).flatten();
        let mut flags =
            dynamic.filter(|it| it.d_tag.get(LE) == elf::DT_FLAGS_1).map(|it| it.d_val.get(LE));
        let program =
            header.e_type(LE) == elf::ET_EXEC || flags.any(|it| it & u64::from(elf::DF_1_PIE) != 0);
        let is_static = program && of_type(elf::PT_INTERP).next().is_none();
        let eh_frame_hdr =
            of_type(elf::PT_GNU_EH_FRAME).next().map(|it| (it.p_vaddr(LE), it.p_filesz(LE)));
        let (stamp, build_id) = (stamp(&file), build_id.unwrap_or_default());
        Some(Self { file, build_id, is_static, stamp, segments, sections, eh_frame_hdr })
    }

    /// False once the file has been overwritten in place with something else.
    pub fn is_unchanged(&self) -> bool {
        let again = || self.file.try_clone().ok().and_then(Self::new);
        stamp(&self.file) == self.stamp
            || (!self.build_id.is_empty()
                && again().is_some_and(|now| now.build_id == self.build_id))
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|it| it.address_of(offset))
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.locate(address).map(|bytes| bytes.start)
    }

    /// The offset at which the last segment ends that begins in the page at `offset`.
    pub fn end_of_segment(&self, offset: u64) -> Option<u64> {
        let segments = self.segments.iter().filter(|it| it.offset / PAGE == offset / PAGE);
        segments.filter_map(|it| it.offset.checked_add(it.len)).max()
    }

    /// From `address` to the end of its segment.
    fn locate(&self, address: u64) -> Option<Range<u64>> {
        let segment = self.segments.iter().find(|it| address.wrapping_sub(it.address) < it.len)?;
        let start = segment.offset.checked_add(address.wrapping_sub(segment.address))?;
        Some(start..segment.offset.checked_add(segment.len)?)
    }

    /// Holes take none.
    pub fn bytes_on_disk(&self) -> u64 {
        self.file.metadata().map_or(0, |it| it.blocks().saturating_mul(512))
    }

    /// The most that it can hold unless it is mostly holes, on a file system that may compress it.
    pub(super) fn plausible_bytes(&self) -> u64 {
        self.bytes_on_disk().saturating_mul(8).saturating_add(ALWAYS_PLAUSIBLE)
    }

    fn read(&self, bytes: Range<u64>) -> Option<Vec<u8>> {
        let len = bytes.end.checked_sub(bytes.start)?;
        let is_sane = len <= ALWAYS_PLAUSIBLE || len <= self.plausible_bytes().min(MAX_READ);
        let mut buffer = (is_sane && bytes.end <= self.stamp?.0).then(|| vec![0; len as usize])?;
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
        self.sections.iter().any(|it| it.name == b".text" && !it.bytes.is_empty())
    }

    /// Its address and its bytes.
    pub fn section(&self, name: &str) -> Option<(u64, Vec<u8>)> {
        let section =
            self.sections.iter().find(|it| it.name == name.as_bytes() && !it.bytes.is_empty())?;
        Some((section.address, self.read(section.bytes.clone())?))
    }

    /// The bodies of a section's notes of one type.
    pub fn notes(&self, section: &str, kind: u32) -> Vec<Vec<u8>> {
        let bytes = self.section(section).map(|it| it.1).unwrap_or_default();
        let notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes).into_iter().flatten();
        let notes = notes.map_while(Result::ok).filter(|it| it.n_type(LE) == kind);
        notes.map(|it| it.desc().to_vec()).collect()
    }

    /// The name of the file that has the rest of its debug data, and that file's build id if it is given.
    pub(super) fn supplement(&self) -> Option<(PathBuf, Vec<u8>)> {
        let (link, has_id) = match self.section(".gnu_debugaltlink") {
            Some((_, link)) => (link, true),
            // It follows a version and a flag.
            None => (self.section(".debug_sup")?.1.get(3..)?.to_vec(), false),
        };
        let (name, id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
        let id = id.iter().copied().skip(1).take(if has_id { LONGEST_BUILD_ID } else { 0 });
        Some((OsStr::from_bytes(name).into(), id.collect()))
    }

    pub fn supplement_id(&self) -> Option<Vec<u8>> {
        self.supplement().map(|it| it.1).filter(|id| !id.is_empty())
    }

    /// ELF allows one table of each kind.
    fn each_symbol(&self, mut visit: impl FnMut((usize, usize), &[u8], &Sym64<LE>)) {
        let first = |kind| self.sections.iter().enumerate().find(|it| it.1.kind == kind);
        for (number, table) in [elf::SHT_DYNSYM, elf::SHT_SYMTAB].into_iter().filter_map(first) {
            let names =
                self.sections.get(table.link).and_then(|names| self.read(names.bytes.clone()));
            let (Some(symbols), Some(mut names)) = (self.read(table.bytes.clone()), names) else {
                continue;
            };
            names.last_mut().into_iter().for_each(|last| *last = 0);
            // Symbols may share a name, but not all of them one that is as long as the table.
            let mut room = 16 * (names.len() + symbols.len());
            let names = StringTable::new(&names[..], 0, names.len() as u64);
            for (index, symbol) in entries::<Sym64<LE>>(&symbols).iter().enumerate() {
                let name = symbol.name(LE, names).unwrap_or_default();
                let Some(left) = room.checked_sub(name.len()) else { break };
                room = left;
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

    /// What the loader puts in the GOT slot at `address`.
    pub fn slot(&self, address: u64) -> Option<Slot> {
        let (table, relocation) =
            self.sections.iter().filter(|it| it.kind == elf::SHT_RELA).take(4).find_map(
                |table| {
                    let relocations = self.read(table.bytes.clone())?;
                    Some((
                        table.link,
                        *entries::<Rela64<LE>>(&relocations)
                            .iter()
                            .find(|it| it.r_offset.get(LE) == address)?,
                    ))
                },
            )?;
        let mut slot = Slot { names: Vec::new(), function: None };
        self.each_symbol(|place, name, symbol| {
            let matches = match relocation.r_sym(LE, false) as usize {
                // The addend is a function that picks the code at run time.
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
