//! Where each page of a process is, from `/proc/TASK/pagemap`.

use std::{fs::File, io, os::unix::fs::FileExt};

use bytemuck::{Pod, Zeroable};

use crate::arch::{MIN_PAGE_SIZE, page_size};

#[repr(transparent)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Page(u64);

impl Page {
    pub fn is_present(self) -> bool {
        self.0 >> 63 != 0
    }

    /// Also true while the kernel moves the page. The markers of guard regions and of userfaultfd's
    /// write protection look like swap entries of the last type, and have no contents.
    pub fn is_swapped(self) -> bool {
        const MARKER_TYPE: u64 = 31;
        self.0 >> 62 & 1 != 0 && self.0 >> 58 & 1 == 0 && self.0 & 31 != MARKER_TYPE
    }

    /// The page belongs to a file or to shared memory.
    pub fn is_file(self) -> bool {
        self.0 >> 61 & 1 != 0
    }

    /// No other process maps the page.
    pub fn is_exclusive(self) -> bool {
        self.0 >> 56 & 1 != 0
    }
}

pub struct Pagemap(File);

impl Pagemap {
    pub fn open(task: u32) -> io::Result<Self> {
        File::open(format!("/proc/{task}/pagemap")).map(Self)
    }

    /// Describes each [`MIN_PAGE_SIZE`] bytes from `address` on, whatever the size of the kernel's pages.
    /// It fails once the process has ended or called `exec`.
    pub fn read(&self, address: u64, pages: &mut [Page]) -> io::Result<()> {
        let (parts, skipped) = (
            (page_size() / MIN_PAGE_SIZE) as usize,
            (address % page_size() / MIN_PAGE_SIZE) as usize,
        );
        let count = (skipped + pages.len()).div_ceil(parts).min(pages.len());
        self.0.read_exact_at(
            bytemuck::cast_slice_mut(&mut pages[..count]),
            address / page_size() * 8,
        )?;
        if parts > 1 {
            (0..pages.len())
                .rev()
                .for_each(|index| pages[index] = pages[(skipped + index) / parts]);
        }
        Ok(())
    }
}
