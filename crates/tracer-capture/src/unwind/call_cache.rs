//! Remembers which stack results from adding a frame to another. One lookup here replaces three in
//! the unwinder's hash maps, and an exact trace needs several for each allocation.

use tracer_format::ids::{FrameId, ProcessId, StackId};

const INDEX_BITS: u32 = 14;

/// A code address, reached from the stack `outer`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Call {
    pub process: ProcessId,
    pub outer: StackId,
    pub address: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Callee {
    /// `None` for a frame of the gate.
    pub frame: Option<FrameId>,
    pub stack: StackId,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    call: Call,
    callee: Callee,
    generation: u32,
}

/// Each call has one place, and replaces whatever was there.
#[derive(Default)]
pub struct CallCache {
    /// Empty until the first insertion.
    entries: Vec<Entry>,
    generation: u32,
}

#[inline]
fn index_of(call: Call) -> usize {
    let key = call.address ^ u64::from(call.outer.0) << 24 ^ u64::from(call.process.0) << 48;
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - INDEX_BITS)) as usize
}

impl CallCache {
    #[inline]
    pub fn get(&self, call: Call) -> Option<Callee> {
        let entry = self.entries.get(index_of(call))?;
        (entry.call == call && entry.generation == self.generation + 1).then_some(entry.callee)
    }

    pub fn insert(&mut self, call: Call, callee: Callee) {
        self.entries.resize(1 << INDEX_BITS, Entry::default());
        self.entries[index_of(call)] = Entry { call, callee, generation: self.generation + 1 };
    }

    /// For when an address or an id changes its meaning.
    pub fn clear(&mut self) {
        self.generation += 1;
        if self.generation == u32::MAX {
            *self = Self::default();
        }
    }
}
