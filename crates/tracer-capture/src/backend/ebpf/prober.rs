//! Puts planned probes into one process.

use std::{
    fmt,
    fs::File,
    sync::{Arc, Weak},
};

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::{pool::PoolSite, site::Cookie};
use tracer_linux::{binary::Binary, procfs::path_of, sys::bpf::ProbePoint};

use super::{
    feature_detection::Features,
    kernel::PoolSites,
    programs::{AttachTarget, Link, Mechanism, Programs},
};
use crate::allocator::{self, Plan, Probe, pool};

/// The process that probes are attached to.
#[derive(Clone, Copy)]
pub struct ProbeTarget {
    /// Its number in the eBPF programs.
    pub serial: u32,
    pub pid: u32,
    /// The thread that perf probes are opened on: the main thread, until that exits.
    pub thread: u32,
    /// How often its probes have been put back, modulo 256.
    pub turn: u8,
}

/// A set of probes that go on one file.
#[derive(Clone)]
pub enum Hook {
    Allocators(Arc<Binary>),
    Pools(Arc<Binary>),
}

impl Hook {
    pub fn is_in(&self, binary: &Binary) -> bool {
        matches!(self, Self::Allocators(it) | Self::Pools(it) if it.number == binary.number)
    }

    fn file(&self) -> &File {
        let (Self::Allocators(binary) | Self::Pools(binary)) = self;
        &binary.elf.file
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Allocators(binary) | Self::Pools(binary)) = self;
        write!(out, "the probes on {}", binary.path.display())
    }
}

/// An eBPF program, how it is attached, and where.
struct Step {
    program: &'static str,
    by: Mechanism,
    sites: Vec<ProbePoint>,
}

pub struct Prober {
    pub features: Features,
    /// Attach programs that do nothing, to measure what the traps alone cost.
    empty: bool,
    plans: FxHashMap<usize, (Weak<Binary>, Arc<Plan>)>,
    pub pools: pool::Search,
    /// The kernel's table of pool sites, and the index of each site in it.
    pool_sites: PoolSites,
    pool_site_indices: FxHashMap<PoolSite, u16>,
}

impl Prober {
    pub fn new(features: Features, empty: bool, pools: Vec<pool::Spec>, sites: PoolSites) -> Self {
        let (pools, (plans, pool_site_indices)) = (pool::Search::new(pools), Default::default());
        Self { features, empty, plans, pools, pool_sites: sites, pool_site_indices }
    }

    pub fn plan(&mut self, binary: &Arc<Binary>) -> Arc<Plan> {
        if !self.plans.contains_key(&binary.number) {
            self.plans.retain(|_, (binary, _)| binary.strong_count() > 0);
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
        to: ProbeTarget,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        let task = if self.features.non_session_mechanism() == Mechanism::Perf {
            to.thread
        } else {
            to.pid
        };
        let file = &path_of(hook.file());
        self.steps(hook, to)?.into_iter().try_for_each(|Step { program, by, sites }| {
            programs.attach(program, by, AttachTarget { file, sites: &sites, task }, links)
        })
    }

    fn steps(&mut self, hook: &Hook, to: ProbeTarget) -> Result<Vec<Step>> {
        let (plain, id) = (self.features.non_session_mechanism(), to.serial);
        match hook {
            Hook::Allocators(binary) => Ok(self.on_allocators(binary, to)),
            Hook::Pools(binary) => {
                let plan = self.plan(binary);
                let sites = plan.pools.iter().flat_map(|pool| &pool.probes).map(|probe| {
                    let cookie = Cookie::of_pool(self.index_of(probe.site)?, probe.stepped, id).0;
                    Ok(ProbePoint { offset: probe.offset, cookie, semaphore: probe.semaphore })
                });
                Ok(vec![Step {
                    program: "pool_probe",
                    by: plain,
                    sites: sites.collect::<Result<_>>()?,
                }])
            }
        }
    }

    fn on_allocators(&mut self, binary: &Arc<Binary>, to: ProbeTarget) -> Vec<Step> {
        let (plan, plain) = (self.plan(binary), self.features.non_session_mechanism());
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
        let point =
            |it: &Probe| ProbePoint::at(it.offset, it.site.cookie(to.serial).in_turn(to.turn).0);
        steps
            .into_iter()
            .map(|(program, by, probes)| Step {
                program,
                by,
                sites: probes.iter().map(point).collect(),
            })
            .collect()
    }

    fn index_of(&mut self, site: PoolSite) -> Result<u16> {
        let (table, known) = (&mut self.pool_sites, &mut self.pool_site_indices);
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
    /// same instruction. An empty perf probe on a live thread keeps them in place.
    pub fn pin(
        &mut self,
        programs: &mut Programs,
        hook: &Hook,
        to: ProbeTarget,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        if self.features.mechanism == Mechanism::Perf || to.thread == to.pid {
            return Ok(());
        }
        let mut sites: Vec<_> =
            self.steps(hook, to)?.into_iter().flat_map(|step| step.sites).collect();
        sites.sort_by_key(|it| it.offset);
        sites.dedup_by_key(|it| it.offset);
        let target = AttachTarget { file: &path_of(hook.file()), sites: &sites, task: to.thread };
        programs.attach("empty_entry", Mechanism::Perf, target, links)
    }
}
