//! The first stage, on the draining thread: follows mappings and turns each stack copy into an id.
//! Stack bytes end here.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
    mpsc::Sender,
};

use rustc_hash::FxHashMap;
use tracer_capture::{
    event::{Detail, Event, Fact, Hit, Input, Kind, Sink, Sleeper, StackCopy},
    unwind::{Unwinder, Unwound},
};
use tracer_format::ids::{Nanos, ProcessId};
use tracer_linux::{
    binary::{CodeLocation, Library, MAX_MAPPED},
    procfs::{Mapping, Root},
};

use super::{departed::Departed, recorder::Names};

/// The most steps that may wait for the pipeline, at about a hundred bytes each.
const MAX_BACKLOG: usize = 400_000;

pub enum Step {
    Event(Event, Unwound),
    Sleeper(ProcessId, Nanos, Box<Sleeper>, Unwound),
    Fact(Fact),
    Roll,
}

pub struct Batch {
    /// New frames and stacks, which go to the recorder ahead of any record that names them.
    pub names: Vec<Names>,
    pub steps: Vec<Step>,
    /// The source had no more events up to this time.
    pub until: Option<Nanos>,
    /// The steps of all batches that wait. The pipeline takes these off when it has done them.
    pub backlog: Arc<AtomicUsize>,
}

pub struct Intake {
    unwinder: Unwinder,
    library: Arc<Library>,
    roots: FxHashMap<ProcessId, Arc<Root>>,
    ended: Departed,
    names: Vec<Names>,
    steps: Vec<Step>,
    backlog: Arc<AtomicUsize>,
    batches: Sender<Batch>,
}

impl Intake {
    pub fn new(unwinder: Unwinder, library: Arc<Library>, batches: Sender<Batch>) -> Self {
        let (roots, ended, names, steps, backlog) = Default::default();
        Self { unwinder, library, roots, ended, names, steps, backlog, batches }
    }

    /// Returns whether the file was found.
    fn map(&mut self, process: ProcessId, root: &Root, mapping: &Mapping) -> bool {
        if self.unwinder.mapped(process) >= MAX_MAPPED {
            return true;
        }
        let Ok(binary) = self.library.open(root, mapping) else { return false };
        if let Some(binary) = binary {
            self.unwinder.map(process, mapping.range.clone(), mapping.offset, binary);
        }
        true
    }

    /// It stands in until the heir's own is known, which it never is if the heir ends at once.
    fn inherit_root(&mut self, from: ProcessId, heir: ProcessId) {
        if let Some(root) = self.roots.get(&from).cloned() {
            self.roots.entry(heir).or_insert(root);
        }
    }

    fn forget(&mut self, process: ProcessId) {
        // Its root is needed to name its last frames.
        self.publish();
        self.unwinder.forget(process);
        self.roots.remove(&process);
        self.ended.insert(process);
    }

    fn publish(&mut self) {
        let (frames, stacks) = self.unwinder.take_fresh();
        if frames.is_empty() && stacks.is_empty() {
            return;
        }
        let roots = frames.iter().filter_map(|frame| match frame {
            CodeLocation::Generated(process, _) => {
                Some((*process, self.roots.get(process)?.clone()))
            }
            CodeLocation::InFile(..) | CodeLocation::Kernel(_) => None,
        });
        self.names.push(Names { roots: roots.collect(), frames, stacks });
    }
}

impl Sink for Intake {
    fn input(&mut self, input: Input) {
        let (process, root, mappings) = match input {
            Input::Snapshot { process, root, mappings } => (process, root, mappings),
            Input::Sleeper(process, time, mut sleeper) => {
                let (Sleeper { ip, sp, .. }, bytes) = (&sleeper, &sleeper.stack[..]);
                let copy = StackCopy {
                    ip: *ip,
                    interrupted: true,
                    replaced: (0, 0),
                    sp: *sp,
                    fp: 0,
                    top: 0,
                    base: *sp,
                    bytes,
                };
                let unwound = self.unwinder.unwind(process, Some(&copy), &[]);
                sleeper.stack = Vec::new();
                return self.steps.push(Step::Sleeper(process, time, Box::new(sleeper), unwound));
            }
            Input::Aliases(process, _) if self.ended.contains(process) => return,
            Input::Aliases(process, aliases) => return self.unwinder.alias(process, aliases),
            Input::Roll => {
                self.steps.push(Step::Roll);
                self.flush(None);
                return self.unwinder.renew();
            }
            Input::Fact(fact) => return self.steps.push(Step::Fact(fact)),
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
            Kind::Fork { parent, .. } => {
                self.unwinder.fork(*parent, process);
                self.inherit_root(*parent, process);
            }
            Kind::Exec { replaced: Some(old), .. } => {
                self.inherit_root(*old, process);
                self.forget(*old);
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
            Kind::Hit(hit) if stack.is_some() || !hit.user => {
                self.unwinder.unwind(process, stack.as_ref(), &hit.kernel)
            }
            _ => stack
                .map_or(Unwound::LOST, |stack| self.unwinder.unwind(process, Some(&stack), &[])),
        };
        if let Kind::Hit(hit) = &event.kind
            && let Detail::Branches((source, branches)) = &hit.detail
        {
            for &branch in branches {
                let (thread, source, detail) = (hit.thread, *source, Detail::Nothing);
                let kind = Kind::Hit(Box::new(Hit {
                    thread,
                    source,
                    value: 1,
                    kernel: Vec::new(),
                    user: true,
                    detail,
                }));
                self.steps.push(Step::Event(
                    Event { kind, ..event },
                    self.unwinder.branch(process, branch),
                ));
            }
        }
        self.steps.push(Step::Event(event, unwound));
    }

    fn flush(&mut self, until: Option<Nanos>) {
        self.publish();
        self.backlog.fetch_add(self.steps.len(), Relaxed);
        let fresh = Vec::with_capacity(self.steps.len());
        let steps = std::mem::replace(&mut self.steps, fresh);
        let (names, backlog) = (std::mem::take(&mut self.names), self.backlog.clone());
        // The later stages end early only with an error, which the session reports.
        let _ = self.batches.send(Batch { names, steps, until, backlog });
    }

    fn is_full(&self) -> bool {
        self.backlog.load(Relaxed) > MAX_BACKLOG
    }
}
