//! Sampling by bytes. It uses integer arithmetic, since eBPF has no floating point.
//!
//! Gaps between samples are exponential with mean R, and a block is sampled if the gap ends inside
//! it. A block of S bytes is therefore sampled with probability `1 - exp(-S / R)`, whatever came
//! before it.

use bytemuck::{Pod, Zeroable};

/// The number of fractional bits in a gap, which keeps a mean near one byte accurate.
const FRACTION_BITS: u32 = 16;

/// The mean number of bytes between samples, in fixed point. Zero samples every block.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Mean(pub u64);

impl Mean {
    pub const EVERY_BLOCK: Self = Self(0);
    /// The largest mean whose gaps cannot overflow: 1 TiB.
    pub const MAX_BYTES: u64 = 1 << 40;

    pub const fn of_bytes(bytes: u64) -> Self {
        Self(bytes << FRACTION_BITS)
    }

    pub fn from_bytes(bytes: f64) -> Self {
        Self((bytes.min(Self::MAX_BYTES as f64) * (1u64 << FRACTION_BITS) as f64) as u64)
    }

    pub fn bytes(self) -> f64 {
        self.0 as f64 / (1u64 << FRACTION_BITS) as f64
    }
}

/// One thread's countdown to its next sample.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sampler {
    gap: u64,
    mean: Mean,
    random: Random,
}

impl Sampler {
    /// Draws the first gap too: starting at zero would sample every thread's first block.
    #[inline(always)]
    pub fn new(seed: u64, mean: Mean) -> Self {
        let mut sampler = Self { gap: 0, mean, random: Random::new(seed) };
        sampler.draw(mean);
        sampler
    }

    /// Subtracts a block's size from the gap. If the block is sampled, returns the mean to weight
    /// it by, and draws a new gap with the mean that `next` returns. An empty block counts as one
    /// byte, so that it can be sampled too.
    #[inline(always)]
    pub fn sample(&mut self, size: u64, next: impl FnOnce() -> Mean) -> Option<Mean> {
        let scaled = size.clamp(1, u64::MAX >> FRACTION_BITS) << FRACTION_BITS;
        if scaled <= self.gap {
            self.gap -= scaled;
            return None;
        }
        let used = self.mean;
        self.draw(next());
        Some(used)
    }

    #[inline(always)]
    fn draw(&mut self, mean: Mean) {
        self.mean = mean;
        self.gap = self.random.gap(mean);
    }
}

/// The SplitMix64 generator.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Random(u64);

impl Random {
    /// Scrambles the seed, so that neighbouring seeds give unrelated streams.
    #[inline(always)]
    pub fn new(seed: u64) -> Self {
        Self(Self(seed).draw())
    }

    #[inline(always)]
    pub fn draw(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    /// Draws an exponentially distributed gap, in fixed point.
    #[inline(always)]
    fn gap(&mut self, mean: Mean) -> u64 {
        if mean == Mean::EVERY_BLOCK {
            return 0;
        }
        let factor = negative_log(self.draw());
        // Multiply in two halves, so that neither product overflows 64 bits.
        (mean.0 >> 24) * factor + (((mean.0 & 0xff_ffff) * factor) >> 24)
    }

    /// Draws a gap rounded down to whole bytes. Sizes are whole bytes too, so this gap samples the
    /// same blocks as a [`Sampler`] would.
    #[inline(always)]
    pub fn whole_gap(&mut self, mean: Mean) -> u64 {
        self.gap(mean) >> FRACTION_BITS
    }
}

/// `-ln(u)` to 24 binary places, for `u` in (0, 1) made from the top 40 of `bits`.
///
/// No branch depends on the data, since the verifier would explore both sides of each one.
#[inline(always)]
fn negative_log(bits: u64) -> u64 {
    const LN_2: u64 = 2_977_044_472; // 32 places
    let mut value = bits >> 23 | 1;
    // Shift the leading one up to bit 40.
    let mut shifted = 0;
    let mut step = 32;
    while step > 0 {
        let shift = opaque((value >> (41 - step)).wrapping_sub(1)) >> 63;
        let shift = opaque(shift) * step;
        value <<= shift;
        shifted += shift;
        step /= 2;
    }
    // Squaring a number in [1, 2) doubles its logarithm, which brings out one binary digit.
    let mut mantissa = value >> 10;
    let mut fraction = 0;
    for _ in 0..26 {
        mantissa = (mantissa * mantissa) >> 30;
        let digit = mantissa >> 31;
        mantissa >>= digit;
        fraction = fraction << 1 | digit;
    }
    ((((shifted + 1) << 26) - fraction) * LN_2) >> 34
}

/// Keeps the compiler from turning arithmetic back into a comparison and a branch.
#[inline(always)]
fn opaque(value: u64) -> u64 {
    core::hint::black_box(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_point_logarithm_is_accurate() {
        let mut random = Random::new(1);
        let edges = [0, 1 << 24, 1 << 63, u64::MAX];
        let spread = (0..100_000).map(|round| random.draw() >> (round % 40));
        for bits in edges.into_iter().chain(spread) {
            let exact = -((bits >> 23 | 1) as f64 / 2f64.powi(41)).ln();
            let fixed = negative_log(bits) as f64 / 2f64.powi(24);
            assert!((exact - fixed).abs() < 2e-7, "{bits:#x}: {fixed} for {exact}");
        }
    }

    #[test]
    fn mean_of_zero_samples_every_block() {
        let mut sampler = Sampler::new(1, Mean::EVERY_BLOCK);
        for size in [0, 1, 4096, u64::MAX] {
            assert_eq!(sampler.sample(size, || Mean::EVERY_BLOCK), Some(Mean::EVERY_BLOCK));
        }
    }

    #[test]
    fn sample_counts_meet_their_expectation_at_every_rate_and_pattern() {
        let patterns: [fn(u64) -> u64; 4] = [
            |round| 1 + round % 3,
            |_| 200_000,
            |round| 1 << (Random::new(round).draw() % 18),
            |round| if round % 64 == 0 { 65_536 } else { 16 },
        ];
        for rate in [0.00001, 0.0001, 0.001, 0.01, 0.1, 0.5, 0.9] {
            for (index, pattern) in patterns.iter().enumerate() {
                let mean = Mean::from_bytes(1.0 / rate);
                let mut sampler = Sampler::new(index as u64, mean);
                let (mut seen, mut expected, mut variance) = (0.0, 0.0, 0.0);
                for size in (0..200_000).map(pattern) {
                    let chance = -(-(size as f64) * rate).exp_m1();
                    expected += chance;
                    variance += chance * (1.0 - chance);
                    seen += f64::from(sampler.sample(size, || mean).is_some());
                }
                assert!(
                    (seen - expected).abs() <= 5.7 * variance.sqrt() + 1e-6,
                    "rate {rate}, pattern {index}: {seen} samples for {expected}"
                );
            }
        }
    }

    #[test]
    fn first_block_of_a_thread_is_not_favoured() {
        let mean = Mean::from_bytes(10_000.0);
        let sampled = (0..100_000)
            .filter(|&seed| Sampler::new(seed, mean).sample(100, || mean).is_some())
            .count();
        assert!((815..=1175).contains(&sampled), "{sampled} of an expected 995");
    }

    #[test]
    fn sample_carries_the_mean_that_its_gap_was_drawn_with() {
        let (old, new) = (Mean::from_bytes(8.0), Mean::from_bytes(f64::MAX));
        let mut sampler = Sampler::new(3, old);
        assert_eq!(sampler.sample(1 << 20, || new), Some(old));
        assert_eq!(sampler.sample(u64::MAX, || old), Some(new));
    }
}
