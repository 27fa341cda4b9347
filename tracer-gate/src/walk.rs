//! Walks the calling thread's stack by the rules that the tracer has published.
//!
//! Consecutive stacks of a thread mostly share their outer frames. So a walk stops at the first frame
//! that the previous stack had too, and only checks that the return addresses beyond it are unchanged.

use core::{
    cell::Cell,
    ops::Range,
    sync::atomic::{
        Ordering::{Acquire, Relaxed},
        fence,
    },
};

use tracer_common::{
    arch::{FrameLayout, NEAR_TOP},
    event::MAX_COPY,
    shm::{
        Header, MAX_MODULES,
        record::{GUESSED, SPARE_FRAMES, StackHead, end},
        rule::Rule,
    },
};

use super::{process, stack_memory::StackMemory};
use crate::arch::{self, Registers, ReturnSlot};

#[derive(Clone, Copy)]
pub struct Frame {
    /// The return address, with [`GUESSED`] if that applies.
    ip: u64,
    sp: u64,
    slot: ReturnSlot,
    /// If the frame's caller was found through the frame pointer: its value, and where it was saved.
    /// Most code uses that register for data. It is inverted, so that an inspection of the heap does
    /// not take a stale pointer in it for a root.
    inverted_fp: u64,
    fp_saved_at: u64,
}

/// A `fp_saved_at` for a frame that does not need the frame pointer.
const UNUSED: u64 = u64::MAX;

/// The last executable mapping that an address was found in.
#[derive(Clone, Copy)]
struct CachedModule {
    start: u64,
    len: u64,
    key_offset: u64,
}

pub struct Walker {
    pub memory: StackMemory,
    /// Room for twice `max_frames`. The previous stack fills it from the start, outermost frame first,
    /// and a walk's new frames fill it from the end.
    frames: Cell<*mut Frame>,
    max_frames: Cell<usize>,
    remembered: Cell<usize>,
    code_version: Cell<u64>,
    module: Cell<CachedModule>,
    /// The one before, since stacks often go back and forth between a program and one library.
    other_module: Cell<CachedModule>,
}

/// The result of a walk. Its frames are in the [`Walker`] until the next one.
pub struct Walk {
    end: u8,
    kept: usize,
    new: usize,
    /// For [`end::COPIED`], the frame from which the tracer goes on, and the words to copy.
    registers: Registers,
    copied: usize,
}

impl Walk {
    /// The size of the stack in a record.
    #[inline(always)]
    pub fn words(&self) -> usize {
        1 + self.new + if self.end == end::COPIED { 4 + self.copied } else { 0 }
    }
}

enum Place {
    Known(Rule),
    /// In a file, but the tracer has published no rule.
    Unknown,
    /// In generated code.
    NoFile,
}

impl Walker {
    pub fn wanted_frames() -> usize {
        process::setup().depth as usize + SPARE_FRAMES
    }

    pub fn bytes_for(max_frames: usize) -> usize {
        2 * max_frames * size_of::<Frame>()
    }

    /// `frames` must point to [`Self::bytes_for`] `max_frames`, for as long as the walker is used.
    pub fn set_buffer(&self, frames: *mut Frame, max_frames: usize) {
        self.frames.set(frames);
        self.max_frames.set(max_frames);
    }

    /// Makes the next stack stand alone.
    pub fn forget(&self) {
        self.remembered.set(0);
        self.module.set(CachedModule { start: 0, len: 0, key_offset: 0 });
        self.other_module.set(self.module.get());
    }

    #[inline(always)]
    fn remembered_frame(&self, index: usize) -> *mut Frame {
        self.frames.get().wrapping_add(index)
    }

    #[inline(always)]
    fn new_frame(&self, index: usize) -> *mut Frame {
        self.frames.get().wrapping_add(2 * self.max_frames.get() - 1 - index)
    }

