//! A sampled thread's countdown of bytes to its next sample.
//!
//! Up to 4 GiB of it lie in a word of the thread's control block, where a trampoline subtracts from it
//! without entering the gate. The word's upper half holds a tag, which a subtraction would destroy when
//! the countdown runs out. A word from an earlier trace has another tag.

use core::{cell::Cell, sync::atomic::Ordering::Relaxed};

use tracer_common::sampler::{Mean, Random};

use super::process;
use crate::arch;

/// Without credit, the mean is at least twice this, and doubles after each run of so many samples.
const OVERDRAWN_MEAN: Mean = Mean::of_bytes(2048);
const SAMPLES_PER_DOUBLING: u64 = 32;

pub struct Countdown {
    /// The part of the countdown that the word has no room for.
    beyond: Cell<u64>,
    /// The mean that it was drawn with.
    mean: Cell<Mean>,
    random: Cell<Random>,
    /// The word as the gate has last seen it.
    seen: Cell<u64>,
}

fn word_of(bytes: u32) -> u64 {
    process::setup().countdown_tag << 32 | u64::from(bytes)
}

/// Lets the calling thread's allocations pass their trampolines for a long time.
pub fn idle() {
    arch::set_countdown_word(word_of(u32::MAX));
}

impl Countdown {
    pub fn start(&self, seed: u64) {
        self.random.set(Random::new(seed));
        self.draw();
    }

    /// Whether a trampoline has counted a block since this was last asked.
    #[inline(always)]
    pub fn has_moved(&self) -> bool {
        let word = arch::countdown_word();
        self.seen.replace(word) != word
    }

    /// Undoes what trampolines have counted since [`Self::has_moved`].
    #[inline(always)]
    pub fn rewind(&self) {
        arch::set_countdown_word(self.seen.get());
    }

    /// Counts a block. If it is sampled, returns the mean to weigh it by.
    #[inline(always)]
    pub fn sample(&self, size: u64) -> Option<Mean> {
        if self.skips(size) {
            return None;
        }
        let used = self.mean.get();
        process::header().inspect(|header| _ = header.credit.fetch_sub(1, Relaxed));
        self.draw();
        Some(used)
    }

    /// Counts a block and returns true, unless the block is to be sampled.
    #[inline(always)]
    pub fn skips(&self, size: u64) -> bool {
        if arch::countdown_word() >> 32 != process::setup().countdown_tag {
            self.draw();
        }
        let left = u64::from(arch::countdown_word() as u32) + self.beyond.get();
        left.checked_sub(size.max(1)).map(|left| self.set(left)).is_some()
    }

    #[inline(always)]
    fn set(&self, bytes: u64) {
        let near = bytes.min(u32::MAX.into());
        self.beyond.set(bytes - near);
        self.seen.set(word_of(near as u32));
        self.rewind();
    }

    #[inline(never)]
    fn draw(&self) {
        let Some(header) = process::header() else { return };
        let mut mean = header.mean.load(Relaxed);
        if let debt @ ..0 = header.credit.load(Relaxed) {
            // The tracer's mean is not multiplied, since it may have been raised for the same debt.
            let factor = 2 << (debt.unsigned_abs() / SAMPLES_PER_DOUBLING).min(32);
            mean = mean.max(OVERDRAWN_MEAN.0.saturating_mul(factor));
        }
        let (mean, mut random) =
            (Mean(mean.min(Mean::of_bytes(Mean::MAX_BYTES).0)), self.random.get());
        self.set(random.whole_gap(mean));
        self.mean.set(mean);
        self.random.set(random);
    }
}
