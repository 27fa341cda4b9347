//! Decides what is traced: keeps the process table and the backend in step with the processes.

mod control_loop;
mod examine;
mod order;
mod turns;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::{Fate, Memory},
};
use tracer_linux::{container::Containers, procfs};

pub use self::{control_loop::run_control_loop, order::Order};
use crate::{
    backend::{Backend, Change, Lifecycle, MappedCode, Outbox, Timing},
    event::{Fact, Input, Kind},
    process_table::{Process, ProcessTable},
};

/// How long a search leaves a new process alone. Most processes of a host end or call `exec`
/// sooner, and instrumenting those would take longer than they run.
pub const GRACE: Nanos = SECOND / 50;

pub struct Controller {
    pub backend: Box<dyn Backend>,
    table: ProcessTable,
    outbox: Outbox,
    containers: Containers,
    /// New processes are examined only after the [`GRACE`] period.
    is_searching: bool,
    is_stopped: bool,
}

/// The controller, for the threads that act on processes.
#[derive(Clone)]
pub struct SharedController(Arc<Mutex<Controller>>);

impl SharedController {
    pub fn new(
        backend: Box<dyn Backend>,
        table: ProcessTable,
        outbox: Outbox,
        is_searching: bool,
    ) -> Self {
        let containers = Containers::default();
        let controller =
            Controller { backend, table, outbox, containers, is_searching, is_stopped: false };
        Self(Arc::new(Mutex::new(controller)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Controller> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Starting on processes.
impl Controller {
    /// Starts on a running process that the user named.
    pub fn attach(&mut self, pid: u32) -> Result<()> {
        // A process that was named earlier may have forked this one since.
        if self.backend.follows(pid) {
            return Ok(());
        }
        let process = self.start(pid)?;
        self.try_examine(pid, process, Timing::AtAttach)
    }

    /// Starts on a process that a search found, and returns whether it is new. A failure to
    /// instrument it becomes a caveat of the report.
    pub fn adopt(&mut self, pid: u32) -> Result<bool> {
        if self.is_stopped || self.backend.follows(pid) {
            return Ok(false);
        }
        match self.start(pid) {
            // The fork that made it was still under way, and the backend has seen that meanwhile.
            Err(_) if self.backend.follows(pid) => return Ok(false),
            started => started?,
        };
        self.examine(pid, Timing::AtAttach);
        Ok(true)
    }

    fn start(&mut self, pid: u32) -> Result<ProcessId> {
        // The mappings must be known before the first sample. They are read again once the backend
        // has started, so that none is missed in between.
        let tid = procfs::live_thread(pid, |_| false).context("it has exited")?;
        let (root, mappings) = procfs::root_and_mappings(tid)?;
        let (process, time) = (self.table.ids().process(), self.outbox.clock.now());
        self.outbox.send(Fact::Attached { process, time, pid, name: procfs::name(pid) });
        self.outbox.send(Input::Mappings {
            process,
            root: root.clone(),
            mappings: mappings.clone(),
        });
        let known = Process { id: process, pid, live_thread: tid };
        let code = MappedCode {
            process: known,
            root: &root,
            mappings: &mappings,
            timing: Timing::AtAttach,
        };
        self.backend.start(&code, time).inspect_err(|_| self.table.mark_vanished(process))?;
        if self.table.get(pid).is_none() && procfs::has_ended(pid) {
            self.backend.withdraw(pid);
            self.table.mark_vanished(process);
        }
        Ok(process)
    }

    /// If `tid` is the live thread of its process, picks another one that `is_exiting` denies.
    pub fn thread_exiting(&mut self, tid: u32, is_exiting: &dyn Fn(u32) -> bool, timing: Timing) {
        let Some(process) = self.table.take_live_thread(tid) else { return };
        let next = procfs::live_thread(process.pid, |other| other == tid || is_exiting(other));
        if let Some(live_thread) = next {
            self.table.set_live_thread(Process { live_thread, ..process });
        }
        self.backend.notify(Change::LiveThreadExiting { process: process.id, next, timing });
    }
}

/// Stopping on processes.
impl Controller {
    /// Acts on the event of a process's exit or `exec`.
    fn ended(&mut self, process: ProcessId) {
        self.remove(process);
        self.table.forget(process);
        self.settle(process);
    }

    fn remove(&mut self, process: ProcessId) {
        self.table.remove(process);
        self.backend.stop(process);
    }

    /// The event is sent first. While probes come off, frees can be missed before allocations are.
    fn stop_heap(&mut self, process: ProcessId) {
        self.table.find_mut(process).into_iter().for_each(|entry| entry.turns.end());
        self.outbox.event(process, Kind::HeapEnd);
        self.backend.stop_heap(process);
        self.settle(process);
    }

    /// Lets the ledger close a process's figures, once it has every free that is reported late.
    fn settle(&mut self, process: ProcessId) {
        self.flush_backend();
        self.outbox.event(process, Kind::Settled);
    }

    pub fn flush_backend(&mut self) {
        if self.backend.flush() == Lifecycle::Lost {
            let now = self.outbox.clock.now();
            self.backend.pids().into_iter().for_each(|pid| self.table.schedule(pid, now));
        }
    }

    /// Finds the processes whose exit event was lost.
    fn find_vanished(&mut self) {
        // These were found by the last call. An exit event that was on its way has come by now.
        for process in self.table.take_vanished() {
            self.outbox
                .event(process, Kind::ProcessEnd { fate: Fate::Unknown, out_of_memory: false });
            self.ended(process);
        }
        let processes: Vec<_> = self.table.entries().map(|entry| entry.process).collect();
        for process in processes {
            // If we started on it in its last moment, the backend never saw it exit.
            if procfs::usage(process.live_thread).is_none()
                && procfs::has_ended(process.pid)
                && self.is_current(process)
            {
                self.backend.withdraw(process.pid);
            }
            if !self.is_current(process) {
                self.remove(process.id);
                self.table.mark_vanished(process.id);
            }
        }
    }

    /// Ends the trace, restores the targets' code, and returns the time of the end.
    pub fn stop(&mut self) -> Nanos {
        if !self.is_stopped {
            self.record_all_memory();
        }
        self.backend.stop_all();
        self.is_stopped = true;
        let end = self.outbox.clock.now();
        self.backend.restore_targets();
        end
    }
}

/// Questions about processes, and readings of their memory.
impl Controller {
    pub fn is_idle(&self) -> bool {
        self.table.is_empty() && self.backend.pids().is_empty()
    }

    /// False once the process has exited or called `exec`, when `/proc` describes another program.
    pub fn is_current(&self, process: Process) -> bool {
        self.backend.current_process(process.pid) == Some(process.id)
    }

    /// Whether heap events have stopped with a thread whose exit event has yet to arrive.
    pub fn awaits_thread_exit(&self) -> bool {
        self.backend.depends_on_live_thread()
            && self.table.live_threads().any(|tid| procfs::usage(tid).is_none())
    }

    /// The processes in the table that have not begun to exit.
    pub fn running(&self) -> Vec<Process> {
        self.table.entries().filter(|entry| !entry.is_exiting).map(|entry| entry.process).collect()
    }

    /// For a thread that is stopped as its process begins to exit. Returns the process, with that
    /// thread as its live one, unless another thread has come here first.
    pub fn process_exiting(&mut self, tid: u32) -> Option<Process> {
        let pid = procfs::process_of(tid).filter(|_| !self.is_stopped)?;
        let entry = self.table.get_mut(pid).filter(|entry| !entry.is_exiting)?;
        entry.is_exiting = true;
        let process = Process { live_thread: tid, ..entry.process };
        self.record_memory(process);
        Some(process)
    }

    fn record_all_memory(&self) {
        self.table.entries().for_each(|entry| self.record_memory(entry.process));
    }

    fn record_memory(&self, process: Process) {
        let (added, usage) =
            (self.backend.added_memory(process.id), procfs::usage(process.live_thread));
        let Some(procfs::Usage { mut resident, mut anonymous, data }) = usage else { return };
        // `statm` does not tell shared memory from the pages of files.
        if added.shared > 0 {
            let Some(own) = procfs::resident(process.live_thread).map(|it| it.without(added))
            else {
                return;
            };
            (resident, anonymous) = (own.total(), own.anonymous);
        }
        if !self.is_current(process) {
            return;
        }
        let (process, time, data) =
            (process.id, self.outbox.clock.now(), data.saturating_sub(added.data));
        self.outbox.note(process, Memory { process, time, resident, anonymous, data });
    }
}
