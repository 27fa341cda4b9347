//! The traced processes, and keeping an engine on whatever allocators they map.

mod anchor;
mod arrival;
mod code;
mod departure;
mod engines;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, mpsc::Sender},
};

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::event::kind;
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{Caveat, Limit, Memory, PoolProbed, Record, SampleLosses},
};
use tracer_linux::{
    binary::{Binary, Library},
    container::Containers,
    procfs::{self, FileKey},
};

pub use self::{
    arrival::GRACE,
    engines::{EngineChoice, Engines},
};
use super::{
    Clock,
    closer::Closer,
    kernel::Kernel,
    mailbox::Mailbox,
    perf::Events,
    prober::{Hook, Prober, Subject},
    programs::Link,
};
use crate::{
    event::{Fact, Input},
    inject::{Gate, View},
};

/// Whether a process can have run the code that is about to be probed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// No: it is stopped. Or its window only begins with the probes.
    InTime,
    /// It is stopped, and will be after each system call, so word of its mappings can be ignored.
    Stepped,
    Late,
}

struct Target {
    subject: Subject,
    /// The binaries that it maps or has probes in. One keeps its number for as long as it is here.
    examined: FxHashMap<FileKey, Arc<Binary>>,
    /// When its mappings were last read.
    looked: Nanos,
    hooks: Vec<Hook>,
    gate: Option<Gate>,
    /// The address space that we have mapped for it, which is no growth of the process.
    gate_space: u64,
    /// How often a look at it was put off for its preloaded gate to start.
    deferrals: u32,
    links: Vec<Link>,
    /// The links that die with the anchor.
    anchored: Vec<Link>,
    wants_probes: bool,
    stepped: bool,
    leaving: bool,
}

/// What is traced of each process, and how processes are come by.
pub struct Scope {
    pub heap: bool,
    pub engines: Engines,
    /// The source under which blocked threads count, if that is sampled.
    pub off_cpu: Option<u32>,
    pub searching: bool,
}

pub struct Targets {
    pub kernel: Kernel,
    pub prober: Prober,
    pub events: Events,
    pub mailbox: Mailbox,
    pub closer: Closer,
    library: Arc<Library>,
    inputs: Sender<Input>,
    clock: Clock,
    scope: Scope,
    by_pid: BTreeMap<u32, Target>,
    /// New processes that are yet to be looked at, and when.
    arriving: VecDeque<(Nanos, u32)>,
    /// Processes whose end will be told again at the next review, in case it was lost.
    departed: Vec<ProcessId>,
    containers: Containers,
    /// By thread id. An entry outlasts its target, since word of the thread's exit may come later.
    anchors: FxHashMap<u32, Subject>,
    /// The thread that the supervisor has stopped for what is being done.
    held: Option<u32>,
    stopped: bool,
}

impl Targets {
    pub fn new(
        kernel: Kernel,
        prober: Prober,
        events: Events,
        library: Arc<Library>,
        inputs: Sender<Input>,
        clock: Clock,
        scope: Scope,
    ) -> Self {
        let (mailbox, closer, by_pid, anchors, arriving, departed, containers) = Default::default();
        Self {
            kernel,
            prober,
            events,
            mailbox,
            closer,
            library,
            inputs,
            clock,
            scope,
            by_pid,
            arriving,
            departed,
            containers,
            anchors,
            held: None,
            stopped: false,
        }
    }

    /// For the ptracer of a task that is stopped with no signal to deliver.
    pub fn holding(&mut self, task: u32, work: impl FnOnce(&mut Self)) {
        self.held = Some(task);
        work(self);
        self.held = None;
    }

    /// Looks at a process that has called `exec`.
    pub fn executed(&mut self, pid: u32, timing: Timing) {
        let Some(process) = self.kernel.process(pid).filter(|_| !self.stopped) else { return };
        if self.events.renew(pid, timing != Timing::Late, &mut self.kernel).is_err() {
            self.caveat(process, Limit::EventsPartial);
        }
        if timing == Timing::Late { self.refresh_soon(pid) } else { self.refresh(pid, timing) }
    }

    /// Gives a new thread the group of events, if there is one.
    pub fn add_group(&mut self, task: u32) {
        let Err(error) = self.events.add_group(task, &mut self.kernel) else { return };
        log::debug!("group of thread {task}: {error}");
        self.send(Fact::Record(SampleLosses { samples: 1 }.into()));
    }

    /// Looks at a process that may be new, have called `exec` or have mapped a library.
    pub fn refresh(&mut self, pid: u32, timing: Timing) {
        let Some(process) = self.kernel.process(pid).filter(|_| !self.stopped) else { return };
        if timing == Timing::Late && self.by_pid.get(&pid).is_some_and(|it| it.stepped) {
            return;
        }
        // Word of the anchor's exit may have been lost, or be on its way.
        let anchor = self
            .by_pid
            .get(&pid)
            .map(|it| it.subject)
            .filter(|it| it.id == process)
            .map(|it| it.anchor);
        if let Some(anchor) = anchor.filter(|&anchor| procfs::usage(anchor).is_none())
            && procfs::live_thread(pid, |_| false).is_some()
        {
            self.move_from(anchor, &|_| false, Timing::Late);
        }
        if let Err(error) = self.update(pid, process, timing) {
            log::debug!("process {pid}: {error:#}");
            let gone = procfs::live_thread(pid, |_| false).is_none()
                || self.kernel.process(pid) != Some(process);
            self.caveat(
                process,
                if gone { Limit::ProbedLate } else { Limit::NotProbed(format!("{error:#}")) },
            );
        }
    }

