//! Starts and stops the threads of a capture.

use std::{
    ffi::CString,
    sync::{
        Arc, OnceLock,
        mpsc::{self, Receiver, Sender},
    },
    thread::{Builder, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use tracer_format::ids::Nanos;
use tracer_linux::{
    binary::Library,
    sys::process::{InheritedState, raise_priority},
};

use crate::{
    Inspect, Progress, Search, Settings,
    backend::{Connected, Context, Outbox, Prepared},
    clock::Clock,
    control::{Order, SharedController, run_control_loop},
    discovery::{Discovery, descendants},
    event::UntracedExec,
    inspect::Inspector,
    launch::Launch,
    memory_poller::MemoryPoller,
    merge::{Listeners, Merge},
    pipeline::{Job, Pipeline, UnwindStage},
    process_table::ProcessTable,
    thread_union::ThreadUnion,
};

/// How many `exec` events of untraced processes may wait for the discovery thread.
const MAX_UNTRACED_EXECS: usize = 4096;
/// How long the end of a trace waits for the exit events of threads that are gone.
const THREAD_EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// A running capture. It traces nothing until it is given targets.
pub struct Capture {
    controller: RestoreOnDrop,
    outbox: Outbox,
    follows_mappings: bool,
    releases_command: bool,
    inspector: Option<Inspector>,
    /// Taken by the search.
    untraced_execs: Option<Receiver<UntracedExec>>,
    threads: Threads,
}

struct Threads {
    /// The memory poller runs until this is dropped.
    keep_polling: Sender<()>,
    memory_poller: JoinHandle<()>,
    orders: Sender<Order>,
    control_loop: JoinHandle<Nanos>,
    /// The merge runs until this is set to the time at which the trace ended.
    end: Arc<OnceLock<Nanos>>,
    merge: JoinHandle<()>,
}

/// Restores the code of the targets even if a capture is dropped without being stopped.
struct RestoreOnDrop(SharedController);

impl Drop for RestoreOnDrop {
    fn drop(&mut self) {
        self.0.lock().stop();
    }
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Builder::new().name(name.into()).spawn(work).context("cannot start a thread")
}

impl Capture {
    /// Starts the trace's clock. The results go to `jobs`, which is closed after the last.
    pub fn start(
        prepared: Box<dyn Prepared>,
        settings: &Settings,
        library: Arc<Library>,
        jobs: Sender<Job>,
    ) -> Result<Self> {
        let (clock, table) = (Clock::start(), ProcessTable::default());
        let (outbox, messages) = Outbox::new(clock);
        let (orders, order_queue) = mpsc::channel();
        let (discovery, untraced_execs) = mpsc::sync_channel(MAX_UNTRACED_EXECS);
        let (batches, batch_queue) = mpsc::channel();

        let (sources, costs) = (prepared.perf_sources(), prepared.trap_costs());
        let pipeline = Pipeline::new(settings, sources, costs, jobs, orders.clone());
        let context =
            Context { ids: table.ids().clone(), library: library.clone(), outbox: outbox.clone() };
        let Connected { backend, events } = prepared.connect(context)?;
        let controller = SharedController::new(backend, table, outbox.clone(), settings.searching);
        let unwind = UnwindStage::new(settings.depth, library, batches);
        let listeners = Listeners { control: orders.clone(), discovery };
        let merge = Merge::new(events, messages, listeners, ThreadUnion::new(unwind));
        let poller = MemoryPoller::new(controller.clone(), outbox.clone(), settings.mappings);

        spawn("pipeline", move || {
            raise_priority();
            pipeline.run(batch_queue)
        })?;
        let (end, (keep_polling, stop_polling)) = (Arc::new(OnceLock::new()), mpsc::channel());
        let (merge_end, controlled) = (end.clone(), controller.clone());
        let threads = Threads {
            merge: spawn("merge", move || merge.run(clock, merge_end))?,
            control_loop: spawn("control", move || {
                run_control_loop(controlled, clock, order_queue)
            })?,
            memory_poller: spawn("memory-poller", move || poller.run(stop_polling))?,
            keep_polling,
            orders,
            end,
        };
        let inspector = Inspector {
            controller: controller.clone(),
            outbox: outbox.clone(),
            policy: settings.inspect,
        };
        Ok(Self {
            inspector: Some(inspector).filter(|it| it.policy != Inspect::Never),
            controller: RestoreOnDrop(controller),
            outbox,
            follows_mappings: settings.mappings,
            releases_command: settings.releases_command,
            untraced_execs: Some(untraced_execs),
            threads,
        })
    }

    fn controller(&self) -> &SharedController {
        &self.controller.0
    }

    /// Returns once every process is instrumented.
    pub fn attach(&mut self, pids: &[u32]) -> Result<()> {
        let mut controller = self.controller().lock();
        let attached = pids.iter().try_for_each(|&pid| {
            controller.attach(pid).with_context(|| format!("cannot attach to {pid}"))
        });
        controller.backend.first_targets_attached();
        attached
    }

    /// Also traces the descendants that attached processes have already, and returns their pids.
    /// Failures are passed to `alert`.
    pub fn attach_descendants(&mut self, pids: &[u32], alert: impl Fn(String)) -> Vec<u32> {
        descendants::adopt(self.controller(), pids, &alert)
    }

    /// Traces the processes that `search` finds, now and until the trace ends. Returns the pids of
    /// those that run already, once they are instrumented. Failures are passed to `alert`.
    pub fn search(
        &mut self,
        search: Search,
        alert: impl Fn(String) + Send + 'static,
    ) -> Result<Vec<u32>> {
        let execs = self.untraced_execs.take().context("there is a search already")?;
        let (controller, outbox) = (self.controller().clone(), self.outbox.clone());
        let mut discovery = Discovery::new(controller, outbox, search, Box::new(alert));
        let found = discovery.scan();
        self.controller().lock().backend.first_targets_attached();
        spawn("discovery", move || discovery.run(execs))?;
        Ok(found)
    }

    /// Starts a command, and traces it and every process that it starts.
    pub fn launch(
        &self,
        arguments: Vec<CString>,
        inheritance: InheritedState,
        report: impl Fn(Progress) + Send + 'static,
    ) -> Result<()> {
        let (controller, (started, outcome)) = (self.controller().clone(), mpsc::channel());
        let memory = MemoryPoller::new(controller.clone(), self.outbox(), self.follows_mappings);
        let launch = Launch {
            controller,
            memory,
            inspector: self.inspector.clone(),
            releases_command: self.releases_command,
            report,
            outcome: started,
        };
        spawn("supervisor", move || launch.run(&arguments, inheritance))?;
        outcome.recv()?
    }

    /// What is sent here travels down the stages in order with the events.
    pub fn outbox(&self) -> Outbox {
        self.outbox.clone()
    }

    /// Why a pool has not been found in any process so far.
    pub fn missing_pool(&self) -> Option<String> {
        self.controller().lock().backend.missing_pool()
    }

    /// Whether no traced process is running.
    pub fn is_idle(&self) -> bool {
        self.controller().lock().is_idle()
    }

    /// Whether the process that was attached to under this pid is still running.
    pub fn is_running(&self, pid: u32) -> bool {
        self.controller().lock().backend.follows(pid)
    }

    /// Begins to measure the heaps of the running processes. It is meant to come right after attaching.
    pub fn measure_heaps(&self) -> Option<JoinHandle<()>> {
        let inspector = self.inspector.clone()?;
        spawn("inspector", move || inspector.measure_heaps()).ok()
    }

    /// Inspects the heaps of the processes that are still running. It is meant to come right before
    /// [`Self::stop`].
    pub fn inspect_running(&self) {
        // The work has a thread of its own, whose CPU time it limits.
        if let Some(inspector) = self.inspector.clone().filter(|_| !self.is_idle()) {
            drop(self.measure_heaps().map(JoinHandle::join));
            drop(spawn("inspector", move || inspector.running_processes()).map(JoinHandle::join));
        }
    }

    /// Ends the trace, and passes the last events on. Probes may still be coming off afterwards.
    pub fn stop(self) -> Detaching {
        let (controller, threads) = (&self.controller.0, self.threads);
        drop(threads.keep_polling);
        drop(threads.memory_poller.join());
        // Otherwise a gap in the events that is not known yet would pass for an exact trace.
        let deadline = Instant::now() + THREAD_EXIT_TIMEOUT;
        while controller.lock().awaits_thread_exit() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        drop(threads.orders.send(Order::Stop));
        threads.end.get_or_init(|| threads.control_loop.join().unwrap_or_default());
        drop(threads.merge.join());
        let cleanup = controller.lock().backend.take_cleanup();
        Detaching(spawn("detach", cleanup).ok())
    }
}

/// Waits, when it is dropped, until no probe is left.
pub struct Detaching(Option<JoinHandle<()>>);

impl Drop for Detaching {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
