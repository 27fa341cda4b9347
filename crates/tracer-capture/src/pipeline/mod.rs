//! Turns events into records: takes them through the ledger in their order, and cuts time into
//! ticks.

mod accounts;
mod job;
mod listing;
mod output;
mod overhead;
mod tasks;
mod unwind_stage;

use std::{
    collections::VecDeque,
    sync::{
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, Sender},
    },
};

use tracer_format::{
    ids::{Nanos, ProcessId, SECOND, ThreadId},
    recording::{
        self, Calls, Caveat, End, Fate, Limit, Origin, Overhead, Pool, Record, tick_length,
    },
};

pub(crate) use self::unwind_stage::UnwindStage;
use self::{
    accounts::Accounts,
    listing::Coverage,
    output::Output,
    overhead::OverheadMeter,
    tasks::Tasks,
    unwind_stage::{Batch, Step},
};
pub use self::{
    job::{IdsInUse, Job, NewStacks},
    listing::{ListRequest, Listing},
};
use crate::{
    Settings,
    backend::PerfSources,
    control::Order,
    event::{
        BlockEvents, BlockedThread, Counts, Event, Fact, Kind, PerfSample, ResidentPages,
        ThreadCounts, TrapCosts,
    },
    unwind::Unwound,
};

/// Finding the ages of blocks takes a pass over all of them, so queries reuse the result this long.
const AGES_INTERVAL: Nanos = 5 * SECOND;

/// The time that the events have reached, and what is due next.
struct Timeline {
    now: Nanos,
    next_tick: Nanos,
    next_ages: Nanos,
    /// Each waits for the events from before it was finished.
    readings: VecDeque<ResidentPages>,
}

pub(crate) struct Pipeline {
    accounts: Accounts,
    tasks: Tasks,
    coverage: Coverage,
    overhead: OverheadMeter,
    time: Timeline,
    output: Output,
    orders: Sender<Order>,
}

impl Pipeline {
    pub fn new(
        settings: &Settings,
        perf: PerfSources,
        costs: TrapCosts,
        jobs: Sender<Job>,
        orders: Sender<Order>,
    ) -> Self {
        let output = Output::new(jobs);
        let pools = settings.pools.iter().map(|pool| Pool { name: pool.take.name.to_string() });
        let sources = perf.sources.iter().cloned().map(Record::from);
        output.send(Job::Records(sources.chain(pools.map(Record::from)).collect()));
        Self {
            accounts: Accounts::new(settings, perf),
            tasks: Tasks::default(),
            coverage: Coverage::default(),
            overhead: OverheadMeter::new(costs, settings.max_overhead),
            time: Timeline {
                now: 0,
                next_tick: tick_length(0),
                next_ages: 0,
                readings: VecDeque::new(),
            },
            output,
            orders,
        }
    }

    pub fn run(mut self, batches: Receiver<Batch>) {
        for Batch { new_stacks, steps, until, backlog } in batches {
            new_stacks.into_iter().for_each(|stacks| self.output.send(Job::NewStacks(stacks)));
            let count = steps.iter().map(Step::weight).sum();
            for step in steps {
                match step {
                    Step::Event(event, unwound) => self.event(event, unwound),
                    Step::BlockedThread { process, time, thread, unwound } => {
                        self.blocked_thread(process, time, *thread, unwound)
                    }
                    Step::Blocks(process, blocks) => self.blocks(process, blocks),
                    Step::Fact(fact) => self.fact(fact),
                    Step::Roll => self.roll(),
                }
            }
            self.advance(until.unwrap_or(0));
            backlog.fetch_sub(count, Relaxed);
            let requests = self.accounts.ledger.take_requests();
            requests.into_iter().for_each(|request| self.order(Order::Steer(request)));
        }
    }

    fn order(&self, order: Order) {
        // Nobody takes orders once the trace has ended.
        let _ = self.orders.send(order);
    }

    fn fact(&mut self, fact: Fact) {
        if let Fact::ProcessRecord(_, record) | Fact::Record(record) = &fact {
            self.coverage.note(record);
        }
        match fact {
            Fact::Attached { process, time, pid, name } => {
                self.process_start(process, time, pid, name, Origin::Attached)
            }
            Fact::Counts(threads) => self.all_counts(threads),
            Fact::ProcessRecord(process, record) => self.output.push_for(process, record),
            Fact::Record(record) => self.output.push(record),
            Fact::ResidentPages(reading) => self.time.readings.push_back(reading),
            Fact::Query => {
                let now = self.time.now;
                if now >= self.time.next_ages {
                    self.time.next_ages = now + AGES_INTERVAL;
                    self.accounts.ledger.record_ages(now);
                }
                self.tick(now);
                self.output.send(Job::Answer(now));
            }
            Fact::End(time) => self.end(time),
        }
    }