    fn update(&mut self, pid: u32, id: ProcessId, timing: Timing) -> Result<()> {
        self.drop_if(|target| target.subject.pid == pid && target.subject.id != id);
        let mut target = match self.by_pid.remove(&pid) {
            Some(target) => target,
            None => self.welcome(pid, id)?,
        };
        target.stepped = timing == Timing::Stepped;
        let result = self.examine(&mut target, timing);
        self.by_pid.insert(pid, target);
        result
    }

    fn examine(&mut self, target: &mut Target, timing: Timing) -> Result<()> {
        let Subject { id, pid, anchor } = target.subject;
        target.looked = self.clock.now();
        let (root, mappings) = procfs::look_at(anchor)?;
        anyhow::ensure!(
            self.kernel.process(pid) == Some(id) && !mappings.is_empty(),
            "it has exited"
        );
        let code = self.open_code(target, &root, &mappings);
        self.send(Input::Snapshot { process: id, root: root.clone(), mappings });
        let view = View { pid, task: anchor, root: &root, code: &code };
        if self.scope.heap && self.defers(target, &view, timing) {
            return Ok(());
        }
        let fresh = self.note_examined(target, &code);
        if !self.scope.heap {
            return Ok(());
        }
        for binary in &fresh {
            self.prober.plan(binary).limits.iter().for_each(|it| self.caveat(id, it.clone()));
        }
        if !target.wants_probes {
            return Ok(());
        }
        let covered = self
            .cover_allocators(target, &view)
            .and_then(|allocators| Ok(self.cover_pools(target, &fresh)? || allocators));
        if covered.inspect_err(|_| self.stop_heap(target))? && timing == Timing::Late {
            self.caveat(id, Limit::ProbedLate);
        }
        Ok(())
    }

    /// Returns whether there were any.
    fn cover_pools(&mut self, target: &mut Target, binaries: &[Arc<Binary>]) -> Result<bool> {
        let (process, known) = (target.subject.id, target.hooks.len());
        for binary in binaries {
            let plan = self.prober.plan(binary);
            if !plan.pools.is_empty() {
                self.add_hook(target, Hook::Pools(binary.clone()))?;
            }
            plan.pools
                .iter()
                .for_each(|it| self.note(process, PoolProbed { process, pool: it.number }));
        }
        Ok(target.hooks.len() > known)
    }

    /// Without those that are held on their way out.
    pub fn subjects(&self) -> Vec<Subject> {
        self.by_pid.values().filter(|it| !it.leaving).map(|target| target.subject).collect()
    }

    /// The process of a thread that is held on its way out, the first time that it is asked for.
    pub fn take_leaving(&mut self, task: u32) -> Option<Subject> {
        let target = self.by_pid.get_mut(&procfs::process_of(task)?).filter(|it| !it.leaving)?;
        target.leaving = true;
        let subject = Subject { anchor: task, ..target.subject };
        self.sample_memory(subject);
        Some(subject)
    }

    fn sample_all_memory(&self) {
        self.by_pid.values().for_each(|target| self.sample_memory(target.subject));
    }

    fn sample_memory(&self, Subject { id, pid, anchor }: Subject) {
        // After an `exec`, the figures are another program's.
        if let Some(usage) = procfs::usage(anchor).filter(|_| self.kernel.process(pid) == Some(id))
        {
            let procfs::Usage { resident, anonymous, data } = usage;
            let data = data.saturating_sub(self.by_pid.get(&pid).map_or(0, |it| it.gate_space));
            self.note(
                id,
                Memory { process: id, time: self.clock.now(), resident, anonymous, data },
            );
        }
    }

    /// Takes the heap probes off a process that they cost `share` of a core.
    pub fn relieve(&mut self, process: ProcessId, share: f64) {
        let pid = self.by_pid.values().find(|it| it.subject.id == process).map(|it| it.subject.pid);
        if let Some(mut target) = pid.and_then(|pid| self.by_pid.remove(&pid)) {
            self.caveat(process, Limit::TooCostly(share));
            self.stop_heap(&mut target);
            self.by_pid.insert(target.subject.pid, target);
        }
    }

    /// The mark goes into the ring first. After it, frees would be missed before allocations are.
    fn stop_heap(&mut self, target: &mut Target) {
        self.mailbox.post(kind::HEAP_END, target.subject.id, 0, self.clock.monotonic());
        self.mailbox.deliver_all(&mut self.kernel);
        target.wants_probes = false;
        target.hooks.clear();
        self.close_gate(target);
        self.closer.close(target.links.drain(..).chain(target.anchored.drain(..)));
    }

    fn caveat(&self, process: ProcessId, limit: Limit) {
        self.note(process, Caveat { process, time: self.clock.now(), limit });
    }

    fn note(&self, process: ProcessId, record: impl Into<Record>) {
        self.send(Fact::Note(process, record.into()));
    }

    pub fn send(&self, input: impl Into<Input>) {
        // The drain is gone only once the window has ended.
        let _ = self.inputs.send(input.into());
    }
}
