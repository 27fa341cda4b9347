//! Sources of events, and the interface that the rest of the capture has to them.
//!
//! A backend has two halves, because its buffers must be emptied while a slow attach goes on. The
//! control loop drives the [`Backend`], and the merge thread polls the [`EventSource`].

pub mod ebpf;
pub mod engines;
mod outbox;
pub mod polling;
mod region;
pub mod shm;

use std::{ffi::CString, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tracer_common::seccomp::Instruction;
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::Source,
};
use tracer_linux::{
    binary::Library,
    procfs::{AddedMemory, Mapping, Root},
    sys::process::InheritedState,
};

pub(crate) use self::outbox::Message;
pub use self::outbox::Outbox;
use crate::{
    Progress, Sink,
    event::{Event, ThreadCounts, TrapCosts, UntracedExec},
    inspect::ExitingThread,
    ledger::Request,
    process_table::{IdAllocator, Process},
};

/// A backend that is ready to trace, but is not part of a capture yet.
pub trait Prepared {
    /// What it samples beside the heap.
    fn perf_sources(&self) -> PerfSources {
        PerfSources::default()
    }

    fn trap_costs(&self) -> TrapCosts {
        TrapCosts::default()
    }

    fn connect(self: Box<Self>, context: Context) -> Result<Connected>;
}

#[derive(Clone, Default)]
pub struct PerfSources {
    pub sources: Vec<Source>,
    /// The index of the source that samples all CPU time.
    pub whole_cpu: Option<u32>,
}

/// What a capture shares with its backend.
#[derive(Clone)]
pub struct Context {
    pub ids: IdAllocator,
    pub library: Arc<Library>,
    pub outbox: Outbox,
}

pub struct Connected {
    pub backend: Box<dyn Backend>,
    /// The merge sleeps on the first.
    pub events: Vec<Box<dyn EventSource>>,
}

/// Whether a process can have run code before that code is instrumented.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// No: the trace of this process begins with the instrumentation.
    AtAttach,
    /// No: we are the ptracer of this thread, and it is stopped with no signal to deliver.
    Stopped(u32),
    /// The same, and the thread will stop again after each system call.
    Stepped(u32),
    /// Yes: the process has been running since the change.
    Late,
}

impl Timing {
    pub fn stopped_thread(self) -> Option<u32> {
        match self {
            Self::Stopped(tid) | Self::Stepped(tid) => Some(tid),
            Self::AtAttach | Self::Late => None,
        }
    }
}

/// The code that a process has mapped at one moment.
pub struct MappedCode<'a> {
    pub process: Process,
    pub root: &'a Arc<Root>,
    pub mappings: &'a [Mapping],
    pub timing: Timing,
}

#[derive(PartialEq, Eq)]
pub enum Instrumented {
    Done,
    /// Probes have gone on an allocator that had none.
    NewAllocator,
}

/// A change of a traced process that a backend may have to act on.
pub enum Change {
    /// The process has entered the table.
    Added(Process),
    Executed {
        process: ProcessId,
        pid: u32,
        timing: Timing,
    },
    ThreadStarted {
        tid: u32,
        timing: Timing,
    },
    /// The live thread of the process is exiting. `next` takes its place, if any thread is left.
    LiveThreadExiting {
        process: ProcessId,
        next: Option<u32>,
        timing: Timing,
    },
}

/// Whether events of processes, threads or mappings were lost.
#[derive(PartialEq, Eq)]
pub enum Lifecycle {
    Complete,
    /// Each process has to be examined again.
    Lost,
}

/// Whether a heap that was paused can be traced again.
#[derive(PartialEq, Eq)]
pub enum Pause {
    Resumable,
    Final,
}

/// A seccomp filter, as the program of classic BPF that was installed.
pub type SeccompFilter = Vec<Instruction>;

/// The half of a backend that is told what to trace. The methods with a default are optional.
pub trait Backend: Send {
    /// Starts on a running process, and on the processes that it creates from now on.
    fn start(&mut self, code: &MappedCode, time: Nanos) -> Result<()>;

    /// For a backend that starts a command itself. Any other gets [`Self::start_at_exec`], from a ptracer.
    fn take_launcher(&mut self) -> Option<Box<dyn Launcher>> {
        None
    }

    /// Starts on a child of ours at its next `exec`.
    fn start_at_exec(&mut self, _pid: u32) -> Result<()> {
        bail!("this backend cannot trace a command from its start")
    }

    /// Releases everything that is held for a process which has ended.
    fn stop(&mut self, process: ProcessId);

    /// Stops tracing the heap of a process that goes on running.
    fn stop_heap(&mut self, process: ProcessId);

    /// Whether the gate traces the heap of a process. It limits its cost by itself.
    fn has_gate(&self, _process: ProcessId) -> bool {
        false
    }

    /// Whether the process is known to be in an `exec` or an exit that has no event yet. `/proc` may
    /// already show the next program.
    fn has_lost_its_memory(&self, _process: ProcessId) -> bool {
        false
    }

    /// Stops tracing the heap of a process because that costs the process too much.
    fn pause_heap(&mut self, process: ProcessId) -> Pause {
        self.stop_heap(process);
        Pause::Final
    }

    /// Has the next [`Self::instrument`] cover a paused process anew.
    fn resume_heap(&mut self, _process: ProcessId) {}

