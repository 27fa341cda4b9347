//! Which of a process's anonymous pages are resident.
//!
//! `smaps` would say it by mapping, but the kernel joins neighbouring mappings of different makers,
//! and holds up the target's own `mmap` calls while it counts a large one. `pagemap` does neither.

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

use crate::procfs::{self, Line, PAGE};

const PRESENT: u64 = 1 << 63;
const OF_A_FILE: u64 = 1 << 61;
const FRAME: u64 = (1 << 55) - 1;
const HUGE_PAGE: u64 = 2 << 20;
/// glibc's arenas beyond the first lie in mappings of this size and alignment.
const ARENA: u64 = 64 << 20;
/// Larger mappings are sparse, as a sanitizer's shadow is, and are left unexplained.
const LARGEST_SCANNED: u64 = 256 << 30;
const MAX_SCANNED: u64 = 1 << 40;
/// A read-only mapping of a file has private pages only where the loader has written to it.
const LARGEST_RELOCATED: u64 = 16 << 20;
const ENTRIES_A_READ: u64 = 8192;

/// What a mapping is, as far as its name, place and shape tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// The program break's, or an arena's.
    Heap,

    Stack,
    File,
    /// A file's zeroed variables.
    Statics,
    Unknown,
}

pub struct Area {
    pub range: Range<u64>,
    pub look: Look,
    /// A bit for each resident anonymous page. It may end early.
    pub pages: Vec<u64>,
}

impl Area {
    /// The resident anonymous bytes in the part of it that lies in `range`.
    pub fn resident_in(&self, range: &Range<u64>) -> u64 {
        let page = |address: u64| {
            (address.clamp(self.range.start, self.range.end) - self.range.start) / PAGE
        };
        let (first, end) = (page(range.start), page(range.end));
        let words = (first / 64..end.div_ceil(64)).zip(self.pages.iter().skip(first as usize / 64));
        let counts = words.map(|(index, &word)| {
            let from =
                |page: u64| u64::MAX.unbounded_shl(page.saturating_sub(index * 64).min(64) as u32);
            u64::from((word & from(first) & !from(end)).count_ones())
        });
        counts.sum::<u64>() * PAGE
    }
}

#[derive(Default)]
pub struct Survey {
    /// Every mapping, in the order of their addresses.
    pub areas: Vec<Area>,
    pub status: procfs::Resident,
    pub huge: u64,
    pub arenas: u64,
}

pub fn survey(task: u32) -> io::Result<Survey> {
    let (pagemap, lines) = (File::open(format!("/proc/{task}/pagemap"))?, procfs::lines(task)?);
    let (mut survey, mut room) = (Survey::default(), MAX_SCANNED);
    let mut arena = 0..0;
    for (at, line) in lines.iter().enumerate() {
        if is_arena(&lines[at..]) {
            arena = line.range.start..line.range.start.saturating_add(ARENA);
            survey.arenas += 1;
        }

        let before =
            at.checked_sub(1).map(|at| &lines[at]).filter(|it| it.range.end == line.range.start);
        let mut area = Area {
            range: line.range.clone(),
            look: if arena.contains(&line.range.start) { Look::Heap } else { look(before, line) },
            pages: Vec::new(),
        };
        let len = line.range.end - line.range.start;
        let largest = if line.allows(b'w') || line.file.inode == 0 {
            LARGEST_SCANNED
        } else {
            LARGEST_RELOCATED
        };
        // The legacy page of system calls lies beyond what `pagemap` covers.
        let is_private = line.allows(b'r') && line.allows(b'p') && line.range.start >> 63 == 0;
        if is_private && len <= largest.min(room) {
            room -= len;
            survey.huge += scan(&pagemap, &mut area)?;
        }
        survey.areas.push(area);
    }
    survey.status =
        procfs::resident(task).filter(|_| !lines.is_empty()).ok_or(io::ErrorKind::NotFound)?;
    Ok(survey)
}

