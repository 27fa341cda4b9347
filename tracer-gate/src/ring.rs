//! The writing side of a thread's ring.

use core::{
    cell::Cell,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use tracer_common::shm::{
    MAX_RING_BYTES, MIN_RING_BYTES, Ring,
    record::{Head, kind},
    socket::option,
    stop,
};

use super::{
    process::{self, INHERITED, OWN},
    sys, wait,
};
use crate::arch;

/// Beyond this many bytes of rings in the process, a ring grows only for a record that needs it.
const RING_BUDGET: u64 = 32 << 20;
/// The same for a process that locks its memory, of which a user may lock only 8 MiB by default.
const LOCKED_RING_BUDGET: u64 = 512 << 10;
/// The rings grow to no more than this fraction of a limit on the address space.
const ADDRESS_SPACE_DIVISOR: u64 = 64;
/// The words that always stay free behind a record, for a `WRAP` or a `CLOSE`.
const RESERVED: usize = 4;

pub struct Writer {
    ring: Cell<u64>,
    /// In words, as is everything below. They are kept here because the program can overwrite the
    /// shared copies.
    capacity: Cell<usize>,
    head: Cell<usize>,
    /// A record that ends beyond this needs a look at the tracer's side first.
    limit: Cell<usize>,
    last_stamp: Cell<u64>,
    /// The [`Own::generation`](process::Own::generation) of the file that the ring is in.
    generation: Cell<u64>,
}

/// Whether the thread has had to move to a new ring, where its stacks start afresh.
#[derive(PartialEq, Eq)]
pub enum Room {
    SameRing,
    NewRing,
}

/// A reading of the clock that no earlier load can come after.
#[inline(always)]
pub fn ordered_stamp() -> u64 {
    if process::has_option(option::CPU_COUNTER) {
        arch::cpu_counter()
    } else {
        sys::monotonic_nanos()
    }
}

/// Whether the rings may grow by `bytes`, which would count against the program's own limits.
fn has_room_for(ring: u64, bytes: u64) -> bool {
    let total = OWN.ring_bytes.load(Relaxed) + bytes;
    total <= RING_BUDGET
        && total <= sys::address_space_limit() / ADDRESS_SPACE_DIVISOR
        && (total <= LOCKED_RING_BUDGET || !sys::is_locked(ring))
}

impl Writer {
    /// Gives the writer a new, empty ring. The caller must hold the process's lock.
    fn open(&self, bytes: u64) -> Option<()> {
        // SAFETY: the address is that of a new mapping of at least a page.
        let prepare = |address| unsafe { &*(address as *const Ring) }.bytes.store(bytes, Relaxed);
        self.ring.set(process::map_ring(bytes, prepare)?);
        self.generation.set(OWN.generation.load(Relaxed));
        self.capacity.set((bytes as usize - size_of::<Ring>()) / 8);
        self.head.set(0);
        self.limit.set(0);
        Some(())
    }

    /// The address and the size of the ring's mapping.
    pub fn mapping(&self) -> [u64; 2] {
        [self.ring.get(), (self.capacity.get() * 8 + size_of::<Ring>()) as u64]
    }

    #[inline(always)]
    fn shared(&self) -> &Ring {
        // SAFETY: a writer is used only after `open` has succeeded.
        unsafe { &*(self.ring.get() as *const Ring) }
    }

    /// Where the next record goes. There is room for as many words as were last asked for.
    #[inline(always)]
    pub fn next_record(&self) -> *mut u64 {
        ((self.ring.get() as usize + size_of::<Ring>()) as *mut u64).wrapping_add(self.head.get())
    }

    /// Makes room for a record, and waits if the ring is full. `tid` is the calling thread.
    #[inline(always)]
    pub fn make_room(&self, words: usize, tid: u32) -> Option<Room> {
        if self.head.get() + words <= self.limit.get() {
            return Some(Room::SameRing);
        }
        self.make_room_slowly(words, tid)
    }

    #[inline(never)]
    fn make_room_slowly(&self, words: usize, tid: u32) -> Option<Room> {
        let mut room = Room::SameRing;
        while INHERITED.is_on.load(Relaxed) && self.is_current() {
            let (capacity, head) = (self.capacity.get(), self.head.get());
            let position = self.shared().tail.position.load(Acquire);
            let tail = (position as usize).min(capacity);
            let used = if tail <= head { head - tail } else { capacity - tail + head };
            if used >= capacity / 4 && !process::has_option(option::ATTACHED) {
                wait::wake_tracer();
            }
            let end = if tail <= head { capacity } else { tail }.saturating_sub(RESERVED);
            let is_too_small = 2 * (words + RESERVED) > capacity;
            if head + words <= end && !is_too_small {
                self.limit.set(end.min(head + words + capacity / 8));
                return Some(room);
            }
            if !is_too_small && (1..=head).contains(&tail) {
                // SAFETY: the reserved words are free.
                unsafe { self.next_record().write(Head::new(kind::WRAP, 0, 1, 0).0) };
                self.head.set(0);
                self.limit.set(0);
                self.shared().head.store(0, Release);
            } else if self.grow(is_too_small, tid).is_some() {
                room = Room::NewRing;
            } else if is_too_small {
                return None;
            } else {
                self.shared().tail.has_waiter.store(1, SeqCst);
                wait::wake_tracer();
                wait::for_change(&self.shared().tail.position, position).then_some(())?;
            }
        }
        None
    }

    /// Moves the thread to a ring four times as large.
    fn grow(&self, is_needed: bool, tid: u32) -> Option<()> {
        let [old_address, old_bytes] = self.mapping();
        if old_bytes >= MAX_RING_BYTES || !is_needed && !has_room_for(old_address, 3 * old_bytes) {
            return None;
        }
        let (old_record, old_head) = (self.next_record(), self.head.get());
        OWN.lock.hold(|| self.is_current().then(|| self.open(old_bytes * 4))?)?;
        // SAFETY: the reserved words of the old ring are free, and it is not used after this.
        unsafe {
            old_record
                .cast::<[u64; 2]>()
                .write([Head::new(kind::CLOSE, 0, 2, 0).0, ordered_stamp()]);
            (*(old_address as *const Ring)).head.store(old_head as u32 + 2, Release);
            sys::munmap(old_address, old_bytes);
            self.next_record().add(2).write(tid.into());
        }
        OWN.ring_bytes.fetch_sub(old_bytes, Relaxed);
        self.publish(Head::new(kind::THREAD_MOVED, 0, 3, 0));
        Some(())
    }

    /// Makes later records count as later than now.
    #[inline(always)]
    pub fn read_clock(&self) {
        self.last_stamp.set(ordered_stamp());
    }

    /// Stamps the record whose other words have been written, and shows it to the tracer.
    #[inline(always)]
    pub fn publish(&self, head: Head) {
        // Reading the clock is a third of a record's cost. While there is only one thread, the ring
        // alone orders its blocks, and the tracer dates each to within one of its polls.
        let is_block = matches!(head.kind(), kind::ALLOC..=kind::RESTORE);
        if !is_block || OWN.stamps_all.load(Relaxed) || head.calls().is_multiple_of(64) {
            self.read_clock();
        }
        self.publish_with_last_stamp(head);
    }

    /// For a record that is no event, and so needs no order among those of other threads.
    #[inline(always)]
    pub fn publish_with_last_stamp(&self, head: Head) {
        // SAFETY: room has been made for the record.
        unsafe { self.next_record().cast::<[u64; 2]>().write([head.0, self.last_stamp.get()]) };
        self.head.set(self.head.get() + head.words());
        self.shared().head.store(self.head.get() as u32, Release);
    }

    pub fn is_current(&self) -> bool {
        self.generation.get() == OWN.generation.load(Relaxed)
    }

    /// Makes sure that the writer has a ring in the current file, or stops the gate. The caller must
    /// hold the process's lock, and no record may be under way.
    pub fn renew(&self) -> Option<()> {
        let [old_address, old_bytes] = self.mapping();
        if self.is_current() {
            return Some(());
        }
        if self.open(MIN_RING_BYTES.max(process::page_size())).is_none() {
            process::stop(stop::NO_MEMORY);
            return None;
        }
        if old_address != 0 {
            // SAFETY: only this writer has used the old ring.
            unsafe { sys::munmap(old_address, old_bytes) };
        }
        Some(())
    }
}
