//! Generates the recording of a process whose threads start, allocate, free each other's blocks and exit
//! at random.

use std::collections::BTreeMap;

use fastrand::Rng;
use tracer_format::{
    amount::Amount,
    ids::{FrameId, ModuleId, Nanos, ProcessId, SECOND, StackId, ThreadId},
    recording::*,
};

const PROCESS: ProcessId = ProcessId(1);
const THREAD_NAMES: [&str; 3] = ["worker", "reader", "timer"];
const FUNCTIONS: u32 = 12;
const BLOCK_SIZE: u64 = 1000;

pub struct Shape {
    pub seconds: u64,
    pub threads: u32,
    pub stacks: u32,
    pub changes_per_tick: u32,
    pub sampling: Sampling,
}

struct Generator<'a> {
    shape: &'a Shape,
    random: &'a mut Rng,
    /// Each thread's start and exit.
    lives: Vec<(Nanos, Nanos)>,
    /// The thread and the stack of each live block.
    live: Vec<(ThreadId, StackId)>,
    /// Each record's time, and the record.
    records: Vec<(Nanos, Record)>,
}

impl Shape {
    pub fn twelve_hours() -> Self {
        Self {
            seconds: 12 * 3600,
            threads: 5000,
            stacks: 2000,
            changes_per_tick: 20,
            sampling: Sampling::All,
        }
    }

    pub fn generate(&self, random: &mut Rng) -> Vec<u8> {
        let end = self.seconds * SECOND;
        let mut it = Generator {
            shape: self,
            random,
            lives: Vec::new(),
            live: Vec::new(),
            records: Vec::new(),
        };
        it.start();
        it.threads(end);
        let mut time = 0;
        while time < end {
            let next = (time + tick_length(time) + it.random.u64(..SECOND / 100)).min(end);
            it.tick(time, next);
            time = next;
        }
        it.records.push((end, End { time: end }.into()));
        it.records.sort_by_key(|&(time, _)| time);
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes).unwrap();
        it.records.iter().for_each(|(_, record)| writer.write(record).unwrap());
        writer.flush().unwrap();
        bytes
    }
}

impl Generator<'_> {
    fn start(&mut self) {
        let (sampling, origin) = (self.shape.sampling, Origin::Executed);
        let mut records: Vec<Record> = vec![
            Start { tracer_version: String::new(), unix_seconds: 0, sampling, depth: 128 }.into(),
            Process { id: PROCESS, time: 0, pid: 100, name: "server".into(), origin }.into(),
            Module { path: "/server".into(), build_id: Vec::new() }.into(),
        ];
        if sampling != Sampling::Off {
            records.push(Probed { process: PROCESS, allocator: Allocator::Glibc }.into());
        }
        for line in 1..=2 * FUNCTIONS {
            let symbol = Symbol {
                name: format!("step_{}", line % FUNCTIONS),
                file: "server.c".into(),
                line,
            };
            records.push(
                Frame { module: Some(ModuleId(0)), offset: line.into(), symbols: vec![symbol] }
                    .into(),
            );
        }
        let nodes = (0..self.shape.stacks).map(|index| {
            let back = if index < 2 { StackId::ROOTS + index } else { self.random.u32(1..=index) };
            (back, FrameId(self.random.u32(..2 * FUNCTIONS)))
        });
        records.push(Stacks { nodes: nodes.collect() }.into());
        self.records.extend(records.into_iter().map(|it| (0, it)));
    }

    /// The first threads have each of the names, and one of them never exits.
    fn threads(&mut self, end: Nanos) {
        for index in 0..self.shape.threads {
            let start =
                if (index as usize) < THREAD_NAMES.len() { 0 } else { self.random.u64(..end) };
            let exit = if index == 0 {
                Nanos::MAX
            } else {
                start + (self.random.u64(..end) >> self.random.u32(..6))
            };
            let (id, name) = (
                ThreadId(index),
                format!("{}{index}", THREAD_NAMES[index as usize % THREAD_NAMES.len()]),
            );
            self.records.push((
                start,
                Thread { id, process: PROCESS, time: start, tid: 101 + index, name }.into(),
            ));
            self.records.extend((exit < end).then(|| (exit, ThreadExit { id, time: exit }.into())));
            self.lives.push((start, exit));
        }
    }

    fn tick(&mut self, previous: Nanos, time: Nanos) {
        let lives = self
            .lives
            .iter()
            .zip(0..)
            .filter(|&(&(start, exit), _)| start <= time && exit > previous);
        let running = Vec::from_iter(lives.map(|(_, index)| ThreadId(index)));
        let block = match self.shape.sampling {
            Sampling::Every(mean) => {
                Amount::sampled(BLOCK_SIZE, (mean / BLOCK_SIZE as f64).round(), 0.0)
            }
            _ => Amount::exact(1, BLOCK_SIZE),
        };
        let (mut sums, mut transfers) = (BTreeMap::<_, [Amount; 2]>::new(), Vec::new());
        let is_idle = self.shape.sampling == Sampling::Off || self.random.u32(..4) == 0;
        for _ in 0..if is_idle { 0 } else { self.shape.changes_per_tick } {
            let to = running[self.random.usize(..running.len())];
            if self.live.is_empty() || self.random.u32(..5) < 3 {
                let owner = (to, StackId(StackId::ROOTS + self.random.u32(..self.shape.stacks)));
                self.live.push(owner);
                sums.entry(owner).or_default()[0] += block;
            } else {
                let (thread, stack) = self.live.swap_remove(self.random.usize(..self.live.len()));
                sums.entry((thread, stack)).or_default()[1] += block;
                let handed_off = !running.contains(&thread);
                transfers.extend((to != thread).then_some(Transfer {
                    thread,
                    stack,
                    to,
                    handed_off,
                    amount: block,
                }));
            }
        }
        let none = Amount::default();
        let changes = sums.into_iter().map(|((thread, stack), [allocated, freed])| Change {
            thread,
            stack,
            allocated,
            freed,
            temporary: none,
            withdrawn: none,
        });
        let tick = Tick {
            process: PROCESS,
            time,
            samples: 1,
            changes: changes.collect(),
            transfers,
            peak: None,
        };
        self.records.extend((!is_idle).then(|| (time, tick.into())));
        let resident = (1 << 20) + self.live.len() as u64 * block.bytes;
        self.records.push((
            time,
            Memory { process: PROCESS, time, resident, anonymous: resident, data: resident }.into(),
        ));
    }
}
