//! The [`EventSource`] half of the shared-memory backend.

pub mod decode;
pub mod pass;
mod process;
mod ring;
mod stacks;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
        mpsc::{Receiver, Sender},
    },
    time::Duration,
};

use tracer_common::shm::rule;
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::{Fate, Losses, Sampling},
};
use tracer_linux::sys::shared_memory::futex_wait;

use self::{
    decode::Decoder,
    pass::Pass,
    process::{Limits, ProcessReader},
};
use super::{
    shared::{Change, Common, Update, Wait, WaitReason},
    stamp::{Interval, Moment},
};
use crate::{
    Settings, Sink,
    backend::{Context, EventSource, Notice, Polled},
    event::{BlockEvents, Event, Fact, Input, Kind},
    process_table::IdAllocator,
};

const COUNT_INTERVAL: Nanos = SECOND / 2;
/// After a pass of this many records, the rings are likely to have filled up again.
const BUSY_RECORDS: usize = 4096;
/// A sampled process is read at leisure, unless a pass finds at least this many records.
const NOTABLE_RECORDS: usize = 256;

pub struct Reader {
    common: Arc<Common>,
    settings: Settings,
    ids: IdAllocator,
    updates: Receiver<Update>,
    /// Absent if no thread of ours answers the gates.
    waits: Option<Sender<Wait>>,
    processes: Processes,
    due: Due,
    last_poll: Polled,
    is_closed: bool,
    /// Delivered events that the control loop has yet to hear of, and the processes whose code has changed.
    notices: Vec<Event>,
    changed: Vec<ProcessId>,
}

/// What the last poll has found to deliver.
struct Due {
    /// The moments of the last three polls, the latest last.
    polls: [Moment; 3],
    /// It ends at the last poll, and begins before any record that is left.
    interval: Interval,
    updates: Vec<Update>,
    /// The processes that may have records from before the poll, each with the stamp of its first.
    processes: BinaryHeap<Reverse<(u64, ProcessId)>>,
    is_reported: bool,
}

impl Due {
    /// The stamp of the first update or record that is left.
    fn first_stamp(&self) -> Option<u64> {
        let record = self.processes.peek().map(|&Reverse((stamp, _))| stamp);
        self.updates.first().map(|update| update.stamp).into_iter().chain(record).min()
    }
}

struct Processes {
    by_id: BTreeMap<ProcessId, ProcessReader>,
    limits: Limits,
    has_ebpf: bool,
    next_counts: Nanos,
    untraced_forks: u32,
}

impl Reader {
    pub fn new(
        settings: &Settings,
        common: Arc<Common>,
        context: &Context,
        updates: Receiver<Update>,
        waits: Option<Sender<Wait>>,
    ) -> Self {
        let (stamper, now) = (common.stamper, common.stamper.now());
        let limits =
            Limits { stamper, max_threads: settings.max_threads as usize, is_stopped: false };
        let has_ebpf = common.has_ebpf;
        Self {
            common,
            settings: settings.clone(),
            ids: context.ids.clone(),
            updates,
            waits,
            processes: Processes {
                by_id: BTreeMap::new(),
                limits,
                has_ebpf,
                next_counts: COUNT_INTERVAL,
                untraced_forks: 0,
            },
            due: Due {
                polls: [now; _],
                interval: Interval::new(now, now),
                updates: Vec::new(),
                processes: BinaryHeap::new(),
                is_reported: true,
            },
            last_poll: Polled::Nothing,
            is_closed: false,
            notices: Vec::new(),
            changed: Vec::new(),
        }
    }
}

impl EventSource for Reader {
    fn wait(&mut self, timeout: Duration) {
        futex_wait(&self.common.doorbell.sleeping, 1, timeout);
    }

