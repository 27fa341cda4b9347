//! Downsamples time series to points that are spread evenly over a process's life.

use std::collections::BTreeMap;

use crate::{
    ids::Nanos,
    model::{Model, Owner, Process},
    recording::Step,
};

const MAX_READINGS: u64 = 128;
/// Each stack keeps an equal share of [`MAX_STEPS`] points, within these bounds.
const MIN_POINTS: usize = 4;
const MAX_POINTS: usize = 128;
const MAX_STEPS: usize = 100_000;

/// The length of a span. It is a power of two, so that the spans of a later summary contain these
/// spans whole.
fn span(model: &Model, process: &Process, points: u64) -> Nanos {
    let life = model.life(process);
    (life / points).checked_next_power_of_two().unwrap_or(Nanos::MAX)
}

pub fn span_of_readings(model: &Model, process: &Process) -> Nanos {
    span(model, process, MAX_READINGS)
}

/// The first reading, and the last of each span.
pub fn downsample<T: Clone>(
    span: Nanos,
    readings: &[T],
    time: fn(&T) -> Nanos,
) -> impl Iterator<Item = T> {
    let (first, rest) = readings.split_at(readings.len().min(1));
    let spans = rest.chunk_by(move |one, other| time(one) / span == time(other) / span);
    first.iter().chain(spans.filter_map(<[T]>::last)).cloned()
}

/// Sums the steps of each span and owner at the time of the span's last step.
pub fn coarsen(
    model: &Model,
    process: &Process,
    steps: &[Step],
    live_sites: usize,
    rename: impl Fn(Owner) -> Owner,
) -> Vec<Step> {
    let span =
        span(model, process, (MAX_STEPS / live_sites.max(1)).clamp(MIN_POINTS, MAX_POINTS) as u64);
    let spans = steps.chunk_by(|one, other| one.time / span == other.time / span);
    let coarse = spans.flat_map(|steps| {
        let (time, mut sums) = (steps[steps.len() - 1].time, BTreeMap::<_, i64>::new());
        for step in steps {
            let sum = sums.entry(rename(step.owner)).or_default();
            *sum = sum.saturating_add(step.bytes);
        }
        sums.into_iter().filter(|&(_, bytes)| bytes != 0).map(move |(owner, bytes)| Step {
            time,
            owner,
            bytes,
        })
    });
    coarse.collect()
}