    /// Walks outwards from a frame whose `ip` is a return address.
    #[inline(always)]
    pub fn walk(&self, header: &Header, mut at: Registers) -> Walk {
        let version = header.code_version.load(Acquire);
        if self.code_version.replace(version) != version {
            self.forget();
        }
        self.memory.begin(at.sp);
        let (mut candidates, mut new, mut fp_saved_at) = (self.remembered.get(), 0, 0);
        let mut follows_guess = false;
        let ended = |end, kept, new, registers| Walk { end, kept, new, registers, copied: 0 };
        loop {
            // SAFETY: the first `candidates` frames were written by earlier walks.
            let innermost = |count: usize| unsafe { *self.remembered_frame(count - 1) };
            while candidates > 0 && innermost(candidates).sp < at.sp {
                candidates -= 1;
            }
            if candidates > 0
                && innermost(candidates).sp == at.sp
                && candidates + new <= self.max_frames.get().min(Self::wanted_frames())
            {
                match self.first_changed(candidates, at, fp_saved_at) {
                    None => return ended(end::KEPT, candidates, new, at),
                    Some(changed) => candidates = changed,
                }
            }
            if new >= Self::wanted_frames() {
                return ended(end::TRUNCATED, 0, new, at);
            }
            // A buffer from an earlier trace may be too small for this one's depth.
            let has_room = new < self.max_frames.get();
            let place = if has_room { self.place_of(header, at.ip - 1) } else { Place::Unknown };
            let (rule, is_in_file) = match place {
                Place::Known(Rule::GUESS_GENERATED) | Place::NoFile => (Rule::GUESS, false),
                Place::Known(rule) => (rule, true),
                Place::Unknown => {
                    let copied = self.memory.readable_from(at.sp, MAX_COPY) as usize / 8;
                    return Walk { copied, ..ended(end::COPIED, 0, new, at) };
                }
            };
            let is_guess = rule == Rule::GUESS;
            let layout = match follows_guess {
                _ if is_guess => Some(FrameLayout::GUESSED),
                true => rule.layout().after_guess(),
                false => Some(rule.layout()),
            };
            let needs_fp = layout.is_some_and(|layout| layout.is_from_frame_pointer);
            let frame = self.new_frame(new);
            let saved = if needs_fp { fp_saved_at } else { UNUSED };
            let Registers { ip, sp, fp, slot } = at;
            // SAFETY: `new` is less than `max_frames`.
            unsafe { frame.write(Frame { ip, sp, slot, inverted_fp: !fp, fp_saved_at: saved }) };
            new += 1;
            if rule == Rule::ROOT {
                return ended(end::ROOT, 0, new, at);
            }
            // A guess may lead outside all files only if it starts in generated code.
            let caller = layout
                .and_then(|layout| self.caller(layout, at, &mut fp_saved_at))
                .filter(|caller| {
                    !is_guess
                        || !is_in_file
                        || !matches!(self.place_of(header, caller.ip - 1), Place::NoFile)
                });
            let Some(caller) = caller else {
                let is_root =
                    is_guess && is_in_file && self.memory.top().wrapping_sub(at.sp) <= NEAR_TOP;
                return ended(if is_root { end::ROOT } else { end::TRUNCATED }, 0, new, at);
            };
            if is_guess {
                // SAFETY: the frame was written above.
                unsafe { (*frame).ip |= GUESSED };
            }
            (at, follows_guess) = (caller, is_guess);
        }
    }

    #[inline(always)]
    fn caller(
        &self,
        layout: FrameLayout,
        at: Registers,
        fp_saved_at: &mut u64,
    ) -> Option<Registers> {
        let base = if layout.is_from_frame_pointer { at.fp } else { at.sp };
        let sp = base.checked_add(layout.bytes).filter(|_| base >= at.sp)?;
        let slot = sp.wrapping_sub(layout.return_at);
        let (ip, mut fp) = (arch::code_address(self.memory.read(slot)?), at.fp);
        if layout.frame_pointer_at != 0 {
            *fp_saved_at = sp.wrapping_sub(layout.frame_pointer_at);
            fp = self.memory.read(*fp_saved_at)?;
        }
        (ip != 0 && ip & GUESSED == 0).then_some(Registers {
            ip,
            sp,
            fp,
            slot: ReturnSlot::at(slot),
        })
    }

    /// The index of the innermost of the first `count` remembered frames that a walk from `at` would
    /// not come to.
    #[inline(always)]
    fn first_changed(&self, count: usize, at: Registers, fp_saved_at: u64) -> Option<usize> {
        let slot_of = |frame: &Frame| frame.slot.address(frame.sp);
        // SAFETY: the frame was written by an earlier walk. It may have called another function since.
        unsafe { (*self.remembered_frame(count - 1)).slot = at.slot };
        // SAFETY: the frame was written by an earlier walk.
        let outermost = unsafe { &*self.remembered_frame(0) };
        // The other frames lie between these two.
        let is_all_own =
            self.memory.is_own(slot_of(outermost)) && self.memory.is_own(at.slot.address(at.sp));
        // The compiler does not inline an iterator's `find` here, and this is a hot loop.
        for index in (0..count).rev() {
            // SAFETY: the frame was written by an earlier walk, and nothing else refers to it.
            let frame = unsafe { &mut *self.remembered_frame(index) };
            let returns_to = match is_all_own {
                // SAFETY: the word is on the thread's own stack.
                true => unsafe { (slot_of(frame) as *const u64).read_unaligned() },
                false => self.memory.read(slot_of(frame)).unwrap_or(0),
            };
            let has_changed = match frame.fp_saved_at {
                _ if (arch::code_address(returns_to) ^ frame.ip) << 1 != 0 => true,
                UNUSED => false,
                saved_at if saved_at >= at.sp => {
                    self.memory.read(saved_at) != Some(!frame.inverted_fp)
                }
                // It was saved by a frame that is gone, so it is the one that this walk has now.
                _ => {
                    frame.fp_saved_at = fp_saved_at;
                    frame.inverted_fp != !at.fp
                }
            };
            if has_changed {
                return Some(index);
            }
        }
        None
    }

