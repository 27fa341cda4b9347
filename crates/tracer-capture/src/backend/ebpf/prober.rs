//! Puts planned probes into one process.

use std::{
    fs::File,
    sync::{Arc, Weak},
};

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::{pool::PoolSite, site::Cookie};
use tracer_format::ids::ProcessId;
use tracer_linux::{binary::Binary, procfs::path_of, sys::bpf::Point};

use super::{
    kernel::PoolSites,
    programs::{Link, Mechanism, Places, Programs},
    trial::Features,
};
use crate::allocator::{self, Plan, Probe, pool};

/// A process as probes know it.
#[derive(Clone, Copy)]
pub struct Subject {
    pub id: ProcessId,
    pub pid: u32,
    /// The live thread that its probes hang on: the main thread, until that exits.
    pub anchor: u32,
}

/// A set of probes that go on one file.
#[derive(Clone)]
pub enum Hook {
    Allocators(Arc<Binary>),
    Pools(Arc<Binary>),
    /// The library, and the offset of its no-op.
    Gate(Arc<File>, u64),
}

impl Hook {
    pub fn is_in(&self, binary: &Binary) -> bool {
        matches!(self, Self::Allocators(it) | Self::Pools(it) if it.number == binary.number)
    }

    fn file(&self) -> &File {
        match self {
            Self::Allocators(binary) | Self::Pools(binary) => &binary.elf.file,
            Self::Gate(file, _) => file,
        }
    }
}

/// A program, how it is attached, and where.
type Step = (&'static str, Mechanism, Vec<Point>);

pub struct Prober {
    pub features: Features,
    /// Attach programs that do nothing, to measure what the traps alone cost.
    empty: bool,
    plans: FxHashMap<usize, (Weak<Binary>, Arc<Plan>)>,
    pub pools: pool::Search,
    /// The kernel's table, and where each site is in it.
    pool_sites: (PoolSites, FxHashMap<PoolSite, u16>),
}

impl Prober {
    pub fn new(features: Features, empty: bool, pools: Vec<pool::Spec>, sites: PoolSites) -> Self {
        let (pools, pool_sites) = (pool::Search::new(pools), (sites, FxHashMap::default()));
        Self { features, empty, plans: FxHashMap::default(), pools, pool_sites }
    }

    pub fn plan(&mut self, binary: &Arc<Binary>) -> Arc<Plan> {
        if !self.plans.contains_key(&binary.number) {
            self.plans.retain(|_, known| known.0.strong_count() > 0);
        }
        let (_, plan) = self.plans.entry(binary.number).or_insert_with(|| {
            let mut plan = allocator::plan(binary, self.features.return_probes);
            plan.pools = self.pools.look_in(binary);
            for Probe { name, offset, site } in plan.probes() {
                log::debug!("{}+{offset:#x}: {name} {site:?}", binary.path.display());
            }
            (Arc::downgrade(binary), Arc::new(plan))
        });
        plan.clone()
    }

    /// After a failure, `links` holds what was attached before it.
    pub fn attach(
        &mut self,
        programs: &mut Programs,
        hook: &Hook,
        to: Subject,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        let task = if self.features.plain() == Mechanism::Perf { to.anchor } else { to.pid };
        let file = &path_of(hook.file());
        self.steps(hook, to.id)?.into_iter().try_for_each(|(program, by, sites)| {
            programs.attach(program, by, Places { file, sites: &sites, task }, links)
        })
    }

    fn steps(&mut self, hook: &Hook, ProcessId(id): ProcessId) -> Result<Vec<Step>> {
        let plain = self.features.plain();
        match hook {
            Hook::Allocators(binary) => Ok(self.on_allocators(binary, id)),
            Hook::Pools(binary) => {
                let plan = self.plan(binary);
                let sites = plan.pools.iter().flat_map(|pool| &pool.probes).map(|probe| {
                    let cookie = Cookie::of_pool(self.index_of(probe.site)?, probe.stepped, id).0;
                    Ok(Point { offset: probe.offset, cookie, semaphore: probe.semaphore })
                });
                Ok(vec![("pool_probe", plain, sites.collect::<Result<_>>()?)])
            }
            &Hook::Gate(_, site) => {
                Ok(vec![("gate_report", plain, vec![Point::at(site, Cookie::of_process(id).0)])])
            }
        }
    }

    fn on_allocators(&mut self, binary: &Arc<Binary>, id: u32) -> Vec<Step> {
        let (plan, plain) = (self.plan(binary), self.features.plain());
        let [entry, on_return, exit] = match self.empty {
            true => ["empty_entry", "empty_return", "empty_entry"],
            false => ["call_entry", "call_return", "call_exit"],
        };
        let mut steps = vec![(exit, plain, &plan.exits), (entry, plain, &plan.entries)];
        if self.features.mechanism == Mechanism::Session && !self.empty {
            steps.push(("call_session", Mechanism::Session, &plan.calls));
        } else {
            // Returns first, so that no call is seen to begin without being seen to end.
            steps.extend([(on_return, plain, &plan.calls), (entry, plain, &plan.calls)]);
        }
        let point = |it: &Probe| Point::at(it.offset, it.site.cookie(id).0);
        steps.into_iter().map(|(name, by, it)| (name, by, it.iter().map(point).collect())).collect()
    }

    fn index_of(&mut self, site: PoolSite) -> Result<u16> {
        let (table, known) = &mut self.pool_sites;
        if let Some(&index) = known.get(&site) {
            return Ok(index);
        }
        let index = known.len() as u16;
        table.set(index.into(), bytemuck::cast::<_, [u64; _]>(site), 0)?;
        Ok(*known.entry(site).or_insert(index))
    }

    /// Keeps the breakpoints of a link whose main thread has exited.
    ///
    /// The link's programs still run, but the kernel no longer counts the process as its own: it
    /// sets no new breakpoint there, and takes the old ones out when anyone else detaches from the
    /// same instruction. An empty perf probe on a live thread claims them.
    pub fn pin(
        &mut self,
        programs: &mut Programs,
        hook: &Hook,
        to: Subject,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        if self.features.mechanism == Mechanism::Perf || to.anchor == to.pid {
            return Ok(());
        }
        let mut sites: Vec<_> = self.steps(hook, to.id)?.into_iter().flat_map(|it| it.2).collect();
        sites.sort_by_key(|it| it.offset);
        sites.dedup_by_key(|it| it.offset);
        let places = Places { file: &path_of(hook.file()), sites: &sites, task: to.anchor };
        programs.attach("empty_entry", Mechanism::Perf, places, links)
    }
}
