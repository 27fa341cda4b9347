//! Puts a binary's planned probes into one process.

use std::sync::{Arc, Weak};

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::{pool::PoolSite, site::Cookie};

use super::{
    kernel::PoolSites,
    programs::{Link, Mechanism, Places, Programs},
    trial::Features,
};
use crate::{
    allocator::{self, Plan, Probe, pool},
    binary::Binary,
    ids::ProcessId,
    procfs::path_of,
    sys::bpf::Point,
};

/// A process as probes know it.
#[derive(Clone, Copy)]
pub struct Subject {
    pub id: ProcessId,
    pub pid: u32,
    /// The live thread that its probes hang on: the main thread, until that exits.
    pub anchor: u32,
}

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
        binary: &Arc<Binary>,
        to: Subject,
        links: &mut Vec<Link>,
    ) -> Result<()> {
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
        let task = if plain == Mechanism::Perf { to.anchor } else { to.pid };
        let file = &path_of(&binary.elf.file);
        for (program, by, probes) in steps {
            let sites: Vec<_> =
                probes.iter().map(|it| Point::at(it.offset, it.site.cookie(to.id.0).0)).collect();
            programs.attach(program, by, Places { file, sites: &sites, task }, links)?;
        }
        let probes = plan.pools.iter().flat_map(|pool| &pool.probes);
        let sites = probes.map(|probe| {
            let cookie = Cookie::of_pool(self.index_of(probe.site)?, probe.stepped, to.id.0).0;
            Ok(Point { offset: probe.offset, cookie, semaphore: probe.semaphore })
        });
        let sites = sites.collect::<Result<Vec<_>>>()?;
        programs.attach("pool_probe", plain, Places { file, sites: &sites, task }, links)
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
        binary: &Arc<Binary>,
        to: Subject,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        if self.features.mechanism == Mechanism::Perf || to.anchor == to.pid {
            return Ok(());
        }
        let plan = self.plan(binary);
        let pools = plan.pools.iter().flat_map(|pool| &pool.probes);
        let pools = pools.map(|it| Point { offset: it.offset, cookie: 0, semaphore: it.semaphore });
        let sites: Vec<_> = plan.probes().map(|it| Point::at(it.offset, 0)).chain(pools).collect();
        let places = Places { file: &path_of(&binary.elf.file), sites: &sites, task: to.anchor };
        programs.attach("empty_entry", Mechanism::Perf, places, links)
    }
}
