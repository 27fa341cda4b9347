//! Interprets a system call that has changed the address space.

use std::ops::Range;

use tracer_common::{arch::untagged, event::call};
use tracer_format::{ids::Nanos, recording::Backing};
use tracer_linux::arch::page_size;

use crate::event::RegionEvent;

/// The whole pages that a system call means by a start and a length.
pub fn pages(start: u64, len: u64) -> Range<u64> {
    start..start.saturating_add(page_up(len))
}

fn page_up(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(page_size()).unwrap_or(u64::MAX)
}

/// `which` is one of [`call`]. For `brk`, the first argument is the break as it was before.
pub fn event(which: u32, arguments: [u64; 4], result: u64, began: Nanos) -> RegionEvent {
    let [first, second, third, flags] = arguments;
    let first = untagged(first);
    let has = |flag: i32| flags & flag as u64 != 0;
    let mapped = |len, backing| RegionEvent::Map(pages(result, len), backing);
    match which {
        call::MMAP if has(libc::MAP_SHARED) => mapped(second, Backing::Shared),
        call::MMAP if has(libc::MAP_ANONYMOUS) => mapped(second, Backing::Anonymous),
        call::MMAP => mapped(second, Backing::File),
        call::MPROTECT => RegionEvent::Map(pages(first, second), Backing::Anonymous),
        call::MUNMAP => RegionEvent::Unmap(pages(first, second), began),
        call::MREMAP if has(libc::MREMAP_DONTUNMAP) => mapped(third, Backing::Anonymous),
        call::MREMAP => {
            RegionEvent::Move { from: pages(first, second), to: pages(result, third), began }
        }
        call::BRK if first == 0 => RegionEvent::Discard(0..0),
        call::BRK if result >= first => {
            RegionEvent::Map(page_up(first)..page_up(result), Backing::Anonymous)
        }
        call::BRK => RegionEvent::Unmap(page_up(result)..page_up(first), began),
        _ => RegionEvent::Discard(pages(first, second)),
    }
}
