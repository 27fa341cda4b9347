//! Examines a process whose code may have changed: reads its mappings, and has them instrumented.

use anyhow::{Context, Result, ensure};
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{self, Limit},
};
use tracer_linux::procfs;

use super::{Controller, GRACE};
use crate::{
    backend::{Change, MappedCode, Timing},
    event::Input,
    process_table::Process,
};

/// Why a process is examined.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    /// It may be new, have called `exec` or have mapped a library.
    NewCode,
    /// Nothing is known to be missing, as in a periodic look or after the gate has been mapped.
    Routine,
}

impl Controller {
    /// Examines a process that may be new, have called `exec` or have mapped a library.
    pub fn examine(&mut self, pid: u32, timing: Timing) {
        self.examine_for(Cause::NewCode, pid, timing)
    }

    fn examine_for(&mut self, cause: Cause, pid: u32, timing: Timing) {
        let Some(id) = self.current_process(pid) else { return };
        if timing == Timing::Late && self.table.get(pid).is_some_and(|entry| entry.is_stepped) {
            return;
        }
        // The exit event of the live thread may have been lost, or may still be on its way.
        if let Some(known) = self.table.get(pid).map(|it| it.process).filter(|it| it.id == id)
            && procfs::usage(known.live_thread).is_none()
            && procfs::live_thread(pid, |_| false).is_some()
        {
            self.thread_exiting(known.live_thread, &|_| false, Timing::Late);
        }
        if let Err(error) = self.try_examine(pid, id, timing) {
            log::debug!("process {pid}: {error:#}");
            let examined = self.table.get(pid).map(|entry| entry.process.live_thread);
            let is_gone = procfs::live_thread(pid, |_| false).is_none()
                || self.backend.current_process(pid) != Some(id)
                || self.backend.has_lost_its_memory(id);
            // A gate has worked to the end, or goes on if the thread that we looked through has ended.
            let has_gate = self.backend.has_gate(id);
            if has_gate && is_gone && cause == Cause::Routine {
                return;
            }
            if has_gate && !is_gone && examined.is_some_and(|it| procfs::usage(it).is_none()) {
                return self.table.schedule(pid, self.outbox.clock.now() + GRACE);
            }
            let limit =
                if is_gone { Limit::ProbedLate } else { Limit::NotProbed(format!("{error:#}")) };
            self.outbox.caveat(id, limit);
        }
    }

    /// Examines a process that has called `exec`.
    pub fn executed(&mut self, pid: u32, timing: Timing) {
        let Some(process) = self.current_process(pid) else { return };
        self.backend.notify(Change::Executed { process, pid, timing });
        if timing == Timing::Late { self.examine_soon(pid) } else { self.examine(pid, timing) }
    }

    /// Examines a process unless that has been done since `time`, so that one examination serves
    /// for any number of new mappings.
    pub(super) fn code_changed(&mut self, pid: u32, time: Nanos) {
        let known = self.table.get(pid).filter(|entry| self.is_current(entry.process));
        if known.is_none_or(|entry| entry.examined_at <= time) {
            self.examine_soon(pid);
        }
    }

    pub(super) fn reexamine(&mut self, id: ProcessId, time: Nanos) {
        let due = self.table.find_mut(id).filter(|entry| entry.examined_at <= time);
        if let Some(process) = due.map(|entry| entry.process).filter(|&it| self.is_current(it)) {
            self.examine_for(Cause::Routine, process.pid, Timing::Late);
        }
    }

    /// Examines one process whose time has come, and returns the time of the next.
    pub(super) fn examine_due(&mut self) -> Option<Nanos> {
        let now = self.outbox.clock.now();
        while let Some(pid) = self.table.take_due(now) {
            if self.current_process(pid).is_some() {
                self.examine(pid, Timing::Late);
                break;
            }
        }
        self.table.next_due()
    }

    fn examine_soon(&mut self, pid: u32) {
        let is_known = self.table.get(pid).is_some_and(|entry| self.is_current(entry.process));
        if is_known || !self.is_searching {
            self.examine(pid, Timing::Late);
        } else {
            self.table.schedule(pid, self.outbox.clock.now() + GRACE);
        }
    }

    fn current_process(&self, pid: u32) -> Option<ProcessId> {
        self.backend.current_process(pid).filter(|_| !self.is_stopped)
    }

    pub(super) fn try_examine(&mut self, pid: u32, id: ProcessId, timing: Timing) -> Result<()> {
        self.enter(pid, id)?;
        let entry = self.table.get_mut(pid).context("it has exited")?;
        entry.is_stepped = matches!(timing, Timing::Stepped(_));
        entry.examined_at = self.outbox.clock.now();
        let process = entry.process;
        let (root, mappings) = procfs::root_and_mappings(process.live_thread)?;
        let is_running = self.is_current(process) && !self.backend.has_lost_its_memory(id);
        ensure!(is_running && !mappings.is_empty(), "it has exited");
        self.outbox.send(Input::Mappings {
            process: id,
            root: root.clone(),
            mappings: mappings.clone(),
        });
        let code = MappedCode { process, root: &root, mappings: &mappings, timing };
        self.backend.instrument(&code).map(drop).inspect_err(|_| self.stop_heap(id))
    }

    /// Enters a process that its backend instruments unasked, unless it has ended already.
    pub fn register(&mut self, pid: u32, id: ProcessId) {
        if self.current_process(pid) == Some(id) {
            drop(self.enter(pid, id));
        }
    }

    /// Makes `id` the table's process for its pid.
    fn enter(&mut self, pid: u32, id: ProcessId) -> Result<()> {
        match self.table.get(pid).map(|entry| entry.process.id) {
            Some(known) if known == id => return Ok(()),
            replaced => replaced.into_iter().for_each(|replaced| self.remove(replaced)),
        }
        let live_thread = procfs::live_thread(pid, |_| false).context("it has exited")?;
        let process = Process { id, pid, live_thread };
        self.table.add(process);
        self.record_memory(process);
        if let Some(found) = self.containers.of(live_thread) {
            let (runtime, name) = (found.runtime.into(), found.name);
            self.outbox.note(id, recording::Container { process: id, id: found.id, runtime, name });
        }
        self.backend.notify(Change::Added(process));
        Ok(())
    }
}
