//! Sums the samples of perf events by tick, and times each thread's waits.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{FieldValue, Fields, Measure, Record, Samples, Source, Weight},
};

use super::deltas::Owner;
use crate::event::{Detail, PerfSample};

/// The maximum number of distinct values kept for one field. Further values are counted together.
const MAX_VALUES: usize = 64;

/// The order of the fields is the order in which samples are recorded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key {
    process: ProcessId,
    source: u32,
    thread: ThreadId,
    stack: StackId,
}

struct Wait {
    key: Key,
    /// The wait has been counted up to this time.
    since: Nanos,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FieldKey {
    process: ProcessId,
    source: u32,
    name: String,
}

#[derive(Default)]
pub struct Profile {
    sources: Vec<Source>,
    sums: FxHashMap<Key, u64>,
    /// The threads that are off the CPU.
    waiting: FxHashMap<ThreadId, Wait>,
    /// The threads that have not been seen to run. Such a wait counts only if a resume ends it,
    /// since a thread that reports its own start is running already.
    starting: FxHashMap<ThreadId, Wait>,
    /// Each thread's latest counts of the perf event group.
    readings: FxHashMap<ThreadId, Vec<u64>>,
    /// The final counts of each process's most recently ended thread. After an `exec`, the group
    /// continues from those counts.
    last_readings: FxHashMap<ProcessId, Vec<u64>>,
    /// Those final counts, keyed by the process that the `exec` started.
    carried: FxHashMap<ProcessId, Vec<u64>>,
    /// The source that samples all CPU time, if there is one.
    whole_cpu: Option<u32>,
    /// The CPU time that each thread's samples from `whole_cpu` account for.
    sampled: FxHashMap<ThreadId, Nanos>,
    /// For each process, the amount by which the samples of its ended threads exceed their CPU
    /// time.
    surplus: FxHashMap<ProcessId, Nanos>,
    /// The hits in this tick for each kept value of each tracepoint field. `None` counts all other
    /// values.
    fields: BTreeMap<FieldKey, BTreeMap<Option<String>, u64>>,
}

impl Profile {
    pub fn new(sources: Vec<Source>, whole_cpu: Option<u32>) -> Self {
        Self { sources, whole_cpu, ..Self::default() }
    }

    /// A new thread waits for a CPU before it first runs, and has no stack then.
    pub fn thread_start(&mut self, process: ProcessId, thread: ThreadId, time: Nanos) {
        if let Some(source) = self.sources.iter().position(|it| it.measure == Measure::OffCpu) {
            let key = Key { process, source: source as u32, thread, stack: StackId::UNSAMPLED };
            self.starting.insert(thread, Wait { key, since: time });
        }
    }

