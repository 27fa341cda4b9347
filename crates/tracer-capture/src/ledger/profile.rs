//! Sums the samples of perf events by tick, and times each thread's waits.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{FieldValue, Fields, Measure, Record, Samples, Source, Weight},
};

use crate::event::{Detail, Hit};

/// The most values that are kept of one field. Further ones are counted together.
const MAX_VALUES: usize = 64;

type Key = (ProcessId, u32, ThreadId, StackId);

#[derive(Default)]
pub struct Profile {
    sources: Vec<Source>,
    sums: FxHashMap<Key, u64>,
    /// The threads that are off the CPU, and up to when that is counted.
    waiting: FxHashMap<ThreadId, (Key, Nanos)>,
    /// Each thread's last reading of the group.
    readings: FxHashMap<ThreadId, Vec<u64>>,
    /// That of each process's thread that ended last, which counts on in the program after an `exec`.
    last_readings: FxHashMap<ProcessId, Vec<u64>>,
    carried: FxHashMap<ProcessId, Vec<u64>>,
    /// The source that samples all CPU time, and how much of it each thread's samples stand for.
    whole_cpu: Option<u32>,
    sampled: FxHashMap<ThreadId, Nanos>,
    /// By how much the samples of a process's ended threads overstate their time.
    surplus: FxHashMap<ProcessId, Nanos>,
    /// The hits in this tick of each value that has been kept, by source and field.
    fields: BTreeMap<(ProcessId, u32, String), BTreeMap<Option<String>, u64>>,
}

impl Profile {
    pub fn new(sources: Vec<Source>, whole_cpu: Option<u32>) -> Self {
        Self { sources, whole_cpu, ..Self::default() }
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
                let before = self.readings.insert(thread, readings.clone());
                let before = before.or_else(|| self.carried.remove(&process)).unwrap_or_default();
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
                    let kept = values.len() < MAX_VALUES || values.contains_key(&value);
                    *values.entry(value.filter(|_| kept)).or_default() += 1;
                }
            }
            Detail::Nothing | Detail::Branches { .. } => {}
        }
        if self.whole_cpu == Some(source) {
            let sampled = self.sampled.entry(thread).or_default();
            *sampled = sampled.saturating_add(value);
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

    /// A thread's last part of a period has no sample, and a short thread has none at all. The kernel
    /// can pass an unfinished period from one thread to another, so the process keeps the balance.
    pub fn thread_end(
        &mut self,
        process: ProcessId,
        thread: ThreadId,
        time: Nanos,
        run_time: Nanos,
    ) {
        self.resume(thread, time);
        self.last_readings
            .extend(self.readings.remove(&thread).map(|readings| (process, readings)));
        if let Some(source) = self.whole_cpu {
            let surplus = self.surplus.entry(process).or_default();
            let covered = surplus.saturating_add(self.sampled.remove(&thread).unwrap_or(0));
            *surplus = covered.saturating_sub(run_time);
            self.add(
                (process, source, thread, StackId::UNSAMPLED),
                run_time.saturating_sub(covered),
            );
        }
    }

    /// `heir` is the program that replaced it, if that goes on with the same group.
    pub fn process_end(&mut self, process: ProcessId, heir: Option<ProcessId>) {
        self.carried.extend(heir.zip(self.last_readings.remove(&process)));
        self.carried.remove(&process);
        self.surplus.remove(&process);
    }

    /// Drops what is left of a process that ended long ago, and of its `threads`.
    pub fn forget(&mut self, process: ProcessId, threads: &[ThreadId]) {
        self.process_end(process, None);
        self.fields.retain(|key, _| key.0 != process);
        for thread in threads {
            self.waiting.remove(thread);
            self.readings.remove(thread);
            self.sampled.remove(thread);
        }
    }

    /// Lets `visit` change the stack of each wait. The tick must have been closed.
    pub fn each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        for ((_, _, thread, stack), _) in self.waiting.values_mut() {
            let mut owner = (*thread, *stack);
            visit(&mut owner);
            *stack = owner.1;
        }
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
