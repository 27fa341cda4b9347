//! Chooses the sampling mean under `--sample auto`.
//!
//! A process is traced exactly until it has used up a burst of samples faster than they are
//! refilled. From then on the mean is the one at which its recent allocations would have given the
//! refill rate.

use tracer_format::ids::{Nanos, SECOND};

use super::chance;
use crate::event::Sample;

const BURST: f64 = 10_000.0;
const PER_SECOND: f64 = 10_000.0;
/// Under the gate, samples are most of what tracing costs: some 10 µs each, with cold caches.
const GATED_BURST: f64 = 1000.0;
const GATED_PER_SECOND: f64 = 400.0;
/// What one of those takes from the burst.
const GATED_PRICE: f64 = BURST / GATED_BURST;
/// The price of the fewest samples that a rise of the mean is based on.
const EVIDENCE: f64 = 500.0;
/// How many samples a gate may take before it has word from us.
pub const FIRST_CREDIT: i64 = GATED_BURST as i64;
/// Its credit is renewed after this many.
const RENEWAL: u32 = 50;
/// It is renewed at each review for so long after a sample, which repays the largest debt.
const REPAYMENT: Nanos = 5 * SECOND;
/// Below this mean nearly every block is sampled anyway.
const SMALLEST_MEAN: f64 = 2.0;

/// A change to a gate's credit. It is no new amount, since by the time that it arrives the gate may
/// have taken any number of samples that have yet to be counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Renewal {
    earned: i64,
    most: i64,
}

impl Renewal {
    pub fn applied_to(self, credit: i64) -> i64 {
        credit.saturating_add(self.earned).min(self.most)
    }
}

pub struct Budget {
    mean: f64,
    /// The mean that the live samples were last thinned to, and how many were left.
    thinned: (f64, usize),
    /// The last sample came through a gate.
    gated: bool,
    /// When the gate's credit was renewed, and to how much at most.
    renewed: (Nanos, i64),
    /// The gate's samples since then, and the largest mean of any.
    owed: u32,
    largest: f64,
    tokens: f64,
    refilled: Nanos,
    since: Nanos,
    samples: u32,
    /// The estimated blocks and bytes allocated since `since`, by the size's power of two.
    classes: [(f64, f64); 64],
}

impl Budget {
    pub fn new(time: Nanos) -> Self {
        Self {
            mean: 0.0,
            thinned: (0.0, 0),
            gated: false,
            renewed: (time, FIRST_CREDIT),
            owed: 0,
            largest: 0.0,
            tokens: BURST,
            refilled: time,
            since: time,
            samples: 0,
            classes: [(0.0, 0.0); 64],
        }
    }

    /// Counts a sample, and returns the new mean if it has to change.
    pub fn spend(&mut self, time: Nanos, sample: Sample, weight: f64) -> Option<f64> {
        let size = sample.size;
        self.gated = sample.gated;
        let price = if self.gated { GATED_PRICE } else { 1.0 };
        let refill = seconds(self.refilled, time) * self.per_second() * price;
        self.tokens = ((self.tokens + refill).min(BURST) - price).max(-1.0);
        self.refilled = self.refilled.max(time);
        let class = &mut self.classes[size.max(1).ilog2() as usize];
        *class = (class.0 + weight, class.1 + weight * size as f64);
        self.samples += 1;
        self.owed += u32::from(sample.gated);
        if self.tokens >= 0.0 || f64::from(self.samples) * price < EVIDENCE {
            return None;
        }
        let fitting = self.fit(time);
        self.adopt(fitting.max(self.mean))
    }

    /// Lets the mean follow the program, falling by no more than half at a time. It has `live` samples.
    pub fn review(&mut self, time: Nanos, live: usize) -> Option<f64> {
        if live < self.thinned.1 / 4 {
            self.thinned = (0.0, 0);
        }
        let fitting = self.fit(time);
        self.adopt(fitting.clamp(self.mean / 2.0, self.mean).max(self.thinned.0))
    }

    /// What the gate's credit gains, if that is due. It is sooner due at a `review`.
    pub fn renew_credit(&mut self, time: Nanos, review: bool) -> Option<Renewal> {
        let recent = self.gated && time.saturating_sub(self.refilled) < REPAYMENT;
        (self.owed >= RENEWAL || review && recent).then(|| {
            let most = (self.tokens / GATED_PRICE) as i64 + 3 * i64::from(RENEWAL);
            let (then, granted) = std::mem::replace(&mut self.renewed, (time, most));
            let left = granted - i64::from(std::mem::take(&mut self.owed));
            // Samples that were lost are never counted, so time repays them.
            let repaid = (seconds(then, time) * GATED_PER_SECOND) as i64;
            Renewal { earned: most - left + repaid, most }
        })
    }

    /// Whether a gate has drawn this sample with a mean of its own that is the largest so far.
    pub fn is_surprised_by(&mut self, sample: Sample) -> bool {
        let known = self.largest.max(self.mean);
        self.largest = known.max(sample.mean);
        sample.gated && sample.mean > known
    }

    /// A gate keeps the addresses that were thinned out, so it must not go on adding them as fast.
    pub fn note_thinning(&mut self, mean: f64, left: usize) {
        if self.gated {
            self.thinned = (mean, left);
        }
    }

    fn per_second(&self) -> f64 {
        if self.gated { GATED_PER_SECOND } else { PER_SECOND }
    }

    fn adopt(&mut self, mean: f64) -> Option<f64> {
        let mean = if mean < SMALLEST_MEAN { 0.0 } else { mean };
        (std::mem::replace(&mut self.mean, mean) != mean).then_some(mean)
    }

    /// The smallest mean that would have kept to the rate since the last call.
    fn fit(&mut self, time: Nanos) -> f64 {
        let allowed = (seconds(self.since, time) * self.per_second()).max(1.0);
        let classes = std::mem::replace(&mut self.classes, [(0.0, 0.0); 64]);
        (self.since, self.samples) = (self.since.max(time), 0);
        let used = classes.iter().filter(|class| class.0 > 0.0);
        let samples = |mean| -> f64 {
            used.clone().map(|(blocks, bytes)| blocks * chance(bytes / blocks, mean)).sum()
        };
        let mut mean = 0.0;
        while samples(mean) > allowed {
            mean = (mean * 1.1).max(SMALLEST_MEAN);
        }
        mean
    }
}

fn seconds(from: Nanos, to: Nanos) -> f64 {
    to.saturating_sub(from) as f64 / SECOND as f64
}