    pub fn hit(&mut self, process: ProcessId, time: Nanos, hit: PerfSample, stack: StackId) {
        let PerfSample { thread, source, value, detail, .. } = hit;
        let key = Key { process, source, thread, stack };
        self.starting.remove(&thread);
        if self.sources.get(source as usize).is_some_and(|source| source.measure == Measure::OffCpu)
        {
            // This replaces any earlier wait, whose length is unknown because its resume event was
            // lost.
            self.waiting.insert(thread, Wait { key, since: time });
            return;
        }
        match detail {
            Detail::Group(readings) => {
                let before = self.readings.insert(thread, readings.clone());
                let before = before.or_else(|| self.carried.remove(&process)).unwrap_or_default();
                for (member, reading) in readings.into_iter().enumerate() {
                    let increase = reading.saturating_sub(before.get(member).copied().unwrap_or(0));
                    self.add(Key { source: source + member as u32, ..key }, increase);
                }
                return;
            }
            Detail::Fields(fields) => {
                for (name, value) in fields {
                    let values = self.fields.entry(FieldKey { process, source, name }).or_default();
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
        let wait = self.waiting.remove(&thread).or_else(|| self.starting.remove(&thread));
        if let Some(Wait { key, since }) = wait {
            self.add(key, time.saturating_sub(since));
        }
    }

    /// Adds the thread's unsampled CPU time. A thread's last partial period has no sample, and a
    /// short-lived thread has no samples at all. The kernel can pass an unfinished period from one
    /// thread to another, so any surplus is carried by the process.
    pub fn thread_end(
        &mut self,
        process: ProcessId,
        thread: ThreadId,
        time: Nanos,
        run_time: Nanos,
    ) {
        self.starting.remove(&thread);
        self.resume(thread, time);
        self.last_readings
            .extend(self.readings.remove(&thread).map(|readings| (process, readings)));
        if let Some(source) = self.whole_cpu {
            let surplus = self.surplus.entry(process).or_default();
            let covered = surplus.saturating_add(self.sampled.remove(&thread).unwrap_or(0));
            *surplus = covered.saturating_sub(run_time);
            self.add(
                Key { process, source, thread, stack: StackId::UNSAMPLED },
                run_time.saturating_sub(covered),
            );
        }
    }

    /// `successor` is the process that replaced this process by `exec`, if the successor keeps the
    /// same perf event group.
    pub fn process_end(&mut self, process: ProcessId, successor: Option<ProcessId>) {
        self.carried.extend(successor.zip(self.last_readings.remove(&process)));
        self.carried.remove(&process);
        self.surplus.remove(&process);
    }

    /// Drops the remaining state of a process that ended long ago, and of its `threads`.
    pub fn forget(&mut self, process: ProcessId, threads: &[ThreadId]) {
        self.process_end(process, None);
        self.fields.retain(|key, _| key.process != process);
        for thread in threads {
            self.waiting.remove(thread);
            self.starting.remove(thread);
            self.readings.remove(thread);
            self.sampled.remove(thread);
        }
    }

    /// Lets `visit` change the stack id of each wait. The current tick must have been closed.
    pub fn for_each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        for Wait { key, .. } in self.waiting.values_mut() {
            let mut owner = Owner { thread: key.thread, stack: key.stack };
            owner.update(visit);
            key.stack = owner.stack;
        }
    }

    /// Closes the tick. Waits still in progress are counted up to `time`, so that no wait is
    /// missing when the trace ends.
    pub fn tick(&mut self, time: Nanos) -> Vec<Record> {
        for (thread, Wait { key, since }) in std::mem::take(&mut self.waiting) {
            self.add(key, time.saturating_sub(since));
            self.waiting.insert(thread, Wait { key, since: time.max(since) });
        }
        let mut sums: Vec<_> = self.sums.drain().collect();
        sums.sort_unstable();
        let samples = sums
            .chunk_by(|(left, _), (right, _)| {
                (left.process, left.source) == (right.process, right.source)
            })
            .map(|run| {
                let (Key { process, source, .. }, _) = run[0];
                let weights = run.iter().map(|&(Key { thread, stack, .. }, value)| Weight {
                    thread,
                    stack,
                    value,
                });
                Samples { process, time, source, weights: weights.collect() }.into()
            });
        let fields = self.fields.iter_mut().filter_map(
            |(&FieldKey { process, source, ref name }, values)| {
                let hit = values.iter_mut().filter(|(_, hits)| **hits > 0);
                let values: Vec<_> = hit
                    .map(|(value, hits)| FieldValue {
                        value: value.clone(),
                        hits: std::mem::take(hits),
                    })
                    .collect();
                (!values.is_empty())
                    .then(|| Fields { process, source, field: name.clone(), values }.into())
            },
        );
        samples.chain(fields).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROCESS: ProcessId = ProcessId(1);
    const THREAD: ThreadId = ThreadId(2);

    /// The waits of a thread that starts at time 10 and ends at 100.
    fn waits(happens: impl FnOnce(&mut Profile)) -> Vec<(StackId, u64)> {
        let source = Source {
            name: "off-cpu".into(),
            measure: Measure::OffCpu,
            kernel_frames_denied: false,
        };
        let mut profile = Profile::new(vec![source], None);
        profile.thread_start(PROCESS, THREAD, 10);
        happens(&mut profile);
        profile.thread_end(PROCESS, THREAD, 100, 0);
        profile.sums.iter().map(|(key, &value)| (key.stack, value)).collect()
    }

    #[test]
    fn wait_for_the_first_turn_on_a_cpu_counts() {
        assert_eq!(waits(|profile| profile.resume(THREAD, 40)), [(StackId::UNSAMPLED, 30)]);
    }

    #[test]
    fn thread_that_is_running_at_its_start_has_no_such_wait() {
        assert_eq!(waits(|_| {}), []);
        let sleeps = |profile: &mut Profile| {
            profile.hit(PROCESS, 30, PerfSample::plain(THREAD, 0, 0), StackId::LOST);
            profile.resume(THREAD, 35);
        };
        assert_eq!(waits(sleeps), [(StackId::LOST, 5)]);
    }
}
