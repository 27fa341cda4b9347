//! Chooses the sampling mean under `--sample auto`.
//!
//! The controller is a token bucket. Every allocation of a process is recorded until the process
//! empties the bucket. From then on, the mean is chosen so that the process's recent allocations
//! would have been sampled at the bucket's refill rate. A gate's call sites also get samples of their own.

use tracer_format::ids::{Nanos, SECOND};

use super::probability::sampling_probability;
use crate::event::Sample;

const BURST: f64 = 10_000.0;
const PER_SECOND: f64 = 10_000.0;
/// With the gate, samples are much of the cost of tracing: about a microsecond each, with cold caches.
const GATED_PER_SECOND: f64 = 1500.0;
/// The call sites' own samples, as a share of the others.
const SITE_SHARE: f64 = 1.0 / 3.0;
/// A gate's rate halves with each so many live samples, down to the minimum. Its filter would otherwise
/// fill up in a process that leaks for hours, and let every free through.
const LIVE_SAMPLES_PER_HALVING: f64 = 12_000.0;
const MIN_GATED_PER_SECOND: f64 = 20.0;
/// The mean is raised only on the evidence of at least this many samples.
const MIN_EVIDENCE: f64 = 500.0;
/// How many samples a gate may take before the tracer first updates its credit.
pub const INITIAL_CREDIT: i64 = BURST as i64;
/// A gate's credit is updated after this many samples.
const CREDIT_UPDATE_SAMPLES: u32 = 200;
/// For this long after a sample, the credit is also updated at each periodic adjustment. That is
/// long enough to repay the largest possible debt.
const REPAYMENT_PERIOD: Nanos = 5 * SECOND;
/// Below this mean nearly every block is sampled anyway.
const MIN_MEAN: f64 = 2.0;

/// A change to the number of samples that a gate may take. It is relative because, by the time it
/// is applied, the gate may have taken any number of samples that the tracer has not counted yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CreditUpdate {
    earned: i64,
    limit: i64,
}

impl CreditUpdate {
    pub fn applied_to(self, credit: i64) -> i64 {
        credit.saturating_add(self.earned).min(self.limit)
    }
}

/// The arguments of [`Sites::share_out`](tracer_common::shm::sites::Sites::share_out).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub samples: u32,
    pub seed: u64,
}

#[derive(Clone, Copy, Default)]
struct Thinning {
    mean: f64,
    remaining_samples: usize,
}

#[derive(Clone, Copy, Default)]
struct SizeClass {
    blocks: f64,
    bytes: f64,
}

pub struct SamplingController {
    mean: f64,
    /// The result of the latest thinning, which sets a lower bound on the mean.
    thinned: Thinning,
    /// The number of live samples at the latest adjustment.
    live: usize,
    /// Whether the latest sample came from a gate.
    gated: bool,
    /// When the gate's credit was last updated, and the limit that the update set.
    credit_updated: Nanos,
    credit_limit: i64,
    /// The number of samples from the gate since that update.
    uncredited_samples: u32,
    /// When the call sites were last given samples.
    shared_at: Nanos,
    /// The largest mean of any sample so far.
    largest_mean: f64,
    tokens: f64,
    refilled: Nanos,
    window_start: Nanos,
    samples: u32,
    /// The estimated allocations since `window_start`, indexed by the base-2 logarithm of their
    /// size.
    classes: [SizeClass; 64],
}

impl SamplingController {
    pub fn new(time: Nanos) -> Self {
        Self {
            mean: 0.0,
            thinned: Thinning::default(),
            live: 0,
            gated: false,
            credit_updated: time,
            credit_limit: INITIAL_CREDIT,
            uncredited_samples: 0,
            shared_at: time,
            largest_mean: 0.0,
            tokens: BURST,
            refilled: time,
            window_start: time,
            samples: 0,
            classes: [SizeClass::default(); 64],
        }
    }

    /// Counts a sample, and returns the new mean if it has to change.
    pub fn count_sample(&mut self, time: Nanos, sample: Sample, weight: f64) -> Option<f64> {
        let size = sample.size;
        self.gated = sample.gated;
        let refill = seconds(self.refilled, time) * self.per_second();
        // A sample of a call site's own counts only as far as this mean would have taken it too.
        let cost = (sampling_probability(size as f64, self.mean) * weight).min(1.0);
        self.tokens = ((self.tokens + refill).min(BURST) - cost).max(-1.0);
        self.refilled = self.refilled.max(time);
        let class = &mut self.classes[size.max(1).ilog2() as usize];
        class.blocks += weight;
        class.bytes += weight * size as f64;
        self.samples += 1;
        self.uncredited_samples += u32::from(sample.gated);
        if self.tokens >= 0.0 || f64::from(self.samples) < MIN_EVIDENCE {
            return None;
        }
        let target = self.target_mean(time);
        self.set_mean(target.max(self.mean))
    }

