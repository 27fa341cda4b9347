//! Which of a process's anonymous pages are resident.
//!
//! This reads `pagemap`. `smaps` has totals for each mapping, but the kernel merges adjacent
//! mappings that different code created, and blocks the target's `mmap` calls while it counts a
//! large one.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{
        LazyLock,
        atomic::{AtomicU8, Ordering},
    },
};

use tracer_common::arch::MAX_PAGE_SIZE;

use crate::{
    arch::{self, huge_page_size, page_size},
    procfs::{self, MapsEntry},
};

const PRESENT: u64 = 1 << 63;
const FILE_BACKED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME: u64 = (1 << 55) - 1;
/// Each glibc arena after the first lies in mappings of this size and alignment.
const ARENA_SIZE: u64 = 64 << 20;
/// Larger mappings are sparse, like a sanitizer's shadow memory, and are not scanned.
const MAX_MAPPING_SCANNED: u64 = 256 << 30;
const MAX_TOTAL_SCANNED: u64 = 1 << 40;
/// A read-only mapping of a file has private pages only where the loader has written to it.
const MAX_READ_ONLY_SCANNED: u64 = 16 << 20;
const ENTRIES_PER_READ: u64 = 8192;

/// The purpose of a mapping, inferred from its name, its neighbours and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AreaKind {
    /// The `brk` heap or a glibc arena.
    Heap,
    Stack,
    File,
    /// The `.bss` of an executable or a library.
    Statics,
    Unknown,
}

pub struct Area {
    pub range: Range<u64>,
    pub kind: AreaKind,
    /// A bitmap of the resident anonymous pages. Trailing zero words are left out.
    pub pages: Vec<u64>,
}

impl Area {
    /// The resident anonymous bytes in the part of this mapping that overlaps `range`.
    pub fn resident_in(&self, range: &Range<u64>) -> u64 {
        let page = |address: u64| {
            (address.clamp(self.range.start, self.range.end) - self.range.start) / page_size()
        };
        let (first, end) = (page(range.start), page(range.end));
        let words = (first / 64..end.div_ceil(64)).zip(self.pages.iter().skip(first as usize / 64));
        let counts = words.map(|(index, &word)| {
            let from =
                |page: u64| u64::MAX.unbounded_shl(page.saturating_sub(index * 64).min(64) as u32);
            u64::from((word & from(first) & !from(end)).count_ones())
        });
        counts.sum::<u64>() * page_size()
    }
}

#[derive(Default)]
pub struct PageScan {
    /// Every mapping, in the order of their addresses.
    pub areas: Vec<Area>,
    pub status: procfs::Resident,
    /// The bytes in transparent huge pages.
    pub huge: u64,
    pub arenas: u64,
    /// The resident anonymous bytes that another process has too.
    pub inherited: u64,
    /// The resident anonymous bytes in `areas` that are the tracer's, and are left out of `status`.
    pub added_anonymous: u64,
}

pub fn scan_pages(task: u32) -> io::Result<PageScan> {
    let (pagemap, lines) = (File::open(format!("/proc/{task}/pagemap"))?, procfs::lines(task)?);
    let (mut page_scan, mut budget) = (PageScan::default(), MAX_TOTAL_SCANNED);
    let mut arena = 0..0;
    for (at, line) in lines.iter().enumerate() {
        if is_arena(&lines[at..]) {
            arena = line.range.start..line.range.start.saturating_add(ARENA_SIZE);
            page_scan.arenas += 1;
        }

        let before = at
            .checked_sub(1)
            .map(|at| &lines[at])
            .filter(|before| before.range.end == line.range.start);
        let mut area = Area {
            range: line.range.clone(),
            kind: if arena.contains(&line.range.start) {
                AreaKind::Heap
            } else {
                classify(before, line)
            },
            pages: Vec::new(),
        };
        let len = line.range.end - line.range.start;
        let max_len = if line.allows(b'w') || line.file.inode == 0 {
            MAX_MAPPING_SCANNED
        } else {
            MAX_READ_ONLY_SCANNED
        };
        let is_private =
            line.allows(b'r') && line.allows(b'p') && arch::is_user_address(line.range.start);
        if is_private && len <= max_len.min(budget) {
            budget -= len;
            scan(&pagemap, &mut area, &mut page_scan)?;
        }
        page_scan.areas.push(area);
    }
    page_scan.status =
        procfs::resident(task).filter(|_| !lines.is_empty()).ok_or(io::ErrorKind::NotFound)?;
    Ok(page_scan)
}

