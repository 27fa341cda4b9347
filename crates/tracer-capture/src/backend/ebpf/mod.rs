//! Loads the eBPF programs, attaches them to allocators or gates, drains their rings, and counts what
//! was lost. The only user of aya.

mod btf;
mod closer;
mod decode;
mod drain;
#[cfg(any(test, feature = "fuzzing"))]
mod feed;
mod kernel;
mod mailbox;
mod perf;
mod prober;
mod programs;
mod scout;
mod sleepers;
mod steward;
mod stops;
mod supervisor;
mod surveyor;
mod targets;
mod trial;
mod waits;

use std::{
    ffi::CString,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        mpsc::{self, Receiver, Sender},
    },
    thread::{Builder, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use tracer_common::sampler::Mean;
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{Sampling, Source},
};
use tracer_linux::{binary::Library, sys::process::Inheritance};

#[cfg(any(test, feature = "fuzzing"))]
pub use self::feed::{feed, sources};
use self::{
    drain::Drain,
    kernel::{Kernel, PoolSites, Rings},
    perf::{Events, Plan},
    prober::Prober,
    programs::Link,
    scout::{Scout, Stranger},
    steward::Steward,
    supervisor::Supervisor,
    surveyor::Surveyor,
    targets::Targets,
};
pub use self::{
    kernel::check_privilege,
    perf::PerfRequest,
    programs::Mechanism,
    scout::Search,
    supervisor::{PASSED_ON, Progress, can_hold},
    targets::EngineChoice,
    trial::Features,
};
use crate::{
    allocator::pool,
    event::{Input, Sink},
    ledger::Request,
};

/// How many new programs may wait for the scout.
const MAX_STRANGERS: usize = 4096;
/// How long the end of the window waits for word of threads that have exited.
const LAST_WORDS: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Settings {
    pub sampling: Sampling,
    pub engine: EngineChoice,
    pub events: PerfRequest,
    pub pools: Vec<pool::Spec>,
    /// Mappings are followed by stack, and the pages in them are surveyed.
    pub mappings: bool,
    /// The bytes of the stack ring. The other buffers are sized from it.
    pub buffer: u32,
    pub max_tracked: u32,
    pub max_threads: u32,
    pub seed: u64,
    /// The targets will be started by [`Capture::launch`].
    pub hold: bool,
    /// The targets will be found by [`Capture::search`].
    pub searching: bool,
    /// Attach as on a kernel without multi-uprobe links.
    pub perf_links: bool,
    /// Do without return probes, as on a kernel where they are unsafe.
    pub no_return_probes: bool,
    /// Attach programs that do nothing.
    pub empty_probes: bool,
}

impl Settings {
    fn first_mean(&self) -> Mean {
        match self.sampling {
            Sampling::Every(mean) => Mean::from_bytes(mean),
            _ => Mean::EVERY_BLOCK,
        }
    }

    fn stack_ring(&self) -> u32 {
        self.buffer.next_power_of_two()
    }

    fn event_ring(&self) -> u32 {
        self.stack_ring() / 2
    }
}

/// What the other stages can ask of the capture.
pub enum Order {
    /// This pid may be new, or have mapped an allocator, since this time.
    Refresh(u32, Nanos),
    /// This thread is exiting, and probes may hang on it.
    MoveFrom(u32),
    /// This thread is new, and a group of events is not inherited.
    AddGroup(u32),
    /// This pid has a new program.
    Executed(u32),
    Ended(ProcessId),
    Ledger(Request),
    /// Take the heap probes off this process, which they cost this share of a core.
    Relieve(ProcessId, f64),
    Stop,
}

/// The kernel's monotonic clock, and the moment on it at which the window began.
#[derive(Clone, Copy)]
struct Clock {
    epoch: u64,
}

impl Clock {
    fn start() -> Self {
        Self { epoch: Self { epoch: 0 }.monotonic() }
    }

