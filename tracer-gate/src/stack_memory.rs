//! Reads a thread's stack without ever faulting, even if an unwind rule is wrong.

use core::cell::Cell;

use tracer_common::arch::MIN_PAGE_SIZE;

use super::sys;

/// A stack pointer further than this below the known part of the stack is taken to be on another.
const MAX_GROWTH: u64 = 64 << 20;

/// The addresses that are known to be readable. Any other is first tried by a system call.
pub struct StackMemory {
    /// The used part of the thread's own stack.
    low: Cell<u64>,
    top: Cell<u64>,
    /// The own stack does not reach below this.
    floor: Cell<u64>,
    /// The last page that was found readable in this walk, as on the stack of a fiber.
    other_page: Cell<u64>,
}

impl StackMemory {
    pub fn reset(&self, top: u64) {
        self.low.set(top);
        self.top.set(top);
        self.floor.set(0);
    }

    pub fn top(&self) -> u64 {
        self.top.get()
    }

    /// Begins a walk from `sp`, which the thread is running on.
    #[inline(always)]
    pub fn begin(&self, sp: u64) {
        self.other_page.set(sp / MIN_PAGE_SIZE);
        if sp < self.low.get() {
            self.extend(sp);
        }
    }

    /// `sp` is on the thread's own stack if every page between them can be read.
    #[inline(never)]
    fn extend(&self, sp: u64) {
        let (start, low) = (sp / MIN_PAGE_SIZE * MIN_PAGE_SIZE, self.low.get());
        if sp >= self.floor.get() && low - sp < MAX_GROWTH {
            let mut pages = (start / MIN_PAGE_SIZE + 1..low.div_ceil(MIN_PAGE_SIZE))
                .map(|it| it * MIN_PAGE_SIZE);
            match pages.find(|&page| !sys::is_readable(page)) {
                Some(gap) => self.floor.set(gap),
                None => self.low.set(start),
            }
        }
    }

    #[inline(always)]
    pub fn is_own(&self, address: u64) -> bool {
        address.wrapping_sub(self.low.get()) < self.top.get().wrapping_sub(self.low.get())
    }

    #[inline(always)]
    pub fn read(&self, address: u64) -> Option<u64> {
        let is_readable =
            address.is_multiple_of(8) && (self.is_own(address) || self.try_page(address));
        // SAFETY: the word is aligned, and in a page that can be read.
        is_readable.then(|| unsafe { (address as *const u64).read_volatile() })
    }

    #[inline(never)]
    fn try_page(&self, address: u64) -> bool {
        let is_readable =
            address / MIN_PAGE_SIZE == self.other_page.get() || sys::is_readable(address);
        if is_readable {
            self.other_page.set(address / MIN_PAGE_SIZE);
        }
        is_readable
    }

    /// How many bytes can be read from `sp` on, up to `limit`.
    pub fn readable_from(&self, sp: u64, limit: u64) -> u64 {
        if self.is_own(sp) {
            return (self.top.get() - sp).min(limit);
        }
        let mut end = sp;
        while end.wrapping_sub(sp) < limit && self.read(end).is_some() {
            end = (end / MIN_PAGE_SIZE + 1) * MIN_PAGE_SIZE;
        }
        (end - sp).min(limit)
    }
}
