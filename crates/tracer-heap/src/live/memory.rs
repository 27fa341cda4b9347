//! Reads a live process without making it use more memory.
//!
//! Only pages that exist are read, since reading another would give it a page table or load it from
//! its file. `process_vm_readv` is the fastest way, but it pins pages, and the kernel copies a page
//! that is shared since a `fork` before it pins it. Such pages are read through `/proc/TASK/mem`.

use std::{
    cell::RefCell,
    io::{self, IoSliceMut},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use tracer_linux::procfs::{self, MapsEntry, Page, Pagemap};

use crate::{
    arch::{ADDRESS_END, PAGE_SIZE},
    image::{Layout, MappedFile, Memory, MemoryCopy, Piece, Region, RegionKind},
};

/// A larger mapping is a sanitizer's shadow memory or the like, whose page tables take too long to read.
const MAX_MAPPING: u64 = 512 << 30;
/// A larger mapping that cannot be accessed is taken for reserved addresses.
const MAX_INACCESSIBLE: u64 = 1 << 30;
const PAGES_PER_READ: u64 = 4096;

pub struct Process {
    task: u32,
    pagemap: Pagemap,
    file: procfs::Memory,
    /// The process has ended or called `exec`.
    pub is_gone: AtomicBool,
    /// The bytes that exist and could not be read.
    pub failed_bytes: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    None,
    Pinned,
    ThroughFile,
}

/// A page of a private mapping that still belongs to the file has not been written.
/// A mapping that is newer than the layout has no `region`.
fn access(page: Page, region: Option<&Region>) -> Access {
    let is_shared = region.and_then(Region::file).is_some_and(|file| file.is_shared);
    match page.is_present() {
        true if page.is_file() && !is_shared => Access::None,
        true if page.is_exclusive() || is_shared => Access::Pinned,
        false if !page.is_swapped() => Access::None,
        // A device may be mapped there.
        true if region.is_none() => Access::None,
        _ => Access::ThroughFile,
    }
}

/// `None` for a mapping that holds no roots and must not be read.
fn region_of(entry: &MapsEntry) -> Option<Region> {
    let (name, is_shared) = (entry.path.to_string_lossy(), !entry.allows(b'p'));
    let is_memory =
        ["/dev/zero", "/dev/shm/", "/dev/hugepages/"].iter().any(|it| name.starts_with(it));
    if name.starts_with("/dev/") && !is_memory
        || name.starts_with("[v")
        || entry.is_gate()
        || entry.range.end > ADDRESS_END
    {
        return None;
    }
    let kind = match &*name {
        "[heap]" => RegionKind::Break,
        "[stack]" => RegionKind::MainStack,
        _ if entry.file.inode == 0 && !is_shared => RegionKind::Anonymous,
        _ => {
            let (path, offset) = (entry.path.clone(), entry.offset);
            RegionKind::File(MappedFile { path, offset, key: Some(entry.file), is_shared })
        }
    };
    let [is_writable, is_executable] = [b'w', b'x'].map(|it| entry.allows(it));
    (is_writable || !is_shared).then(|| Region {
        range: entry.range.clone(),
        kind,
        is_writable,
        is_executable,
    })
}

impl Process {
    pub fn open(task: u32) -> io::Result<Self> {
        let (pagemap, file) = (Pagemap::open(task)?, procfs::Memory::open_to_read(task)?);
        Ok(Self { task, pagemap, file, is_gone: false.into(), failed_bytes: 0.into() })
    }

    pub fn layout(&self) -> io::Result<Layout> {
        let (mut layout, mut buffer) =
            (Layout::default(), vec![Page::default(); PAGES_PER_READ as usize]);
        for entry in procfs::lines(self.task)? {
            let Some(region) = region_of(&entry) else { continue };
            // The list is read in parts, between which a mapping may have grown.
            if layout.regions.last().is_some_and(|last| last.range.end > region.range.start) {
                continue;
            }
            let (range, len) = (region.range.clone(), region.range.end - region.range.start);
            if len > MAX_MAPPING && region.is_writable {
                layout.unreadable += len;
            } else if region.is_writable || len <= MAX_INACCESSIBLE {
                for start in range.clone().step_by((PAGES_PER_READ * PAGE_SIZE) as usize) {
                    let pages = &mut buffer
                        [..((range.end - start) / PAGE_SIZE).min(PAGES_PER_READ) as usize];
                    self.pagemap.read(start, pages)?;
                    let all = (start..).step_by(PAGE_SIZE as usize).zip(&*pages);
                    let with_data =
                        all.filter(|&(_, &page)| access(page, Some(&region)) != Access::None);
                    with_data
                        .for_each(|(address, _)| layout.data.push(address..address + PAGE_SIZE));
                }
            }
            layout.regions.push(region);
        }
        if layout.regions.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(layout) }
    }

    pub fn memory<'a>(&'a self, layout: &'a Layout) -> LiveMemory<'a> {
        LiveMemory { process: self, layout, pages: RefCell::default() }
    }

    /// Copies all data into `bytes`. Returns `None` if that is too small, or the time runs out.
    pub fn copy(
        &self,
        layout: &Layout,
        mut bytes: Vec<u8>,
        deadline: Instant,
    ) -> Option<MemoryCopy> {
        let (memory, mut pieces, mut offset) = (self.memory(layout), Vec::new(), 0);
        for range in layout.data.iter() {
            let place = bytes.get_mut(offset..offset + (range.end - range.start) as usize)?;
            for (address, part) in range.clone().step_by(1 << 20).zip(place.chunks_mut(1 << 20)) {
                (Instant::now() < deadline).then(|| memory.read(address, part))?;
            }
            pieces.push(Piece { range, offset: offset as u64 });
            offset += place.len();
        }
        Some(MemoryCopy { pieces, bytes })
    }

    fn read_run(&self, address: u64, bytes: &mut [u8], access: Access) {
        let mut done = 0;
        if access == Access::Pinned {
            let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
            let task = Pid::from_raw(self.task as i32);
            done = process_vm_readv(task, &mut [IoSliceMut::new(bytes)], &remote).unwrap_or(0);
        }
        // The file also reads pages that the process has protected.
        while done < bytes.len() && access != Access::None {
            let read = self.file.read_into(address + done as u64, &mut bytes[done..]);
            if read == 0 {
                self.failed_bytes.fetch_add((bytes.len() - done) as u64, Relaxed);
                break;
            }
            done += read;
        }
        bytes[done..].fill(0);
    }
}

