//! Reads an ELF core, as the kernel and `gcore` write it.

use std::{
    cell::Cell,
    ffi::OsStr,
    fs::File,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::PathBuf,
};

use anyhow::{Context as _, Result, ensure};
use nix::unistd::{Whence, lseek};
use object::{
    LittleEndian as LE,
    elf::{self, FileHeader64, ProgramHeader64, SectionHeader64},
    read::elf::{FileHeader, NoteIterator, ProgramHeader},
};
use tracer_format::escape;
use tracer_linux::{
    arch::{ELF_MACHINE, VECTOR_REGISTER_SETS},
    procfs::Root,
};

use crate::{
    Control, Inspection, Limit, Process, Request,
    arch::{ADDRESS_END, EPOLL_WAIT_SYSCALLS, PAGE_SIZE, RED_ZONE, prpsinfo, prstatus},
    image::{
        Image, Layout, MappedFile, Memory, Piece, Region, RegionKind, Thread, Window, words_of,
    },
    modules::Modules,
    proof::{KERNEL_POINTERS, Suspects},
    ranges::Ranges,
    reading::{Context, Reading},
    summary::{Gaps, summarize},
};

const MAX_SEGMENTS: u64 = 1 << 22;
const MAX_NOTE_BYTES: u64 = 512 << 20;
/// Entries of the auxiliary vector: the program's headers, and bytes on the main stack.
const AT_PHDR: u64 = 3;
const AT_RANDOM: u64 = 25;

struct CoreMemory {
    file: File,
    pieces: Vec<Piece>,
    failed_bytes: Cell<u64>,
}

impl Memory for CoreMemory {
    fn read(&self, address: u64, pages: &mut [u8]) {
        Piece::gather(&self.pieces, address, pages, |offset, part| {
            if self.file.read_exact_at(part, offset).is_err() {
                self.failed_bytes.set(self.failed_bytes.get() + part.len() as u64);
            }
        });
    }
}

#[derive(Default)]
struct Notes {
    process: Process,
    threads: Vec<Thread>,
    files: Vec<Region>,
    on_main_stack: u64,
    in_program: u64,
    waits_in_epoll: bool,
}

/// With no `root`, the files that the core names are not opened.
pub fn inspect(file: File, root: Option<&Root>, control: &Control) -> Result<Inspection> {
    let len = file.metadata()?.len();
    let (headers, mut notes) = (program_headers(&file, len)?, Notes::default());
    let mut note_bytes = 0u64;
    for header in headers.iter().filter(|header| header.p_type(LE) == elf::PT_NOTE) {
        note_bytes = note_bytes.saturating_add(header.p_filesz(LE));
        ensure!(note_bytes <= MAX_NOTE_BYTES, "it is damaged: its notes are too large");
        let words = read(&file, len, header.p_offset(LE), header.p_filesz(LE))?;
        notes.add(&bytemuck::cast_slice(&words)[..header.p_filesz(LE) as usize])?;
    }
    ensure!(!notes.threads.is_empty(), "it is damaged: it has the registers of no thread");
    let (layout, pieces) = layout(&file, len, &headers, &notes)?;
    let memory = CoreMemory { file, pieces, failed_bytes: Cell::new(0) };
    let program = layout.region_at(notes.in_program).and_then(Region::file);
    let program = program.map(|file| file.path.clone()).unwrap_or_default();
    let modules =
        root.map(|root| Modules::open(&layout, &memory, root, &program)).unwrap_or_default();

    let request = Request::default();
    let mut context = Context::new(&request, control, modules);
    let image =
        Image { memory: &memory, layout: &layout, threads: &notes.threads, kernel_words: &[] };
    let mut suspects = Suspects::default();
    let judged = suspects.narrow(Reading::take(&mut context, &image, false)?, &memory, true, false);
    let unreadable = layout.unreadable + memory.failed_bytes.get() + missing_stacks(&image);
    let mut gaps = Gaps { unreadable, damaged: judged.reading.facts.damaged, ..Default::default() };
    if notes.waits_in_epoll || context.modules.use_epoll() {
        gaps.blindness.hidden_pointers = KERNEL_POINTERS;
        gaps.reasons.push(Limit::KernelPointers("epoll"));
    }
    let mut inspection = summarize(context, suspects, judged, gaps)?;
    inspection.process = Process {
        program: escape::text(&program),
        threads: notes.threads.len() as u32,
        memory_bytes: inspection.process.memory_bytes,
        ..notes.process
    };
    Ok(inspection)
}