/// Whether the lines begin with a glibc arena: a writable part, which `MADV_HUGEPAGE` may have
/// split into several mappings, followed by an inaccessible reserve.
fn is_arena(lines: &[MapsEntry]) -> bool {
    let Some(first) = lines
        .first()
        .filter(|line| line.range.start.is_multiple_of(ARENA_SIZE) && line.allows(b'w'))
    else {
        return false;
    };
    let mut end = first.range.start;
    for line in lines.iter().take_while(|line| line.file.inode == 0) {
        if line.range.start != end {
            break;
        }
        end = line.range.end;
        if !line.allows(b'w') || end - first.range.start >= ARENA_SIZE {
            return end.is_multiple_of(ARENA_SIZE) && (line.allows(b'w') || !line.allows(b'r'));
        }
    }
    false
}

fn classify(before: Option<&MapsEntry>, line: &MapsEntry) -> AreaKind {
    match line.path.to_str() {
        _ if line.file.inode != 0 => AreaKind::File,
        Some("[heap]") => AreaKind::Heap,
        Some("[stack]") => AreaKind::Stack,
        _ if before.is_some_and(|before| before.file.inode != 0 && before.allows(b'w')) => {
            AreaKind::Statics
        }
        _ if before.is_some_and(|before| before.is_gate()) => AreaKind::Statics,
        _ if before.is_some_and(|before| {
            !before.allows(b'r') && before.range.end - before.range.start <= 2 * MAX_PAGE_SIZE
        }) =>
        {
            AreaKind::Stack
        }
        _ => AreaKind::Unknown,
    }
}

/// The frame number of the kernel's zero page. It backs every page that was read but never written,
/// and does not count towards RSS. Frame numbers are hidden without `CAP_SYS_ADMIN`.
static ZERO_FRAME: LazyLock<Option<u64>> = LazyLock::new(|| {
    const BYTES: usize = 2 * MAX_PAGE_SIZE as usize;
    static UNWRITTEN: [AtomicU8; BYTES] = [const { AtomicU8::new(0) }; _];
    let middle = std::hint::black_box(&UNWRITTEN[BYTES / 2]);
    middle.load(Ordering::Relaxed);
    let (mut entry, page) = ([0; 8], middle.as_ptr() as u64 / page_size());
    File::open("/proc/self/pagemap").ok()?.read_exact_at(&mut entry, page * 8).ok()?;
    Some(u64::from_ne_bytes(entry) & FRAME).filter(|&frame| frame != 0)
});

/// Consecutive pages in consecutive frames, starting where a huge page could start.
#[derive(Default)]
struct Run {
    page: u64,
    frame: u64,
    len: u64,
}

/// Fills in `area.pages`. Huge pages are recognised by their frame numbers.
fn scan(pagemap: &File, area: &mut Area, totals: &mut PageScan) -> io::Result<()> {
    let (size, per_huge) = (page_size(), huge_page_size() / page_size());
    let (first, end) = (area.range.start / size, area.range.end / size);
    let mut buffer = vec![0u64; (end - first).min(ENTRIES_PER_READ) as usize];
    let (mut run, zero) = (Run::default(), *ZERO_FRAME);
    for start in (first..end).step_by(ENTRIES_PER_READ as usize) {
        let entries = &mut buffer[..(end - start).min(ENTRIES_PER_READ) as usize];
        pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), start * 8)?;
        for (page, &entry) in (start..).zip(&*entries).filter(|&(_, entry)| {
            entry & (PRESENT | FILE_BACKED) == PRESENT && Some(entry & FRAME) != zero
        }) {
            let word = ((page - first) / 64) as usize;
            area.pages.resize(word + 1, 0);
            area.pages[word] |= 1 << ((page - first) % 64);
            totals.inherited += u64::from(entry & EXCLUSIVE == 0) * size;
            let frame = entry & FRAME;
            if (page | frame) & (per_huge - 1) == 0 {
                run = Run { page, frame, len: 0 };
            }
            if (page, frame) == (run.page + run.len, run.frame + run.len) {
                run.len += 1;
                totals.huge += u64::from(run.len == per_huge) * per_huge * size;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_touched_pages_are_resident() {
        let mut block = Vec::<u8>::with_capacity(40 << 20);
        let start = (block.as_ptr() as u64).next_multiple_of(2 << 20);
        let skipped = (start - block.as_ptr() as u64) as usize;
        block.resize(skipped + (6 << 20), 1);
        let page_scan = scan_pages(std::process::id()).unwrap();
        let resident = |from: u64, to: u64| -> u64 {
            page_scan.areas.iter().map(|area| area.resident_in(&(start + from..start + to))).sum()
        };
        assert_eq!(
            [resident(0, 30 << 20), resident(3 * page_size(), 70 * page_size())],
            [6 << 20, 67 * page_size()]
        );
        std::hint::black_box(block);
    }
}
