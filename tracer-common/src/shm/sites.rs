//! Gives each call site of a sampled process its own sampling mean, so that a busy site cannot take
//! the samples of a quiet one.
//!
//! A thread has one countdown, drawn from an exponential distribution with a mean of [`GAP`] units. A
//! block takes its size times its site's *weight* off that countdown. So the block is sampled as if
//! its site had a countdown of its own, and the sample's probability is known exactly.
//!
//! A site's mean is the smaller of the process's mean and one that follows from the site's *level*.
//! Each sample raises the level, and the tracer lowers all levels as time passes. A site's rate of
//! samples therefore settles at the rate at which its level is lowered.

use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::sampler::{Mean, Random};

pub const SLOTS: usize = 4096;
/// The hash of a return address is the top bits of its product with this.
pub const HASH_FACTOR: u32 = 0x9e37_79b1;
pub const HASH_SHIFT: u32 = 32 - SLOTS.ilog2();
/// A weight has this many fractional bits.
pub const WEIGHT_BITS: u32 = 16;
/// The mean of a countdown. Even the longest one fits into 32 bits.
pub const GAP: Mean = Mean::of_bytes(1 << 27);

/// A site's first samples are its first blocks.
const EXACT_LEVELS: u16 = 64;
const LEVELS_PER_DOUBLING: u16 = 16;
/// The most by which a level changes at once.
const MAX_STEP: u16 = 2 * LEVELS_PER_DOUBLING;
/// Levels stop rising at this mean while the process records every block.
const MAX_MEAN_WHILE_EXACT: Mean = Mean::of_bytes(64 << 10);
/// Once the sites together have taken this many samples more than they were given, a sample raises
/// a level by [`MAX_STEP`]. That bounds the cost of thousands of new sites, and of a dead tracer.
const BURST: u32 = 4000;
/// A lone site gets no more than its share among this many.
const MIN_SHARES: u64 = 4;

/// All zeros is the initial state.
#[repr(C, align(4096))]
pub struct Sites {
    /// Trampolines read these. Zero sends a call to the gate, which works the weight out.
    weights: [AtomicU64; SLOTS],
    levels: [AtomicU16; SLOTS],
    owed: AtomicU32,
}

/// The stack pointer tells apart the callers of a wrapper. Only its offset in the page counts, which
/// is the same in all threads that run the same code. `sp` points to the return address.
#[inline(always)]
pub fn slot_of(return_address: u64, sp: u64) -> usize {
    ((return_address as u32).wrapping_mul(HASH_FACTOR) >> HASH_SHIFT ^ sp as u32) as usize % SLOTS
}

/// What one byte takes off a countdown.
#[derive(Clone, Copy)]
pub struct Weight(u64);

impl Weight {
    /// `None` for a mean that samples every block.
    #[inline(always)]
    pub fn of(mean: Mean) -> Option<Self> {
        (mean != Mean::EVERY_BLOCK).then(|| Self((GAP.0 << WEIGHT_BITS).div_ceil(mean.0)))
    }

    /// What a block takes off a countdown, which is never zero. An empty block counts as one byte.
    #[inline(always)]
    pub fn cost(self, size: u64) -> u64 {
        (size.max(1).saturating_mul(self.0).wrapping_sub(1) >> WEIGHT_BITS) + 1
    }

    /// The mean with which a block is sampled. For a small block it allows for the rounding of its cost.
    #[inline(always)]
    pub fn mean(self, size: u64) -> Mean {
        let exact = size.max(1).checked_mul(GAP.0).filter(|_| size.checked_mul(self.0).is_some());
        let mean = exact.and_then(|units| units.checked_div(self.cost(size)));
        Mean(mean.or((GAP.0 << WEIGHT_BITS).checked_div(self.0)).unwrap_or(0))
    }
}

fn mean_at(level: u16) -> Mean {
    let Some(above) = level.checked_sub(EXACT_LEVELS) else { return Mean::EVERY_BLOCK };
    let bytes = u64::from(LEVELS_PER_DOUBLING + above % LEVELS_PER_DOUBLING);
    Mean::of_bytes(bytes << (above / LEVELS_PER_DOUBLING).min(35))
}

impl Sites {
    /// The weight that trampolines use for a slot.
    #[inline(always)]
    pub fn weight(&self, slot: usize) -> Option<Weight> {
        Some(Weight(self.weights[slot % SLOTS].load(Relaxed))).filter(|weight| weight.0 != 0)
    }

    #[inline(always)]
    pub fn set_weight(&self, slot: usize, weight: Option<Weight>) {
        let (shared, weight) = (&self.weights[slot % SLOTS], weight.map_or(0, |it| it.0));
        // Other CPUs keep the line in their caches unless it is written.
        if shared.load(Relaxed) != weight {
            shared.store(weight, Relaxed);
        }
    }

