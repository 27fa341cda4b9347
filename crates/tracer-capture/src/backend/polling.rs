//! A backend for users who may not load eBPF programs. It follows the lives of processes through `/proc`,
//! and traces nothing itself.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context as _, Result, bail};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::Fate,
};
use tracer_linux::{
    procfs::{self, Memory},
    sys::{kcmp, pidfd::Pidfd},
};

use super::{
    Backend, Connected, Context, EventSource, MappedCode, Notice, Polled, Prepared, SeccompFilter,
};
use crate::{
    Sink,
    event::{self, Event, Kind},
    process_table::IdAllocator,
};

const SCAN_INTERVAL: Nanos = SECOND / 100;
/// A process's mappings are read again after its age has doubled, and at least this often. Its gate
/// reports new code only once it has started.
const MAX_EXAMINE_INTERVAL: Nanos = 2 * SECOND;
/// If more ids than this were given out since the last scan, all processes are listed instead.
const MAX_NEW_IDS: u32 = 1000;

pub struct Polling;

struct Watched {
    id: ProcessId,
    pidfd: Pidfd,
    /// Absent if we may not read it, as after a set-user-id program has started.
    memory: Option<Memory>,
    since: Nanos,
    next_examination: Nanos,
}

/// By pid.
#[derive(Clone, Default)]
struct Processes(Arc<Mutex<BTreeMap<u32, Watched>>>);

impl Processes {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Watched>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watched {
    fn new(id: ProcessId, pid: u32, since: Nanos) -> Option<Self> {
        let pidfd = Pidfd::open(pid).ok()?;
        let memory = Memory::open_to_read(procfs::live_thread(pid, |_| false)?).ok();
        let is_exiting = memory.as_ref().is_some_and(Memory::is_gone);
        (!is_exiting).then_some(Self {
            id,
            pidfd,
            memory,
            since,
            next_examination: since + SCAN_INTERVAL,
        })
    }
}

struct PollingBackend {
    processes: Processes,
}

struct Scanner {
    processes: Processes,
    ids: IdAllocator,
    /// The last id that had been given out at each of the last two scans. A process is listed only a
    /// moment after it gets its id.
    last_ids: [u32; 2],
    /// Children that run in their parent's memory until their `exec`.
    vforked: Vec<u32>,
    events: VecDeque<Event>,
    scanned_at: Nanos,
    polled_at: Nanos,
}

impl Prepared for Polling {
    fn connect(self: Box<Self>, context: Context) -> Result<Connected> {
        let processes = Processes::default();
        let scanner = Scanner {
            processes: processes.clone(),
            ids: context.ids,
            last_ids: [procfs::last_pid().unwrap_or(0); 2],
            vforked: Vec::new(),
            events: VecDeque::new(),
            scanned_at: 0,
            polled_at: 0,
        };
        let backend = PollingBackend { processes };
        Ok(Connected { backend: Box::new(backend), events: vec![Box::new(scanner)] })
    }
}

impl Backend for PollingBackend {
    fn start(&mut self, code: &MappedCode, time: Nanos) -> Result<()> {
        let (process, pid) = (code.process.id, code.process.pid);
        let watched = Watched::new(process, pid, time).context("it has exited")?;
        self.processes.lock().insert(pid, watched);
        Ok(())
    }

    fn stop(&mut self, _: ProcessId) {}

    fn stop_heap(&mut self, _: ProcessId) {}

    fn stop_all(&mut self) {}

    fn current_process(&self, pid: u32) -> Option<ProcessId> {
        let is_current = |watched: &&Watched| !watched.memory.as_ref().is_some_and(Memory::is_gone);
        self.processes.lock().get(&pid).filter(is_current).map(|watched| watched.id)
    }

    fn pids(&self) -> Vec<u32> {
        self.processes.lock().keys().copied().collect()
    }

    fn seccomp_filters(&mut self, _: u32) -> Result<Vec<SeccompFilter>> {
        bail!("only root can do that")
    }
}

impl Scanner {
    fn find_children(&mut self, all: &mut BTreeMap<u32, Watched>, time: Nanos) {
        let ([from, previous], to) = (self.last_ids, procfs::last_pid().unwrap_or(0));
        self.last_ids = [previous, to];
        let mut candidates = std::mem::take(&mut self.vforked);
        match to.checked_sub(from) {
            Some(0..=MAX_NEW_IDS) => candidates.extend(from + 1..=to),
            _ => candidates
                .extend(procfs::processes().filter(|&pid| pid > from || to < from && pid <= to)),
        }
        for pid in candidates {
            let parent = (!all.contains_key(&pid)).then(|| procfs::parent(pid)).flatten();
            let Some((parent_pid, parent)) = parent.and_then(|it| Some((it, all.get(&it)?.id)))
            else {
                continue;
            };
            if procfs::process_of(pid) != Some(pid)
                || pid == std::process::id()
                || self.vforked.contains(&pid)
            {
                continue;
            }
            if kcmp::share_memory(pid, parent_pid) {
                self.vforked.push(pid);
            } else if let Some(watched) = Watched::new(self.ids.process(), pid, time) {
                let kind = Kind::Fork { parent, pid, name: procfs::name(pid), held: false };
                self.events.push_back(Event { time, process: watched.id, kind });
                all.insert(pid, watched);
            }
        }
    }

    /// Returns whether the process lives on.
    fn check(&mut self, pid: u32, watched: &mut Watched, time: Nanos) -> bool {
        if watched.memory.as_ref().is_some_and(|memory| !memory.is_gone()) {
            return true;
        }
        if watched.pidfd.has_ended() {
            let fate = watched.pidfd.exit_status().map_or(Fate::Unknown, event::fate_of);
            let kind = Kind::ProcessEnd { fate, out_of_memory: false };
            self.events.push_back(Event { time, process: watched.id, kind });
            return false;
        }
        if watched.memory.is_some()
            && procfs::usage(pid).is_some()
            && let Some(next) = Watched::new(self.ids.process(), pid, time)
        {
            let replaced = Some(std::mem::replace(watched, next).id);
            let kind = Kind::Exec { replaced, pid, name: procfs::name(pid), held: false };
            self.events.push_back(Event { time, process: watched.id, kind });
        }
        true
    }
}

impl EventSource for Scanner {
    fn poll(&mut self, now: Nanos, notify: &mut dyn FnMut(Notice)) -> Polled {
        self.polled_at = self.polled_at.max(now);
        if now < self.scanned_at + SCAN_INTERVAL {
            return Polled::Nothing;
        }
        self.scanned_at = now;
        let (processes, before) = (self.processes.clone(), self.events.len());
        let mut all = processes.lock();
        self.find_children(&mut all, now);
        all.retain(|&pid, watched| self.check(pid, watched, now));
        for watched in all.values_mut().filter(|watched| watched.next_examination <= now) {
            watched.next_examination = now + (now - watched.since).min(MAX_EXAMINE_INTERVAL);
            notify(Notice::CodeChanged { process: watched.id, time: now });
        }
        self.events.range(before..).for_each(|event| notify(Notice::Event(event)));
        if self.events.len() > before { Polled::Some } else { Polled::Nothing }
    }

    fn horizon(&self) -> Nanos {
        self.events.front().map_or(self.polled_at, |first| first.time)
    }

    fn deliver(&mut self, until: Nanos, sink: &mut dyn Sink) -> bool {
        let due = self.events.partition_point(|event| event.time <= until);
        self.events.drain(..due).for_each(|event| sink.event(event, None));
        due > 0
    }

    fn close(&mut self) {
        self.polled_at = Nanos::MAX;
    }
}
