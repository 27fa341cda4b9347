//! Makes one thread of two, where both eBPF and a gate announce it.
//!
//! Each source gives the threads that it meets an id of its own. The first id stands, and the thread
//! ends when both sources have said so, since each knows a part of its final figures.

use rustc_hash::FxHashMap;
use tracer_format::ids::{Nanos, ProcessId, ThreadId};

use crate::{
    Sink,
    event::{BlockEvents, Counts, Event, Fact, HeapEvent, Input, Kind, StackCopy},
    recently_ended::RecentlyEnded,
    unwind::{Unwinder, Unwound},
};

struct Thread {
    process: ProcessId,
    tid: u32,
    /// The id that the second source has for it.
    alias: Option<ThreadId>,
    has_exited: bool,
    /// The counters of the source that sees its allocations.
    counts: Counts,
    /// What the first source to report its end has said.
    end: Option<End>,
}

#[derive(Clone, Copy)]
struct End {
    time: Nanos,
    run_time: Nanos,
}

pub struct ThreadUnion<S> {
    sink: S,
    threads: FxHashMap<ThreadId, Thread>,
    by_tid: FxHashMap<(ProcessId, u32), ThreadId>,
    by_alias: FxHashMap<ThreadId, ThreadId>,
    ended: RecentlyEnded<ProcessId>,
}

impl<S: Sink> ThreadUnion<S> {
    pub fn new(sink: S) -> Self {
        let (threads, by_tid, by_alias, ended) = Default::default();
        Self { sink, threads, by_tid, by_alias, ended }
    }

    fn resolve(&self, id: &mut ThreadId) {
        *id = self.by_alias.get(id).copied().unwrap_or(*id);
    }

    /// Returns whether the thread is new, and otherwise changes `id` to the one that it has.
    fn announce(&mut self, process: ProcessId, tid: u32, id: &mut ThreadId) -> bool {
        let first = self.by_tid.get(&(process, tid)).copied().filter(|first| first != id);
        if let Some(first) = first
            && let Some(thread) = self.threads.get_mut(&first)
            && *thread.alias.get_or_insert(*id) == *id
        {
            self.by_alias.insert(std::mem::replace(id, first), first);
            return false;
        }
        self.by_tid.insert((process, tid), *id);
        let (alias, has_exited, counts, end) = Default::default();
        self.threads.entry(*id).or_insert(Thread { process, tid, alias, has_exited, counts, end });
        true
    }

    fn best_counts(&mut self, id: ThreadId, counts: &mut Counts) {
        if let Some(thread) = self.threads.get_mut(&id) {
            thread.counts = std::cmp::max_by_key(thread.counts, *counts, |counts| counts.calls);
            *counts = thread.counts;
        }
    }

    /// Returns the end to report, once both sources have reported it.
    fn end(&mut self, id: ThreadId, end: End) -> Option<End> {
        let Some(thread) = self.threads.get_mut(&id) else { return Some(end) };
        if self.by_tid.get(&(thread.process, thread.tid)) == Some(&id) {
            self.by_tid.remove(&(thread.process, thread.tid));
        }
        if thread.alias.is_some() && thread.end.is_none() {
            thread.end = Some(end);
            return None;
        }
        let thread = self.threads.remove(&id)?;
        thread.alias.inspect(|alias| _ = self.by_alias.remove(alias));
        // Only eBPF knows the time that the thread has run, and when it really ended.
        thread.end.into_iter().chain([end]).max_by_key(|end| end.run_time)
    }

    /// Drops what is left of a process that ended a while ago, if events were lost.
    fn forget_oldest(&mut self, process: ProcessId) {
        let Some(oldest) = self.ended.insert(process) else { return };
        self.threads.retain(|_, thread| thread.process != oldest);
        self.by_tid.retain(|&(process, _), _| process != oldest);
        self.by_alias.retain(|_, first| self.threads.contains_key(first));
    }

    /// Returns `None` for an event that the other source has reported, or will.
    fn unite(&mut self, mut event: Event) -> Option<Event> {
        match &mut event.kind {
            Kind::ThreadStart { thread, tid, .. } => {
                self.announce(event.process, *tid, thread).then_some(())?
            }
            Kind::ThreadExit { thread, .. } => {
                self.resolve(thread);
                let known = self.threads.get_mut(thread);
                known.is_none_or(|it| !std::mem::replace(&mut it.has_exited, true)).then_some(())?
            }
            Kind::ThreadEnd { thread, counts, run_time } => {
                self.resolve(thread);
                self.best_counts(*thread, counts);
                End { time: event.time, run_time: *run_time } =
                    self.end(*thread, End { time: event.time, run_time: *run_time })?;
            }
            Kind::ProcessEnd { .. } => self.forget_oldest(event.process),
            Kind::Alloc(sample) => self.resolve(&mut sample.by.thread),
            Kind::Pool(pool) => self.resolve(&mut pool.by.thread),
            Kind::PerfSample(sample) => self.resolve(&mut sample.thread),
            Kind::Heap(HeapEvent::Free(by, _) | HeapEvent::Release(by, _)) => {
                self.resolve(&mut by.thread)
            }
            Kind::Heap(HeapEvent::Commit(thread) | HeapEvent::Restore(thread, _))
            | Kind::Resume(thread)
            | Kind::ThreadCost { thread, .. }
            | Kind::ThreadName(thread, _)
            | Kind::Region(thread, _) => self.resolve(thread),
            _ => {}
        }
        Some(event)
    }
}

impl<S: Sink> Sink for ThreadUnion<S> {
    fn input(&mut self, mut input: Input) {
        match &mut input {
            Input::BlockedThread { process, thread, .. } => {
                self.announce(*process, thread.tid, &mut thread.thread);
            }
            Input::Fact(Fact::Counts(threads)) => {
                for each in threads {
                    self.resolve(&mut each.thread);
                    self.best_counts(each.thread, &mut each.counts);
                }
            }
            _ => {}
        }
        self.sink.input(input);
    }

    fn event(&mut self, event: Event, stack: Option<StackCopy>) {
        if let Some(event) = self.unite(event) {
            self.sink.event(event, stack);
        }
    }

    fn unwound_event(&mut self, event: Event, stack: Unwound) {
        if let Some(event) = self.unite(event) {
            self.sink.unwound_event(event, stack);
        }
    }

    fn block_events(&mut self, process: ProcessId, mut blocks: BlockEvents) {
        if !self.by_alias.is_empty() {
            blocks.events.iter_mut().for_each(|event| self.resolve(&mut event.by.thread));
        }
        self.sink.block_events(process, blocks);
    }

    fn unwinder(&mut self) -> &mut Unwinder {
        self.sink.unwinder()
    }

    fn flush(&mut self, until: Option<Nanos>) {
        self.sink.flush(until);
    }

    fn is_full(&self) -> bool {
        self.sink.is_full()
    }
}