/// gcore writes zeros for a mapping of which it cannot read a part, such as a stack with a guard region.
fn missing_stacks(image: &Image) -> u64 {
    let mut window = Window::random(image.memory);
    let starts = image.threads.iter().filter_map(|thread| thread.stack_start);
    let is_blank =
        |&start: &u64| (0..PAGE_SIZE).step_by(8).all(|offset| window.field(start, offset) == 0);
    let regions = starts.filter(is_blank).map(|start| image.layout.region_at(start));
    regions
        .map(|region| region.map_or(PAGE_SIZE, |it| it.range.end - it.range.start))
        .fold(0, u64::saturating_add)
        .min(ADDRESS_END)
}

/// The bytes are returned as words, so that they are aligned.
fn read(file: &File, file_len: u64, offset: u64, len: u64) -> Result<Vec<u64>> {
    ensure!(
        offset.checked_add(len).is_some_and(|end| end <= file_len),
        "it is cut short; check `ulimit -c` and the free disk space, and dump it again"
    );
    let mut words = vec![0; len.div_ceil(8) as usize];
    file.read_exact_at(&mut bytemuck::cast_slice_mut(&mut words)[..len as usize], offset)?;
    Ok(words)
}

fn program_headers(file: &File, len: u64) -> Result<Vec<ProgramHeader64<LE>>> {
    const NOT_A_CORE: &str = "it is not a core of a 64-bit process; unpack a compressed one first, as `coredumpctl dump` does";
    let words =
        read(file, len, 0, size_of::<FileHeader64<LE>>() as u64).ok().context(NOT_A_CORE)?;
    let header = FileHeader64::<LE>::parse(bytemuck::cast_slice::<_, u8>(&words)).ok();
    let header = header.filter(|it| it.e_type(LE) == elf::ET_CORE).context(NOT_A_CORE)?;
    ensure!(
        header.e_machine(LE) == ELF_MACHINE,
        "it is not a core of an {} process; inspect it with the tracer for its own architecture",
        crate::arch::NAME
    );
    let count = match header.e_phnum(LE) {
        elf::PN_XNUM => {
            let words =
                read(file, len, header.e_shoff(LE), size_of::<SectionHeader64<LE>>() as u64)?;
            let first = object::from_bytes::<SectionHeader64<LE>>(bytemuck::cast_slice(&words));
            first.map_or(0, |(section, _)| section.sh_info.get(LE).into())
        }
        count => count.into(),
    };
    ensure!(count <= MAX_SEGMENTS, "it is damaged: it claims to have {count} segments");
    let words =
        read(file, len, header.e_phoff(LE), count * size_of::<ProgramHeader64<LE>>() as u64)?;
    Ok(object::slice_from_all_bytes(bytemuck::cast_slice(&words)).unwrap_or_default().to_vec())
}

impl Notes {
    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        const DAMAGED: &str = "it is damaged: its notes cannot be read";
        for note in NoteIterator::<FileHeader64<LE>>::new(LE, 4, bytes).ok().context(DAMAGED)? {
            let note = note.ok().context(DAMAGED)?;
            if note.name() == elf::ELF_NOTE_CORE || note.name() == elf::ELF_NOTE_LINUX {
                self.add_note(note.n_type(LE), note.desc()).context(DAMAGED)?;
            }
        }
        Ok(())
    }

    fn add_note(&mut self, kind: u32, bytes: &[u8]) -> Option<()> {
        let words = words_of(bytes);
        match kind {
            elf::NT_PRSTATUS => {
                let registers = words.get(prstatus::REGISTERS)?.to_vec();
                self.waits_in_epoll |= EPOLL_WAIT_SYSCALLS.contains(&words[prstatus::SYSCALL]);
                self.threads.push(Thread {
                    name: (words[prstatus::TID] as u32).to_string(),
                    stack_start: words[prstatus::STACK_POINTER].checked_sub(RED_ZONE),
                    registers,
                    may_be_allocating: true,
                    frames: Vec::new(),
                });
            }
            elf::NT_PRPSINFO => {
                self.process.name =
                    escape::bytes(bytes.get(prpsinfo::NAME)?.split(|&it| it == 0).next()?);
                self.process.pid = words[prpsinfo::PID / 8] as u32;
            }
            elf::NT_AUXV => {
                let value =
                    |key| words.chunks_exact(2).find(|it| it[0] == key).map_or(0, |it| it[1]);
                (self.in_program, self.on_main_stack) = (value(AT_PHDR), value(AT_RANDOM));
            }
            elf::NT_FILE => self.files = mapped_files(&words, bytes)?,
            _ if VECTOR_REGISTER_SETS.contains(&kind) => {
                self.threads.last_mut()?.registers.extend(words)
            }
            _ => {}
        }
        Some(())
    }
}

