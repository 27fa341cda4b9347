//! Chooses between the gate and probes for each allocator of a process, and records why.

use std::{hash::BuildHasher, io, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tracer_common::sampler::Mean;
use tracer_format::{
    ids::ProcessId,
    recording::{Engine, Halted, Limit, Probed, Sampling},
};
use tracer_linux::procfs::{self, Memory};

use super::{
    instrument::{Instrumenter, Target},
    prober::Hook,
    programs::Programs,
};
use crate::{
    EngineChoice, Settings,
    backend::{Outbox, Timing},
    event::Input,
    inject::{
        Access, Gate, GateConfig, GateControl, GateInstaller, InstallEffects, MappedAllocators,
        ProcessView,
    },
    ledger::{CreditUpdate, INITIAL_CREDIT},
};

/// A program that has not started its preloaded gate after this many retries is stuck.
const MAX_RETRIES: u32 = 25;

pub struct Engines {
    choice: EngineChoice,
    /// The option that needs every call to trap, so that a gate would save nothing.
    every_call: Option<&'static str>,
    /// We start the targets and are their ptracer.
    is_launching: bool,
    installer: GateInstaller,
}

/// How the gate may be put into a process, and the reason that the report gives for using it.
struct Permission {
    access: Access,
    reason: &'static str,
}

impl Engines {
    pub fn new(settings: &Settings) -> Self {
        let every_call = match settings.sampling {
            Sampling::All => Some("--sample all"),
            _ => (!settings.pools.is_empty()).then_some("--pool"),
        };
        let installer = GateInstaller::new(GateConfig {
            owner: std::hash::RandomState::new().hash_one(0),
            seed: settings.seed,
            mean: settings.first_mean(),
            every_call: every_call.is_some(),
            credit: if settings.sampling == Sampling::Auto { INITIAL_CREDIT } else { i64::MAX },
        });
        Self { choice: settings.engine, every_call, is_launching: settings.launching, installer }
    }

    /// Whether to put instrumenting off, because the process's preloaded gate is about to start.
    pub fn waits_for_gate(&self, target: &mut Target, view: &ProcessView, timing: Timing) -> bool {
        let may_wait = self.choice != EngineChoice::Probe
            && !self.is_launching
            && target.retries < MAX_RETRIES;
        let waits = may_wait && target.hooks.is_empty() && view.is_gate_starting();
        target.retries += u32::from(waits && timing == Timing::Late);
        waits
    }

    /// The error says why the gate may not be used.
    fn permit_gate(
        &self,
        target: &Target,
        view: &ProcessView,
        is_redirected: bool,
        timing: Timing,
    ) -> Result<Permission> {
        let has_probes = target.hooks.iter().any(|hook| matches!(hook, Hook::Allocators(_)));
        ensure!(self.choice != EngineChoice::Probe, "--engine probe was given");
        ensure!(!has_probes || target.gate.is_some(), "it has probes already");
        if let Some(option) = self.every_call
            && self.choice == EngineChoice::Auto
            && !is_redirected
        {
            bail!("{option} needs every call to trap");
        }
        let stopped = timing.stopped_thread();
        let access = stopped.map_or(Access::GateOnly, Access::Held);
        Ok(match self.choice {
            EngineChoice::Gate => Permission {
                access: if self.is_launching { access } else { Access::StopThreads },
                reason: "--engine gate was given",
            },
            _ if stopped.is_some() => Permission { access, reason: "it costs the least" },
            _ if view.has_gate() => Permission { access, reason: "the process has a gate" },
            _ => bail!("only --engine gate puts a gate into a running process"),
        })
    }
}

impl Instrumenter {
    /// Returns whether the process has any allocator that was not covered before.
    pub fn cover_allocators(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        view: &ProcessView,
        timing: Timing,
    ) -> Result<bool> {
        let process = target.id;
        let allocators = view.code.iter().filter_map(|(mapping, binary)| {
            MappedAllocators::new(mapping, binary, self.prober.plan(binary))
        });
        let (gated, new): (Vec<_>, Vec<_>) = allocators
            .filter(|allocator| !target.has_probes_on(allocator))
            .partition(|allocator| target.gate.as_ref().is_some_and(|gate| gate.covers(allocator)));
        if new.is_empty() {
            return Ok(false);
        }
        let is_first = target.hooks.iter().all(|hook| matches!(hook, Hook::Pools(_)));
        // Code that cannot be read may be redirected, so it counts as such.
        let is_redirected = view.has_gate()
            && Memory::open_to_read(view.task).ok().is_none_or(|memory| {
                new.iter().any(|allocator| allocator.is_redirected(view, &memory))
            });
        let redirected = self.engines.permit_gate(target, view, is_redirected, timing).and_then(
            |Permission { access, reason }| {
                Ok((self.redirect(target, view, &new, access)?, reason))
            },
        );
        let reason = match redirected {
            Ok((gate, reason)) => {
                // The code leads to the gate by now, so probes cannot stand in after a failure.
                self.start_gate(programs, target, gate)?;
                is_first.then(|| reason.to_owned())
            }
            Err(error) if is_first && self.engines.choice == EngineChoice::Gate => {
                bail!("the gate cannot be used, since {error:#}; use --engine probe")
            }
            Err(error) => {
                // A uprobe goes into every mapping of its file.
                let is_new_file = |old: &MappedAllocators| {
                    new.iter().any(|new| new.binary.number == old.binary.number)
                };
                ensure!(
                    !is_redirected && !gated.iter().any(is_new_file),
                    "its allocator's code leads to a gate, where probes cannot go ({error:#}); use --engine gate"
                );
                self.probe(programs, target, &new)?;
                let beside = if target.gate.is_some() { "with probes beside it: " } else { "" };
                (is_first || target.gate.is_some()).then(|| format!("{beside}{error:#}"))
            }
        };
        if let Some(reason) = reason {
            self.outbox.note(process, Engine { process, gate: target.gate.is_some(), reason });
        }
        for &allocator in new.iter().flat_map(|placed| &placed.plan.allocators) {
            self.outbox.note(process, Probed { process, allocator });
        }
        Ok(true)
    }

    fn probe(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        allocators: &[MappedAllocators],
    ) -> Result<()> {
        for allocator in allocators {
            if !target.has_probes_on(allocator) {
                self.add_hook(programs, target, Hook::Allocators(allocator.binary.clone()))?;
            }
        }
        Ok(())
    }

    /// Makes the allocators' functions lead to the gate, which is mapped first if need be.
    fn redirect(
        &mut self,
        target: &mut Target,
        view: &ProcessView,
        allocators: &[MappedAllocators],
        access: Access,
    ) -> Result<Gate> {
        let (process, mut effects) = (target.id, InstallEffects::default());
        let gate = self.engines.installer.install(view, allocators, access, &mut effects);
        record_pause(&self.outbox, process, effects.stopped);
        target.gate_bytes += effects.mapped;
        let gate = gate?;
        if let Ok((root, mappings)) = procfs::root_and_mappings(view.task) {
            self.outbox.send(Input::Mappings { process, root, mappings });
        }
        self.outbox.send(Input::Aliases(process, effects.aliases));
        Ok(gate)
    }

    /// Configures the gate, and puts the probe on the instruction by which it reports.
    fn start_gate(
        &mut self,
        programs: &mut Programs,
        target: &mut Target,
        gate: Gate,
    ) -> Result<()> {
        if let Some(running) = &mut target.gate {
            running.merge(gate);
            return Ok(());
        }
        let mut config = self.engines.installer.config;
        config.seed = config.seed.wrapping_add(u64::from(target.id.0) << 40);
        let hook = Hook::Gate(gate.library.clone(), gate.report_offset);
        target.gate.insert(gate).control.prepare(config).context("it has exited")?;
        self.add_hook(programs, target, hook)?;
        target
            .gate
            .iter()
            .try_for_each(|gate| gate.control.reset_countdowns())
            .context("it has exited")
    }

    pub fn set_gate_mean(&self, process: ProcessId, bytes: f64) {
        self.control_gate(process, |control| control.set_mean(Mean::from_bytes(bytes)));
    }

    pub fn renew_gate_credit(&self, process: ProcessId, renewal: CreditUpdate) {
        self.control_gate(process, |it| it.change_credit(|credit| renewal.applied_to(credit)));
    }

    fn control_gate(
        &self,
        process: ProcessId,
        change: impl FnOnce(&GateControl) -> io::Result<()>,
    ) {
        let gate = self.targets.get(&process).and_then(|target| target.gate.as_ref());
        // The change fails only if the program has ended.
        drop(gate.map(|gate| change(&gate.control)));
    }

    pub fn gate_bytes(&self, process: ProcessId) -> u64 {
        self.targets.get(&process).map_or(0, |target| target.gate_bytes)
    }

    pub fn close_gates(&mut self) {
        self.targets.values_mut().for_each(|target| target.close_gate(&self.outbox));
    }
}

impl Target {
    fn has_probes_on(&self, allocator: &MappedAllocators) -> bool {
        let number = allocator.binary.number;
        self.hooks.iter().any(|hook| matches!(hook, Hook::Allocators(it) if it.number == number))
    }

    /// Restores the code that leads to the gate.
    pub fn close_gate(&mut self, outbox: &Outbox) {
        let Some(gate) = self.gate.take() else { return };
        match gate.close() {
            Ok(paused) => record_pause(outbox, self.id, paused),
            Err(error) => outbox.caveat(self.id, Limit::NotProbed(format!(
                "its code still leads to the gate, since {error:#} (the gate is idle, and the next \
                 `attach --engine gate` restores the code)"
            ))),
        }
    }
}

fn record_pause(outbox: &Outbox, process: ProcessId, paused: Duration) {
    if !paused.is_zero() {
        outbox.note(process, Halted { process, time: paused.as_nanos() as u64 });
    }
}
