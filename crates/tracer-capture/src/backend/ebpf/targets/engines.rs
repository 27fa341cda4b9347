//! Which engine sees the calls of each allocator of a process, and why that one.

use std::{hash::BuildHasher, io, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tracer_common::sampler::Mean;
use tracer_format::{
    ids::ProcessId,
    recording::{Engine, Halted, Limit, Probed, Sampling},
};
use tracer_linux::procfs::{self, Memory};

use super::{GRACE, Target, Targets, Timing};
use crate::{
    capture::{Settings, prober::Hook},
    event::Input,
    inject::{Access, Controls, Gate, Gates, Outcome, Placed, Setting, View},
    ledger::FIRST_CREDIT,
};

/// A program that has not started its preloaded gate after this many graces is stuck.
const MAX_DEFERRALS: u32 = 25;

/// The engine that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineChoice {
    Auto,
    Probe,
    Gate,
}

pub struct Engines {
    choice: EngineChoice,
    /// The option that needs every call to trap, so that a gate would save nothing.
    every_call: Option<&'static str>,
    /// The targets are ours from their start, and we are their ptracer.
    launched: bool,
    gates: Gates,
}

impl Engines {
    pub fn new(settings: &Settings) -> Self {
        let every_call = match settings.sampling {
            Sampling::All => Some("--sample all"),
            _ => (!settings.pools.is_empty()).then_some("--pool"),
        };
        let gates = Gates::new(Setting {
            owner: std::hash::RandomState::new().hash_one(0),
            seed: settings.seed,
            mean: settings.first_mean(),
            every_call: every_call.is_some(),
            credit: if settings.sampling == Sampling::Auto { FIRST_CREDIT } else { i64::MAX },
        });
        Self { choice: settings.engine, every_call, launched: settings.hold, gates }
    }
}

impl Targets {
    /// Puts the look at a process off while its preloaded gate is about to start.
    pub(super) fn defers(&mut self, target: &mut Target, view: &View, timing: Timing) -> bool {
        let Engines { choice, launched, .. } = self.scope.engines;
        let may_wait =
            choice != EngineChoice::Probe && !launched && target.deferrals < MAX_DEFERRALS;
        let defers = may_wait && target.hooks.is_empty() && view.is_binding();
        if defers {
            target.deferrals += u32::from(timing == Timing::Late);
            self.arriving.push_back((self.clock.now() + GRACE, view.pid));
        }
        defers
    }

    /// Returns whether any was new.
    pub(super) fn cover_allocators(&mut self, target: &mut Target, view: &View) -> Result<bool> {
        let process = target.subject.id;
        let placed =
            view.code.iter().filter_map(|(at, it)| Placed::new(at, it, self.prober.plan(it)));
        let (covered, new): (Vec<_>, Vec<_>) = placed
            .filter(|it| !target.probes(it))
            .partition(|it| target.gate.as_ref().is_some_and(|gate| gate.covers(it)));
        if new.is_empty() {
            return Ok(false);
        }
        let first = target.hooks.iter().all(|it| matches!(it, Hook::Pools(_)));
        // What cannot be looked at may be.
        let is_redirected = |it: &Placed| {
            Memory::open_to_read(view.task)
                .ok()
                .is_none_or(|memory| it.is_redirected(view, &memory))
        };
        let redirected = view.has_gate() && new.iter().any(is_redirected);
        let gated = self.access(target, view, redirected).and_then(|(access, reason)| {
            Ok((self.lead_to_gate(target, view, &new, access)?, reason))
        });
        let (news, reason) = match gated {
            // Now that code leads to the gate, probes cannot stand in after a failure.
            Ok((gate, reason)) => self.listen(target, gate).map(|()| (first, reason.to_owned()))?,
            Err(error) if first && self.scope.engines.choice == EngineChoice::Gate => {
                bail!("the gate cannot be used, since {error:#}; use --engine probe")
            }
            Err(error) => {
                self.probe_instead(target, &new, &covered, redirected, &error)?;
                let beside = if target.gate.is_some() { "with probes beside it: " } else { "" };
                (first || target.gate.is_some(), format!("{beside}{error:#}"))
            }
        };
        if news {
            self.note(process, Engine { process, gate: target.gate.is_some(), reason });
        }
        let allocators = new.iter().flat_map(|it| &it.plan.allocators);
        allocators.for_each(|&allocator| self.note(process, Probed { process, allocator }));
        Ok(true)
    }

