//! Takes events in their order through the unwinder and the ledger, and cuts time into ticks.

use std::sync::{
    Arc,
    mpsc::{Receiver, Sender},
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{meter::Meter, scribe::Job};
use crate::{
    binary::Library,
    capture::Order,
    event::{Counts, Event, Input, Kind, Sample, StackCopy},
    ids::{Nanos, ProcessId, SECOND, StackId, ThreadId},
    ledger::Ledger,
    procfs::{Mapping, Root},
    recording::{self, Calls, End, Fate, Losses, Origin, Overhead, Record},
    sys::process::raise_priority,
    unwind::{NewFrame, Unwinder},
};

/// Ticks grow with the window, so that a short trace has detail and a long one stays small.
fn tick_length(time: Nanos) -> Nanos {
    (time / 8).clamp(SECOND / 20, SECOND)
}

pub struct Pipeline {
    unwinder: Unwinder,
    ledger: Ledger,
    meter: Meter,
    library: Arc<Library>,
    jobs: Sender<Job>,
    orders: Sender<Order>,
    /// Whether each process that has been announced has ended.
    processes: FxHashMap<ProcessId, bool>,
    threads: FxHashSet<ThreadId>,
    roots: FxHashMap<ProcessId, Arc<Root>>,
    /// Ended in this tick. Their roots are needed until their frames have been named.
    ended: Vec<ProcessId>,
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
        unwinder: Unwinder,
        ledger: Ledger,
        meter: Meter,
        library: Arc<Library>,
        jobs: Sender<Job>,
        orders: Sender<Order>,
    ) -> Self {
        let (processes, threads, roots, ended, records, notes, early, losses) = Default::default();
        let (now, next_tick) = (0, tick_length(0));
        Self {
            unwinder,
            ledger,
            meter,
            library,
            jobs,
            orders,
            processes,
            threads,
            roots,
            ended,
            records,
            notes,
            early,
            losses,
            now,
            next_tick,
        }
    }

    pub fn run(mut self, inputs: Receiver<Input>) {
        raise_priority();
        for input in inputs {
            match input {
                Input::Events(mut batch) => {
                    batch.events.drain(..).for_each(|event| self.event(event));
                    self.advance(batch.until.unwrap_or(0));
                }
                Input::Attached { process, time, pid, name } => {
                    self.begin(process, time, pid, name, Origin::Attached)
                }
                Input::Snapshot { process, root, mappings } => {
                    self.snapshot(process, root, mappings)
                }
                Input::Counts(time, threads) => self.counts(time, threads),
                Input::Note(process, record) => self.notes.push((process, record)),
                Input::Losses(losses) => self.records.push(losses.into()),
                Input::End(time) => return self.end(time),
            }
            self.ledger
                .take_requests()
                .into_iter()
                .for_each(|request| self.order(Order::Ledger(request)));
        }
    }

    fn order(&self, order: Order) {
        // Nobody takes orders once the window has ended.
        let _ = self.orders.send(order);
    }

    fn event(&mut self, Event { time, process, kind }: Event) {
        self.advance(time);
        match kind {
            Kind::Alloc(sample, stack) => self.alloc(process, time, sample, stack),
            Kind::Heap(event) => self.ledger.apply(process, time, event),
            Kind::WriteOff { all } => self.ledger.write_off((!all).then_some(process), time),
            Kind::HeapEnd => self.ledger.close(process, time),
            Kind::Fork { parent, pid, name, .. } => {
                self.unwinder.fork(parent, process);
                self.begin(process, time, pid, name, Origin::Forked(parent));
            }
            Kind::Exec { replaced, pid, name, .. } => {
                replaced.into_iter().for_each(|old| self.finish(old, time, Fate::Replaced));
                self.begin(process, time, pid, name, Origin::Executed);
            }
            Kind::ProcessEnd(status) => {
                let fate = match libc::WIFSIGNALED(status) {
                    true => Fate::Killed(libc::WTERMSIG(status) as u8),
                    false => Fate::Exited(libc::WEXITSTATUS(status) as u8),
                };
                self.finish(process, time, fate);
            }
            Kind::ThreadStart { thread, pid, tid, name } => {
                // The process's own start may have been lost.
                self.begin(process, time, pid, name.clone(), Origin::Attached);
                self.threads.insert(thread);
                self.records
                    .push(recording::Thread { id: thread, process, time, tid, name }.into());
                if let Some(counts) = self.early.remove(&thread) {
                    self.count(process, thread, counts, false);
                }
            }
            Kind::ThreadName(id, name) if self.threads.contains(&id) => {
                self.records.push(recording::ThreadName { id, name }.into());
            }
            Kind::ThreadExit { thread, .. } => {
                self.ledger.thread_exit(process, thread);
                self.records.push(recording::ThreadExit { id: thread, time }.into());
            }
            Kind::ThreadEnd(thread, counts) if self.threads.remove(&thread) => {
                self.count(process, thread, counts, true)
            }
            Kind::ThreadName(..) | Kind::ThreadEnd(..) => {}
            Kind::Map { pid, mapping, .. } => {
                self.unwinder.unmap(process, &mapping.range);
                // A process that is gone may have left its files in our own root.
                let known = self.roots.get(&process).cloned();
                let root = known.or_else(|| {
                    Root::of(pid).or_else(|_| Root::of(std::process::id())).ok().map(Arc::new)
                });
                root.into_iter().for_each(|root| self.map(process, &root, &mapping));
            }
            Kind::Unmap(range) => self.unwinder.unmap(process, &range),
        }
    }

    fn alloc(&mut self, process: ProcessId, time: Nanos, sample: Sample, copy: Option<StackCopy>) {
        let (stack, root) = copy
            .map_or((StackId::LOST, StackId::LOST), |copy| self.unwinder.unwind(process, &copy));
        self.losses.stacks += u64::from(root == StackId::LOST);
        self.losses.truncated_stacks += u64::from(root == StackId::TRUNCATED);
        self.losses.guessed_stacks += u64::from(root == StackId::GUESSED);
        self.ledger.alloc(process, time, sample, stack);
    }

    fn begin(&mut self, id: ProcessId, time: Nanos, pid: u32, name: String, origin: Origin) {
        if !self.processes.contains_key(&id) {
            self.processes.insert(id, false);
            self.ledger.open(id, time);
            self.meter.open(id, time);
            self.records.push(recording::Process { id, time, pid, name, origin }.into());
        }
    }

    fn finish(&mut self, id: ProcessId, time: Nanos, fate: Fate) {
        if let Some(ended @ false) = self.processes.get_mut(&id) {
            *ended = true;
            self.ledger.close(id, time);
            self.unwinder.forget(id);
            self.ended.push(id);
            // After its last tick, so that a cut recording never shows the end without that.
            self.notes.push((id, recording::ProcessEnd { id, time, fate }.into()));
        }
    }

    fn snapshot(&mut self, process: ProcessId, root: Arc<Root>, mappings: Vec<Mapping>) {
        if self.processes.get(&process) == Some(&true) {
            return;
        }
        for mapping in &mappings {
            if !self.unwinder.is_mapped(process, &mapping.range) {
                self.map(process, &root, mapping);
            }
        }
        self.roots.insert(process, root);
    }

    fn map(&mut self, process: ProcessId, root: &Root, mapping: &Mapping) {
        if let Ok(Some(binary)) = self.library.open(root, mapping) {
            self.unwinder.map(process, mapping.range.clone(), mapping.offset, binary);
        }
    }

    fn counts(&mut self, time: Nanos, threads: Vec<(ProcessId, ThreadId, Counts)>) {
        self.early.clear();
        for (process, thread, counts) in threads {
            if self.threads.contains(&thread) {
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
        if time >= self.next_tick {
            self.ledger.tick(self.next_tick.max(self.now));
            self.next_tick = time + tick_length(time);
            self.publish(None);
        }
        self.now = self.now.max(time);
    }

    fn end(mut self, time: Nanos) {
        let time = time.max(self.now);
        self.ledger.close_all(time);
        self.publish(Some(End { time }));
    }

    /// Sends the tick's records in an order in which none names something that comes later.
    fn publish(&mut self, end: Option<End>) {
        let (frames, stacks) = self.unwinder.take_fresh();
        let generated = frames.iter().filter_map(|frame| match frame {
            NewFrame::Generated(process, _) => Some((*process, self.roots.get(process)?.clone())),
            NewFrame::InFile(..) => None,
        });
        let roots = generated.collect();
        self.ended.drain(..).for_each(|process| drop(self.roots.remove(&process)));
        let mut records = std::mem::take(&mut self.records);
        records.extend(stacks.into_iter().map(Record::from));
        if self.losses != Losses::default() {
            records.push(std::mem::take(&mut self.losses).into());
        }
        records.extend(self.ledger.take_records());
        records.extend(
            self.notes
                .extract_if(.., |note| self.processes.contains_key(&note.0))
                .map(|note| note.1),
        );
        records.extend(end.map(Record::from));
        let _ = self.jobs.send(Job { frames, roots, records });
    }
}
