//! The first stage, on the merge thread: follows mappings, and turns each stack copy into an id.
//! Stack bytes go no further than this.

use std::{
    collections::hash_map::Entry,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::Sender,
    },
};

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::Runtime,
};
use tracer_linux::{
    binary::{CodeLocation, Library, MAX_MAPPED, Python},
    procfs::{Mapping, Root},
};

use super::NewStacks;
use crate::{
    Sink,
    event::{
        BlockEvents, BlockedThread, Detail, Event, Fact, Input, Kind, PerfSample, RegionEvent,
        StackCopy,
    },
    recently_ended::RecentlyEnded,
    unwind::{NewlyInterned, Unwinder, Unwound},
};

/// The most steps that may wait for the pipeline, at about a hundred bytes each.
const MAX_BACKLOG: usize = 400_000;

/// A batch of this many steps is sent without waiting for the end of the poll.
const MAX_BATCH: usize = 1024;

pub enum Step {
    Event(Event, Unwound),
    BlockedThread { process: ProcessId, time: Nanos, thread: Box<BlockedThread>, unwound: Unwound },
    Blocks(ProcessId, BlockEvents),
    Fact(Fact),
    Roll,
}

impl Step {
    /// Its share of the backlog. Block events count for more than their size, since their source can
    /// wait, and a short queue stays in the CPU's cache.
    pub fn weight(&self) -> usize {
        if let Self::Blocks(_, blocks) = self { 4 * blocks.events.len() } else { 1 }
    }
}

pub struct Batch {
    /// New frames and stacks, which go to the recorder ahead of any record that names them.
    pub new_stacks: Vec<NewStacks>,
    pub steps: Vec<Step>,
    /// No later batch has an event from before this time.
    pub until: Option<Nanos>,
    /// The weight of the steps in all waiting batches. The pipeline subtracts these when it has done
    /// them.
    pub backlog: Arc<AtomicUsize>,
}

pub struct UnwindStage {
    unwinder: Unwinder,
    library: Arc<Library>,
    roots: FxHashMap<ProcessId, Arc<Root>>,
    runtimes: FxHashMap<ProcessId, Runtime>,
    ended: RecentlyEnded<ProcessId>,
    new_stacks: Vec<NewStacks>,
    steps: Vec<Step>,
    backlog: Arc<AtomicUsize>,
    batches: Sender<Batch>,
}

impl UnwindStage {
    pub fn new(depth: u32, library: Arc<Library>, batches: Sender<Batch>) -> Self {
        let unwinder = Unwinder::new(depth as usize);
        let (roots, runtimes, ended, new_stacks, steps, backlog) = Default::default();
        Self { unwinder, library, roots, runtimes, ended, new_stacks, steps, backlog, batches }
    }

    /// Returns whether the file was found.
    fn map(&mut self, process: ProcessId, root: &Root, mapping: &Mapping) -> bool {
        if self.unwinder.mapping_count(process) >= MAX_MAPPED {
            return true;
        }
        let Ok(binary) = self.library.open(root, mapping) else { return false };
        if let Some(binary) = binary {
            if let Some(language) = binary.language() {
                let obstacle = binary.python().and_then(Result::err).cloned();
                self.note_runtime(Runtime { process, language, obstacle });
            }
            if let Some(interpreter) = Python::loaded(&binary, mapping) {
                self.unwinder.set_interpreter(process, interpreter);
            }
            self.unwinder.map(process, mapping.range.clone(), mapping.offset, binary);
        }
        true
    }

    /// Only a process's first runtime is recorded.
    fn note_runtime(&mut self, runtime: Runtime) {
        if let Entry::Vacant(entry) = self.runtimes.entry(runtime.process) {
            let record = entry.insert(runtime.clone()).clone().into();
            self.steps.push(Step::Fact(Fact::ProcessRecord(runtime.process, record)));
        }
    }

    /// A new process uses its parent's root folder until its own is known. If it ends at once, its
    /// own never is.
    fn inherit_root(&mut self, from: ProcessId, child: ProcessId) {
        if let Some(root) = self.roots.get(&from).cloned() {
            self.roots.entry(child).or_insert(root);
        }
    }

    fn forget(&mut self, process: ProcessId) {
        // Its root is needed to name its last frames.
        self.publish();
        self.unwinder.forget(process);
        self.roots.remove(&process);
        self.runtimes.remove(&process);
        self.ended.insert(process);
    }

    fn publish(&mut self) {
        let NewlyInterned { frames, stacks } = self.unwinder.take_new();
        if frames.is_empty() && stacks.is_empty() {
            return;
        }
        let roots = frames.iter().filter_map(|frame| match frame {
            CodeLocation::Generated(process, _) => {
                Some((*process, self.roots.get(process)?.clone()))
            }
            _ => None,
        });
        self.new_stacks.push(NewStacks { roots: roots.collect(), frames, stacks });
    }
}