    fn blocks(&mut self, process: ProcessId, blocks: BlockEvents) {
        blocks.imperfect_roots.into_iter().for_each(|root| self.accounts.count_stack_quality(root));
        let mut rest = &blocks.events[..];
        while let Some((first, later)) = rest.split_first() {
            self.advance(first.time);
            let reading = self.time.readings.front().map_or(Nanos::MAX, |it| it.finished);
            let due = reading.min(self.time.next_tick);
            let last = later.iter().position(|event| event.time >= due).unwrap_or(later.len());
            self.accounts.ledger.apply_exact(process, &rest[..=last]);
            self.time.now = self.time.now.max(rest[last].time);
            rest = &later[last..];
        }
    }

    fn event(&mut self, Event { time, process, kind }: Event, Unwound { stack, root }: Unwound) {
        self.advance(time);
        if matches!(kind, Kind::Alloc(_) | Kind::PerfSample(_) | Kind::Pool(_)) {
            self.accounts.count_stack_quality(root);
        }
        let Accounts { ledger, profile, .. } = &mut self.accounts;
        match kind {
            Kind::Alloc(sample) => ledger.alloc(process, time, sample, stack),
            Kind::Heap(event) => ledger.apply(process, time, event),
            Kind::Pool(event) => ledger.apply_pool_event(process, time, event, stack),
            Kind::PerfSample(hit) => profile.hit(process, time, *hit, stack),
            Kind::Resume(thread) => profile.resume(thread, time),
            Kind::Region(thread, event) => {
                self.accounts.region(process, time, event, thread, stack)
            }
            Kind::WriteOff { all } => ledger.write_off((!all).then_some(process), time),
            Kind::HeapEnd => {
                ledger.freeze(process);
                self.output.push_for(process, recording::HeapEnd { process, time });
            }
            Kind::HeapResume if !self.tasks.ended.contains(process) => {
                ledger.resume(process, time);
                self.overhead.watch(process, time);
                let limit = Limit::ProbedInTurns;
                self.output.push_for(process, Caveat { process, time, limit });
            }
            Kind::ThreadCost { thread, counts, run_delay }
                if self.tasks.threads.contains_key(&thread) =>
            {
                self.overhead.charge(process, thread, counts);
                self.overhead.note_delay(process, thread, run_delay);
                self.guard(process, time);
            }
            Kind::Settled => {
                ledger.close(process, time);
                if let Some(end) = self.tasks.unrecorded_ends.remove(&process) {
                    self.output.push_for(process, end);
                }
            }
            Kind::ListBlocks(request) => self.list_blocks(process, *request),
            Kind::Fork { parent, pid, name, .. } => {
                self.process_start(process, time, pid, name, Origin::Forked(parent));
            }
            Kind::Exec { replaced, pid, name, held } => {
                if let Some(old) = replaced {
                    // A process that is held gets a new group of events, which counts from zero.
                    profile.process_end(old, (!held).then_some(process));
                    self.process_end(old, time, Fate::Replaced);
                }
                self.process_start(process, time, pid, name, Origin::Executed);
            }
            Kind::ProcessEnd { fate, out_of_memory } => {
                profile.process_end(process, None);
                if out_of_memory {
                    self.output.push_for(process, recording::OutOfMemory { process });
                }
                self.process_end(process, time, fate);
            }
            Kind::ThreadStart { thread, pid, tid, name } => {
                self.thread_start(recording::Thread { id: thread, process, time, tid, name }, pid)
            }
            Kind::ThreadName(id, name) if self.tasks.threads.contains_key(&id) => {
                self.output.push(recording::ThreadName { id, name });
            }
            Kind::ThreadExit { thread, .. } => {
                ledger.thread_exit(process, thread, time);
                self.output.push(recording::ThreadExit { id: thread, time });
            }
            Kind::ThreadEnd { thread, counts, run_time }
                if self.tasks.threads.remove(&thread).is_some() =>
            {
                profile.thread_end(process, thread, time, run_time);
                self.count(process, thread, counts, true);
                // A thread may end before it has taken enough traps to report them.
                if counts.emulated_traps > 0 || counts.stepped_traps > 0 {
                    self.guard(process, time);
                }
            }
            Kind::HeapResume
            | Kind::ThreadCost { .. }
            | Kind::ThreadName(..)
            | Kind::ThreadEnd { .. }
            | Kind::Map { .. } => {}
        }
    }
}

/// Processes and threads.
impl Pipeline {
    fn process_start(
        &mut self,
        id: ProcessId,
        time: Nanos,
        pid: u32,
        name: String,
        origin: Origin,
    ) {
        if self.tasks.processes.insert(id) {
            self.accounts.open(id, time);
            self.overhead.open(id, time);
            self.coverage.open(id, origin);
            self.output.push(recording::Process { id, time, pid, name, origin });
        }
    }