    /// Puts probes on the `new` allocators, for which the gate was refused.
    fn probe_instead(
        &mut self,
        target: &mut Target,
        new: &[Placed],
        gated: &[Placed],
        redirected: bool,
        refusal: &anyhow::Error,
    ) -> Result<()> {
        // A uprobe goes into every mapping of its file.
        let shares_file = |it: &Placed| new.iter().any(|new| new.binary.number == it.binary.number);
        ensure!(
            !redirected && !gated.iter().any(shares_file),
            "its allocator's code leads to a gate, where probes cannot go ({refusal:#}); use --engine gate"
        );
        for placed in new {
            if !target.probes(placed) {
                self.add_hook(target, Hook::Allocators(placed.binary.clone()))?;
            }
        }
        Ok(())
    }

    /// How the gate may be used and why, or else why not.
    fn access(
        &self,
        target: &Target,
        view: &View,
        redirected: bool,
    ) -> Result<(Access, &'static str)> {
        let Engines { choice, every_call, launched, .. } = self.scope.engines;
        let has_probes = target.hooks.iter().any(|it| matches!(it, Hook::Allocators(_)));
        ensure!(choice != EngineChoice::Probe, "--engine probe was given");
        ensure!(!has_probes || target.gate.is_some(), "it has probes already");
        if let Some(option) = every_call.filter(|_| choice == EngineChoice::Auto && !redirected) {
            bail!("{option} needs every call to trap");
        }
        let held = self.held.map_or(Access::Gentle, Access::Held);
        Ok(match choice {
            EngineChoice::Gate => {
                (if launched { held } else { Access::Halting }, "--engine gate was given")
            }
            _ if self.held.is_some() => (held, "it costs the least"),
            _ if view.has_gate() => (held, "the process has a gate"),
            _ => bail!("only --engine gate puts a gate into a running process"),
        })
    }

    fn lead_to_gate(
        &mut self,
        target: &mut Target,
        view: &View,
        allocators: &[Placed],
        access: Access,
    ) -> Result<Gate> {
        let (process, mut outcome) = (target.subject.id, Outcome::default());
        let gate = self.scope.engines.gates.cover(view, allocators, access, &mut outcome);
        self.note_halt(process, outcome.stopped);
        target.gate_space += outcome.mapped;
        let gate = gate?;
        if let Ok((root, mappings)) = procfs::look_at(view.task) {
            self.send(Input::Snapshot { process, root, mappings });
        }
        self.send(Input::Aliases(process, outcome.aliases));
        Ok(gate)
    }

    fn listen(&mut self, target: &mut Target, gate: Gate) -> Result<()> {
        if let Some(known) = &mut target.gate {
            known.absorb(gate);
            return Ok(());
        }
        let mut setting = self.scope.engines.gates.setting;
        setting.seed = setting.seed.wrapping_add(u64::from(target.subject.id.0) << 40);
        let site = Hook::Gate(gate.site.0.clone(), gate.site.1);
        target.gate.insert(gate).controls.prepare(setting).context("it has exited")?;
        self.add_hook(target, site)?;
        target.gate.iter().try_for_each(|it| it.controls.renew_gaps()).context("it has exited")
    }

    /// Has a process's gaps drawn with this mean from now on.
    pub fn set_mean(&mut self, process: ProcessId, bytes: f64) {
        self.kernel.set_mean(process, bytes);
        self.control(process, |gate| gate.set_mean(Mean::from_bytes(bytes)));
    }

    /// Changes a setting of the process's gate, if it has one.
    pub fn control(&self, process: ProcessId, change: impl FnOnce(&Controls) -> io::Result<()>) {
        let target = self.by_pid.values().find(|it| it.subject.id == process);
        // It fails only where the program has ended.
        drop(target.and_then(|it| it.gate.as_ref()).map(|gate| change(&gate.controls)));
    }

    pub(super) fn close_gate(&self, target: &mut Target) {
        let Some(gate) = target.gate.take() else { return };
        match gate.close() {
            Ok(stopped) => self.note_halt(target.subject.id, stopped),
            Err(error) => self.caveat(target.subject.id, Limit::NotProbed(format!(
                "its code still leads to the gate, since {error:#} (the gate is idle, and the next \
                 `attach --engine gate` restores the code)"
            ))),
        }
    }

    pub fn close_gates(&mut self) {
        let mut targets = std::mem::take(&mut self.by_pid);
        targets.values_mut().for_each(|target| self.close_gate(target));
        self.by_pid = targets;
    }

    fn note_halt(&self, process: ProcessId, stopped: Duration) {
        if !stopped.is_zero() {
            self.note(process, Halted { process, time: stopped.as_nanos() as u64 });
        }
    }
}

impl Target {
    fn probes(&self, placed: &Placed) -> bool {
        let number = placed.binary.number;
        self.hooks.iter().any(|it| matches!(it, Hook::Allocators(it) if it.number == number))
    }
}