    /// The mean of a slot in a process whose own is `common`.
    pub fn mean(&self, slot: usize, common: Mean) -> Mean {
        Mean(mean_at(self.levels[slot % SLOTS].load(Relaxed)).0.min(common.0))
    }

    /// Counts a sample. Returns whether the site owes it to its own share, and not to `common`.
    pub fn count_sample(&self, slot: usize, common: Mean) -> bool {
        let shared = &self.levels[slot % SLOTS];
        let (level, is_exact) = (shared.load(Relaxed), common == Mean::EVERY_BLOCK);
        if mean_at(level).0 >= if is_exact { MAX_MEAN_WHILE_EXACT.0 } else { common.0 } {
            return false;
        }
        let is_overdrawn = !is_exact && self.owed.fetch_add(1, Relaxed) >= BURST;
        shared.store(level.saturating_add(if is_overdrawn { MAX_STEP } else { 1 }), Relaxed);
        !is_exact
    }

    /// Divides `samples` more among the sites that have had any, and has every weight worked out anew.
    pub fn share_out(&self, samples: u32, seed: u64) {
        let _ = self.owed.fetch_update(Relaxed, Relaxed, |owed| {
            Some(owed.min(2 * BURST).saturating_sub(samples))
        });
        let used = || self.levels.iter().filter(|level| level.load(Relaxed) > 0);
        let (shares, mut random) = ((used().count() as u64).max(MIN_SHARES), Random::new(seed));
        for level in used() {
            let share = (u64::from(samples) + random.draw() % shares) / shares;
            let step = share.min(MAX_STEP.into()) as u16;
            level.store(level.load(Relaxed).saturating_sub(step), Relaxed);
        }
        (0..SLOTS).for_each(|slot| self.set_weight(slot, None));
    }
}

#[cfg(test)]
impl Sites {
    pub(super) const fn new() -> Self {
        let (weights, levels) =
            ([const { AtomicU64::new(0) }; _], [const { AtomicU16::new(0) }; _]);
        Self { weights, levels, owed: AtomicU32::new(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a site really allocated, and what its samples say.
    #[derive(Clone, Copy, Default)]
    struct Tally {
        blocks: f64,
        samples: u32,
        estimate: f64,
        variance: f64,
    }

    /// Runs for `seconds`. Each site has a block size and a number of blocks in a tenth of a second.
    fn simulate<const N: usize>(seconds: u64, common: Mean, load: [(u64, u32); N]) -> [Tally; N] {
        let (sites, mut random, mut tallies) =
            (Sites::new(), Random::new(1), [Tally::default(); N]);
        let mut left = random.whole_gap(GAP);
        for tenth in 0..seconds * 10 {
            for (slot, (size, blocks)) in load.into_iter().enumerate() {
                for _ in 0..blocks {
                    let tally = &mut tallies[slot];
                    tally.blocks += 1.0;
                    let mut chance = 1.0;
                    if let Some(weight) = Weight::of(sites.mean(slot, common)) {
                        if let Some(rest) = left.checked_sub(weight.cost(size)) {
                            left = rest;
                            continue;
                        }
                        left = random.whole_gap(GAP);
                        chance = -(-(size.max(1) as f64) / weight.mean(size).bytes()).exp_m1();
                    }
                    sites.count_sample(slot, common);
                    tally.samples += 1;
                    tally.estimate += 1.0 / chance;
                    tally.variance += (1.0 - chance) / (chance * chance);
                }
            }
            sites.share_out(50, tenth);
        }
        tallies
    }

    #[test]
    fn quiet_site_is_exact_beside_any_busy_one() {
        for busy in [(64, 50_000), (256 << 20, 5000), (0, 50_000)] {
            let [_, quiet] = simulate(10, Mean::of_bytes(1 << 38), [busy, (200, 10)]);
            assert_eq!((quiet.samples, quiet.variance), (1000, 0.0));
        }
    }

    #[test]
    fn estimates_are_unbiased_at_every_size_and_rate() {
        let load = [(0, 9000), (1, 300), (24, 40_000), (4096, 100), (1 << 20, 700), (1 << 33, 900)];
        for common in [1 << 12, 1 << 24, Mean::MAX_BYTES] {
            for (site, it) in simulate(30, Mean::of_bytes(common), load).into_iter().enumerate() {
                let error = (it.estimate - it.blocks).abs();
                assert!(error <= 4.5 * it.variance.sqrt() + 1e-6, "{common}, {site}: {error}");
            }
        }
    }

    #[test]
    fn thousands_of_busy_sites_keep_to_the_budget() {
        let tallies = simulate(10, Mean::of_bytes(1 << 34), [(100, 20); 3000]);
        let samples: u32 = tallies.iter().map(|it| it.samples).sum();
        assert!(samples < BURST + 3000 * 8 + 10 * 500, "{samples}");
    }
}