    /// Stops all events at once. The targets' code is not restored yet.
    fn stop_all(&mut self);

    /// The process that runs under this pid now. A backend knows of a fork, an `exec` or an exit
    /// before the table does, because the table learns of them from the backend's events.
    fn current_process(&self, pid: u32) -> Option<ProcessId>;

    /// The pids that events can come from, with those that wait for their `exec`.
    fn pids(&self) -> Vec<u32>;

    /// Whether [`Self::pids`] has this one.
    fn follows(&self, pid: u32) -> bool {
        self.pids().contains(&pid)
    }

    /// Stops following a pid whose process was gone before the backend could see it exit.
    fn withdraw(&mut self, _pid: u32) {}

    /// Covers the allocators in `code` that are not covered yet. After an error the caller stops
    /// tracing the heap.
    fn instrument(&mut self, _code: &MappedCode) -> Result<Instrumented> {
        Ok(Instrumented::Done)
    }

    /// Prepares to read Python frames for perf events, in a process that is not instrumented.
    fn find_interpreter(&mut self, _code: &MappedCode) {}

    /// Each distinct filter that any thread of a process has, read without stopping the process,
    /// which need not be traced. Strict mode is an error, and so is a filter that cannot be read.
    fn seccomp_filters(&mut self, _pid: u32) -> Result<Vec<SeccompFilter>> {
        bail!("its seccomp filters can be read only with eBPF, which needs root")
    }

    fn notify(&mut self, _change: Change) {}

    /// Changes how a process is sampled.
    fn steer(&mut self, _request: Request) {}

    /// Sends the losses so far to the outbox, with every free that could not be reported in order.
    fn flush(&mut self) -> Lifecycle {
        Lifecycle::Complete
    }

    /// Ends the wait of the [`EventSource`], because the outbox has something urgent.
    fn wake(&self) {}

    /// Does a bounded amount of queued work, and returns whether more is left.
    fn work(&mut self) -> bool {
        false
    }

    /// Called about twenty times a second, to release what exited threads and processes held.
    fn tidy(&mut self) {}

    /// The counters of the threads that are running.
    fn thread_counts(&self) -> Vec<ThreadCounts> {
        Vec::new()
    }

    /// The memory that the backend has added to a process, which is not the program's.
    fn added_memory(&self, _process: ProcessId) -> AddedMemory {
        AddedMemory::default()
    }

    /// Whether heap events stop when [`Process::live_thread`] exits, until the backend is told.
    fn depends_on_live_thread(&self) -> bool {
        false
    }

    /// Whether the backend itself sent this signal, to stop the thread for its ptracer.
    fn take_own_signal(&mut self, _tid: u32, _signal: i32) -> bool {
        false
    }

    /// Says that the first targets are attached, so that work which would delay them can begin.
    fn first_targets_attached(&mut self) {}

    /// Why a pool that the user named has not been found in any process so far.
    fn missing_pool(&self) -> Option<String> {
        None
    }

    /// Restores the code of every target, after [`Self::stop_all`].
    fn restore_targets(&mut self) {}

    /// Returns the slow rest of the detaching, which the report need not wait for.
    fn take_cleanup(&mut self) -> Box<dyn FnOnce() + Send> {
        Box::new(|| {})
    }
}

pub trait Launcher: Send {
    /// Starts a command, and returns once it and all of its descendants have ended.
    fn run(
        self: Box<Self>,
        arguments: &[CString],
        inheritance: InheritedState,
        host: &mut dyn LaunchHost,
    ) -> Result<()>;
}

/// What a [`Launcher`] tells the capture.
pub trait LaunchHost {
    fn report(&mut self, progress: Progress);
    /// The process is to be entered in the table. It needs no instrumenting.
    fn started(&mut self, process: ProcessId, pid: u32);
    /// This thread is about to end its process, and waits for the memory to be read. `release` lets
    /// it go on, and may be called later from another thread.
    fn exiting(&mut self, thread: ExitingThread, release: Box<dyn FnOnce() + Send>);
}

/// What an [`EventSource`] shows the moment that it reads it, ahead of the events' order.
pub enum Notice<'a> {
    Event(&'a Event),
    UntracedExec(UntracedExec),
    /// This process may have mapped or unmapped code before `time`.
    CodeChanged {
        process: ProcessId,
        time: Nanos,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Polled {
    Nothing,
    Some,
    /// It stopped at its limit for one call.
    More,
}

/// The half of a backend that is polled. It keeps the events that it has read until they are due.
pub trait EventSource: Send {
    /// Sleeps for `timeout`, or until there is something urgent to read.
    fn wait(&mut self, timeout: Duration) {
        std::thread::sleep(timeout);
    }

    /// Reads new events. `now` was taken before the call.
    fn poll(&mut self, now: Nanos, notify: &mut dyn FnMut(Notice)) -> Polled;

    /// Every event from before this time has been delivered.
    fn horizon(&self) -> Nanos;

    /// Passes events on in their order, up to the first that is later than `until` or is still
    /// incomplete. Returns whether there were any.
    fn deliver(&mut self, until: Nanos, sink: &mut dyn Sink) -> bool;

    /// Says that the trace has ended: incomplete events are to be delivered as they are, and after
    /// the last one the horizon is [`Nanos::MAX`].
    fn close(&mut self);
}