impl Sink for UnwindStage {
    fn input(&mut self, input: Input) {
        let (process, root, mappings) = match input {
            Input::Mappings { process, root, mappings } => (process, root, mappings),
            Input::BlockedThread { process, time, mut thread } => {
                let BlockedThread { ip, sp, fp, link, stack: ref bytes, .. } = thread;
                let copy = StackCopy {
                    ip,
                    interrupted: true,
                    sp,
                    fp,
                    link,
                    base: sp,
                    bytes,
                    python: &self.unwinder.python_frames_of(process, thread.pid, thread.tid),
                    ..StackCopy::default()
                };
                let unwound = self.unwinder.unwind(process, Some(&copy), &[]);
                thread.stack = Vec::new();
                let thread = Box::new(thread);
                return self.steps.push(Step::BlockedThread { process, time, thread, unwound });
            }
            Input::Aliases(process, _) if self.ended.contains(process) => return,
            Input::Aliases(process, aliases) => return self.unwinder.add_aliases(process, aliases),
            Input::Roll => {
                self.steps.push(Step::Roll);
                self.flush(None);
                return self.unwinder.reset();
            }
            Input::Fact(fact) => {
                if let Fact::Attached { process, pid, .. } = fact {
                    self.unwinder.set_pid(process, pid);
                }
                return self.steps.push(Step::Fact(fact));
            }
        };
        if self.ended.contains(process) {
            return;
        }
        for mapping in &mappings {
            if !self.unwinder.is_mapped(process, &mapping.range) {
                self.map(process, &root, mapping);
            }
        }
        self.roots.insert(process, root);
    }

    fn event(&mut self, event: Event, stack: Option<StackCopy>) {
        let process = event.process;
        match &event.kind {
            Kind::Fork { parent, pid, .. } => {
                self.unwinder.fork(*parent, process);
                self.unwinder.set_pid(process, *pid);
                self.inherit_root(*parent, process);
                if let Some(runtime) = self.runtimes.get(parent).cloned() {
                    self.note_runtime(Runtime { process, ..runtime });
                }
            }
            Kind::Exec { replaced, pid, .. } => {
                self.unwinder.set_pid(process, *pid);
                if let Some(old) = *replaced {
                    self.inherit_root(old, process);
                    self.forget(old);
                }
            }
            Kind::ProcessEnd { .. } => self.forget(process),
            Kind::Map { pid, mapping, .. } => {
                self.unwinder.unmap(process, &mapping.range);
                // The root that we know may be its parent's.
                let known = self.roots.get(&process).cloned();
                if !known.is_some_and(|root| self.map(process, &root, mapping))
                    && let Ok(root) = Root::of(*pid)
                {
                    self.map(process, &root, mapping);
                }
                return;
            }
            Kind::Region(_, change) => {
                change.vacated().into_iter().for_each(|it| self.unwinder.unmap(process, it))
            }
            _ => {}
        }
        let unwound = match &event.kind {
            Kind::PerfSample(hit) if stack.is_some() || !hit.user => {
                self.unwinder.unwind(process, stack.as_ref(), &hit.kernel)
            }
            Kind::Region(_, RegionEvent::Map(range, _) | RegionEvent::Move { to: range, .. })
                if let Some(announced) =
                    self.unwinder.take_announced(process, range.end - range.start) =>
            {
                announced
            }
            _ => stack
                .map_or(Unwound::LOST, |stack| self.unwinder.unwind(process, Some(&stack), &[])),
        };
        if let Kind::PerfSample(hit) = &event.kind
            && let Detail::Branches { source, branches } = &hit.detail
        {
            for &branch in branches {
                let kind = Kind::PerfSample(Box::new(PerfSample::plain(hit.thread, *source, 1)));
                self.steps.push(Step::Event(
                    Event { kind, ..event },
                    self.unwinder.branch(process, branch),
                ));
            }
        }
        self.steps.push(Step::Event(event, unwound));
    }

    #[inline]
    fn unwound_event(&mut self, event: Event, stack: Unwound) {
        self.steps.push(Step::Event(event, stack));
        if self.steps.len() >= MAX_BATCH {
            self.flush(None);
        }
    }

    fn block_events(&mut self, process: ProcessId, events: BlockEvents) {
        let is_large = events.events.len() >= MAX_BATCH;
        self.steps.push(Step::Blocks(process, events));
        if is_large {
            self.flush(None);
        }
    }

    fn unwinder(&mut self) -> &mut Unwinder {
        &mut self.unwinder
    }

    fn flush(&mut self, until: Option<Nanos>) {
        self.publish();
        self.backlog.fetch_add(self.steps.iter().map(Step::weight).sum(), Relaxed);
        let fresh = Vec::with_capacity(self.steps.len());
        let steps = std::mem::replace(&mut self.steps, fresh);
        let (new_stacks, backlog) = (std::mem::take(&mut self.new_stacks), self.backlog.clone());
        // The later stages end early only with an error, which the session reports.
        let _ = self.batches.send(Batch { new_stacks, steps, until, backlog });
    }

    fn is_full(&self) -> bool {
        self.backlog.load(Relaxed) > MAX_BACKLOG
    }
}
