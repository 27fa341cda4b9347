//! The unwind rules that the tracer publishes, by which the gate walks its own stack.
//!
//! A rule is keyed by file and offset, so one that was learnt from any process serves all of them.
//! The table is a cache: without a rule, the gate copies the stack for the tracer to unwind.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::arch::{self, FrameLayout};

const OFFSET_BITS: u32 = 29;
const KEY_BITS: u32 = 42;
const RULE_BITS: u32 = 64 - KEY_BITS;

/// The size of the table that all processes of a command share, and of one for a single process.
pub const SHARED_TABLE_BYTES: u64 = 1 << 20;
pub const OWN_TABLE_BYTES: u64 = 1 << 17;

/// A [`Module::key_offset`](super::Module::key_offset) whose keys no rule has.
pub const NO_KEYS: u64 = 1 << 62;

/// The key of an offset in the file with this number, if both are small enough to have one.
pub fn key(file: usize, offset: u64) -> Option<u64> {
    let fits = offset >> OFFSET_BITS == 0 && (1..1 << (KEY_BITS - OFFSET_BITS)).contains(&file);
    fits.then_some((file as u64) << OFFSET_BITS | offset)
}

/// How to find the caller of the code at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule(u64);

impl Rule {
    /// There is no caller: this is a thread's first frame.
    pub const ROOT: Self = Self(2);
    /// There is no usable unwind entry, so the code is assumed to keep a frame pointer.
    pub const GUESS: Self = Self(3);
    /// The same for code that generated code may call.
    pub const GUESS_GENERATED: Self = Self(7);

    /// Returns `None` if a rule cannot hold the layout.
    pub fn plain(layout: FrameLayout) -> Option<Self> {
        let rule = Self(u64::from(layout.is_from_frame_pointer) | arch::pack_layout(layout)? << 2);
        (rule.layout() == layout).then_some(rule)
    }

    /// For a rule that [`Self::plain`] has made.
    #[inline(always)]
    pub fn layout(self) -> FrameLayout {
        arch::unpack_layout(self.0 >> 2, self.0 & 1 != 0)
    }
}

/// Each entry holds a key and its rule in one word, so it is never seen half written.
#[derive(Clone, Copy)]
pub struct Table<'a>(&'a [[AtomicU64; 4]]);

impl<'a> Table<'a> {
    #[inline(always)]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self(words.as_chunks().0)
    }

    #[inline(always)]
    fn bucket(&self, key: u64) -> &[AtomicU64] {
        let index = ((key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * self.0.len() as u64) >> 32;
        self.0.get(index as usize).map_or(&[], |bucket| bucket)
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<Rule> {
        let mut entries = self.bucket(key).iter().map(|entry| entry.load(Relaxed));
        entries.find(|entry| entry >> RULE_BITS == key).map(|entry| Rule(entry % (1 << RULE_BITS)))
    }

    /// Only the tracer calls this. A full bucket loses its oldest entry.
    pub fn insert(&self, key: u64, rule: Rule) {
        if self.get(key).is_none() {
            let entries = self.bucket(key).iter();
            entries.fold(key << RULE_BITS | rule.0, |newer, entry| entry.swap(newer, Relaxed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rule_keeps_its_numbers_or_is_refused() {
        let rule = |bytes, return_at, frame_pointer_at| {
            Rule::plain(FrameLayout { bytes, return_at, frame_pointer_at, ..FrameLayout::GUESSED })
        };
        for rule in [rule(16, 8, 16), rule(32_752, 8, 16), rule(32_752, 8, 0)] {
            assert_eq!(rule.map(|it| it.0 >> RULE_BITS), Some(0));
        }
        assert_eq!(
            [rule(65_536, 8, 0), rule(12, 8, 0), rule(4096, 8, 1024), rule(16, 0, 0)],
            [None; 4]
        );
        assert_eq!([key(0, 1), key(8192, 1), key(1, 1 << 29)], [None; 3]);
    }
}
