//! What the gate needs in a process that runs CPython.

use core::sync::atomic::AtomicU64;

use crate::python::Interpreter;

/// The most Python frames in one stack.
pub const MAX_FRAMES: usize = 256;
/// The mean number of bytes between the samples of Python's small objects.
pub const OBJECT_MEAN_BYTES: u64 = 32 << 10;

/// A part of the [`Header`](super::Header). Only the tracer writes the first two fields.
#[repr(C)]
pub struct Shared {
    /// The [`Interpreter::checksum`], or zero if there is no interpreter.
    pub checksum: AtomicU64,
    pub interpreter: [AtomicU64; Interpreter::WORDS],
    /// A cache of the numbers of pages that can be read.
    pub readable: [AtomicU64; 1024],
    /// A cache of the code objects that have been described to the tracer.
    pub described: [AtomicU64; 4096],
}
