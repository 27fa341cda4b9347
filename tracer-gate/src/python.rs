//! Records the Python frames of the calling thread, and describes their code objects.

use core::{
    cell::UnsafeCell,
    mem::transmute,
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use tracer_common::{
    arch::MIN_PAGE_SIZE,
    python::{Frame, Interpreter, Memory},
    shm::{
        Header,
        python::{MAX_FRAMES, Shared},
        record::{Head, kind},
    },
};

use super::{
    ring::{Room, Writer},
    sys,
};

/// The gate calls the interpreter's functions, so it keeps their addresses where the program does not
/// overwrite them by accident. They are set once.
struct Adopted {
    is_claimed: AtomicBool,
    checksum: AtomicU64,
    interpreter: UnsafeCell<Interpreter>,
}

// SAFETY: one thread writes `interpreter`, and it is read only after `checksum` has been set.
unsafe impl Sync for Adopted {}

// SAFETY: it consists of integers, for which zero is valid.
static ADOPTED: Adopted = unsafe { core::mem::zeroed() };

/// The interpreter that the process has loaded.
#[inline(always)]
pub fn interpreter(header: &Header) -> Option<&'static Interpreter> {
    let checksum = header.python.checksum.load(Acquire);
    if checksum == 0 {
        return None;
    }
    if ADOPTED.checksum.load(Acquire) != checksum {
        adopt(&header.python, checksum)?;
    }
    adopted()
}

/// The interpreter that the process has had at any time.
#[inline(always)]
pub fn adopted() -> Option<&'static Interpreter> {
    // SAFETY: see the implementation of `Sync`.
    (ADOPTED.checksum.load(Acquire) != 0).then(|| unsafe { &*ADOPTED.interpreter.get() })
}

#[cold]
fn adopt(shared: &Shared, checksum: u64) -> Option<()> {
    let words = shared.interpreter.each_ref().map(|word| word.load(Relaxed));
    // SAFETY: an `Interpreter` consists of integers.
    let interpreter = unsafe { transmute::<[u64; Interpreter::WORDS], Interpreter>(words) };
    (interpreter.checksum() == checksum && !ADOPTED.is_claimed.swap(true, Relaxed)).then(|| {
        // SAFETY: see the implementation of `Sync`.
        unsafe { ADOPTED.interpreter.get().write(interpreter) };
        ADOPTED.checksum.store(checksum, Release);
    })
}

/// Reads without faulting. The objects of the calling thread's frames stay while it runs, so the check
/// matters only where the interpreter's memory is corrupt.
struct Checked<'a>(&'a Shared);

impl Memory for Checked<'_> {
    #[inline(always)]
    fn word(&self, address: u64) -> u64 {
        let page = address / MIN_PAGE_SIZE;
        if !self.0.readable.contains(page) && !self.try_page(page) {
            return 0;
        }
        // SAFETY: the word is aligned, and in a page that can be read.
        unsafe { (address as *const u64).read_volatile() }
    }

    /// One check will do for an object that is far from the end of a known page.
    #[inline(always)]
    fn fields<const N: usize>(&self, object: u64, offsets: [u32; N]) -> [u64; N] {
        const MAX_OFFSET: u32 = 255;
        let page = object / MIN_PAGE_SIZE;
        if !self.0.readable.contains(page)
            || object % MIN_PAGE_SIZE + u64::from(MAX_OFFSET) + 8 > MIN_PAGE_SIZE
        {
            return offsets.map(|offset| self.field_slowly(object, offset));
        }
        // SAFETY: the word is in a page that can be read. No field lies beyond `MAX_OFFSET`.
        offsets.map(|it| unsafe {
            ((object + u64::from(it & MAX_OFFSET)) as *const u64).read_unaligned()
        })
    }
}

impl Checked<'_> {
    #[inline(never)]
    fn field_slowly(&self, object: u64, offset: u32) -> u64 {
        self.field(object, offset)
    }

    #[cold]
    fn try_page(&self, page: u64) -> bool {
        let is_readable = sys::is_readable(page * MIN_PAGE_SIZE);
        if is_readable {
            self.0.readable.insert(page);
        }
        is_readable
    }
}

/// For memory that may be about to be unmapped.
pub fn forget_pages(header: &Header, start: u64, len: u64) {
    header.python.readable.forget(start / MIN_PAGE_SIZE, len.div_ceil(MIN_PAGE_SIZE));
}

/// Writes the records that precede one stack.
pub struct Recorder<'a> {
    pub ring: &'a Writer,
    pub tid: u32,
    /// The thread has moved to a new ring meanwhile.
    pub has_moved: bool,
}

impl Recorder<'_> {
    /// Returns `None` if there are no frames. The interpreter's code must be on the thread's stack.
    #[inline(never)]
    pub fn record(&mut self, interpreter: &Interpreter, header: &Header) -> Option<()> {
        let (memory, layout) = (Checked(&header.python), interpreter.layout);
        // Another library may have taken the place of one that was unloaded.
        let is_running = memory.word(interpreter.this_thread & !7) == interpreter.this_thread_code
            && interpreter.first_interpreter(&memory) != 0;
        // SAFETY: the function reads a thread-specific value. It needs no lock, and allocates nothing.
        let this_thread =
            || unsafe { transmute::<u64, extern "C" fn() -> u64>(interpreter.this_thread)() };
        let thread = is_running.then(this_thread).filter(|&thread| thread != 0)?;
        let innermost = Some(layout.innermost_frame(&memory, thread)).filter(|&it| it != 0)?;
        let is_new = |frame: &&Frame| {
            frame.mark() < layout.codeless_mark
                && !header.python.described.contains(key_of(**frame))
        };
        // A description takes the place of the frames in the ring, which are then read again. The cache
        // may forget meanwhile, so each frame gets only one turn.
        let mut done = 0;
        loop {
            let out = self.room_for(MAX_FRAMES * size_of::<Frame>() / 8)?;
            // SAFETY: room has been made.
            let frames = unsafe { core::slice::from_raw_parts_mut(out.cast(), MAX_FRAMES) };
            let count = layout.walk(&memory, innermost, frames);
            let mut rest = frames.iter().enumerate().take(count).skip(done);
            let Some((index, &frame)) = rest.find(|(_, frame)| is_new(frame)) else {
                self.publish(kind::PYTHON_FRAMES, count * size_of::<Frame>() / 8);
                return Some(());
            };
            done = index + 1;
            if let Some(head) = layout.describe(&memory, frame) {
                let out = self.room_for(head.words())?;
                for (index, word) in head.read(&memory).enumerate() {
                    // SAFETY: room has been made.
                    unsafe { out.add(index).write(word) };
                }
                self.publish(kind::PYTHON_CODE, head.words());
            }
            header.python.described.insert(key_of(frame));
        }
    }

    /// Returns where the body of a record goes.
    fn room_for(&mut self, words: usize) -> Option<*mut u64> {
        self.has_moved |= self.ring.make_room(2 + words, self.tid)? == Room::NewRing;
        Some(self.ring.next_record().wrapping_add(2))
    }

    fn publish(&self, kind: u8, words: usize) {
        self.ring.publish_with_last_stamp(Head::new(kind, 0, 2 + words, 0));
    }
}

/// It does not look like a pointer, which an inspection of the heap could take for a root.
fn key_of(frame: Frame) -> u64 {
    frame.code().wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ u64::from(frame.fingerprint)
}
