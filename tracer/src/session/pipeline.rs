//! Takes events in their order through the ledger, and cuts time into ticks.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, Sender},
    },
};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_capture::{
    capture::Order,
    event::{Counts, Detail, Event, Fact, Hit, Kind, RegionEvent, Sleeper},
    ledger::{Ledger, Profile, Spaces},
    unwind::Unwound,
};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND, StackId, ThreadId},
    recording::{self, Calls, End, Fate, Losses, Origin, Overhead, Record, tick_length},
};
use tracer_linux::residency::Survey;

use super::{
    departed::Departed,
    id_map::Held,
    intake::{Batch, Step},
    meter::Meter,
    recorder::Job,
};

/// Ages take a pass over all blocks, so those who ask often get the same for this long.
const AGES_LAST: Nanos = 5 * SECOND;

/// A survey, and when it was begun and done.
type Surveyed = (ProcessId, Nanos, Nanos, Box<Survey>);

pub struct Pipeline {
    ledger: Ledger,
    profile: Profile,
    /// Absent where mappings are not followed.
    spaces: Option<Spaces>,
    /// They wait for the events from before their end.
    surveys: VecDeque<Surveyed>,
    next_ages: Nanos,
    meter: Meter,
    jobs: Sender<Job>,
    orders: Sender<Order>,
    /// Those that run, and the `departed`.
    processes: FxHashSet<ProcessId>,
    departed: Departed,
    /// Ends that are recorded after their last tick, so that a cut recording never has one without it.
    ending: BTreeMap<ProcessId, recording::ProcessEnd>,
    threads: FxHashMap<ThreadId, ProcessId>,
    records: Vec<Record>,
    /// They can overtake the event that announces their process.
    notes: Vec<(ProcessId, Record)>,
    /// Counters that have overtaken the event that announces their thread.
    early: FxHashMap<ThreadId, Counts>,
    losses: Losses,
    now: Nanos,
    next_tick: Nanos,
}

impl Pipeline {
    pub fn new(
        ledger: Ledger,
        profile: Profile,
        spaces: Option<Spaces>,
        meter: Meter,
        jobs: Sender<Job>,
        orders: Sender<Order>,
    ) -> Self {
        let (processes, departed, ending, threads, records, notes, early, losses) =
            Default::default();
        let (now, next_tick) = (0, tick_length(0));
        Self {
            ledger,
            profile,
            spaces,
            surveys: VecDeque::new(),
            next_ages: 0,
            meter,
            jobs,
            orders,
            processes,
            departed,
            ending,
            threads,
            records,
            notes,
            early,
            losses,
            now,
            next_tick,
        }
    }

    pub fn run(mut self, batches: Receiver<Batch>) {
        for Batch { names, steps, until, backlog } in batches {
            names.into_iter().for_each(|names| self.send(Job::Names(names)));
            let count = steps.len();
            for step in steps {
                match step {
                    Step::Event(event, unwound) => self.event(event, unwound),
                    Step::Sleeper(process, time, sleeper, unwound) => {
                        self.sleeper(process, time, *sleeper, unwound)
                    }
                    Step::Fact(fact) => self.fact(fact),
                    Step::Roll => self.roll(),
                }
            }
            self.advance(until.unwrap_or(0));
            backlog.fetch_sub(count, Relaxed);
            self.ledger
                .take_requests()
                .into_iter()
                .for_each(|request| self.order(Order::Ledger(request)));
        }
    }

    fn fact(&mut self, fact: Fact) {
        match fact {
            Fact::Attached { process, time, pid, name } => {
                self.begin(process, time, pid, name, Origin::Attached)
            }
            Fact::Counts(time, threads) => self.counts(time, threads),
            Fact::Note(process, record) => self.notes.push((process, record)),
            Fact::Record(record) => self.records.push(record),
            Fact::Survey { process, began, done, survey } => {
                self.surveys.push_back((process, began, done, survey))
            }
            Fact::Mark => {
                if self.now >= self.next_ages {
                    self.next_ages = self.now + AGES_LAST;
                    self.ledger.tell_ages(self.now);
                }
                self.tick(self.now);
                self.send(Job::Answer(self.now));
            }
            Fact::End(time) => self.end(time),
        }
    }