    /// The records are read where they lie, when they are delivered.
    fn poll(&mut self, _: Nanos, notify: &mut dyn FnMut(Notice)) -> Polled {
        self.notices.drain(..).for_each(|event| notify(Notice::Event(&event)));
        // A gate that rings from here on ends the next wait.
        self.common.doorbell.sleeping.store(1, SeqCst);
        // The clock is read first. Hooks come off after the stop, and frees would be missed from then.
        let (now, stopped_at) = (self.common.stamper.now(), self.common.stopped_at.get().copied());
        for process in self.changed.drain(..) {
            notify(Notice::CodeChanged { process, time: now.time });
        }
        let Processes { by_id, limits, .. } = &mut self.processes;
        if !std::mem::replace(&mut limits.is_stopped, stopped_at.is_some()) {
            let due = &mut self.due;
            let end = stopped_at.filter(|stop| stop.time >= due.polls[2].time).unwrap_or(now);
            due.polls = [due.polls[1], due.polls[2], end];
            due.interval = Interval::new(due.polls[usize::from(due.first_stamp().is_none())], end);
            due.is_reported = false;
            by_id.values().for_each(ProcessReader::beat);
            // An update is sent before its process goes on. So if a record from before this poll depends
            // on an update, that update is in the channel by now.
            due.updates.extend(self.updates.try_iter());
            due.processes = by_id.keys().map(|&process| Reverse((0, process))).collect();
        }
        let last = std::mem::replace(&mut self.last_poll, Polled::Nothing);
        if limits.is_stopped { Polled::Nothing } else { last }
    }

    fn horizon(&self) -> Nanos {
        match self.due.first_stamp() {
            Some(stamp) => self.due.interval.time_of(stamp),
            None if self.processes.limits.is_stopped
                && (self.is_closed || self.due.is_reported) =>
            {
                Nanos::MAX
            }
            None => self.due.interval.end.time,
        }
    }

    fn deliver(&mut self, until: Nanos, sink: &mut dyn Sink) -> bool {
        let Self { due, processes, .. } = self;
        let (mut waits, interval) = (Vec::new(), due.interval);
        let mut pass = Pass {
            sink,
            rules: rule::Table::new(self.common.rules.words()),
            ids: &self.ids,
            interval,
            is_sampled: matches!(self.settings.sampling, Sampling::Auto | Sampling::Every(_)),
            depth: self.settings.depth as usize,
            pool_count: self.settings.pools.len(),
            waits: &mut waits,
            notices: &mut self.notices,
            blocks: BlockEvents::default(),
            has_copied: false,
        };
        // An update reads its process's records up to its own stamp, so it too must wait for its time.
        let ready = due.updates.iter().take_while(|it| interval.time_of(it.stamp) <= until).count();
        let (mut has_moved, mut count) = (ready > 0, 0);
        for update in due.updates.drain(..ready) {
            due.processes.push(Reverse((0, update.process)));
            processes.apply(update, &mut pass);
            self.last_poll = self.last_poll.max(Polled::Some);
        }
        while let Some(&Reverse((first, process))) = due.processes.peek()
            && interval.time_of(first) <= until
        {
            due.processes.pop();
            has_moved = true;
            let Some(reader) = processes.by_id.get_mut(&process) else { continue };
            count += reader.read(first.max(interval.stamp_of(until)), &processes.limits, &mut pass);
            let next = reader.next_stamp.filter(|&next| first < next && next <= interval.end.stamp);
            due.processes.extend(next.map(|next| Reverse((next, process))));
        }
        if due.first_stamp().is_none() && !std::mem::replace(&mut due.is_reported, true) {
            processes.report(self.common.doorbell.untraced_forks.load(Relaxed), &mut pass);
        }
        let is_leisurely = self.common.is_attaching && !pass.has_copied;
        self.last_poll = self.last_poll.max(match count {
            0 => Polled::Nothing,
            1..NOTABLE_RECORDS if is_leisurely => Polled::Nothing,
            1..BUSY_RECORDS => Polled::Some,
            _ => Polled::More,
        });
        match &self.waits {
            _ if waits.is_empty() => {}
            None => self.changed.extend(waits.into_iter().map(|wait| wait.process)),
            Some(server) => {
                waits.into_iter().for_each(|wait| drop(server.send(wait)));
                let _ = self.common.server_wakeup.write(1);
            }
        }
        has_moved
    }

