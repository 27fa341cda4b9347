//! Processes, threads and stacks over time, built from records alone.
//!
//! A live report and a report from a recording both come from here, so they are the same. Every
//! name is made inert on the way in, and every reference is checked, since a recording is input.

mod cut;
mod filter;
mod interner;
mod layer_totals;
mod process;
mod read;
mod stacks;
mod summary;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

pub use self::{
    cut::Cut,
    filter::{Filter, stem},
    interner::Interner,
    layer_totals::{LayerTotals, Owner},
    process::Process,
    stacks::{Place, Stacks},
    summary::Summary,
};
use crate::{
    amount::Amount,
    escape,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{self, Fate, Layer, Losses, Origin, Record, Sampling, Start, Tick},
};

/// A report has a figure of each for every thread. No trace has nearly as many.
const MAX_POOLS: usize = 64;
const MAX_SOURCES: usize = 1024;

#[derive(Clone)]
pub struct Thread {
    pub id: ThreadId,
    pub process: ProcessId,
    pub tid: u32,
    /// When it was created, or first seen.
    pub started: Nanos,
    /// The last one that it had.
    pub name: String,
    /// When it exited, if it did so while its process lived on.
    pub exit: Option<Nanos>,
    /// Its allocations, sampled or not.
    pub counted: Amount,
    /// How many threads it stands for. A rolling recording merges those that have exited.
    pub count: u64,
}

impl Thread {
    pub fn exited(&self) -> bool {
        self.exit.is_some()
    }

    pub fn label(&self) -> String {
        match self.count {
            ..=1 => format!("{} ({})", self.name, self.tid),
            count => format!("{} ({count} threads)", self.name),
        }
    }
}

#[derive(Clone)]
pub struct Model {
    pub start: Start,
    /// The latest time in any record.
    pub now: Nanos,
    /// Where the window was cut to begin, if not at zero.
    pub since: Nanos,
    /// The window was cut to end before the recording does.
    pub goes_on: bool,
    /// The tracer ended the window.
    pub complete: bool,
    /// The tracer is still at work on this model.
    ongoing: bool,
    /// Which processes were searched for, if any were.
    pub scope: Option<String>,
    missed: u64,
    /// The end of the summary that a rolling recording begins with.
    pub rolled: Option<recording::Rolled>,
    pub losses: Losses,
    /// When an event was last lost that could hide a leak.
    pub last_loss: Option<Nanos>,
    pub lost_samples: u64,
    pub sources: Vec<recording::Source>,
    /// The names of the pools.
    pub pools: Vec<String>,
    pub stacks: Stacks,
    processes: BTreeMap<ProcessId, Process>,
    threads: BTreeMap<ThreadId, Thread>,
}

impl Model {
    pub fn new(start: Start) -> Self {
        Self {
            stacks: Stacks::new(start.depth as usize),
            start,
            now: 0,
            since: 0,
            pools: Vec::new(),
            goes_on: false,
            complete: false,
            ongoing: false,
            scope: None,
            missed: 0,
            rolled: None,
            last_loss: None,
            losses: Losses::default(),
            lost_samples: 0,
            sources: Vec::new(),
            processes: BTreeMap::new(),
            threads: BTreeMap::new(),
        }
    }

    pub fn ongoing(start: Start) -> Self {
        Self { ongoing: true, ..Self::new(start) }
    }

    /// The recording ends before its window did.
    pub fn is_cut(&self) -> bool {
        !self.complete && !self.ongoing
    }

