//! The traced processes, and the ids of processes and threads.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;
use tracer_format::ids::{Nanos, ProcessId, SECOND, ThreadId};

/// Hands out the table's ids, on any thread. An id is never zero and, unlike a pid, never reused.
#[derive(Clone, Default)]
pub struct IdAllocator(Arc<AtomicU32>);

impl IdAllocator {
    /// A process gets a new id at each `exec`.
    pub fn process(&self) -> ProcessId {
        ProcessId(self.next())
    }

    pub fn thread(&self) -> ThreadId {
        ThreadId(self.next())
    }

    fn next(&self) -> u32 {
        self.0.fetch_add(1, Relaxed).wrapping_add(1)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub pid: u32,
    /// The main thread or, once that has exited, another one. `/proc` shows a process's memory
    /// only through a live thread, and some probes last only as long as one thread.
    pub live_thread: u32,
}

pub(crate) struct Entry {
    pub process: Process,
    /// When its mappings were last read.
    pub examined_at: Nanos,
    /// The ptracer stops it after each system call, so its mapping events need no action.
    pub is_stepped: bool,
    /// It is stopped at the start of its exit, and its memory has been read for the last time.
    pub is_exiting: bool,
    pub turns: Turns,
}

/// When the heap of a process that is too busy for probes is traced again.
#[derive(Default)]
pub(crate) struct Turns {
    /// The length of the latest pause, or zero before the first.
    pause: Nanos,
    next: Option<Nanos>,
    have_ended: bool,
}

impl Turns {
    /// Each pause is twice as long as the one before, so a process that stays busy is seldom tried.
    const FIRST_PAUSE: Nanos = SECOND;
    const MAX_PAUSE: Nanos = 60 * SECOND;

    pub fn is_first(&self) -> bool {
        self.pause == 0
    }

    pub fn pause(&mut self, now: Nanos) {
        self.pause = (2 * self.pause).clamp(Self::FIRST_PAUSE, Self::MAX_PAUSE);
        self.next = Some(now + self.pause);
    }

    pub fn end(&mut self) {
        (self.next, self.have_ended) = (None, true);
    }

    pub fn have_ended(&self) -> bool {
        self.have_ended
    }
}

struct Scheduled {
    due: Nanos,
    pid: u32,
}

#[derive(Default)]
pub struct ProcessTable {
    ids: IdAllocator,
    by_pid: BTreeMap<u32, Entry>,
    /// By [`Process::live_thread`]. An element stays until the process's end has been reported,
    /// because the event of the thread's exit can arrive after the process has left `by_pid`.
    by_live_thread: FxHashMap<u32, Process>,
    /// The processes to examine later, the earliest first.
    scheduled: VecDeque<Scheduled>,
    /// Processes that are gone, though no event has said so yet.
    vanished: Vec<ProcessId>,
}

impl ProcessTable {
    pub fn ids(&self) -> &IdAllocator {
        &self.ids
    }

    /// Cancels the examinations that were scheduled for an earlier program of the pid.
    pub(crate) fn add(&mut self, process: Process) {
        self.scheduled.retain(|it| it.pid != process.pid);
        self.by_live_thread.insert(process.live_thread, process);
        let entry = Entry {
            process,
            examined_at: 0,
            is_stepped: false,
            is_exiting: false,
            turns: Turns::default(),
        };
        self.by_pid.insert(process.pid, entry);
    }

    pub(crate) fn get(&self, pid: u32) -> Option<&Entry> {
        self.by_pid.get(&pid)
    }

    pub(crate) fn get_mut(&mut self, pid: u32) -> Option<&mut Entry> {
        self.by_pid.get_mut(&pid)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.by_pid.values()
    }

    pub(crate) fn find_mut(&mut self, id: ProcessId) -> Option<&mut Entry> {
        self.by_pid.values_mut().find(|entry| entry.process.id == id)
    }

    /// The processes whose pause is over.
    pub(crate) fn take_due_turns(&mut self, now: Nanos) -> Vec<Process> {
        let take = |it: &mut Entry| it.turns.next.take_if(|next| *next <= now).map(|_| it.process);
        self.by_pid.values_mut().filter_map(take).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_pid.is_empty()
    }

    pub(crate) fn remove(&mut self, id: ProcessId) {
        self.by_pid.retain(|_, entry| entry.process.id != id);
    }

    /// Drops what is left of a process once its end has been reported.
    pub(crate) fn forget(&mut self, id: ProcessId) {
        self.by_live_thread.retain(|_, process| process.id != id);
    }

    pub(crate) fn live_threads(&self) -> impl Iterator<Item = u32> {
        self.by_live_thread.keys().copied()
    }

    /// If `tid` is the live thread of a process, takes that role from it and returns the process.
    pub(crate) fn take_live_thread(&mut self, tid: u32) -> Option<Process> {
        self.by_live_thread.remove(&tid)
    }

    pub(crate) fn set_live_thread(&mut self, process: Process) {
        if let Some(entry) = self.get_mut(process.pid).filter(|it| it.process.id == process.id) {
            entry.process = process;
            self.by_live_thread.insert(process.live_thread, process);
        }
    }

    /// Asks for a process to be examined at `due`, unless it is scheduled for an earlier time.
    pub(crate) fn schedule(&mut self, pid: u32, due: Nanos) {
        let place = self.scheduled.partition_point(|other| other.due <= due);
        if self.scheduled.range(..place).all(|other| other.pid != pid) {
            self.scheduled.insert(place, Scheduled { due, pid });
        }
    }

    pub(crate) fn take_due(&mut self, now: Nanos) -> Option<u32> {
        self.scheduled.pop_front_if(|first| first.due <= now).map(|first| first.pid)
    }

    pub(crate) fn next_due(&self) -> Option<Nanos> {
        self.scheduled.front().map(|first| first.due)
    }

    pub(crate) fn mark_vanished(&mut self, id: ProcessId) {
        self.vanished.push(id);
    }

    pub(crate) fn take_vanished(&mut self) -> Vec<ProcessId> {
        std::mem::take(&mut self.vanished)
    }
}