    fn monotonic(self) -> u64 {
        clock_gettime(ClockId::CLOCK_MONOTONIC)
            .map_or(0, |now| Duration::from(now).as_nanos() as u64)
    }

    fn now(self) -> Nanos {
        self.monotonic().saturating_sub(self.epoch)
    }
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Targets>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Targets> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The engine, loaded and tried on ourselves, but attached to nothing else yet.
pub struct Engine {
    pub features: Features,
    settings: Settings,
    kernel: Kernel,
    rings: Rings,
    pool_sites: PoolSites,
    plan: Plan,
    events: Events,
    trial_links: Vec<Link>,
}

impl Engine {
    pub fn load(settings: Settings) -> Result<Self> {
        let mut plan = Plan::new(&settings.events)?;
        plan.group_late = plan.group.is_some() && !settings.hold;
        let (mut kernel, rings, pool_sites) = Kernel::load(&settings, &plan)?;
        let mut trial_links = Vec::new();
        let features = trial::run(&mut kernel, &settings, &mut trial_links)?;
        kernel.attach_tracepoints(&plan)?;
        let events = Events::load(&plan, &kernel, &settings)?;
        Ok(Self { features, settings, kernel, rings, pool_sites, plan, events, trial_links })
    }

    /// What is sampled beside the heap, and which of it samples all CPU time.
    pub fn sources(&self) -> (Vec<Source>, Option<u32>) {
        (self.plan.sources.clone(), self.plan.whole_cpu)
    }

    /// Opens the window.
    pub fn start(self, library: Arc<Library>, sink: impl Sink) -> Result<Capture> {
        let Self { features, settings, kernel, rings, pool_sites, plan, events, trial_links } =
            self;
        let (clock, (orders, inbox)) = (Clock::start(), mpsc::channel());
        let (inputs, told) = mpsc::channel();
        let off_cpu = plan.off_cpu.map(|recipe| recipe.source());
        let (introduce, strangers) = mpsc::sync_channel(MAX_STRANGERS);
        let drain = Drain::new(rings, clock, plan, told, orders.clone(), introduce, sink)?;
        let prober =
            Prober::new(features, settings.empty_probes, settings.pools.clone(), pool_sites);
        let scope = targets::Scope {
            heap: settings.sampling != Sampling::Off,
            engines: targets::Engines::new(&settings),
            off_cpu,
            searching: settings.searching,
        };
        let targets = Targets::new(kernel, prober, events, library, inputs.clone(), clock, scope);
        let targets = Shared(Arc::new(Mutex::new(targets)));
        let (steward, stop) = (Steward::new(targets.clone(), clock), Arc::new(OnceLock::new()));
        let drain = {
            let stop = stop.clone();
            Builder::new().name("drain".into()).spawn(move || drain.run(stop))?
        };
        let steward = Builder::new().name("steward".into()).spawn(move || steward.run(inbox))?;
        let (end_surveys, ended) = mpsc::channel();
        let surveyor = Surveyor::new(targets.clone(), clock, settings.mappings);
        let surveyor = (
            end_surveys,
            Builder::new().name("surveyor".into()).spawn(move || surveyor.run(ended))?,
        );
        Ok(Capture {
            clock,
            mappings: settings.mappings,
            surveyor,
            _restorer: Restorer(targets.clone()),
            targets,
            inputs,
            strangers: Some(strangers),
            orders,
            stop,
            drain,
            steward,
            trial_links,
        })
    }

    /// Unloads it without having traced anything.
    pub fn discard(self) {
        let mut closer = closer::Closer::default();
        closer.close(self.trial_links);
        closer.wait();
    }
}

/// Restores the code of the targets if a capture is given up without being stopped.
struct Restorer(Shared);

impl Drop for Restorer {
    fn drop(&mut self) {
        let mut targets = self.0.lock();
        targets.stop();
        targets.close_gates();
    }
}

pub struct Capture {
    clock: Clock,
    mappings: bool,
    surveyor: (Sender<()>, JoinHandle<()>),
    targets: Shared,
    _restorer: Restorer,
    inputs: Sender<Input>,
    strangers: Option<Receiver<Stranger>>,
    orders: Sender<Order>,
    stop: Arc<OnceLock<Nanos>>,
    drain: JoinHandle<()>,
    steward: JoinHandle<Nanos>,
    /// Closing a perf probe holds up the attaching of others, so these wait until that is done.
    trial_links: Vec<Link>,
}

impl Capture {
    pub fn orders(&self) -> Sender<Order> {
        self.orders.clone()
    }