    fn roll(&mut self) {
        self.next_ages = 0;
        self.ledger.tell_ages(self.now);
        self.tick(self.now);
        let mut held = Held::new(self.threads.keys().copied());
        self.ledger.each_owner(&mut |owner| held.take(owner));
        self.profile.each_owner(&mut |owner| held.take(owner));
        self.spaces.iter_mut().for_each(|it| it.each_owner(&mut |owner| held.take(owner)));
        self.send(Job::Roll(self.now, held));
    }

    fn send(&self, job: Job) {
        // The recorder ends early only with an error, which the session reports.
        let _ = self.jobs.send(job);
    }

    fn order(&self, order: Order) {
        // Nobody takes orders once the window has ended.
        let _ = self.orders.send(order);
    }

    fn event(&mut self, Event { time, process, kind }: Event, Unwound { stack, root }: Unwound) {
        self.advance(time);
        match kind {
            Kind::Alloc(sample) => {
                self.judge(root);
                self.ledger.alloc(process, time, sample, stack);
            }
            Kind::Hit(hit) => {
                self.judge(root);
                self.profile.hit(process, time, *hit, stack);
            }
            Kind::Pool(event) => {
                self.judge(root);
                self.ledger.in_pool(process, time, event, stack);
            }
            Kind::Region(thread, event) => self.region(process, time, event, (thread, stack)),
            Kind::Resume(thread) => self.profile.resume(thread, time),
            Kind::Heap(event) => self.ledger.apply(process, time, event),
            Kind::WriteOff { all } => self.ledger.write_off((!all).then_some(process), time),
            Kind::HeapEnd => {
                self.ledger.freeze(process);
                self.notes.push((process, recording::HeapEnd { process, time }.into()));
            }
            Kind::Settled => {
                self.ledger.close(process, time);
                self.notes.extend(self.ending.remove(&process).map(|end| (process, end.into())));
            }
            Kind::Fork { parent, pid, name, .. } => {
                self.begin(process, time, pid, name, Origin::Forked(parent));
            }
            Kind::Exec { replaced, pid, name, held } => {
                if let Some(old) = replaced {
                    // A process that is held gets a new group.
                    self.profile.process_end(old, (!held).then_some(process));
                    self.finish(old, time, Fate::Replaced);
                }
                self.begin(process, time, pid, name, Origin::Executed);
            }
            Kind::ProcessEnd { fate, out_of_memory } => {
                self.profile.process_end(process, None);
                self.notes.extend(
                    out_of_memory.then(|| (process, recording::OutOfMemory { process }.into())),
                );
                self.finish(process, time, fate);
            }
            Kind::ThreadStart { thread, pid, tid, name }
                if self.threads.insert(thread, process).is_none() =>
            {
                // The process's own start may have been lost.
                self.begin(process, time, pid, name.clone(), Origin::Attached);
                self.records
                    .push(recording::Thread { id: thread, process, time, tid, name }.into());
                if let Some(counts) = self.early.remove(&thread) {
                    self.count(process, thread, counts, false);
                }
            }
            Kind::ThreadName(id, name) if self.threads.contains_key(&id) => {
                self.records.push(recording::ThreadName { id, name }.into());
            }
            Kind::ThreadExit { thread, .. } => {
                self.ledger.thread_exit(process, thread, time);
                self.records.push(recording::ThreadExit { id: thread, time }.into());
            }
            Kind::ThreadEnd { thread, counts, run_time }
                if self.threads.remove(&thread).is_some() =>
            {
                self.profile.thread_end(process, thread, time, run_time);
                self.count(process, thread, counts, true);
            }
            Kind::ThreadStart { .. }
            | Kind::ThreadName(..)
            | Kind::ThreadEnd { .. }
            | Kind::Map { .. } => {}
        }
    }

    fn region(
        &mut self,
        process: ProcessId,
        time: Nanos,
        event: RegionEvent,
        owner: (ThreadId, StackId),
    ) {
        if let RegionEvent::Unmap(range, began) = &event {
            self.ledger.unmapped(process, range.clone(), *began);
        }
        if let Some(spaces) = &mut self.spaces {
            self.losses.stacks += u64::from(owner.1 == StackId::LOST);
            self.losses.lifecycle += u64::from(spaces.apply(process, time, event, owner));
        }
    }

    fn judge(&mut self, root: StackId) {
        self.losses.stacks += u64::from(root == StackId::LOST);
        self.losses.truncated_stacks += u64::from(root == StackId::TRUNCATED);
        self.losses.guessed_stacks += u64::from(root == StackId::GUESSED);
    }

