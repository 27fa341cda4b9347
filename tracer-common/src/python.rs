//! Reads the frames of a CPython thread, in the gate, in the eBPF programs and in the tracer alike.
//!
//! The interpreter's memory may hold anything, so every loop here has a limit.

use bytemuck::{Pod, Zeroable};

/// The memory of the interpreter's process.
pub trait Memory {
    /// The word at an address that is a multiple of eight, or zero if it cannot be read.
    fn word(&self, address: u64) -> u64;

    /// The bytes from a field to the end of its word.
    #[inline(always)]
    fn field(&self, object: u64, offset: u32) -> u64 {
        let address = object.wrapping_add(offset.into());
        self.word(address & !7) >> (address % 8 * 8)
    }

    /// Several fields of one object. The bytes beyond each field's own are undefined.
    #[inline(always)]
    fn fields<const N: usize>(&self, object: u64, offsets: [u32; N]) -> [u64; N] {
        let mut values = [0; N];
        for (value, offset) in values.iter_mut().zip(offsets) {
            *value = self.field(object, offset);
        }
        values
    }
}

/// These offsets are the same in all supported versions.
const OBJECT_TYPE: u32 = 8;
const OBJECT_LENGTH: u32 = 16;
const TYPE_FLAGS: u32 = 168;
const STRING_HASH: u32 = 24;
const STRING_STATE: u32 = 32;
const BYTES_DATA: u32 = 32;
/// Bits of a type's flags, and of a string's state.
const IS_BYTES: u64 = 1 << 27;
const IS_STRING: u64 = 1 << 28;
const IS_COMPACT: u64 = 1 << 5;
const IS_ASCII: u64 = 1 << 6;

/// Longer names and line tables are cut.
const MAX_TEXT_BYTES: u64 = 1 << 10;
const MAX_TABLE_BYTES: u64 = 24 << 10;

/// Stands for a field that a version lacks.
pub const ABSENT: u32 = u32::MAX;

/// The offsets of the fields that are read, in one build of CPython.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Layout {
    /// The 13 of Python 3.13.
    pub minor_version: u32,
    pub first_interpreter: u32,
    pub next_interpreter: u32,
    pub first_thread: u32,
    pub next_thread: u32,
    pub thread_id: u32,
    pub thread_frame: u32,
    /// Where `thread_frame` leads to a `_PyCFrame`, the frame's offset in that.
    pub indirect_frame: u32,
    pub caller: u32,
    pub code: u32,
    pub position: u32,
    /// The byte that tells whether a frame was entered from C.
    pub mark: u32,
    /// A frame with this mark or a higher one has no code, and stands for a call from C.
    pub codeless_mark: u32,
    pub file: u32,
    pub name: u32,
    pub line_table: u32,
    pub first_line: u32,
    /// From 3.11 on, `position` points into the instructions, which begin here in the code object.
    pub instructions: u32,
    pub ascii_text: u32,
    pub other_text: u32,
}

/// CPython as one process has it loaded.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Interpreter {
    pub layout: Layout,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    /// The addresses of the file that has the interpreter.
    pub start: u64,
    pub end: u64,
    /// `PyGILState_GetThisThreadState`, and the word in which its code begins.
    pub this_thread: u64,
    pub this_thread_code: u64,
    /// `PyMem_GetAllocator` and `PyMem_SetAllocator`.
    pub get_allocator: u64,
    pub set_allocator: u64,
}

/// A frame as it was read.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Frame {
    /// The code object's address, with the frame's mark in the top byte.
    code_and_mark: u64,
    /// Tells the code object from others that have had its address.
    pub fingerprint: u32,
    /// The lower half of the field.
    pub position: u32,
}

impl Frame {
    /// Ends a stack whose outer frames are missing.
    pub const MORE: Self = Self { code_and_mark: 0, fingerprint: 0, position: 0 };

    #[inline(always)]
    pub fn code(self) -> u64 {
        self.code_and_mark << 8 >> 8
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        (self.code_and_mark >> 56) as u32
    }
}

