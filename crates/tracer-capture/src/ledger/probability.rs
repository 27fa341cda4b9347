//! The probabilities behind sampling and thinning.

use tracer_common::sampler::Random;

/// The probability that a block is sampled.
pub fn sampling_probability(size: f64, mean: f64) -> f64 {
    if mean > 0.0 { -(-size.max(1.0) / mean).exp_m1() } else { 1.0 }
}

/// A random number that is uniform in [0, 1).
pub fn uniform(random: &mut Random) -> f64 {
    (random.draw() >> 11) as f64 / (1u64 << 53) as f64
}