    fn close(&mut self) {
        self.is_closed = true;
    }
}

impl Processes {
    fn apply(&mut self, Update { stamp, process, change }: Update, pass: &mut Pass) {
        let time = pass.interval.time_of(stamp);
        match change {
            Change::Begun { event: kind, file } => {
                let (Kind::Fork { pid, name, .. } | Kind::Exec { pid, name, .. }) = &kind else {
                    return;
                };
                let (pid, name) = (*pid, name.clone());
                if let Kind::Exec { replaced: Some(old), .. } = kind {
                    self.end(old, stamp, pass);
                    let kind = Kind::ProcessEnd { fate: Fate::Replaced, out_of_memory: false };
                    pass.notices.push(Event { time, process: old, kind });
                }
                pass.sink.event(Event { time, process, kind }, None);
                self.by_id.insert(
                    process,
                    ProcessReader::new(Decoder::begun(process, pid, name, time, pass), file),
                );
            }
            Change::Attached { pid, file } => {
                let decoder = Decoder::attached(process, pid, file.clone());
                self.by_id.insert(process, ProcessReader::new(decoder, Some(file)));
            }
            Change::Reexamine { pid } => {
                pass.waits.push(Wait { process, pid, tid: pid, reason: WaitReason::CodeChanged })
            }
            Change::Detached => {
                // Its threads run on, so no end of theirs will bring their counters.
                if let Some(reader) = self.by_id.get_mut(&process) {
                    reader.read(stamp, &self.limits, pass);
                    pass.sink.input(Fact::Counts(reader.counts().collect()).into());
                }
                self.end(process, stamp, pass);
            }
            Change::Code(code) => {
                let Some(reader) = self.by_id.get_mut(&process) else { return };
                reader.read(stamp, &self.limits, pass);
                let unwinder = pass.sink.unwinder();
                // The list was read a while ago, so a library that eBPF has reported since may not be in it.
                if !self.has_ebpf {
                    unwinder.unmap(process, &(0..u64::MAX));
                }
                unwinder.add_aliases(process, code.aliases.clone());
                pass.sink.input(Input::Mappings {
                    process,
                    root: code.root.clone(),
                    mappings: code.mappings.clone(),
                });
            }
            Change::Ended { fate, out_of_memory } => {
                let exited = self.end(process, stamp, pass).map(Fate::Exited);
                let out_of_memory = out_of_memory && exited.is_none();
                let killed = out_of_memory.then_some(Fate::Killed(libc::SIGKILL as u8));
                let fate = fate.or(exited).or(killed).unwrap_or(Fate::Unknown);
                let event =
                    || Event { time, process, kind: Kind::ProcessEnd { fate, out_of_memory } };
                pass.notices.push(event());
                pass.sink.event(event(), None);
            }
        }
    }

    /// Reads the last records of a process, and returns the status that it has passed to `_exit`.
    fn end(&mut self, process: ProcessId, stamp: u64, pass: &mut Pass) -> Option<u8> {
        let mut reader = self.by_id.remove(&process)?;
        reader.read(stamp, &self.limits, pass);
        let status = reader.decoder.exit_status;
        reader.end_threads(pass.interval.time_of(stamp), pass);
        status
    }

    /// Sends the threads' counters when they are due, and counts the children that could not reach us.
    fn report(&mut self, untraced_forks: u32, pass: &mut Pass) {
        let now = pass.interval.end.time;
        if now >= self.next_counts || self.limits.is_stopped {
            self.next_counts = now + COUNT_INTERVAL;
            pass.sink.input(
                Fact::Counts(self.by_id.values().flat_map(ProcessReader::counts).collect()).into(),
            );
        }
        if let new @ 1.. = untraced_forks.saturating_sub(self.untraced_forks) {
            self.untraced_forks = untraced_forks;
            pass.sink.input(
                Fact::Record(Losses { lifecycle: new.into(), ..Losses::default() }.into()).into(),
            );
        }
    }
}
