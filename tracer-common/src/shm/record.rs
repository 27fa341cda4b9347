//! The records in a thread's ring.
//!
//! A record is a [`Head`], a time stamp, and the words that its kind lists. A free is written before
//! the real call and an allocation after it, so in the order of the stamps an address is never reused
//! before it is freed.

/// The first word of a record.
#[derive(Clone, Copy)]
pub struct Head(pub u64);

impl Head {
    /// `words` counts the whole record. `calls` is how many allocations the thread has made.
    #[inline(always)]
    pub const fn new(kind: u8, flags: u8, words: usize, calls: u32) -> Self {
        Self(kind as u64 | (flags as u64) << 8 | (words as u16 as u64) << 16 | (calls as u64) << 32)
    }
    #[inline(always)]
    pub const fn kind(self) -> u8 {
        self.0 as u8
    }
    #[inline(always)]
    pub const fn flags(self) -> u8 {
        (self.0 >> 8) as u8
    }
    #[inline(always)]
    pub const fn words(self) -> usize {
        (self.0 >> 16) as u16 as usize
    }
    #[inline(always)]
    pub const fn calls(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// Values of [`Head::kind`]. A *stack* is a [`StackHead`] and what that announces.
pub mod kind {
    /// The next record is at the start of the ring. This one has no stamp.
    pub const WRAP: u8 = 1;
    /// Address, size, the raw mean if the process is sampled, and a stack.
    pub const ALLOC: u8 = 2;
    /// Address.
    pub const FREE: u8 = 3;
    /// Address of a block that enters `realloc`.
    pub const RELEASE: u8 = 4;
    /// The `realloc` has freed the released block.
    pub const COMMIT: u8 = 5;
    /// Address of the released block, which lives on.
    pub const RESTORE: u8 = 6;
    /// The thread's first call of the allocator whose number is in the flags.
    pub const ALLOCATOR_USED: u8 = 7;
    /// Address, size and a stack. The flags are the pool's number.
    pub const POOL_TAKE: u8 = 8;
    pub const POOL_GIVE: u8 = 9;
    /// Four arguments, the result, the stamp of the call's start, the function's address and a stack.
    /// The flags are one of [`call`](crate::event::call).
    pub const REGION: u8 = 10;
    /// The tid and two words of name. The ring is this thread's from now on. The flags are nonzero for
    /// the main thread.
    pub const THREAD_START: u8 = 11;
    /// The tid of a thread that has moved to this ring.
    pub const THREAD_MOVED: u8 = 12;
    /// The thread has moved to a larger ring, and this one is unmapped.
    pub const CLOSE: u8 = 13;
    /// The tid of any thread of the process, and two words of name.
    pub const THREAD_NAME: u8 = 14;
    /// The thread is ending, while its process lives on. Its destructors may still add records.
    pub const THREAD_EXIT: u8 = 15;
    /// The tracer is to read the process's mappings again. In a command, the thread waits for that.
    pub const CODE_CHANGED: u8 = 16;
    /// The exit status, the program's stack pointer and its callee-saved registers. If the flags are
    /// nonzero, the thread waits for the tracer's answer.
    pub const EXITING: u8 = 17;
    /// The Python [`Frame`](crate::python::Frame)s of the thread's next stack, innermost first.
    pub const PYTHON_FRAMES: u8 = 18;
    /// A [`CodeHead`](crate::python::CodeHead) and its parts.
    pub const PYTHON_CODE: u8 = 19;
    /// The address of a sampled small object of Python, and a stack.
    pub const OBJECT: u8 = 20;
    /// The address of such an object.
    pub const OBJECT_FREE: u8 = 21;
    /// The start and end of the [slots](crate::shm::python::watch_slot) whose objects are forgotten.
    pub const OBJECTS_FORGOTTEN: u8 = 22;
    /// The length of a mapping that Python is about to make, the function's address and a stack.
    pub const MAPPING_STACK: u8 = 23;
}

/// Bits of a record's flags, of an [`kind::ALLOC`] unless said otherwise.
pub mod flag {
    /// The call was a `realloc`, and has freed the released block.
    pub const COMMITS: u8 = 1;
    /// The bits from here up are one more than the number of the pool that made the call.
    pub const POOL_SHIFT: u8 = 1;
    /// At an exit: the gate handles [`SIGNAL`](crate::shm::park::SIGNAL).
    pub const CAN_PARK: u8 = 2;
    /// Before a mapping: it is an arena of small objects.
    pub const IS_ARENA: u8 = 1;
}

/// Describes a stack by its difference from the ring's previous one.
///
/// It is followed by the addresses of the `new` frames, innermost first. Each lies inside a call
/// instruction, and has [`GUESSED`] set if the frame's caller was found by its frame pointer alone.
#[derive(Clone, Copy)]
pub struct StackHead(pub u64);

pub const GUESSED: u64 = 1 << 63;

impl StackHead {
    pub const HAS_PYTHON: u64 = 1 << 8;

    /// `kept` is how many outer frames of the previous stack come after the new ones.
    #[inline(always)]
    pub const fn new(end: u8, kept: usize, new: usize) -> Self {
        Self(end as u64 | (kept as u16 as u64) << 16 | (new as u16 as u64) << 32)
    }
    #[inline(always)]
    pub const fn end(self) -> u8 {
        self.0 as u8
    }
    /// The stack has the frames of the last [`kind::PYTHON_FRAMES`].
    #[inline(always)]
    pub const fn has_python(self) -> bool {
        self.0 & Self::HAS_PYTHON != 0
    }
    #[inline(always)]
    pub const fn kept(self) -> usize {
        (self.0 >> 16) as u16 as usize
    }
    #[inline(always)]
    pub const fn new_frames(self) -> usize {
        (self.0 >> 32) as u16 as usize
    }
}

/// Values of [`StackHead::end`], which say how the walk ended.
pub mod end {
    /// At a frame of the previous stack.
    pub const KEPT: u8 = 0;
    /// At the thread's first frame.
    pub const ROOT: u8 = 1;
    pub const TRUNCATED: u8 = 2;
    /// At a frame without a known rule. Its instruction, stack and frame pointers and the top of the
    /// stack follow the addresses, and a copy of the stack fills the rest of the record.
    pub const COPIED: u8 = 3;
}

/// How many more frames than the depth limit a walk may take, since the gate's own do not count.
pub const SPARE_FRAMES: usize = 16;