    #[inline(always)]
    fn place_of(&self, header: &Header, address: u64) -> Place {
        let mut module = self.module.get();
        if address.wrapping_sub(module.start) >= module.len {
            module = self.other_module.replace(module);
            self.module.set(module);
        }
        if address.wrapping_sub(module.start) >= module.len {
            match self.find_module(header, address) {
                Ok(found) => module = found,
                Err(place) => return place,
            }
        }
        process::rules()
            .get(address.wrapping_add(module.key_offset))
            .map_or(Place::Unknown, Place::Known)
    }

    #[inline(never)]
    fn find_module(&self, header: &Header, address: u64) -> Result<CachedModule, Place> {
        let count = header.module_count.load(Relaxed) as usize;
        let modules = header.modules.get(..count.min(MAX_MODULES)).unwrap_or_default();
        let after = modules.partition_point(|module| module.start.load(Relaxed) <= address);
        let found = modules.get(after.wrapping_sub(1)).map(|module| {
            let (start, key_offset) = (module.start.load(Relaxed), module.key_offset.load(Relaxed));
            CachedModule { start, len: module.end.load(Relaxed).wrapping_sub(start), key_offset }
        });
        fence(Acquire);
        let version = header.code_version.load(Relaxed);
        if version != self.code_version.get() || !version.is_multiple_of(2) {
            return Err(Place::Unknown);
        }
        let found = found.filter(|module| address.wrapping_sub(module.start) < module.len);
        found.inspect(|&module| self.module.set(module)).ok_or(if count > MAX_MODULES {
            Place::Unknown
        } else {
            Place::NoFile
        })
    }

    /// Whether the stack of the last walk has code from these addresses. In the part that is to be
    /// copied, any word counts.
    #[inline(never)]
    pub fn passes_through(&self, walk: &Walk, code: Range<u64>) -> bool {
        let new = (0..walk.new).map(|index| self.new_frame(index));
        let kept = (0..walk.kept).rev().map(|index| self.remembered_frame(index));
        // SAFETY: the walk has written or kept these frames.
        let walked = new.chain(kept).map(|frame| unsafe { (*frame).ip } & !GUESSED);
        let copied = (0..walk.copied as u64).map(|index| walk.registers.sp + 8 * index);
        let copied = copied.filter_map(|address| self.memory.read(address));
        walked.chain(copied).any(|address| code.contains(&address))
    }

    /// Writes a walk's stack into a record, with `flags` in its head, and remembers it for the next walk.
    ///
    /// # Safety
    /// `out` must have room for [`Walk::words`], and `walk` must be this walker's last.
    #[inline(always)]
    pub unsafe fn write(&self, walk: &Walk, flags: u64, out: *mut u64) {
        let &Walk { end, kept, new, registers: Registers { ip, sp, fp, .. }, copied } = walk;
        // SAFETY: the caller gives the room. `kept + new` is at most `max_frames`, and the walk has
        // found the copied words readable.
        unsafe {
            out.write(StackHead::new(end, kept, new).0 | flags);
            for index in 0..new {
                let frame = self.new_frame(index).read();
                out.add(1 + index).write(frame.ip - 1);
                self.remembered_frame(kept + new - 1 - index).write(frame);
            }
            if end == end::COPIED {
                out.add(1 + new).cast::<[u64; 4]>().write([ip, sp, fp, self.memory.top()]);
                core::ptr::copy_nonoverlapping(
                    sp as *const u8,
                    out.add(5 + new).cast(),
                    copied * 8,
                );
            }
        }
        let is_complete = end != end::COPIED && new < Self::wanted_frames();
        self.remembered.set(if is_complete { kept + new } else { 0 });
    }
}
