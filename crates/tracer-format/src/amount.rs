//! A number of blocks and bytes, exact or estimated, and its confidence interval.

use std::{
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use serde::{Deserialize, Serialize};

/// The standard deviations on each side of a 95% interval.
const Z: f64 = 1.959_964;

/// Blocks and bytes. Estimates are whole numbers too, so that in every format a total is the sum of
/// its parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Amount {
    pub blocks: u64,
    pub bytes: u64,
    /// The bytes of the sampled blocks themselves, which are certain.
    seen: u64,
    /// The estimated variance of `bytes`.
    variance: f64,
}

impl Amount {
    #[inline]
    pub fn exact(blocks: u64, bytes: u64) -> Self {
        Self { blocks, bytes, seen: bytes, variance: 0.0 }
    }

    /// The estimate that one sampled block contributes. `dither`, uniform in [0, 1), makes the
    /// rounding unbiased.
    #[inline]
    pub fn sampled(size: u64, weight: f64, dither: f64) -> Self {
        if weight <= 1.0 {
            return Self::exact(1, size);
        }
        let bytes = size as f64;
        Self {
            blocks: (weight + dither) as u64,
            bytes: size.saturating_add(((weight - 1.0) * bytes + dither) as u64),
            seen: size,
            variance: weight * (weight - 1.0) * bytes * bytes,
        }
    }

    /// The bytes that are certain and the variance of the rest, from which [`Self::interval`] follows.
    pub fn seen_and_variance(self) -> (u64, f64) {
        (self.seen, self.variance)
    }

    pub fn is_empty(self) -> bool {
        self.blocks == 0 && self.bytes == 0
    }

    pub(crate) fn at_most(self, limit: Self) -> Self {
        Self {
            blocks: self.blocks.min(limit.blocks),
            bytes: self.bytes.min(limit.bytes),
            seen: self.seen.min(limit.seen),
            variance: self.variance.min(limit.variance),
        }
    }

    /// The bytes that there surely are: at least the sampled blocks themselves, and the estimate less
    /// three standard errors.
    #[inline]
    pub fn at_least(self) -> u64 {
        if self.variance == 0.0 {
            return self.bytes;
        }
        self.bytes.saturating_sub((3.0 * self.variance.sqrt()) as u64).max(self.seen)
    }

    /// The part that has so many bytes, if it consists of the same sorts of blocks as the whole.
    pub fn part(self, bytes: u64) -> Self {
        let share = (bytes as f64 / self.bytes.max(1) as f64).min(1.0);
        let [blocks, seen] = [self.blocks, self.seen].map(|it| (it as f64 * share).round() as u64);
        let seen = if self.variance == 0.0 { bytes } else { seen.min(bytes) };
        Self { blocks: blocks.max(1), bytes, seen, variance: self.variance * share }
    }

    /// For an estimate that was chosen as the highest of `count`, and so is likely to be the one with the
    /// largest error. Its interval widens to what the most extreme of so many normal errors needs.
    pub fn as_highest_of(self, count: u64) -> Self {
        let factor = (2.0 * (count.max(1) as f64).ln() / (Z * Z)).max(1.0);
        Self { variance: self.variance * factor, ..self }
    }

    /// The 95% interval of `bytes`, where `mean` is the largest sampling mean that was in force.
    ///
    /// The sampled bytes are certain. The rest is a weighted sum of Poisson counts, and gets the
    /// gamma interval of Fay and Feuer. Its upper bound allows for one more sample of the largest
    /// weight, so it holds for few samples and for none.
    pub fn interval(self, mean: f64) -> (u64, u64) {
        let unseen = self.bytes.saturating_sub(self.seen) as f64;
        let low = gamma_quantile(unseen, self.variance, -Z);
        let high = gamma_quantile(unseen + mean, self.variance + mean * mean, Z);
        let bound = |unseen: f64| self.seen.saturating_add(unseen as u64);
        (bound(low).min(self.bytes), bound(high.ceil()).max(self.bytes))
    }
}

/// The prefix that marks a figure as an estimate.
pub fn about(estimated: bool) -> &'static str {
    if estimated { "~" } else { "" }
}

/// The Wilson-Hilferty approximation of a gamma quantile, at `z` standard normal deviations.
fn gamma_quantile(mean: f64, variance: f64, z: f64) -> f64 {
    if mean <= 0.0 {
        return 0.0;
    }
    // For smaller shape parameters the approximation stops being monotonic.
    let ninth = variance / (9.0 * mean * mean);
    let ninth = if z > 0.0 { ninth.min(0.9) } else { ninth };
    mean * (1.0 - ninth + z * ninth.sqrt()).max(0.0).powi(3)
}

impl Add for Amount {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            blocks: self.blocks.saturating_add(other.blocks),
            bytes: self.bytes.saturating_add(other.bytes),
            seen: self.seen.saturating_add(other.seen),
            variance: self.variance + other.variance,
        }
    }
}

impl Sub for Amount {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        let blocks = self.blocks.saturating_sub(other.blocks);
        Self {
            blocks,
            bytes: self.bytes.saturating_sub(other.bytes),
            seen: self.seen.saturating_sub(other.seen),
            variance: if blocks == 0 { 0.0 } else { (self.variance - other.variance).max(0.0) },
        }
    }
}

impl AddAssign for Amount {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// The encoding in a recording, which is shorter for zero and for exact amounts.
#[derive(Serialize, Deserialize)]
enum Stored {
    Nothing,
    Exact(u64, u64),
    Estimated(u64, u64, u64, f64),
}

impl From<Amount> for Stored {
    fn from(amount: Amount) -> Self {
        let Amount { blocks, bytes, seen, variance } = amount;
        if amount == Amount::default() {
            Self::Nothing
        } else if amount == Amount::exact(blocks, bytes) {
            Self::Exact(blocks, bytes)
        } else {
            Self::Estimated(blocks, bytes, seen, variance)
        }
    }
}

impl From<Stored> for Amount {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Nothing => Self::default(),
            Stored::Exact(blocks, bytes) => Self::exact(blocks, bytes),
            Stored::Estimated(blocks, bytes, seen, variance) => {
                Self { blocks, bytes, seen, variance }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_samples_still_give_an_upper_bound() {
        // The exact Poisson bound for a count of zero is 3.689.
        let (low, high) = Amount::default().interval(1000.0);
        assert_eq!(low, 0);
        assert!((3650..3720).contains(&high), "{high}");
    }

    #[test]
    fn ten_small_samples_give_the_poisson_interval() {
        // The exact bounds for a count of ten are 4.795 and 18.39.
        let amount: Amount = (0..10).map(|_| Amount::sampled(1, 1e6, 0.0)).sum();
        let (low, high) = amount.interval(1e6);
        assert!((4_770_000..4_820_000).contains(&low), "{low}");
        assert!((18_350_000..18_430_000).contains(&high), "{high}");
    }

    #[test]
    fn exact_amount_is_its_own_interval() {
        assert_eq!(Amount::exact(3, 300).interval(0.0), (300, 300));
    }

    #[test]
    fn rounding_is_unbiased() {
        let total: Amount = (0..1000).map(|at| Amount::sampled(1, 1.25, f64::from(at) / 1e3)).sum();
        assert_eq!((total.blocks, total.bytes), (1250, 1250));
    }
}