    /// Returns once every probe is in place.
    pub fn attach(&mut self, pids: &[u32]) -> Result<()> {
        let mut targets = self.targets.lock();
        let attached = pids.iter().try_for_each(|&pid| {
            targets.attach(pid).with_context(|| format!("cannot attach to {pid}"))
        });
        targets.closer.close(self.trial_links.drain(..));
        attached
    }

    /// Traces the processes that `search` finds, now and until the window ends. Returns the pids
    /// of those that run already, once their probes are in place. `alert` hears of failures.
    pub fn search(
        &mut self,
        search: Search,
        alert: impl Fn(String) + Send + 'static,
    ) -> Result<Vec<u32>> {
        let strangers = self.strangers.take().context("there is a search already")?;
        let mut scout = Scout::new(self.targets.clone(), search, Box::new(alert));
        let found = scout.scan();
        self.targets.lock().closer.close(self.trial_links.drain(..));
        Builder::new().name("scout".into()).spawn(move || scout.run(strangers))?;
        Ok(found)
    }

    /// What is sent here goes down the stages in order with the events.
    pub fn inputs(&self) -> Sender<Input> {
        self.inputs.clone()
    }

    /// Why a pool has not been found in any process so far.
    pub fn missing_pool(&self) -> Option<String> {
        let search = self.targets.lock().prober.pools.clone();
        search.complaint()
    }

    /// Whether no traced process runs.
    pub fn is_idle(&self) -> bool {
        self.targets.lock().is_idle()
    }

    /// Starts a command, and traces it and all that it starts.
    pub fn launch(
        &self,
        arguments: Vec<CString>,
        inheritance: Inheritance,
        tell: impl Fn(Progress) + Send + 'static,
    ) -> Result<()> {
        let (targets, (started, outcome)) = (self.targets.clone(), mpsc::channel());
        let surveyor = Surveyor::new(targets.clone(), self.clock, self.mappings);
        Builder::new().name("supervisor".into()).spawn(move || {
            match Supervisor::start(targets, surveyor, &arguments, inheritance) {
                Ok(supervisor) => {
                    drop(started.send(Ok(())));
                    supervisor.run(tell);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        outcome.recv()?
    }

    /// Whether the process that was attached to under this pid still runs.
    pub fn is_running(&self, pid: u32) -> bool {
        self.targets.lock().kernel.process(pid).is_some()
    }

    /// Ends the window, and sends the last inputs. The probes may still be coming off.
    pub fn stop(self) -> Detaching {
        drop(self.surveyor.0);
        drop(self.surveyor.1.join());
        // Or a gap that the steward has yet to hear of would pass for an exact trace.
        let deadline = Instant::now() + LAST_WORDS;
        while self.targets.lock().awaits_anchor() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        drop(self.orders.send(Order::Stop));
        self.stop.get_or_init(|| self.steward.join().unwrap_or_default());
        drop(self.drain.join());
        let mut targets = self.targets.lock();
        let (links, mut closer) = (targets.take_links(), std::mem::take(&mut targets.closer));
        // Hundreds of perf probes take many seconds, which the report does not wait for.
        let close = move || {
            closer.close(links.into_iter().chain(self.trial_links));
            closer.wait();
        };
        Detaching(Builder::new().name("detach".into()).spawn(close).ok())
    }
}

/// Waits, when dropped, until no probe is left.
pub struct Detaching(Option<JoinHandle<()>>);

impl Drop for Detaching {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