/// The head of a code object's description. The words of each part follow it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CodeHead {
    pub code: u64,
    pub fingerprint: u32,
    pub first_line: u32,
    /// The file's name, the function's name and the line table.
    pub parts: [Part; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Part {
    pub address: u64,
    pub bytes: u32,
    pub bytes_per_character: u32,
}

impl Part {
    pub fn words(self) -> usize {
        self.bytes.div_ceil(8) as usize
    }
}

impl CodeHead {
    pub const WORDS: usize = size_of::<Self>() / 8;

    /// The size of the whole description.
    pub fn words(&self) -> usize {
        Self::WORDS + self.parts.iter().map(|part| part.words()).sum::<usize>()
    }

    /// The whole description.
    pub fn read(self, memory: &impl Memory) -> impl Iterator<Item = u64> {
        let head: [u64; Self::WORDS] = bytemuck::must_cast(self);
        let parts = self.parts.into_iter().flat_map(move |part| {
            (0..part.words() as u32).map(move |index| memory.field(part.address, 8 * index))
        });
        head.into_iter().chain(parts)
    }
}

/// Each word has a factor of its own, so that no product has to wait for another.
#[inline(always)]
fn mix<const N: usize>(words: [u64; N]) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let (mut sum, mut factor) = (0u64, GOLDEN_RATIO);
    for word in words {
        sum = sum.wrapping_add(word.wrapping_mul(factor));
        factor = factor.wrapping_mul(GOLDEN_RATIO);
    }
    sum
}

impl Interpreter {
    pub const WORDS: usize = size_of::<Self>() / 8;

    /// Never zero.
    pub fn checksum(self) -> u64 {
        mix(bytemuck::must_cast::<_, [u64; Self::WORDS]>(self)) | 1
    }

    #[inline(always)]
    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    /// pymalloc maps its arenas in this size.
    pub fn arena_bytes(&self) -> u64 {
        if self.layout.minor_version < 10 { 256 << 10 } else { 1 << 20 }
    }

    /// Zero before Python has been initialized, and after it has been finalized.
    #[inline(always)]
    pub fn first_interpreter(&self, memory: &impl Memory) -> u64 {
        memory.field(self.runtime, self.layout.first_interpreter)
    }

    /// The innermost frame of the thread whose `pthread_t` is wanted, or zero. It gives up after
    /// `limit` threads.
    #[inline(always)]
    pub fn find_frame(
        &self,
        memory: &impl Memory,
        limit: usize,
        is_wanted: impl Fn(u64) -> bool,
    ) -> u64 {
        let (layout, mut interpreter, mut thread) =
            (&self.layout, self.first_interpreter(memory), 0);
        for _ in 0..limit {
            if thread == 0 {
                if interpreter == 0 {
                    break;
                }
                thread = memory.field(interpreter, layout.first_thread);
                interpreter = memory.field(interpreter, layout.next_interpreter);
            }
            if is_wanted(memory.field(thread, layout.thread_id)) {
                return layout.innermost_frame(memory, thread);
            }
            thread = memory.field(thread, layout.next_thread);
        }
        0
    }
}

impl Layout {
    /// For the address of a `PyThreadState`. Zero if the thread runs no Python code.
    #[inline(always)]
    pub fn innermost_frame(&self, memory: &impl Memory, thread: u64) -> u64 {
        match (memory.field(thread, self.thread_frame), self.indirect_frame) {
            (frame, ABSENT) => frame,
            (holder, offset) => memory.field(holder, offset),
        }
    }

    /// Fills `out` from `frame` outwards, and returns the number of frames.
    #[inline(always)]
    pub fn walk(&self, memory: &impl Memory, mut frame: u64, out: &mut [Frame]) -> usize {
        for (count, slot) in out.iter_mut().enumerate() {
            if frame == 0 {
                return count;
            }
            let [code, mark, position, caller] =
                memory.fields(frame, [self.code, self.mark, self.position, self.caller]);
            // The low bits of the pointer are tags, from 3.14 on.
            let (code, mark) = (code & 0x00ff_ffff_ffff_fff8, mark as u8);
            let has_code = u32::from(mark) < self.codeless_mark;
            *slot = Frame {
                code_and_mark: code | u64::from(mark) << 56,
                fingerprint: if has_code { self.fingerprint(memory, code) } else { 0 },
                position: position as u32,
            };
            frame = caller;
        }
        if let Some(last) = out.last_mut().filter(|_| frame != 0) {
            *last = Frame::MORE;
        }
        out.len()
    }

