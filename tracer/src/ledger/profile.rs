//! Sums the samples of perf events by tick, and times each thread's waits.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    event::{Detail, Hit},
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{FieldValue, Fields, Measure, Record, Samples, Source, Weight},
};

/// The most values that are kept of one field. Further ones are counted together.
const MOST_VALUES: usize = 64;

type Key = (ProcessId, u32, ThreadId, StackId);

pub struct Profile {
    sources: Vec<Source>,
    sums: FxHashMap<Key, u64>,
    /// The threads that are off the CPU, and up to when that is counted.
    waiting: FxHashMap<ThreadId, (Key, Nanos)>,
    /// Each thread's last reading of the group.
    readings: FxHashMap<ThreadId, Vec<u64>>,
    /// The hits in this tick of each value that has been kept, by source and field.
    fields: BTreeMap<(ProcessId, u32, String), BTreeMap<Option<String>, u64>>,
}

impl Profile {
    pub fn new(sources: Vec<Source>) -> Self {
        let (sums, waiting, readings, fields) = Default::default();
        Self { sources, sums, waiting, readings, fields }
    }

    pub fn hit(&mut self, process: ProcessId, time: Nanos, hit: Hit, stack: StackId) {
        let Hit { thread, source, value, detail, .. } = hit;
        let key = (process, source, thread, stack);
        if self.sources.get(source as usize).is_some_and(|it| it.measure == Measure::OffCpu) {
            // If its last resumption was lost, so is the length of that wait.
            self.waiting.insert(thread, (key, time));
            return;
        }
        match detail {
            Detail::Group(readings) => {
                let before = self.readings.insert(thread, readings.clone()).unwrap_or_default();
                for (member, reading) in readings.into_iter().enumerate() {
                    let risen = reading.saturating_sub(before.get(member).copied().unwrap_or(0));
                    self.add((process, source + member as u32, thread, stack), risen);
                }
                return;
            }
            Detail::Fields(fields) => {
                for (name, value) in fields {
                    let values = self.fields.entry((process, source, name)).or_default();
                    let value = Some(value);
                    let kept = values.len() < MOST_VALUES || values.contains_key(&value);
                    *values.entry(value.filter(|_| kept)).or_default() += 1;
                }
            }
            Detail::Nothing | Detail::Branches(_) => {}
        }
        self.add(key, value);
    }

    fn add(&mut self, key: Key, value: u64) {
        if value > 0 {
            let sum = self.sums.entry(key).or_default();
            *sum = sum.saturating_add(value);
        }
    }

    pub fn resume(&mut self, thread: ThreadId, time: Nanos) {
        if let Some((key, since)) = self.waiting.remove(&thread) {
            self.add(key, time.saturating_sub(since));
        }
    }

    pub fn thread_end(&mut self, thread: ThreadId, time: Nanos) {
        self.resume(thread, time);
        self.readings.remove(&thread);
    }

    /// Closes the tick. A wait that goes on is counted up to now, so that none is left out at the end.
    pub fn tick(&mut self, time: Nanos) -> Vec<Record> {
        for (thread, (key, since)) in std::mem::take(&mut self.waiting) {
            self.add(key, time.saturating_sub(since));
            self.waiting.insert(thread, (key, time.max(since)));
        }
        let mut sums: Vec<_> = self.sums.drain().collect();
        sums.sort_unstable();
        let samples =
            sums.chunk_by(|one, other| (one.0.0, one.0.1) == (other.0.0, other.0.1)).map(|run| {
                let (process, source, ..) = run[0].0;
                let weights = run.iter().map(|&((_, _, thread, stack), value)| Weight {
                    thread,
                    stack,
                    value,
                });
                Samples { process, time, source, weights: weights.collect() }.into()
            });
        let fields =
            self.fields.iter_mut().filter_map(|(&(process, source, ref field), values)| {
                let hit = values.iter_mut().filter(|value| *value.1 > 0);
                let values: Vec<_> = hit
                    .map(|(value, hits)| FieldValue {
                        value: value.clone(),
                        hits: std::mem::take(hits),
                    })
                    .collect();
                (!values.is_empty())
                    .then(|| Fields { process, source, field: field.clone(), values }.into())
            });
        samples.chain(fields).collect()
    }
}
