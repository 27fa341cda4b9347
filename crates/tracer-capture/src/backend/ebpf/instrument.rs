//! Keeps probes on the allocators and pools of each process.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use tracer_format::{
    ids::ProcessId,
    recording::{Limit, PoolProbed, Probed, Sampling},
};
use tracer_linux::{
    binary::{Binary, Library},
    procfs::Mapping,
};

use super::{
    kernel::refusal,
    links::BackgroundClose,
    mapped_code::OpenBinaries,
    prober::{Hook, ProbeTarget, Prober},
    programs::{Link, Mechanism, Programs},
};
use crate::{
    Settings,
    backend::{Instrumented, MappedCode, Outbox, Timing},
    event::Kind,
    process_table::Process,
};

/// The instrumentation of one process.
struct Target {
    id: ProcessId,
    probed: ProbeTarget,
    binaries: OpenBinaries,
    hooks: Vec<Hook>,
    links: Vec<Link>,
    /// The links that end with [`ProbeTarget::thread`].
    thread_links: Vec<Link>,
    is_stopped: bool,
}

pub struct Instrumenter {
    pub prober: Prober,
    targets: FxHashMap<ProcessId, Target>,
    pub closing: BackgroundClose,
    outbox: Outbox,
    library: Arc<Library>,
    traces_heap: bool,
    has_pools: bool,
}

impl Instrumenter {
    pub fn new(settings: &Settings, prober: Prober, library: Arc<Library>, outbox: Outbox) -> Self {
        Self {
            prober,
            targets: FxHashMap::default(),
            closing: BackgroundClose::default(),
            outbox,
            library,
            traces_heap: settings.sampling != Sampling::Off,
            has_pools: !settings.pools.is_empty(),
        }
    }

    pub fn add(&mut self, Process { id, pid, live_thread }: Process, serial: u32) {
        let target = Target {
            id,
            probed: ProbeTarget { serial, pid, thread: live_thread, turn: 0 },
            binaries: OpenBinaries::default(),
            hooks: Vec::new(),
            links: Vec::new(),
            thread_links: Vec::new(),
            is_stopped: false,
        };
        self.targets.insert(id, target);
    }

    pub fn remove(&mut self, process: ProcessId) {
        if let Some(target) = self.targets.remove(&process) {
            self.closing.close(target.links.into_iter().chain(target.thread_links));
        }
    }

    /// Calls `work` with a target and the rest of `self`, both mutable.
    fn with_target<T>(
        &mut self,
        process: ProcessId,
        work: impl FnOnce(&mut Self, &mut Target) -> T,
    ) -> Option<T> {
        let mut target = self.targets.remove(&process)?;
        let result = work(self, &mut target);
        self.targets.insert(process, target);
        Some(result)
    }

    pub fn instrument(
        &mut self,
        programs: &mut Programs,
        code: &MappedCode,
    ) -> Result<Instrumented> {
        self.with_target(code.process.id, |this, target| this.cover(programs, target, code))
            .context("it has exited")?
    }

    fn cover(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        &MappedCode { process, root, mappings, timing }: &MappedCode,
    ) -> Result<Instrumented> {
        let opened = target.binaries.open(&self.library, root, mappings);
        if self.traces_heap {
            opened.caveats(process.live_thread).for_each(|it| self.outbox.caveat(process.id, it));
        }
        let new = target.binaries.keep(&opened.code, &target.hooks);
        if !self.traces_heap {
            return Ok(Instrumented::Done);
        }
        for binary in &new {
            let plan = self.prober.plan(binary);
            plan.limits.iter().for_each(|limit| self.outbox.caveat(process.id, limit.clone()));
        }
        if target.is_stopped {
            return Ok(Instrumented::Done);
        }
        let has_new_allocators = self.cover_allocators(programs, target, &opened.code)?;
        let has_new_pools = self.cover_pools(programs, target, &new)?;
        if (has_new_allocators || has_new_pools) && timing == Timing::Late {
            self.outbox.caveat(process.id, Limit::ProbedLate);
        }
        Ok(if has_new_allocators { Instrumented::NewAllocator } else { Instrumented::Done })
    }

