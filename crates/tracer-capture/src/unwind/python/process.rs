//! What the unwinder knows of the Python in one process.

use std::cell::{OnceCell, RefCell};

use rustc_hash::FxHashMap;
use tracer_common::{
    arch::THREAD_ID_OFFSETS,
    python::{self, Frame, Interpreter, Memory as _},
    shm::python::MAX_FRAMES,
};
use tracer_format::{
    ids::{FrameId, StackId},
    recording::Symbol,
};
use tracer_linux::{arch::MIN_PAGE_SIZE, procfs::Memory};

use super::{Kind, arenas::Arenas, code::Code};
use crate::unwind::Unwound;

/// A program may compile code without end. Beyond this size, what was kept is dropped and read again.
const MAX_CODE_BYTES: usize = 32 << 20;
const MAX_THREADS: usize = 1 << 14;
/// The name of a frame whose code object was gone before it could be read.
const UNKNOWN: &str = "[Python frame]";

pub struct PythonProcess {
    pub interpreter: Interpreter,
    /// By address and fingerprint.
    codes: FxHashMap<(u64, u32), Option<Code>>,
    code_bytes: usize,
    memory: OnceCell<Option<Memory>>,
    pub ids: WithIds,
}

/// Everything that holds the ids of frames or stacks.
#[derive(Default)]
pub struct WithIds {
    pub frames: FxHashMap<Frame, Option<FrameId>>,
    /// By the native stack and a hash of the Python frames.
    pub stacks: FxHashMap<(StackId, u64, Kind), Unwound>,
    pub arenas: Arenas,
    /// The stacks of the mappings that are about to be made, by their lengths.
    pub announced: FxHashMap<u64, Unwound>,
}

/// Reads a page at a time.
struct Outside<'a> {
    memory: &'a Memory,
    page: RefCell<(u64, Vec<u8>)>,
}

impl python::Memory for Outside<'_> {
    fn word(&self, address: u64) -> u64 {
        let (start, bytes) = &mut *self.page.borrow_mut();
        if *start != address / MIN_PAGE_SIZE * MIN_PAGE_SIZE {
            *start = address / MIN_PAGE_SIZE * MIN_PAGE_SIZE;
            *bytes = self.memory.read(*start, MIN_PAGE_SIZE as usize).unwrap_or_default();
        }
        let word = bytes.get((address - *start) as usize..).and_then(|it| it.first_chunk());
        word.map_or(0, |&word| u64::from_le_bytes(word))
    }
}

impl PythonProcess {
    pub fn new(interpreter: Interpreter) -> Self {
        let (codes, code_bytes, memory, ids) = Default::default();
        Self { interpreter, codes, code_bytes, memory, ids }
    }

    fn outside(&self, pid: u32) -> Option<Outside<'_>> {
        let memory = self.memory.get_or_init(|| Memory::open_to_read(pid).ok()).as_ref()?;
        Some(Outside { memory, page: RefCell::default() })
    }

    pub fn add_code(&mut self, address: u64, fingerprint: u32, code: Option<Code>) {
        if self.code_bytes > MAX_CODE_BYTES {
            (self.codes, self.code_bytes) = Default::default();
        }
        self.code_bytes += code.as_ref().map_or(size_of::<Code>(), Code::bytes);
        self.codes.insert((address, fingerprint), code);
    }

    /// `None` for a frame that is not shown. Code that no gate has described is read from the process.
    pub fn symbol(&mut self, pid: u32, frame: Frame) -> Option<Symbol> {
        let (layout, key) = (self.interpreter.layout, (frame.code(), frame.fingerprint));
        if frame.mark() >= layout.codeless_mark {
            return None;
        }
        if !self.codes.contains_key(&key) {
            let code = self.outside(pid).and_then(|memory| {
                let words = Vec::from_iter(layout.describe(&memory, frame)?.read(&memory));
                // The code may have been freed meanwhile.
                layout.describe(&self.outside(pid)?, frame)?;
                Some(Code::parse(&words)?.1)
            });
            self.add_code(key.0, key.1, code);
        }
        match &self.codes[&key] {
            Some(code) => code.symbol(&layout, frame),
            None => Some(Symbol::named(UNKNOWN.into())),
        }
    }

    /// For a thread that is blocked, by its id in the process's own pid namespace.
    pub fn frames_of(&self, pid: u32, tid: u32) -> Vec<Frame> {
        let Some(memory) = self.outside(pid) else { return Vec::new() };
        let is_wanted = |pointer| {
            THREAD_ID_OFFSETS.into_iter().any(|offset| memory.field(pointer, offset) as u32 == tid)
        };
        let innermost = self.interpreter.find_frame(&memory, MAX_THREADS, is_wanted);
        let mut frames = vec![Frame::MORE; MAX_FRAMES];
        let count = self.interpreter.layout.walk(&memory, innermost, &mut frames);
        frames.truncate(count);
        frames
    }
}