    fn process_end(&mut self, id: ProcessId, time: Nanos, fate: Fate) {
        let is_unheard_of = fate == Fate::Unknown && !self.tasks.processes.contains(&id);
        if is_unheard_of || self.tasks.ended.contains(id) {
            return;
        }
        self.accounts.freeze(id, time);
        self.tasks.unrecorded_ends.insert(id, recording::ProcessEnd { id, time, fate });
        if let Some(oldest) = self.tasks.ended.insert(id) {
            self.overhead.forget(oldest);
            self.coverage.forget(oldest);
            self.output.forget(oldest);
            self.accounts.profile.forget(oldest, &self.tasks.forget(oldest));
        }
    }

    fn thread_start(&mut self, thread: recording::Thread, pid: u32) {
        let recording::Thread { id, process, time, .. } = thread;
        if self.tasks.threads.insert(id, process).is_some() {
            return;
        }
        // The event of the process's own start may have been lost.
        self.process_start(process, time, pid, thread.name.clone(), Origin::Attached);
        self.output.push(thread);
        self.accounts.profile.thread_start(process, id, time);
        if let Some(counts) = self.tasks.early_counts.remove(&id) {
            self.count(process, id, counts, false);
        }
    }

    /// Begins the wait of a thread that was blocked at attach, unless it has woken and sent events.
    fn blocked_thread(
        &mut self,
        process: ProcessId,
        time: Nanos,
        blocked: BlockedThread,
        unwound: Unwound,
    ) {
        let BlockedThread { thread, pid, tid, name, source, .. } = blocked;
        if !self.tasks.threads.contains_key(&thread) {
            let wait = Kind::PerfSample(Box::new(PerfSample::plain(thread, source, 0)));
            for kind in [Kind::ThreadStart { thread, pid, tid, name }, wait] {
                self.event(Event { time, process, kind }, unwound);
            }
        }
    }

    fn all_counts(&mut self, threads: Vec<ThreadCounts>) {
        self.tasks.early_counts.clear();
        for ThreadCounts { process, thread, counts } in threads {
            if self.tasks.threads.contains_key(&thread) {
                self.count(process, thread, counts, false);
            } else {
                self.tasks.early_counts.insert(thread, counts);
            }
        }
    }

    fn guard(&mut self, process: ProcessId, time: Nanos) {
        if let Some(share) = self.overhead.review(process, time) {
            self.order(Order::PauseHeap { process, share });
        }
    }

    fn count(&mut self, process: ProcessId, thread: ThreadId, counts: Counts, has_ended: bool) {
        if let Some(cost) = self.overhead.count(process, thread, counts, has_ended) {
            let Counts { calls, bytes, allocators, .. } = counts;
            self.output.push(Calls { thread, calls, bytes, allocators });
            self.output.push(Overhead { process, cost });
        }
    }
}

/// Time.
impl Pipeline {
    fn advance(&mut self, time: Nanos) {
        while let Some(reading) = self.time.readings.pop_front_if(|it| it.finished <= time) {
            let ResidentPages { process, began, finished, scan } = reading;
            let now = self.time.now.max(finished);
            self.time.now = now;
            // The heap's figures are taken at the same moment, so that the two can be compared.
            self.accounts.ledger.tick_process(process, now);
            self.accounts
                .spaces
                .iter_mut()
                .for_each(|it| it.apply_scan(process, began, now, &scan));
        }
        if time >= self.time.next_tick {
            let end = self.time.next_tick.max(self.time.now);
            self.accounts.ledger.adjust_sampling(end);
            self.tick(end);
            self.time.next_tick = time + tick_length(time);
        }
        self.time.now = self.time.now.max(time);
    }

    fn tick(&mut self, end: Nanos) {
        self.accounts.tick(end, &mut self.output.records);
        self.output.publish(&self.tasks.processes);
    }

    fn roll(&mut self) {
        let now = self.time.now;
        self.time.next_ages = 0;
        self.accounts.ledger.record_ages(now);
        self.tick(now);
        let mut in_use = IdsInUse::new(self.tasks.threads.keys().copied());
        self.accounts.roll(&mut in_use);
        self.output.send(Job::Roll(now, in_use));
    }

    fn end(&mut self, time: Nanos) {
        let time = time.max(self.time.now);
        self.advance(time);
        self.accounts.ledger.close_all(time);
        for (id, end) in std::mem::take(&mut self.tasks.unrecorded_ends) {
            self.output.push_for(id, end);
        }
        self.tick(time);
        self.output.send(Job::Records(vec![End { time }.into()]));
    }
}

/// Runs the stages one after the other on this thread, with the events that `feed` makes up.
#[cfg(feature = "fuzzing")]
pub fn run_unthreaded(
    settings: &Settings,
    perf: PerfSources,
    library: std::sync::Arc<tracer_linux::binary::Library>,
    jobs: Sender<Job>,
    feed: impl FnOnce(&mut dyn crate::Sink),
) {
    use std::sync::mpsc::channel;

    let (batches, queue) = channel();
    feed(&mut UnwindStage::new(settings.depth, library, batches));
    let costs = TrapCosts { emulated: 500, stepped: 5000, returned: 900 };
    Pipeline::new(settings, perf, costs, jobs, channel().0).run(queue);
}