    /// Lowers the mean if the allocation rate has fallen, by at most half in one call. `live` is
    /// the number of live samples. Returns the new mean if it changed.
    pub fn adjust(&mut self, time: Nanos, live: usize) -> Option<f64> {
        self.live = live;
        if live < self.thinned.remaining_samples / 4 {
            self.thinned = Thinning::default();
        }
        let target = self.target_mean(time);
        self.set_mean(target.clamp(self.mean / 2.0, self.mean).max(self.thinned.mean))
    }

    /// The update to the gate's credit, if one is due. During a `periodic` adjustment, any recent
    /// sample makes an update due.
    pub fn update_credit(&mut self, time: Nanos, periodic: bool) -> Option<CreditUpdate> {
        let recent = self.gated && time.saturating_sub(self.refilled) < REPAYMENT_PERIOD;
        (self.uncredited_samples >= CREDIT_UPDATE_SAMPLES || periodic && recent).then(|| {
            let limit = self.tokens as i64 + 3 * i64::from(CREDIT_UPDATE_SAMPLES);
            let previous = std::mem::replace(&mut self.credit_updated, time);
            let granted = std::mem::replace(&mut self.credit_limit, limit);
            let left = granted - i64::from(std::mem::take(&mut self.uncredited_samples));
            // Lost samples are never counted, so their credit is repaid over time instead.
            let repaid = (seconds(previous, time) * GATED_PER_SECOND) as i64;
            CreditUpdate { earned: limit - left + repaid, limit }
        })
    }

    /// The samples that a gate's call sites have earned since the last call, unless the gate is idle.
    pub fn share(&mut self, time: Nanos) -> Option<Share> {
        let is_active = self.mean > 0.0 || time.saturating_sub(self.refilled) < REPAYMENT_PERIOD;
        let elapsed = seconds(std::mem::replace(&mut self.shared_at, time), time);
        let samples = (elapsed * self.per_second() * SITE_SHARE).ceil() as u32;
        (self.gated && is_active).then_some(Share { samples, seed: time })
    }

    /// Notes the sample's mean. Returns whether a gate has raised the mean by itself, above every
    /// mean seen so far.
    pub fn observe_mean(&mut self, sample: Sample) -> bool {
        let known = self.largest_mean.max(self.mean);
        self.largest_mean = known.max(sample.mean);
        sample.gated && sample.mean > known
    }

    /// Keeps the mean from falling below that of a thinning. A gate's set of sampled addresses
    /// retains the dropped addresses, so the gate must add new ones more slowly.
    pub fn note_thinning(&mut self, mean: f64, remaining_samples: usize) {
        if self.gated {
            self.thinned = Thinning { mean, remaining_samples };
        }
    }

    fn per_second(&self) -> f64 {
        let halvings = self.live as f64 / LIVE_SAMPLES_PER_HALVING;
        if self.gated {
            (GATED_PER_SECOND / halvings.exp2()).max(MIN_GATED_PER_SECOND)
        } else {
            PER_SECOND
        }
    }

    fn set_mean(&mut self, mean: f64) -> Option<f64> {
        let mean = if mean < MIN_MEAN { 0.0 } else { mean };
        (std::mem::replace(&mut self.mean, mean) != mean).then_some(mean)
    }

    /// The smallest mean that would have kept the sample rate within the limit since the previous
    /// call. Starts a new window.
    fn target_mean(&mut self, time: Nanos) -> f64 {
        let allowed = (seconds(self.window_start, time) * self.per_second()).max(1.0);
        let classes = std::mem::replace(&mut self.classes, [SizeClass::default(); 64]);
        (self.window_start, self.samples) = (self.window_start.max(time), 0);
        let used = classes.iter().filter(|class| class.blocks > 0.0);
        let samples = |mean| -> f64 {
            used.clone()
                .map(|SizeClass { blocks, bytes }| {
                    blocks * sampling_probability(bytes / blocks, mean)
                })
                .sum()
        };
        let mut mean = 0.0;
        while samples(mean) > allowed {
            mean = (mean * 1.1).max(MIN_MEAN);
        }
        mean
    }
}

fn seconds(from: Nanos, to: Nanos) -> f64 {
    to.saturating_sub(from) as f64 / SECOND as f64
}
