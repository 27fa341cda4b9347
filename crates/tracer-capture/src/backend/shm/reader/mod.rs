//! The [`EventSource`] half of the shared-memory backend.

pub mod decode;
pub mod process;
mod ring;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, SeqCst},
        mpsc::{Receiver, Sender},
    },
    time::Duration,
};

use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::{Fate, Losses, Sampling},
};
use tracer_linux::sys::shared_memory::futex_wait;

use self::{
    decode::{Decoder, Pass},
    process::{Limits, ProcessReader},
};
use super::{
    shared::{Change, Common, Update, Wait},
    stamp::{Interval, Moment, Stamper},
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

pub struct Reader {
    common: Arc<Common>,
    settings: Settings,
    ids: IdAllocator,
    updates: Receiver<Update>,
    waits: Sender<Wait>,
    processes: Processes,
    /// The moment up to which everything has been delivered, and the next such moment.
    delivered: Moment,
    due: Option<Moment>,
    last_pass: Polled,
    is_closed: bool,
    /// Delivered events that the control loop has yet to hear of.
    notices: Vec<Event>,
}

struct Processes {
    by_id: BTreeMap<ProcessId, ProcessReader>,
    limits: Limits,
    next_counts: Nanos,
    untraced_forks: u32,
}

impl Reader {
    pub fn new(
        settings: &Settings,
        common: Arc<Common>,
        context: &Context,
        updates: Receiver<Update>,
        waits: Sender<Wait>,
    ) -> Self {
        let stamper = Stamper::new(context.outbox.clock);
        let limits =
            Limits { stamper, max_threads: settings.max_threads as usize, is_stopped: false };
        Self {
            common,
            settings: settings.clone(),
            ids: context.ids.clone(),
            updates,
            waits,
            processes: Processes {
                by_id: BTreeMap::new(),
                limits,
                next_counts: COUNT_INTERVAL,
                untraced_forks: 0,
            },
            delivered: stamper.now(),
            due: None,
            last_pass: Polled::Nothing,
            is_closed: false,
            notices: Vec::new(),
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
        let is_stopped = self.common.is_stopped();
        if !std::mem::replace(&mut self.processes.limits.is_stopped, is_stopped) {
            self.due = Some(self.processes.limits.stamper.now());
        }
        if is_stopped { Polled::Nothing } else { self.last_pass }
    }

    fn horizon(&self) -> Nanos {
        if self.is_closed && self.due.is_none() { Nanos::MAX } else { self.delivered.time }
    }

    /// This delivers everything up to the last poll, even if that is a little beyond `until`.
    fn deliver(&mut self, _until: Nanos, sink: &mut dyn Sink) -> bool {
        let Some(due) = self.due.take() else { return false };
        let mut waits = Vec::new();
        let mut pass = Pass {
            sink,
            rules: &self.common.rules,
            ids: &self.ids,
            interval: Interval::new(self.delivered, due),
            is_sampled: matches!(self.settings.sampling, Sampling::Auto | Sampling::Every(_)),
            depth: self.settings.depth as usize,
            pool_count: self.settings.pools.len(),
            waits: &mut waits,
            notices: &mut self.notices,
            blocks: BlockEvents::default(),
        };
        // The server sends an update before it lets the process go on. So if a record up to `due`
        // depends on an update, that update is in the channel by now.
        let mut count =
            self.updates.try_iter().map(|update| self.processes.apply(update, &mut pass)).count();
        let Processes { by_id, limits, .. } = &mut self.processes;
        count += by_id
            .values_mut()
            .map(|process| process.read(due.stamp, limits, &mut pass))
            .sum::<usize>();
        self.processes.report(self.common.doorbell.untraced_forks.load(Relaxed), &mut pass);
        if !waits.is_empty() {
            waits.into_iter().for_each(|wait| drop(self.waits.send(wait)));
            let _ = self.common.server_wakeup.write(1);
        }
        self.delivered = due;
        self.last_pass = match count {
            0 => Polled::Nothing,
            1..BUSY_RECORDS => Polled::Some,
            _ => Polled::More,
        };
        count > 0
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
                    ProcessReader::new(Decoder::new(process, pid, name, time, pass), file),
                );
            }
            Change::Code(code) => {
                self.by_id
                    .entry(process)
                    .and_modify(|reader| _ = reader.read(stamp, &self.limits, pass));
                let unwinder = pass.sink.unwinder();
                unwinder.unmap(process, &(0..u64::MAX));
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