/// The note holds a count, the unit of offsets, three words for each mapping, and then their paths.
fn mapped_files(words: &[u64], bytes: &[u8]) -> Option<Vec<Region>> {
    let (&[count, unit], rest) = words.split_first_chunk()?;
    let entries = rest.get(..usize::try_from(count).ok()?.checked_mul(3)?)?;
    let paths = bytes.get(16 + 8 * entries.len()..)?.split(|&byte| byte == 0);
    let regions = entries.chunks_exact(3).zip(paths).map(|(entry, path)| {
        let path = PathBuf::from(OsStr::from_bytes(path));
        let file =
            MappedFile { path, offset: entry[2].wrapping_mul(unit), key: None, is_shared: false };
        Region {
            range: entry[0]..entry[1],
            kind: RegionKind::File(file),
            is_writable: false,
            is_executable: false,
        }
    });
    let mut regions: Vec<_> = regions.filter(|region| is_mapping(&region.range)).collect();
    regions.sort_by_key(|region| region.range.start);
    Some(regions)
}

fn is_mapping(range: &Range<u64>) -> bool {
    !range.is_empty()
        && range.end <= ADDRESS_END
        && (range.start | range.end).is_multiple_of(PAGE_SIZE)
}

fn layout(
    file: &File,
    len: u64,
    headers: &[ProgramHeader64<LE>],
    notes: &Notes,
) -> Result<(Layout, Vec<Piece>)> {
    let range_of =
        |it: &ProgramHeader64<LE>| it.p_vaddr(LE)..it.p_vaddr(LE).saturating_add(it.p_memsz(LE));
    let mut loads: Vec<_> = headers.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD).collect();
    loads.retain(|load| is_mapping(&range_of(load)));
    loads.sort_by_key(|load| load.p_vaddr(LE));
    let (mut layout, mut pieces, mut total) = (Layout::default(), Vec::new(), 0);
    for load in loads {
        let (range, offset) = (range_of(load), load.p_offset(LE));
        let claimed = load.p_filesz(LE).min(range.end - range.start);
        let stored = claimed.min(len.saturating_sub(offset));
        total += stored;
        let is_apart = layout.regions.last().is_none_or(|last| last.range.end <= range.start);
        ensure!(is_apart && total <= len, "it is damaged: its segments overlap");
        layout.unreadable += claimed - stored;
        if stored > 0 {
            pieces.push(Piece { range: range.start..range.start + stored, offset });
            for part in without_holes(file, offset..offset + stored) {
                let (start, end) = (part.start - offset, part.end - offset);
                layout.data.push(
                    range.start + start / PAGE_SIZE * PAGE_SIZE
                        ..range.start + end.next_multiple_of(PAGE_SIZE),
                );
            }
        }
        let mapped = notes.files.binary_search_by_key(&range.start, |file| file.range.start);
        let kind = match mapped {
            Ok(index) => notes.files[index].kind.clone(),
            Err(_) if range.contains(&notes.on_main_stack) => RegionKind::MainStack,
            Err(_) => RegionKind::Anonymous,
        };
        let [is_writable, is_executable] =
            [elf::PF_W, elf::PF_X].map(|it| load.p_flags(LE) & it != 0);
        layout.regions.push(Region { range, kind, is_writable, is_executable });
    }
    // gcore writes no segment for a mapping that equals its file.
    let loaded: Ranges = layout.regions.iter().map(|region| region.range.clone()).collect();
    layout.regions.extend(
        notes.files.iter().filter(|it| loaded.within(it.range.clone()).next().is_none()).cloned(),
    );
    layout.regions.sort_by_key(|region| region.range.start);
    layout.regions.dedup_by(|later, earlier| later.range.start < earlier.range.end);
    Ok((layout, pieces))
}

/// The kernel leaves a hole for each page that was never touched.
fn without_holes(file: &File, mut rest: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = match lseek(file, rest.start as i64, Whence::SeekData) {
            Err(nix::Error::ENXIO) => rest.end,
            found => found.map_or(rest.start, |start| start as u64),
        };
        let hole = lseek(file, start as i64, Whence::SeekHole).map(|hole| hole as u64);
        rest.start = hole.ok().filter(|&hole| hole > start).unwrap_or(rest.end).min(rest.end);
        Some(start..rest.start).filter(|part| !part.is_empty())
    })
}