    /// A module's code is freed once it has run, and the next module's may take the same addresses. So
    /// a little of the contents counts too.
    #[inline(always)]
    fn fingerprint(&self, memory: &impl Memory, code: u64) -> u32 {
        let [file, name, table, line] =
            memory.fields(code, [self.file, self.name, self.line_table, self.first_line]);
        let [file_length, file_hash] = memory.fields(file, [OBJECT_LENGTH, STRING_HASH]);
        let [table_length, lines] = memory.fields(table, [OBJECT_LENGTH, BYTES_DATA]);
        let line = line & 0xffff_ffff;
        (mix([file, name, table, line, file_length, file_hash, table_length, lines]) >> 32) as u32
    }

    /// `None` unless the frame's code object is still there, and has fields of the right types.
    pub fn describe(&self, memory: &impl Memory, frame: Frame) -> Option<CodeHead> {
        let code = frame.code();
        let object = |offset, flag| {
            let object = memory.field(code, offset);
            let flags = memory.field(memory.field(object, OBJECT_TYPE), TYPE_FLAGS);
            (flags & flag != 0).then(|| (object, memory.field(object, OBJECT_LENGTH)))
        };
        let part = |object: u64, offset: u32, bytes: u64, bytes_per_character| Part {
            address: object.wrapping_add(offset.into()),
            bytes: bytes as u32,
            bytes_per_character,
        };
        let text = |offset| {
            let (text, length) = object(offset, IS_STRING)?;
            let state = memory.field(text, STRING_STATE);
            let start = if state & IS_ASCII != 0 { self.ascii_text } else { self.other_text };
            let width = state >> 2 & 7;
            let bytes = length.saturating_mul(width).min(MAX_TEXT_BYTES);
            (state & IS_COMPACT != 0).then(|| part(text, start, bytes, width as u32))
        };
        let (table, length) = object(self.line_table, IS_BYTES)?;
        let table = part(table, BYTES_DATA, length.min(MAX_TABLE_BYTES), 1);
        (self.fingerprint(memory, code) == frame.fingerprint).then_some(CodeHead {
            code,
            fingerprint: frame.fingerprint,
            first_line: memory.field(code, self.first_line) as u32,
            parts: [text(self.file)?, text(self.name)?, table],
        })
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;
    use crate::sampler::Random;

    /// Every word is a random one of a few addresses, so all lists are loops.
    struct Garbage {
        seed: u64,
        reads: Cell<usize>,
    }

    impl Memory for Garbage {
        fn word(&self, address: u64) -> u64 {
            assert!(address.is_multiple_of(8));
            self.reads.set(self.reads.get() + 1);
            !(Random::new(self.seed ^ address).draw() % 4096)
        }
    }

    #[test]
    fn loops_and_garbage_cost_a_bounded_number_of_reads() {
        for seed in 0..200 {
            let memory = Garbage { seed: seed << 32, reads: Cell::new(0) };
            let layout = Layout { code: 8, name: 16, codeless_mark: 256, ..Layout::zeroed() };
            let interpreter = Interpreter { layout, ..Interpreter::zeroed() };
            assert_eq!(interpreter.find_frame(&memory, 100, |_| false), 0);
            let mut frames = [Frame::MORE; 10];
            assert_eq!((layout.walk(&memory, 8, &mut frames), frames[9]), (10, Frame::MORE));
            let head = layout.describe(&memory, frames[0]);
            let words = head.map_or(0, |head| head.read(&memory).count());
            assert_eq!(words, head.map_or(0, |head| head.words()));
            assert!(memory.reads.get() < 4000, "seed {seed}: {} reads", memory.reads.get());
        }
    }
}
