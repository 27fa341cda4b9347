//! What the gate needs in a process that runs CPython.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::python::Interpreter;

/// The most Python frames in one stack.
pub const MAX_FRAMES: usize = 256;
/// The size of the gate's table of sampled objects.
pub const WATCH_SLOTS: usize = 4096;
/// Each round of samples makes room by forgetting the objects in one of this many parts of the table.
pub const WATCH_PARTS: usize = 64;

#[inline(always)]
pub fn watch_slot(address: u64) -> usize {
    (address >> 4 ^ address >> 16) as usize % WATCH_SLOTS
}

/// A part of the [`Header`](super::Header). Only the tracer writes the first two fields.
#[repr(C)]
pub struct Shared {
    /// The [`Interpreter::checksum`], or zero if there is no interpreter.
    pub checksum: AtomicU64,
    pub interpreter: [AtomicU64; Interpreter::WORDS],
    /// By how many arenas the process is below the most that it has had in this trace.
    pub arenas_below_peak: AtomicU64,
    /// The numbers of pages that can be read.
    pub readable: Cache<256>,
    /// The code objects that have been described to the tracer.
    pub described: Cache<1024>,
}

/// A set that forgets. Each bucket has several places, so that the few keys of one stack do not keep
/// pushing each other out. Keys are stored inverted, so that zero is an empty place.
#[repr(C, align(64))]
pub struct Cache<const BUCKETS: usize>([[AtomicU64; 4]; BUCKETS]);

impl<const BUCKETS: usize> Cache<BUCKETS> {
    #[inline(always)]
    fn bucket(&self, key: u64) -> &[AtomicU64; 4] {
        &self.0[key as usize % BUCKETS]
    }

    #[inline(always)]
    pub fn contains(&self, key: u64) -> bool {
        self.bucket(key).iter().any(|place| place.load(Relaxed) == !key)
    }

    #[inline(always)]
    pub fn insert(&self, key: u64) {
        self.bucket(key).iter().fold(!key, |newer, place| place.swap(newer, Relaxed));
    }

    /// Forgets `count` keys from `first` on, and maybe others.
    #[inline(always)]
    pub fn forget(&self, first: u64, count: u64) {
        for key in (0..count.min(BUCKETS as u64)).map(|index| first.wrapping_add(index)) {
            self.bucket(key).iter().for_each(|place| place.store(0, Relaxed));
        }
    }
}
