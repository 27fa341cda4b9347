//! A sampled thread's countdown to its next sample. [`tracer_common::shm::sites`] has its unit.
//!
//! It lies in a word of the thread's control block, where a trampoline subtracts from it without
//! entering the gate. The word's upper half holds a tag, which a subtraction would destroy when the
//! countdown runs out. A word from an earlier trace has another tag.

use core::{cell::Cell, sync::atomic::Ordering::Relaxed};

use tracer_common::{
    sampler::{Mean, Random},
    shm::{
        Header,
        sites::{self, GAP, Sites, Weight},
        socket::option,
    },
};

use super::process;
use crate::arch::{self, Registers};

/// Without credit, the mean is at least twice this, and doubles after each run of so many samples.
const OVERDRAWN_MEAN: Mean = Mean::of_bytes(2048);
const SAMPLES_PER_DOUBLING: u64 = 32;
const MAX_MEAN: Mean = Mean::of_bytes(Mean::MAX_BYTES);

pub struct Countdown {
    random: Cell<Random>,
    /// The word as the gate has last seen it.
    seen: Cell<u64>,
}

fn word_of(units: u32) -> u64 {
    process::setup().countdown_tag << 32 | u64::from(units)
}

#[inline(always)]
fn slot_of(caller: Registers) -> usize {
    sites::slot_of(caller.ip, caller.sp - arch::RETURN_ADDRESS_BYTES)
}

#[inline(always)]
fn sites() -> &'static Sites {
    &process::sampled().sites
}

/// Lets the allocations from `caller` pass their trampolines for a long time.
pub fn idle(caller: Registers) {
    arch::set_countdown_word(word_of(u32::MAX));
    if process::header().is_some() {
        sites().set_weight(slot_of(caller), Weight::of(MAX_MEAN));
    }
}

/// The mean of the whole process.
fn common_mean(header: &Header) -> Mean {
    let mut mean = header.mean.load(Relaxed);
    if let debt @ ..0 = header.credit.load(Relaxed) {
        // The tracer's mean is not multiplied, since it may have been raised for the same debt.
        let factor = 2 << (debt.unsigned_abs() / SAMPLES_PER_DOUBLING).min(32);
        mean = mean.max(OVERDRAWN_MEAN.0.saturating_mul(factor));
    }
    Mean(mean.min(MAX_MEAN.0))
}

/// Works out a slot's weight, and shows it to the trampolines. `None` samples every block.
#[inline(never)]
fn renew_weight(slot: usize) -> Option<Weight> {
    let common = common_mean(process::header()?);
    let is_shared = process::has_option(option::SHARE_BY_SITE);
    let weight = Weight::of(if is_shared { sites().mean(slot, common) } else { common });
    sites().set_weight(slot, weight);
    weight
}

#[inline(always)]
fn weight_of(slot: usize) -> Option<Weight> {
    sites().weight(slot).or_else(|| renew_weight(slot))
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
    pub fn sample(&self, size: u64, caller: Registers) -> Option<Mean> {
        let slot = slot_of(caller);
        let mean = match weight_of(slot) {
            Some(weight) if self.pays(weight.cost(size)) => return None,
            Some(weight) => {
                self.draw();
                weight.mean(size)
            }
            None => Mean::EVERY_BLOCK,
        };
        let header = process::header()?;
        if !(process::has_option(option::SHARE_BY_SITE)
            && sites().count_sample(slot, common_mean(header)))
        {
            header.credit.fetch_sub(1, Relaxed);
        }
        renew_weight(slot);
        Some(mean)
    }

    /// Counts a block and returns true, unless the block is to be sampled.
    #[inline(always)]
    pub fn skips(&self, size: u64, caller: Registers) -> bool {
        weight_of(slot_of(caller)).is_some_and(|weight| self.pays(weight.cost(size)))
    }

    /// Takes `cost` off the countdown, unless that is shorter.
    #[inline(always)]
    fn pays(&self, cost: u64) -> bool {
        if arch::countdown_word() >> 32 != process::setup().countdown_tag {
            self.draw();
        }
        let left = u64::from(arch::countdown_word() as u32).checked_sub(cost);
        left.map(|left| self.set(left as u32)).is_some()
    }

    #[inline(always)]
    fn set(&self, units: u32) {
        self.seen.set(word_of(units));
        self.rewind();
    }

    #[inline(never)]
    fn draw(&self) {
        let mut random = self.random.get();
        self.set(random.whole_gap(GAP) as u32);
        self.random.set(random);
    }
}
