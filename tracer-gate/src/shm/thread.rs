//! The gate's state for one thread, and how the thread writes a record.

use core::{
    cell::Cell,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Relaxed, SeqCst},
        compiler_fence,
    },
};

use tracer_common::{
    pool::MAX_POOLS,
    sampler::{Mean, Random},
    shm::{
        Header,
        record::{Head, kind},
    },
};

use super::{
    process,
    ring::{Room, Writer},
    walk::Walker,
};
use crate::arch::{self, Registers};

/// A hooked call that is under way, which calls inside it can recognize.
#[derive(Clone, Copy)]
pub struct Mark {
    /// The caller's registers. `sp` is zero if there is no such call.
    pub sp: u64,
    pub ip: u64,
}

impl Mark {
    pub const NONE: Self = Self { sp: 0, ip: 0 };

    pub fn of(Registers { ip, sp, .. }: Registers) -> Self {
        Self { sp, ip }
    }
}

/// All zeros is a valid value. Only the first fields are used by other threads.
#[repr(C)]
pub struct Thread {
    /// The thread pointer. Its lowest bit is set once the thread has announced its exit, because the
    /// next thread to start may get the same pointer.
    pub key: AtomicU64,
    pub next_in_chain: AtomicU64,
    pub next_exited: AtomicU64,
    pub is_in_exited_list: AtomicU32,
    pub tid: AtomicU32,

    /// How many allocations the thread has made, recorded or not.
    pub calls: Cell<u32>,
    /// A bit for each allocator that the thread has called.
    pub allocators: Cell<u32>,
    /// The bytes that may be allocated before the next sample, and the mean that they were drawn with.
    pub gap: Cell<u64>,
    pub mean: Cell<Mean>,
    pub random: Cell<Random>,
    pub allocator_call: Cell<Mark>,
    /// While the thread writes a record, its stack pointer. Otherwise zero.
    pub writing_at: Cell<u64>,
    pub ring: Writer,
    pub walker: Walker,
    pub pool_calls: [Cell<Mark>; MAX_POOLS],
    /// The thread has called `exit`, so it ends together with its process.
    pub is_ending_process: Cell<bool>,
    /// The address and size of the memory in which an `exec` builds its environment. It is kept,
    /// because a `vfork` child cannot unmap it from its parent after the `exec`.
    pub environment_buffer: Cell<[u64; 2]>,
}

impl Thread {
    /// Whether the call from `caller` is made inside the marked one. A call that was left by `longjmp`
    /// or by an exception stays marked, so its frame must still hold its return address.
    #[inline(always)]
    pub fn is_inside(&self, mark: Mark, caller: Registers) -> bool {
        caller.sp < mark.sp && {
            self.walker.memory.begin(caller.sp);
            self.walker.memory.read(mark.sp - arch::RETURN_ADDRESS_BYTES) == Some(mark.ip)
        }
    }

    /// Counts a block against the gap. If it is sampled, returns the mean to weigh it by.
    #[inline(always)]
    pub fn sample(&self, size: u64) -> Option<Mean> {
        if self.skips(size) {
            return None;
        }
        let used = self.mean.get();
        self.draw_gap();
        Some(used)
    }

    /// Counts a block against the gap and returns true, unless the block is to be sampled.
    #[inline(always)]
    pub fn skips(&self, size: u64) -> bool {
        self.gap.get().checked_sub(size.max(1)).map(|left| self.gap.set(left)).is_some()
    }

    #[inline(never)]
    pub fn draw_gap(&self) {
        let wanted = process::header().map_or(0, |header| header.mean.load(Relaxed));
        let (mean, mut random) =
            (Mean(wanted.min(Mean::of_bytes(Mean::MAX_BYTES).0)), self.random.get());
        self.gap.set(random.whole_gap(mean));
        self.mean.set(mean);
        self.random.set(random);
    }

    /// Writes a record without a stack. Returns whether it was written.
    #[inline(always)]
    pub fn record<const N: usize>(&self, kind: u8, flags: u8, words: [u64; N]) -> bool {
        self.exclusively(kind, |_| {
            if self.ring.make_room(2 + N, self.tid.load(Relaxed))? == Room::NewRing {
                self.walker.forget();
            }
            // SAFETY: room has been made.
            unsafe { self.ring.next_record().add(2).cast::<[u64; N]>().write(words) };
            self.ring.publish(Head::new(kind, flags, 2 + N, self.calls.get()));
            Some(())
        })
    }

    /// Writes a record that ends with the stack from `caller` outwards.
    #[inline(always)]
    pub fn record_with_stack(&self, kind: u8, flags: u8, words: &[u64], caller: Registers) {
        self.exclusively(kind, |header| {
            loop {
                let walk = self.walker.walk(header, caller);
                let len = 2 + words.len() + walk.words();
                if self.ring.make_room(len, self.tid.load(Relaxed))? == Room::NewRing {
                    self.walker.forget();
                    continue;
                }
                // SAFETY: room has been made for the words and the stack.
                unsafe {
                    let out = self.ring.next_record().add(2);
                    words.iter().enumerate().for_each(|(index, &word)| out.add(index).write(word));
                    self.walker.write(&walk, out.add(words.len()));
                }
                self.ring.publish(Head::new(kind, flags, len, self.calls.get()));
                return Some(());
            }
        });
    }

    /// Runs `write`, unless this is a signal handler that has interrupted another record. A record
    /// that is not written is counted.
    #[inline(always)]
    fn exclusively(&self, kind: u8, write: impl FnOnce(&Header) -> Option<()>) -> bool {
        let (Some(header), sp) = (process::header(), arch::stack_pointer()) else { return false };
        if self.writing_at.get() == 0 || self.was_abandoned(sp) {
            self.writing_at.set(sp);
            compiler_fence(SeqCst);
            let written = write(header);
            compiler_fence(SeqCst);
            self.writing_at.set(0);
            if written.is_some() {
                return true;
            }
        }
        self.count_loss(header, kind);
        false
    }

    /// Whether a signal handler has left the unfinished record for good, as by `siglongjmp`. The thread
    /// is then back above it on its own stack.
    #[cold]
    fn was_abandoned(&self, sp: u64) -> bool {
        let is_above = (self.writing_at.get()..self.walker.memory.top()).contains(&sp)
            && self.walker.memory.is_own(self.writing_at.get());
        if is_above {
            self.walker.forget();
        }
        is_above
    }

    #[cold]
    fn count_loss(&self, header: &Header, kind: u8) {
        let counter = match kind {
            _ if header.stopped.load(Relaxed) != 0 => return,
            kind::ALLOC | kind::RESTORE => &header.lost_allocations,
            kind::FREE | kind::RELEASE | kind::POOL_TAKE | kind::POOL_GIVE => &header.lost_frees,
            _ => &header.lost_others,
        };
        counter.fetch_add(1, Relaxed);
    }
}