/// Whether the lines begin with an arena: a part in use, which advice on huge pages may have split,
/// and then the rest in reserve.
fn is_arena(lines: &[Line]) -> bool {
    let Some(first) =
        lines.first().filter(|it| it.range.start.is_multiple_of(ARENA) && it.allows(b'w'))
    else {
        return false;
    };
    let mut end = first.range.start;
    for line in lines.iter().take_while(|it| it.file.inode == 0) {
        if line.range.start != end {
            break;
        }
        end = line.range.end;
        if !line.allows(b'w') || end - first.range.start >= ARENA {
            return end.is_multiple_of(ARENA) && (line.allows(b'w') || !line.allows(b'r'));
        }
    }
    false
}

fn look(before: Option<&Line>, line: &Line) -> Look {
    match line.path.to_str() {
        _ if line.file.inode != 0 => Look::File,
        Some("[heap]") => Look::Heap,
        Some("[stack]") => Look::Stack,

        _ if before.is_some_and(|it| it.file.inode != 0 && it.allows(b'w')) => Look::Statics,
        _ if before.is_some_and(|it| it.is_gate()) => Look::Statics,
        _ if before
            .is_some_and(|it| !it.allows(b'r') && it.range.end - it.range.start <= 2 * PAGE) =>
        {
            Look::Stack
        }
        _ => Look::Unknown,
    }
}

/// The frame of the kernel's page of zeros, which stands in for every page that was read but never
/// written, and is no part of RSS. Frames are hidden from a tracer without `CAP_SYS_ADMIN`.
static ZERO_FRAME: LazyLock<Option<u64>> = LazyLock::new(|| {
    #[repr(align(4096))]
    struct Page(AtomicU8);
    static UNWRITTEN: Page = Page(AtomicU8::new(0));
    std::hint::black_box(&UNWRITTEN).0.load(Ordering::Relaxed);
    let (mut entry, page) = ([0; 8], &raw const UNWRITTEN as u64 / PAGE);
    File::open("/proc/self/pagemap").ok()?.read_exact_at(&mut entry, page * 8).ok()?;
    Some(u64::from_ne_bytes(entry) & FRAME).filter(|&frame| frame != 0)
});

/// Returns how many of its bytes are in huge pages, which shows in the numbers of their frames.
fn scan(pagemap: &File, area: &mut Area) -> io::Result<u64> {
    const PER_HUGE: u64 = HUGE_PAGE / PAGE;
    let (first, end) = (area.range.start / PAGE, area.range.end / PAGE);
    let (mut buffer, mut huge) = (vec![0u64; (end - first).min(ENTRIES_A_READ) as usize], 0);
    // The last page that could begin a huge one, its frame, and how many have followed it in step.
    let (mut run, zero) = ((0, 0, 0), *ZERO_FRAME);
    for start in (first..end).step_by(ENTRIES_A_READ as usize) {
        let entries = &mut buffer[..(end - start).min(ENTRIES_A_READ) as usize];
        pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), start * 8)?;
        for (page, &entry) in (start..)
            .zip(&*entries)
            .filter(|it| it.1 & (PRESENT | OF_A_FILE) == PRESENT && Some(it.1 & FRAME) != zero)
        {
            let word = ((page - first) / 64) as usize;
            area.pages.resize(word + 1, 0);
            area.pages[word] |= 1 << ((page - first) % 64);
            let frame = entry & FRAME;
            if (page | frame).is_multiple_of(PER_HUGE) {
                run = (page, frame, 0);
            }
            if (page, frame) == (run.0 + run.2, run.1 + run.2) {
                run.2 += 1;
                huge += u64::from(run.2 == PER_HUGE) * HUGE_PAGE;
            }
        }
    }
    Ok(huge)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_touched_pages_are_resident() {
        let mut block = Vec::<u8>::with_capacity(40 << 20);
        let start = (block.as_ptr() as u64).next_multiple_of(HUGE_PAGE);
        let skipped = (start - block.as_ptr() as u64) as usize;
        block.resize(skipped + (6 << 20), 1);
        let survey = survey(std::process::id()).unwrap();
        let resident = |from: u64, to: u64| -> u64 {
            survey.areas.iter().map(|area| area.resident_in(&(start + from..start + to))).sum()
        };
        assert_eq!([resident(0, 30 << 20), resident(3 * PAGE, 70 * PAGE)], [6 << 20, 67 * PAGE]);
        std::hint::black_box(block);
    }
}