    /// A thread that has woken meanwhile has spoken for itself.
    fn sleeper(&mut self, process: ProcessId, time: Nanos, sleeper: Sleeper, unwound: Unwound) {
        let Sleeper { thread, pid, tid, name, source, .. } = sleeper;
        if !self.threads.contains_key(&thread) {
            let hit = Hit {
                thread,
                source,
                value: 0,
                kernel: Vec::new(),
                user: true,
                detail: Detail::Nothing,
            };
            for kind in [Kind::ThreadStart { thread, pid, tid, name }, Kind::Hit(Box::new(hit))] {
                self.event(Event { time, process, kind }, unwound);
            }
        }
    }

    fn begin(&mut self, id: ProcessId, time: Nanos, pid: u32, name: String, origin: Origin) {
        if self.processes.insert(id) {
            self.ledger.open(id, time);
            self.spaces.iter_mut().for_each(|spaces| spaces.open(id));
            self.meter.open(id, time);
            self.records.push(recording::Process { id, time, pid, name, origin }.into());
        }
    }

    fn finish(&mut self, id: ProcessId, time: Nanos, fate: Fate) {
        if self.departed.contains(id) || (fate == Fate::Unknown && !self.processes.contains(&id)) {
            return;
        }
        self.ledger.freeze(id);
        self.spaces.iter_mut().for_each(|spaces| spaces.close(id, time));
        self.ending.insert(id, recording::ProcessEnd { id, time, fate });
        if let Some(old) = self.departed.insert(id) {
            self.forget(old);
        }
    }

    fn forget(&mut self, id: ProcessId) {
        self.processes.remove(&id);
        self.meter.forget(id);
        self.notes.retain(|note| note.0 != id);
        // These are there only if word of their end was lost.
        let threads = self.threads.extract_if(|_, process| *process == id);
        self.profile.forget(id, &threads.map(|(thread, _)| thread).collect::<Vec<_>>());
    }

    fn counts(&mut self, time: Nanos, threads: Vec<(ProcessId, ThreadId, Counts)>) {
        self.early.clear();
        for (process, thread, counts) in threads {
            if self.threads.contains_key(&thread) {
                self.count(process, thread, counts, false);
            } else {
                self.early.insert(thread, counts);
            }
        }
        self.meter
            .review(time)
            .into_iter()
            .for_each(|(process, share)| self.order(Order::Relieve(process, share)));
    }

    fn count(&mut self, process: ProcessId, thread: ThreadId, counts: Counts, ended: bool) {
        if let Some(cost) = self.meter.count(process, thread, counts, ended) {
            let Counts { calls, bytes, allocators, .. } = counts;
            self.records.push(Calls { thread, calls, bytes, allocators }.into());
            self.records.push(Overhead { process, cost }.into());
        }
    }

    fn advance(&mut self, time: Nanos) {
        while let Some((process, began, done, survey)) =
            self.surveys.pop_front_if(|it| it.2 <= time)
        {
            // The heap's figures are taken at the same moment, so that the two can be compared.
            self.now = self.now.max(done);
            self.ledger.tick_of(process, self.now);
            self.spaces.iter_mut().for_each(|it| it.survey(process, began, self.now, &survey));
        }
        if time >= self.next_tick {
            let end = self.next_tick.max(self.now);
            self.ledger.review(end);
            self.tick(end);
            self.next_tick = time + tick_length(time);
        }
        self.now = self.now.max(time);
    }

    fn tick(&mut self, end: Nanos) {
        self.ledger.tick(end);
        self.records.extend(self.profile.tick(end));
        self.records.extend(self.spaces.iter_mut().flat_map(|spaces| spaces.tick(end)));
        self.publish(None);
    }

    fn end(&mut self, time: Nanos) {
        let time = time.max(self.now);
        self.advance(time);
        self.ledger.close_all(time);
        self.tick(time);
        self.notes
            .extend(std::mem::take(&mut self.ending).into_iter().map(|(id, end)| (id, end.into())));
        self.publish(Some(End { time }));
    }

    /// Sends the tick's records in an order in which none names something that comes later.
    fn publish(&mut self, end: Option<End>) {
        let mut records = std::mem::take(&mut self.records);
        if self.losses != Losses::default() {
            records.push(std::mem::take(&mut self.losses).into());
        }
        records.extend(self.ledger.take_records());
        records.extend(
            self.notes.extract_if(.., |note| self.processes.contains(&note.0)).map(|note| note.1),
        );
        records.extend(end.map(Record::from));
        self.send(Job::Records(records));
    }
}
