//! What a caller says about an inspection.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

/// A live process to inspect.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    pub pid: u32,
    /// Blocks whose fate the caller wants to know, in any order.
    pub blocks: &'a [Block],
    /// `blocks` are all the blocks of the process, so they are inspected in place of the allocator's.
    pub is_exact: bool,
    /// With `is_exact`: memory that an allocator other than glibc's or musl's has mapped for itself.
    /// Outside `blocks`, it holds no roots. Without it, the allocator's own pointers hide leaks.
    pub allocator_memory: &'a [Range<u64>],
    pub held: &'a [HeldThread<'a>],
    /// No thread may be stopped. A busy process then proves fewer leaks.
    pub never_stop: bool,
    /// Types are named from vtables and sizes only, which saves the time to parse DWARF.
    pub skip_debug_info: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    pub size: u64,
}

/// A thread that the caller holds still until the inspection is over, as inside `_exit`.
#[derive(Clone, Copy)]
pub struct HeldThread<'a> {
    pub tid: u32,
    /// The program's stack pointer. Nothing below it is a root.
    pub stack_pointer: u64,
    /// The registers that may hold pointers.
    pub registers: &'a [u64],
}

/// Lets the caller follow and end an inspection.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    /// Called often, and never while the target is stopped.
    pub progress: &'a dyn Fn(Progress),
    /// Once this is set, the inspection soon fails with [`Cancelled`].
    pub cancel: &'a AtomicBool,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// For example "reading the heap".
    pub step: &'static str,
    /// In bytes. Both are zero for a step of unknown length.
    pub done: u64,
    pub total: u64,
}

#[derive(Debug)]
pub struct Cancelled;

impl std::fmt::Display for Cancelled {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the inspection was interrupted")
    }
}

impl std::error::Error for Cancelled {}

impl Control<'_> {
    /// Shows no progress and is never cancelled.
    pub fn none() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Self { progress: &|_| {}, cancel: &NEVER }
    }

    pub(crate) fn report(
        &self,
        step: &'static str,
        done: u64,
        total: u64,
    ) -> Result<(), Cancelled> {
        (self.progress)(Progress { step, done, total });
        if self.cancel.load(Relaxed) { Err(Cancelled) } else { Ok(()) }
    }
}
