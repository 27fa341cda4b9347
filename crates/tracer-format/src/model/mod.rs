//! Processes, threads and stacks over time, built from records alone.
//!
//! Live reports and reports from a recording both read this model, so they agree. A recording is
//! untrusted input: every name is escaped and every reference is checked as a record is applied.

mod apply;
mod filter;
mod inspection;
mod interner;
mod layer_totals;
mod process;
mod read;
mod stacks;
mod summary;
mod thread;
mod time_range;

use std::collections::BTreeMap;

pub use self::{
    filter::{Filter, thread_group_name},
    inspection::{BlockGroup, Holder, Inspection},
    interner::Interner,
    layer_totals::{LayerTotals, Owner},
    process::Process,
    stacks::{Place, Stacks},
    summary::{OTHER_STACKS, Summary},
    thread::Thread,
    time_range::TimeRange,
};
use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, ThreadId},
    recording::{self, Fate, Losses, Origin, Record, Start},
};

#[derive(Clone)]
pub struct Model {
    pub start: Start,
    /// The latest time in any record.
    pub now: Nanos,
    /// The start of the time range that was read (`--since`), or zero.
    pub since: Nanos,
    /// The time range that was read (`--until`) ends before the recording does.
    pub ends_at_until: bool,
    /// The trace was ended properly.
    pub complete: bool,
    /// The model belongs to a trace that is still running.
    ongoing: bool,
    /// Describes the processes that the tracer looked for, if it looked for any.
    pub scope: Option<String>,
    missed: u64,
    /// Present if the recording is a snapshot and not a trace.
    pub snapshot: Option<recording::Snapshot>,
    /// The heap of some process was inspected.
    pub has_inspections: bool,
    /// The end of the summary that a rolling recording begins with.
    pub summary_end: Option<recording::SummaryEnd>,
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
            ends_at_until: false,
            complete: false,
            ongoing: false,
            scope: None,
            missed: 0,
            snapshot: None,
            has_inspections: false,
            summary_end: None,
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

    /// Whether the recording is truncated.
    pub fn is_truncated(&self) -> bool {
        !self.complete && !self.ongoing
    }

    /// The [listed](Self::is_listed) processes, in the order in which they started.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(|process| self.is_listed(process))
    }

    /// Whether reports show a process. They omit forks that only called `exec`, matching processes
    /// that ended before they could be traced, and processes that ended before `--since`.
    pub fn is_listed(&self, process: &Process) -> bool {
        let process = process.unfiltered();
        let launcher =
            matches!(process.origin, Origin::Forked(_)) && process.fate == Some(Fate::Replaced);
        let idle = process.heap.sites.is_empty() && process.profile.is_empty();
        let earlier = self.since > 0 && process.ended.is_some_and(|end| end <= self.since);
        !(self.is_unseen(process) || (launcher && idle) || earlier)
    }

    fn is_unseen(&self, process: &Process) -> bool {
        self.scope.is_some()
            && process.memory.is_empty()
            && process.unfiltered().heap.sites.is_empty()
            && !process.out_of_memory
    }

    /// How many of the processes searched for ended too soon to be traced.
    pub fn missed(&self) -> u64 {
        let ended = |process: &&Process| process.fate.is_some_and(|fate| fate != Fate::Replaced);
        let unseen = self.processes.values().filter(ended).filter(|it| self.is_unseen(it));
        self.missed.saturating_add(unseen.count() as u64)
    }

    /// The approximate size of the model in bytes, including what the unwinder and the interner
    /// keep for its stacks.
    pub fn footprint(&self) -> usize {
        let processes: usize = self.processes.values().map(Process::footprint).sum();
        processes + self.threads.len() * 2 * size_of::<Thread>() + self.stacks.footprint()
    }

    /// Whether the record refers to a thread or process that a summary has dropped.
    pub fn refers_to_omitted(&self, record: &Record) -> bool {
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
            Record::Runtime(it) => it.process,
            Record::Halted(it) => it.process,
            Record::Caveat(it) => it.process,
            Record::HeapEnd(it) => it.process,
            Record::Overhead(it) => it.process,
            Record::Container(it) => it.process,
            Record::PoolProbed(it) => it.process,
            Record::Reading(it) => it.process,
            Record::Gauge(it) => it.process,
            Record::Inspection(it) => it.process,
            Record::NotInspected(it) => it.process,
            _ => return false,
        };
        !self.processes.contains_key(&process)
    }

    /// Whether the recording is truncated before the end of the process.
    pub fn is_truncated_during(&self, process: &Process) -> bool {
        self.is_truncated() && process.fate.is_none()
    }

    pub fn process(&self, id: ProcessId) -> Option<&Process> {
        self.processes.get(&id)
    }

    /// Panics unless `id` comes from this model's processes, sites, transfers or inspections.
    pub fn thread(&self, id: ThreadId) -> &Thread {
        if id == ThreadId::UNKNOWN { Thread::unknown() } else { &self.threads[&id] }
    }

    pub fn threads<'a>(&'a self, process: &'a Process) -> impl Iterator<Item = &'a Thread> {
        process.threads.iter().map(|&id| self.thread(id))
    }

    /// All of a process's allocations, sampled or not. This is an estimate unless the process
    /// [counts its calls](Process::counts_calls). During a trace the counters lag behind the
    /// reported blocks, so the larger figure is used.
    pub fn counted(&self, process: &Process) -> Amount {
        let counted: Amount = self.threads(process).map(|thread| thread.counted).sum();
        let reported = || process.heap.sites.values().map(|site| site.allocated).sum();
        if !process.counts_calls() {
            return reported();
        }
        let lags = !self.complete && !process.is_sampled();
        lags.then(reported).filter(|it: &Amount| it.blocks > counted.blocks).unwrap_or(counted)
    }

    pub fn has_allocated(&self, process: &Process) -> bool {
        !process.heap.sites.is_empty() || self.threads(process).any(|it| !it.counted.is_empty())
    }

    /// How many threads these entries represent, merged threads included.
    pub fn count_threads(&self, threads: impl IntoIterator<Item = ThreadId>) -> u64 {
        threads.into_iter().fold(0, |sum, id| sum.saturating_add(self.thread(id).count))
    }

    /// Whether a thread exited while the heap was still traced, so that frees of its blocks could
    /// be seen.
    pub fn is_outlived(&self, process: &Process, thread: ThreadId) -> bool {
        self.thread(thread)
            .exit
            .is_some_and(|exit| process.heap_ended.is_none_or(|cut| exit <= cut))
    }

    /// When a process ended, or the latest time if it is still running.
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
        process.heap_ended.unwrap_or(self.end_of(process)).saturating_sub(process.started)
    }
}
