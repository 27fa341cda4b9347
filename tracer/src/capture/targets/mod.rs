//! The traced processes, and keeping probes on whatever allocators they map.

mod anchor;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc::Sender},
};

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::{event::kind, state::command};

use super::{
    Clock,
    kernel::{Kernel, refusal},
    mailbox::Mailbox,
    perf::Events,
    prober::{Prober, Subject},
    programs::{Closer, Link},
    sleepers,
};
use crate::{
    binary::{Binary, Library},
    event::Input,
    ids::ProcessId,
    procfs::{self, Root},
    recording::{Caveat, Limit, Memory, Probed, Record},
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
    /// The binaries that have been looked at.
    examined: FxHashSet<usize>,
    /// Those with an allocator.
    probed: Vec<Arc<Binary>>,
    links: Vec<Link>,
    /// The links that die with the anchor.
    anchored: Vec<Link>,
    wants_probes: bool,
    stepped: bool,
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
    heap: bool,
    by_pid: BTreeMap<u32, Target>,
    /// By thread id. An entry outlasts its target, since word of the thread's exit may come later.
    anchors: FxHashMap<u32, Subject>,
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
        heap: bool,
    ) -> Self {
        let (mailbox, closer, by_pid, anchors) = Default::default();
        Self {
            kernel,
            prober,
            events,
            mailbox,
            closer,
            library,
            inputs,
            clock,
            heap,
            by_pid,
            anchors,
            stopped: false,
        }
    }

    /// Starts on a process that is running.
    /// `off_cpu` is the source under which its blocked threads count, if that is sampled.
    pub fn attach(&mut self, pid: u32, off_cpu: Option<u32>) -> Result<()> {
        let (process, time) = (ProcessId(self.kernel.command([command::SERIAL])), self.clock.now());
        self.send(Input::Attached { process, time, pid, name: procfs::name(pid) });
        let tids: Vec<_> = procfs::threads(pid).collect();
        let presets =
            tids.iter().filter_map(|&tid| Some((off_cpu?, tid, self.kernel.preset(process, tid)?)));
        let presets: Vec<_> = presets.collect();
        // Its mappings must be known before its first sample, and none may be missed after that.
        self.announce_mappings(pid, process)?;
        if !self.events.cover_running(pid, &mut self.kernel)? {
            self.caveat(process, Limit::EventsPartial);
        }
        let enrolled = self.kernel.command([command::ENROLL, pid.into(), process.0.into()]);
        anyhow::ensure!(enrolled != 0, "too many processes; raise --max-threads");
        for sleeper in presets
            .into_iter()
            .filter_map(|(source, tid, thread)| sleepers::read(thread, pid, tid, source))
        {
            self.send(Input::Sleeper(process, time, sleeper));
        }
        self.update(pid, process, Timing::InTime)
    }

    fn announce_mappings(&self, pid: u32, process: ProcessId) -> Result<()> {
        let (root, mappings) =
            look_at(procfs::live_thread(pid, |_| false).context("it has exited")?)?;
        self.send(Input::Snapshot { process, root, mappings });
        Ok(())
    }

    /// Looks at a process that has called `exec`.
    pub fn executed(&mut self, pid: u32, timing: Timing) {
        let Some(process) = self.kernel.process(pid).filter(|_| !self.stopped) else { return };
        if self.events.renew(pid, timing != Timing::Late, &mut self.kernel).is_err() {
            self.caveat(process, Limit::EventsPartial);
        }
        self.refresh(pid, timing);
    }

    /// Gives a new thread the group of events, if there is one.
    pub fn add_group(&mut self, task: u32) {
        let Err(error) = self.events.add_group(task, &mut self.kernel) else { return };
        log::debug!("group of thread {task}: {error}");
        self.send(Input::SampleLosses(1));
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
            None => {
                let anchor = procfs::live_thread(pid, |_| false).context("it has exited")?;
                let (examined, probed, links, anchored) = Default::default();
                let subject = Subject { id, pid, anchor };
                self.sample_memory(subject);
                self.anchors.insert(anchor, subject);
                Target {
                    subject,
                    examined,
                    probed,
                    links,
                    anchored,
                    wants_probes: self.heap,
                    stepped: false,
                }
            }
        };
        target.stepped = timing == Timing::Stepped;
        let result = self.examine(&mut target, timing);
        self.by_pid.insert(pid, target);
        result
    }

    fn examine(&mut self, target: &mut Target, timing: Timing) -> Result<()> {
        let Subject { id, pid, anchor } = target.subject;
        let (root, mappings) = look_at(anchor)?;
        anyhow::ensure!(
            self.kernel.process(pid) == Some(id) && !mappings.is_empty(),
            "it has exited"
        );
        let binaries = mappings.iter().filter_map(|mapping| {
            let opened = self.library.open(&root, mapping);
            let stays = || procfs::mappings(anchor).is_ok_and(|now| now.contains(mapping));
            let note = |error: &std::io::Error| {
                // What is no regular file, such as a graphics driver's memory, holds no allocator.
                if self.heap && error.kind() != std::io::ErrorKind::Unsupported && stays() {
                    let reason = format!(
                        "{} cannot be read ({error}), so any allocator in it is missed",
                        mapping.path.display()
                    );
                    self.caveat(id, Limit::NotProbed(reason));
                }
            };
            opened.inspect_err(note).ok()?
        });
        let binaries: Vec<_> =
            binaries.filter(|binary| target.examined.insert(binary.number)).collect();
        self.send(Input::Snapshot { process: id, root, mappings });
        if !self.heap {
            return Ok(());
        }
        for binary in binaries {
            let plan = self.prober.plan(&binary);
            plan.limits.iter().for_each(|limit| self.caveat(id, limit.clone()));
            if plan.allocators.is_empty() || !target.wants_probes {
                continue;
            }
            if let Err(error) = self.probe(target, &binary, true) {
                self.stop_heap(target);
                return Err(refusal(&format!("the probes on {}", binary.path.display()), error));
            }
            target.probed.push(binary);
            plan.allocators
                .iter()
                .for_each(|&allocator| self.note(id, Probed { process: id, allocator }));
            if timing == Timing::Late {
                self.caveat(id, Limit::ProbedLate);
            }
        }
        Ok(())
    }

    /// Marks in the ring that all is told of a process whose heap figures have ended.
    pub fn settle(&mut self, process: ProcessId) {
        let runs = |subject: &Subject| self.kernel.process(subject.pid) == Some(process);
        self.anchors.retain(|_, subject| subject.id != process || runs(subject));
        self.mailbox.post(kind::SETTLED, process, 0, self.clock.monotonic());
    }

    /// Lets go of the processes that have ended.
    pub fn review(&mut self) {
        let current: FxHashSet<_> =
            self.by_pid.keys().filter_map(|&pid| self.kernel.process(pid)).collect();
        self.drop_if(|target| !current.contains(&target.subject.id));
        self.events.review(&mut self.kernel);
    }

    pub fn sample_all_memory(&self) {
        self.by_pid.values().for_each(|target| self.sample_memory(target.subject));
    }

    fn sample_memory(&self, Subject { id, pid, anchor }: Subject) {
        // After an `exec`, the figures are another program's.
        if let Some(usage) = procfs::usage(anchor).filter(|_| self.kernel.process(pid) == Some(id))
        {
            let procfs::Usage { resident, anonymous, data } = usage;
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
        target.probed.clear();
        self.closer.close(target.links.drain(..).chain(target.anchored.drain(..)));
    }

    /// Silences every program at once, and starts to take all probes off.
    pub fn stop(&mut self) {
        self.sample_all_memory();
        self.kernel.command([command::STOP]);
        self.stopped = true;
        self.drop_if(|_| true);
        self.closer.close([self.events.close()]);
    }

    fn drop_if(&mut self, gone: impl Fn(&Target) -> bool) {
        for (_, target) in self.by_pid.extract_if(.., |_, target| gone(target)) {
            self.closer.close(target.links.into_iter().chain(target.anchored));
        }
    }

    fn caveat(&self, process: ProcessId, limit: Limit) {
        self.note(process, Caveat { process, time: self.clock.now(), limit });
    }

    fn note(&self, process: ProcessId, record: impl Into<Record>) {
        self.send(Input::Note(process, record.into()));
    }

    pub fn send(&self, input: Input) {
        // The drain is gone only once the window has ended.
        let _ = self.inputs.send(input);
    }
}

fn look_at(task: u32) -> Result<(Arc<Root>, Vec<procfs::Mapping>)> {
    let read = Root::of(task).and_then(|root| Ok((Arc::new(root), procfs::mappings(task)?)));
    read.context("its files cannot be read; run as root, or add CAP_SYS_PTRACE")
}
