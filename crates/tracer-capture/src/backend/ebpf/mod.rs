//! The eBPF backend: uprobes on allocators, tracepoints for the lives of processes,
//! and perf events. This is the only user of aya.

mod blocked_threads;
mod btf;
mod control;
mod decode;
mod feature_detection;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod instrument;
mod kernel;
mod links;
mod losses;
mod mapped_code;
mod perf;
mod prober;
mod programs;
mod reader;
mod seccomp;
mod serials;

use anyhow::Result;

use self::{
    control::EbpfBackend,
    kernel::{Kernel, PoolSites, Rings},
    links::BackgroundClose,
    perf::{PerfEvents, PerfPlan},
    programs::Link,
    reader::RingReader,
    serials::SharedSerials,
};
pub use self::{feature_detection::Features, kernel::check_privilege, programs::Mechanism};
use super::{Connected, Context, PerfSources, Prepared, SeccompFilter};
use crate::{Settings, event::TrapCosts};

/// The programs, loaded and tried on our own process, but attached to no target yet.
pub struct Loaded {
    pub features: Features,
    settings: Settings,
    kernel: Kernel,
    rings: Rings,
    pool_sites: PoolSites,
    plan: PerfPlan,
    perf_events: PerfEvents,
    /// The probes that the feature detection put on our own process.
    detection_links: Vec<Link>,
}

pub fn load(settings: Settings) -> Result<Loaded> {
    let mut plan = PerfPlan::new(&settings.events)?;
    plan.group_late = plan.group.is_some() && !settings.launching;
    let (mut kernel, rings, pool_sites) = Kernel::load(&settings, &plan)?;
    let mut detection_links = Vec::new();
    let features = feature_detection::detect(&mut kernel, &settings, &mut detection_links)?;
    kernel.attach_tracepoints()?;
    let perf_events = PerfEvents::load(&plan, &kernel, &settings)?;
    Ok(Loaded { features, settings, kernel, rings, pool_sites, plan, perf_events, detection_links })
}

impl Loaded {
    /// The distinct seccomp filters of a process's threads.
    pub fn seccomp_filters(&mut self, pid: u32) -> Result<Vec<SeccompFilter>> {
        self.kernel.seccomp_filters(pid)
    }

    /// Unloads the programs without having traced anything.
    pub fn discard(self) {
        let mut closing = BackgroundClose::default();
        closing.close(self.detection_links);
        closing.wait();
    }
}

impl Prepared for Loaded {
    fn perf_sources(&self) -> PerfSources {
        PerfSources { sources: self.plan.sources.clone(), whole_cpu: self.plan.whole_cpu }
    }

    fn trap_costs(&self) -> TrapCosts {
        self.features.costs
    }

    fn connect(self: Box<Self>, Context { ids, library, outbox }: Context) -> Result<Connected> {
        let Self { features, settings, kernel, rings, pool_sites, plan, .. } = *self;
        let serials = SharedSerials::new(ids);
        let reader = RingReader::new(rings, outbox.clock, plan.clone(), serials.clone())?;
        let prober = prober::Prober::new(
            features,
            settings.empty_probes,
            settings.pools.clone(),
            pool_sites,
        );
        let backend = EbpfBackend {
            heap: instrument::Instrumenter::new(&settings, prober, library.clone(), outbox.clone()),
            kernel,
            perf_events: self.perf_events,
            plan,
            serials,
            losses: losses::LossCounters::default(),
            unwatched: Default::default(),
            detection_links: self.detection_links,
            library,
            outbox,
        };
        Ok(Connected { backend: Box::new(backend), events: vec![Box::new(reader)] })
    }
}