    /// Returns whether the process has any allocator that had no probes before.
    fn cover_allocators(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        code: &[(Mapping, Arc<Binary>)],
    ) -> Result<bool> {
        let (process, hooks_before) = (target.id, target.hooks.len());
        for (_, binary) in code {
            let plan = self.prober.plan(binary);
            // A uprobe goes into every mapping of its file.
            let is_probed = |hook: &Hook| matches!(hook, Hook::Allocators(_)) && hook.is_in(binary);
            if !plan.functions.is_empty() && !target.hooks.iter().any(is_probed) {
                self.add_hook(programs, target, Hook::Allocators(binary.clone()))?;
                for &allocator in &plan.allocators {
                    self.outbox.note(process, Probed { process, allocator });
                }
            }
        }
        Ok(target.hooks.len() > hooks_before)
    }

    /// Returns whether the binaries have any pool.
    fn cover_pools(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        binaries: &[Arc<Binary>],
    ) -> Result<bool> {
        let (process, hooks_before) = (target.id, target.hooks.len());
        for binary in binaries {
            let plan = self.prober.plan(binary);
            if !plan.pools.is_empty() {
                self.add_hook(programs, target, Hook::Pools(binary.clone()))?;
            }
            for pool in &plan.pools {
                self.outbox.note(process, PoolProbed { process, pool: pool.number });
            }
        }
        Ok(target.hooks.len() > hooks_before)
    }

    fn add_hook(&mut self, programs: &mut Programs, target: &mut Target, hook: Hook) -> Result<()> {
        let mut attached = self.attach_to_thread(programs, target, &hook);
        if attached.is_ok() && self.prober.features.mechanism != Mechanism::Perf {
            attached = self.prober.attach(programs, &hook, target.probed, &mut target.links);
        }
        attached.map_err(|error| refusal(&hook.to_string(), error))?;
        target.hooks.push(hook);
        Ok(())
    }

    /// Attaches the part of a hook that lasts only as long as one thread.
    fn attach_to_thread(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        hook: &Hook,
    ) -> Result<()> {
        if self.prober.features.mechanism == Mechanism::Perf {
            self.prober.attach(programs, hook, target.probed, &mut target.thread_links)
        } else {
            self.prober.pin(programs, hook, target.probed, &mut target.thread_links)
        }
    }

    pub fn probes_end_with_thread(&self) -> bool {
        self.traces_heap && self.prober.features.mechanism == Mechanism::Perf
    }

    /// Moves the probes of a process from its exiting thread to `next`.
    pub fn move_probes(
        &mut self,
        programs: &mut Programs,
        process: ProcessId,
        next: Option<u32>,
        timing: Timing,
    ) {
        let move_to = |thread| {
            self.with_target(process, |this, target| {
                let (old, hooks) = (std::mem::take(&mut target.thread_links), target.hooks.clone());
                target.probed.thread = thread;
                let moved =
                    hooks.iter().all(|hook| this.attach_to_thread(programs, target, hook).is_ok());
                this.closing.close(old);
                moved
            })
        };
        let has_failed = next.map(move_to).is_some_and(|moved| moved != Some(true));
        // A process that has ended meanwhile is known no longer, and may have had probes.
        let had_probes = self.targets.get(&process).is_none_or(|target| !target.hooks.is_empty());
        if had_probes && self.probes_end_with_thread() && (timing == Timing::Late || has_failed) {
            self.outbox.event(process, Kind::WriteOff { all: false });
            self.outbox.caveat(process, Limit::ProbesMoved);
        }
    }

    /// Takes the probes off a process.
    pub fn stop(&mut self, process: ProcessId) {
        let Some(target) = self.targets.get_mut(&process) else { return };
        target.is_stopped = true;
        target.hooks.clear();
        self.closing.close(target.links.drain(..).chain(target.thread_links.drain(..)));
    }

    /// Perf probes come off too slowly to be tried again. A pool's cached blocks cannot be known
    /// after a gap.
    pub fn can_take_turns(&self) -> bool {
        self.prober.features.mechanism != Mechanism::Perf && !self.has_pools
    }

    pub fn resume(&mut self, process: ProcessId) {
        if let Some(target) = self.targets.get_mut(&process) {
            target.is_stopped = false;
            target.probed.turn = target.probed.turn.wrapping_add(1);
        }
    }

    /// Removes all targets, and returns their probes for the caller to close.
    pub fn take_links(&mut self) -> Vec<Link> {
        let targets = self.targets.drain().map(|(_, target)| target);
        targets.flat_map(|target| target.links.into_iter().chain(target.thread_links)).collect()
    }
}