    /// The listed ones, in the order of their starts.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(|process| self.is_listed(process))
    }

    /// Left out are forks that did nothing but call `exec`, and what a search had no time to look at.
    pub fn is_listed(&self, process: &Process) -> bool {
        let process = process.whole();
        let launcher =
            matches!(process.origin, Origin::Forked(_)) && process.fate == Some(Fate::Replaced);
        let idle = process.heap.cells.is_empty() && process.profile.is_empty();
        let earlier = self.since > 0 && process.ended.is_some_and(|end| end <= self.since);
        !(self.is_unseen(process) || (launcher && idle) || earlier)
    }

    fn is_unseen(&self, process: &Process) -> bool {
        self.scope.is_some()
            && process.memory.is_empty()
            && process.whole().heap.cells.is_empty()
            && !process.out_of_memory
    }

    /// How many of the processes searched for ended too soon to be traced.
    pub fn missed(&self) -> u64 {
        let ended = |process: &&Process| process.fate.is_some_and(|fate| fate != Fate::Replaced);
        let unseen = self.processes.values().filter(ended).filter(|it| self.is_unseen(it));
        self.missed.saturating_add(unseen.count() as u64)
    }

    /// About how many bytes it takes, with what the stages before it keep for its stacks.
    pub fn footprint(&self) -> usize {
        let processes: usize = self.processes.values().map(Process::footprint).sum();
        processes + self.threads.len() * 2 * size_of::<Thread>() + self.stacks.footprint()
    }

    /// Whether the record is a late word of a thread or process that a summary has left out.
    pub fn has_forgotten(&self, record: &Record) -> bool {
        let process = match record {
            Record::ThreadName(recording::ThreadName { id, .. })
            | Record::ThreadExit(recording::ThreadExit { id, .. })
            | Record::Calls(recording::Calls { thread: id, .. }) => {
                return !self.threads.contains_key(id);
            }
            Record::Thread(it) => it.process,
            Record::Samples(it) => it.process,
            Record::Fields(it) => it.process,
            Record::Memory(it) => it.process,
            Record::Probed(it) => it.process,
            Record::Engine(it) => it.process,
            Record::Halted(it) => it.process,
            Record::Caveat(it) => it.process,
            Record::HeapEnd(it) => it.process,
            Record::Overhead(it) => it.process,
            Record::Container(it) => it.process,
            Record::PoolProbed(it) => it.process,
            Record::Reading(it) => it.process,
            _ => return false,
        };
        !self.processes.contains_key(&process)
    }

    /// Whether the recording is cut before the process's end.
    pub fn cuts_short(&self, process: &Process) -> bool {
        self.is_cut() && process.fate.is_none()
    }

    pub fn process(&self, id: ProcessId) -> Option<&Process> {
        self.processes.get(&id)
    }

    /// `id` must come from this model's processes, cells or transfers.
    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.threads[&id]
    }

    pub fn threads<'a>(&'a self, process: &'a Process) -> impl Iterator<Item = &'a Thread> {
        process.threads.iter().map(|&id| self.thread(id))
    }

    /// A process's allocations, sampled or not: an estimate unless it [counts](Process::counts_calls)
    /// them. While the trace goes on, the counters are read less often than blocks are reported.
    pub fn counted(&self, process: &Process) -> Amount {
        let counted: Amount = self.threads(process).map(|thread| thread.counted).sum();
        let reported = || process.heap.cells.values().map(|cell| cell.allocated).sum();
        if !process.counts_calls() {
            return reported();
        }
        let lags = !self.complete && !process.is_sampled();
        lags.then(reported).filter(|it: &Amount| it.blocks > counted.blocks).unwrap_or(counted)
    }

    pub fn has_allocated(&self, process: &Process) -> bool {
        !process.heap.cells.is_empty() || self.threads(process).any(|it| !it.counted.is_empty())
    }

    /// How many threads these stand for.
    pub fn count_threads(&self, threads: impl IntoIterator<Item = ThreadId>) -> u64 {
        threads.into_iter().fold(0, |sum, id| sum.saturating_add(self.thread(id).count))
    }

    /// Whether a thread exited while its blocks' frees could still be seen.
    pub fn is_outlived(&self, process: &Process, thread: ThreadId) -> bool {
        self.thread(thread).exit.is_some_and(|exit| process.heap_cut.is_none_or(|cut| exit <= cut))
    }

    /// When the figures of a process end.
    pub fn end_of(&self, process: &Process) -> Nanos {
        process.ended.unwrap_or(self.now)
    }

    /// For how long a process was traced.
    pub fn life(&self, process: &Process) -> Nanos {
        self.end_of(process).saturating_sub(process.started)
    }

    /// The share of one core that the probes cost a process while they were on.
    pub fn overhead_share(&self, process: &Process) -> f64 {
        process.overhead as f64 / self.heap_window(process).max(1) as f64
    }

    /// For how long the heap of a process was traced.
    pub fn heap_window(&self, process: &Process) -> Nanos {
        process.heap_cut.unwrap_or(self.end_of(process)).saturating_sub(process.started)
    }

    pub fn apply(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Start(_) => anyhow::bail!("it starts twice"),
            Record::End(end) => {
                self.advance(end.time);
                self.complete = true;
            }
            Record::Process(record) => {
                let mean = if let Sampling::Every(mean) = self.start.sampling { mean } else { 0.0 };
                self.advance(record.time);
                self.processes.entry(record.id).or_insert_with(|| Process::new(record, mean));
            }
            Record::ProcessEnd(end) => {
                let process = self.process_at(end.id, end.time)?;
                (process.ended, process.fate) = (Some(end.time), Some(end.fate));
            }
            Record::Thread(thread) => self.add_thread(thread)?,
            Record::ThreadName(record) => {
                let thread = self.thread_mut(record.id)?;
                thread.name = escape::text(record.name);
                let (process, tid, name) = (thread.process, thread.tid, thread.name.clone());
                let process = self.process_at(process, 0)?;
                if process.pid == tid {
                    process.name = name;
                }
            }
            Record::ThreadExit(exit) => self.thread_mut(exit.id)?.exit = Some(exit.time),
            Record::HeapEnd(end) => {
                self.process_at(end.process, end.time)?.heap_cut = Some(end.time)
            }
            Record::Calls(calls) => {
                let thread = self.thread_mut(calls.thread)?;
                if calls.calls > thread.counted.blocks {
                    thread.counted = Amount::exact(calls.calls, calls.bytes);
                }
                let process = thread.process;
                self.process_at(process, 0)?.used |= calls.allocators;
            }
            Record::Module(module) => self.stacks.add_module(module),
            Record::Placement(it) => drop(self.stacks.placements.insert(it.build_id.clone(), it)),
            Record::Frame(frame) => self.stacks.add_frame(frame)?,
            Record::Stacks(stacks) => self.stacks.add_nodes(stacks)?,
            Record::Tick(tick) => self.tick(Layer::Heap, tick)?,
            Record::LayerTick(it) => self.tick(it.layer, it.tick)?,
            Record::Pool(pool) => {
                ensure!(self.pools.len() < MAX_POOLS, "it has more than {MAX_POOLS} pools");
                self.pools.push(escape::text(pool.name));
            }
            Record::PoolProbed(it) => {
                ensure!((it.pool as usize) < self.pools.len(), "a record names an unknown pool");
                self.process_at(it.process, 0)?.pools.insert(it.pool);
            }
            Record::Census(it) => self.process_at(it.process, it.time)?.censuses.push(it),
            Record::Reading(it) => self.process_at(it.process, it.time)?.readings.push(it),
            Record::Ages(ages) => {
                ensure!(
                    ages.stacks.iter().all(|it| self.stacks.contains(it.stack)),
                    "an age names an unknown stack"
                );
                let process = ages.process;
                self.process_at(process, 0)?.ages = Some(ages);
            }
            Record::Source(mut source) => {
                ensure!(self.sources.len() < MAX_SOURCES, "it has more than {MAX_SOURCES} events");
                source.name = escape::text(source.name);
                self.sources.push(source);
            }
            Record::Samples(samples) => {
                self.check(
                    samples.process,
                    samples.weights.iter().map(|it| (it.thread, it.stack)),
                )?;
                self.process_at(samples.process, samples.time)?.add_samples(samples);
            }
            Record::Fields(fields) => self.process_at(fields.process, 0)?.add_fields(fields),
            Record::SampleLosses(lost) => {
                self.lost_samples = self.lost_samples.saturating_add(lost.samples)
            }
            Record::Memory(memory) => {
                self.process_at(memory.process, memory.time)?.memory.push(memory)
            }
            Record::Mean(mean) => {
                ensure!(mean.bytes.is_finite(), "a sampling mean is no number");
                let process = self.process_at(mean.process, 0)?;
                process.mean = process.mean.max(mean.bytes);
            }
            Record::Probed(probed) => {
                self.process_at(probed.process, 0)?.probed.insert(probed.allocator);
            }
            Record::Engine(it) => {
                let (process, reason) = (it.process, escape::text(&it.reason));
                self.process_at(process, 0)?.engine = Some(recording::Engine { reason, ..it });
            }
            Record::Halted(it) => {
                let process = self.process_at(it.process, 0)?;
                process.halted = process.halted.max(it.time);
            }
            Record::Caveat(caveat) => {
                self.process_at(caveat.process, caveat.time)?.add_caveat(caveat)
            }
            Record::Overhead(overhead) => {
                self.process_at(overhead.process, 0)?.overhead = overhead.cost
            }
            Record::Losses(losses) => {
                if losses.events() > losses.late_frees {
                    self.last_loss = Some(self.now);
                }
                self.losses = self.losses.combine(losses, u64::saturating_add)
            }
            Record::Scope(scope) => self.scope = Some(escape::text(scope.wanted)),
            Record::Missed(missed) => self.missed = self.missed.saturating_add(missed.processes),
            Record::Container(container) => {
                self.process_at(container.process, 0)?.place_in(container)
            }
            Record::OutOfMemory(killed) => self.process_at(killed.process, 0)?.out_of_memory = true,
            Record::Merged(merged) => self.thread_mut(merged.thread)?.count = merged.threads,
            Record::Carried(carried) => {
                let cells = carried.cells.iter().map(|it| (it.thread, it.stack));
                let pairs = carried.pairs.iter().flat_map(|it| [it.0, it.1]);
                let steps = carried.steps.iter().map(|it| it.owner);
                self.check(
                    carried.process,
                    cells.chain(pairs.map(|it| (it, StackId::LOST))).chain(steps),
                )?;
                self.process_at(carried.process, 0)?.book_mut(carried.layer).carry(carried);
            }
            Record::Rolled(rolled) => {
                self.advance(rolled.time);
                self.last_loss = rolled.last_loss;
                self.rolled = Some(rolled);
            }
        }
        Ok(())
    }

    fn tick(&mut self, layer: Layer, tick: Tick) -> Result<()> {
        let changes = tick.changes.iter().map(|it| (it.thread, it.stack));
        let transfers =
            tick.transfers.iter().flat_map(|it| [(it.thread, it.stack), (it.to, it.stack)]);
        self.check(tick.process, changes.chain(transfers))?;
        self.process_at(tick.process, tick.time)?.book_mut(layer).apply(tick);
        Ok(())
    }

    pub fn advance(&mut self, time: Nanos) {
        self.now = self.now.max(time);
    }

    fn process_at(&mut self, id: ProcessId, time: Nanos) -> Result<&mut Process> {
        self.advance(time);
        self.processes.get_mut(&id).context("a record names an unknown process")
    }

    fn thread_mut(&mut self, id: ThreadId) -> Result<&mut Thread> {
        self.threads.get_mut(&id).context("a record names an unknown thread")
    }

    fn add_thread(&mut self, record: recording::Thread) -> Result<()> {
        let recording::Thread { id, process, time, tid, name } = record;
        ensure!(!self.threads.contains_key(&id), "a thread starts twice");
        self.process_at(process, time)?.threads.push(id);
        let name = escape::text(name);
        let thread = Thread {
            id,
            process,
            tid,
            started: time,
            name,
            exit: None,
            counted: Amount::default(),
            count: 1,
        };
        self.threads.insert(id, thread);
        Ok(())
    }

    fn check(
        &self,
        process: ProcessId,
        named: impl Iterator<Item = (ThreadId, StackId)>,
    ) -> Result<()> {
        for (thread, stack) in named {
            let thread = self.threads.get(&thread).filter(|thread| thread.process == process);
            ensure!(thread.is_some(), "a tick names an unknown thread");
            ensure!(self.stacks.contains(stack), "a tick names an unknown stack");
        }
        Ok(())
    }
}