pub struct LiveMemory<'a> {
    process: &'a Process,
    layout: &'a Layout,
    pages: RefCell<Vec<Page>>,
}

impl Memory for LiveMemory<'_> {
    fn read(&self, mut address: u64, mut bytes: &mut [u8]) {
        let mut pages = self.pages.borrow_mut();
        pages.clear();
        pages.resize(bytes.len() / PAGE_SIZE as usize, Page::default());
        // The pages near the end of the addresses have no entries. That end differs between kernels.
        let end = self.layout.regions.last().map_or(0, |region| region.range.end);
        let valid = (end.saturating_sub(address) / PAGE_SIZE).min(pages.len() as u64);
        if self.process.pagemap.read(address, &mut pages[..valid as usize]).is_err() {
            self.process.is_gone.store(true, Relaxed);
        }
        let regions =
            (address..).step_by(PAGE_SIZE as usize).map(|page| self.layout.region_at(page));
        let accesses = pages.iter().zip(regions).map(|(&page, region)| access(page, region));
        for run in accesses.collect::<Vec<_>>().chunk_by(|a, b| a == b) {
            let (part, rest) = bytes.split_at_mut(run.len() * PAGE_SIZE as usize);
            self.process.read_run(address, part, run[0]);
            (address, bytes) = (address + part.len() as u64, rest);
        }
    }
}
