//! Taking on a process: one that runs already, or a child or a new program of a traced one.

use anyhow::{Context, Result, ensure};
use tracer_common::state::command;
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::{self, Limit},
};
use tracer_linux::procfs;

use super::{Target, Targets, Timing};
use crate::{
    capture::{prober::Subject, sleepers},
    event::{Fact, Input},
};

/// How long a search leaves a new process alone. Most of a host's processes end or call `exec`
/// sooner, and probing those would cost more than they run.
pub const GRACE: Nanos = SECOND / 50;

impl Targets {
    /// Starts on a process that is running.
    pub fn attach(&mut self, pid: u32) -> Result<()> {
        let process = self.enroll(pid)?;
        self.update(pid, process, Timing::InTime)
    }

    /// The same for a process that a search found, unless it is traced. Once it is, a failure is
    /// a caveat. Returns whether it is new.
    pub fn adopt(&mut self, pid: u32) -> Result<bool> {
        if self.stopped || self.kernel.is_enrolled(pid) {
            return Ok(false);
        }
        self.enroll(pid)?;
        self.refresh(pid, Timing::InTime);
        Ok(true)
    }

    fn enroll(&mut self, pid: u32) -> Result<ProcessId> {
        // Its mappings must be known before its first sample. They are read again once it is
        // enrolled, so that none is missed in between.
        let task = procfs::live_thread(pid, |_| false).context("it has exited")?;
        let (root, mappings) = procfs::look_at(task)?;
        let (process, time) = (ProcessId(self.kernel.command([command::SERIAL])), self.clock.now());
        self.send(Fact::Attached { process, time, pid, name: procfs::name(pid) });
        self.send(Input::Snapshot { process, root, mappings });
        self.register(pid, process, time).inspect_err(|_| self.departed.push(process))?;
        if !self.by_pid.contains_key(&pid) && procfs::has_ended(pid) {
            self.kernel.withdraw(pid);
            self.departed.push(process);
        }
        Ok(process)
    }

    fn register(&mut self, pid: u32, process: ProcessId, time: Nanos) -> Result<()> {
        let mut presets = Vec::new();
        if let Some(source) = self.scope.off_cpu {
            let preset = |tid| Some((source, tid, self.kernel.preset(process, tid)?));
            presets.extend(procfs::threads(pid).filter_map(preset));
        }
        self.cover(pid, process)?;
        let enrolled = self.kernel.command([command::ENROLL, pid.into(), process.0.into()]);
        ensure!(enrolled != 0, "too many processes; raise --max-threads");
        for (source, tid, thread) in presets {
            if let Some(sleeper) = sleepers::read(thread, pid, tid, source) {
                self.send(Input::Sleeper(process, time, sleeper));
            }
        }
        Ok(())
    }

    fn cover(&mut self, pid: u32, process: ProcessId) -> Result<()> {
        if !self.events.cover_running(pid, &mut self.kernel)? {
            self.caveat(process, Limit::EventsPartial);
        }
        Ok(())
    }

    /// The first look at a process that the kernel side has enrolled.
    pub(super) fn welcome(&mut self, pid: u32, id: ProcessId) -> Result<Target> {
        let anchor = procfs::live_thread(pid, |_| false).context("it has exited")?;
        let subject = Subject { id, pid, anchor };
        self.sample_memory(subject);
        self.anchors.insert(anchor, subject);
        if let Some(found) = self.containers.of(anchor) {
            let (runtime, name) = (found.runtime.into(), found.name);
            self.note(id, recording::Container { process: id, id: found.id, runtime, name });
        }
        if self.events.lacks(pid) && self.cover(pid, id).is_err() {
            self.caveat(id, Limit::EventsPartial);
        }
        let (examined, hooks, links, anchored) = Default::default();
        let wants_probes = self.scope.heap;
        Ok(Target {
            subject,
            examined,
            looked: 0,
            hooks,
            gate: None,
            gate_space: 0,
            deferrals: 0,
            links,
            anchored,
            wants_probes,
            stepped: false,
            leaving: false,
        })
    }

    /// As [`Self::refresh_soon`], unless it has been looked at since `time`. So one look serves for
    /// any number of mappings.
    pub fn refresh_since(&mut self, pid: u32, time: Nanos) {
        let known =
            self.by_pid.get(&pid).filter(|it| Some(it.subject.id) == self.kernel.process(pid));
        if known.is_none_or(|it| it.looked <= time) {
            self.refresh_soon(pid);
        }
    }

    /// Looks at a process that runs on meanwhile.
    pub fn refresh_soon(&mut self, pid: u32) {
        let known = self.by_pid.get(&pid).map(|target| target.subject.id);
        if !self.scope.searching || (known.is_some() && known == self.kernel.process(pid)) {
            self.refresh(pid, Timing::Late);
        } else if self.arriving.iter().all(|waiting| waiting.1 != pid) {
            self.arriving.push_back((self.clock.now() + GRACE, pid));
        }
    }

    /// Looks at one process whose grace is over, and returns when the next one's is.
    pub fn refresh_due(&mut self) -> Option<Nanos> {
        let now = self.clock.now();
        while let Some((_, pid)) = self.arriving.pop_front_if(|waiting| waiting.0 <= now) {
            if self.kernel.process(pid).is_some() {
                self.refresh(pid, Timing::Late);
                break;
            }
        }
        self.arriving.front().map(|waiting| waiting.0)
    }
}
