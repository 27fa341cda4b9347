//! The gate's state for one thread, and how the thread writes a record.

use core::{
    cell::Cell,
    sync::atomic::{
        AtomicBool, AtomicU32, AtomicU64,
        Ordering::{Relaxed, SeqCst},
        compiler_fence,
    },
};

use tracer_common::{
    pool::MAX_POOLS,
    shm::{
        Header,
        record::{Head, StackHead, kind},
        socket::option,
    },
};

use super::{
    countdown::Countdown,
    process,
    python::{self, Recorder},
    ring::{Room, Writer},
    walk::Walker,
};
use crate::arch::{self, Registers};

/// Where records may be dropped, an allocation leaves this much of a ring to frees. A lost allocation
/// costs one sample, but after a lost free no block can be trusted to be live.
const WORDS_FOR_FREES: usize = 384;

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
    /// The thread pointer while the thread is known to be running and to belong to the current trace,
    /// and otherwise zero. After an exit, the next thread to start may get the same pointer.
    pub key: AtomicU64,
    pub pointer: AtomicU64,
    pub has_exited: AtomicBool,
    pub next_in_chain: AtomicU64,
    pub next_exited: AtomicU64,
    pub is_in_exited_list: AtomicU32,
    pub tid: AtomicU32,

    /// Changes with each allocation of the thread, recorded or not.
    pub calls: Cell<u32>,
    /// A bit for each allocator that the thread has called.
    pub allocators: Cell<u32>,
    pub countdown: Countdown,
    pub allocator_call: Cell<Mark>,
    /// While the thread writes a record, its stack pointer. Otherwise zero.
    pub writing_at: Cell<u64>,
    pub ring: Writer,
    pub walker: Walker,
    pub pool_calls: [Cell<Mark>; MAX_POOLS],
    /// The thread has called `exit`, so it ends together with its process.
    pub is_ending_process: Cell<bool>,
    /// The stack pointer and the callee-saved registers at that call.
    pub roots_at_exit: Cell<arch::Roots>,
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

    #[inline(always)]
    pub fn count_call(&self) {
        self.calls.set(self.calls.get().wrapping_add(1));
    }

    #[inline(always)]
    pub fn has_used(&self, allocator: u64) -> bool {
        self.allocators.get() >> allocator & 1 != 0
    }

    /// Counts an allocation, and tells the tracer if it is the thread's first from this allocator.
    #[inline(always)]
    pub fn count_call_of(&self, allocator: u64) {
        if !self.has_used(allocator) {
            self.note_allocator(allocator);
        }
        self.count_call();
    }

    #[cold]
    fn note_allocator(&self, allocator: u64) {
        self.allocators.set(self.allocators.get() | 1 << allocator);
        self.record(kind::ALLOCATOR_USED, allocator as u8, []);
    }

    /// Writes a record without a stack. Returns whether it was written.
    #[inline(always)]
    pub fn record<const N: usize>(&self, kind: u8, flags: u8, words: [u64; N]) -> bool {
        self.exclusively(
            kind,
            #[inline(always)]
            |_| {
                if self.ring.make_room(2 + N, self.tid.load(Relaxed))? == Room::NewRing {
                    self.walker.forget();
                }
                // SAFETY: room has been made.
                unsafe { self.ring.next_record().add(2).cast::<[u64; N]>().write(words) };
                self.ring.publish(Head::new(kind, flags, 2 + N, self.calls.get()));
                Some(())
            },
        )
    }

    /// Writes a record that ends with the stack from `caller` outwards. Returns whether it was written.
    #[inline(always)]
    pub fn record_with_stack(&self, kind: u8, flags: u8, words: &[u64], caller: Registers) -> bool {
        self.exclusively(
            kind,
            #[inline(always)]
            |header| {
                let (mut interpreter, mut python_flag) = (python::interpreter(header), 0);
                loop {
                    let walk = self.walker.walk(header, caller);
                    if let Some(interpreter) = interpreter.take()
                        && self.walker.passes_through(&walk, interpreter.start..interpreter.end)
                    {
                        let tid = self.tid.load(Relaxed);
                        let mut recorder = Recorder { ring: &self.ring, tid, has_moved: false };
                        python_flag = recorder
                            .record(interpreter, header)
                            .map_or(0, |()| StackHead::HAS_PYTHON);
                        if recorder.has_moved {
                            self.walker.forget();
                            continue;
                        }
                    }
                    let len = 2 + words.len() + walk.words();
                    let spare =
                        if process::has_option(option::IMPATIENT) { WORDS_FOR_FREES } else { 0 };
                    if self.ring.make_room(len + spare, self.tid.load(Relaxed))? == Room::NewRing {
                        self.walker.forget();
                        continue;
                    }
                    // SAFETY: room has been made for the words and the stack.
                    unsafe {
                        let out = self.ring.next_record().add(2);
                        words
                            .iter()
                            .enumerate()
                            .for_each(|(index, &word)| out.add(index).write(word));
                        self.walker.write(&walk, python_flag, out.add(words.len()));
                    }
                    self.ring.publish(Head::new(kind, flags, len, self.calls.get()));
                    return Some(());
                }
            },
        )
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

    /// Whether the caller is a signal handler that has interrupted a record.
    pub fn is_writing(&self) -> bool {
        self.writing_at.get() != 0 && !self.was_abandoned(arch::stack_pointer())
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
            // No figure depends on these.
            kind::OBJECT..=kind::MAPPING_STACK => return,
            kind::ALLOC | kind::RESTORE => &header.lost_allocations,
            kind::FREE | kind::RELEASE | kind::POOL_TAKE | kind::POOL_GIVE => &header.lost_frees,
            _ => &header.lost_others,
        };
        counter.fetch_add(1, Relaxed);
    }
}
