//! Chooses between the gate and probes for each running process, and records why.
//!
//! Another backend follows the lives of the processes, and has the probes if there are any.

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{Engine, Limit, Sampling},
};
use tracer_linux::procfs::{self, AddedMemory};

use super::{
    Backend, Change, Connected, Context, Instrumented, Lifecycle, MappedCode, Outbox, Pause,
    PerfSources, Prepared, Timing,
    shm::attach::{Coverage, Gates},
};
use crate::{
    EngineChoice, Settings,
    allocator::pool,
    event::{ThreadCounts, TrapCosts},
    ledger::Request,
};

/// A backend, with the gate beside it.
pub struct WithGate {
    pub inner: Box<dyn Prepared>,
    pub settings: Settings,
    /// If the backend has no eBPF, why that is. The gate then reports mappings too.
    pub without_probes: Option<String>,
}

enum Choice {
    /// The process has no allocator yet. These limits have been recorded.
    Open(Vec<Limit>),
    Gate,
    /// With the reason, until that has been recorded.
    Probes(Option<String>),
    Stopped,
}

struct Engines {
    inner: Box<dyn Backend>,
    gates: Gates,
    choices: FxHashMap<ProcessId, Choice>,
    settings: Settings,
    without_probes: Option<String>,
    outbox: Outbox,
}

impl Prepared for WithGate {
    fn perf_sources(&self) -> PerfSources {
        self.inner.perf_sources()
    }

    fn trap_costs(&self) -> TrapCosts {
        self.inner.trap_costs()
    }

    fn connect(self: Box<Self>, context: Context) -> Result<Connected> {
        let Self { inner, settings, without_probes } = *self;
        let (gates, reader) = Gates::new(&settings, without_probes.is_none(), &context)?;
        let outbox = context.outbox.clone();
        let Connected { backend: inner, mut events } = inner.connect(context)?;
        events.push(reader);
        let choices = FxHashMap::default();
        let engines = Engines { inner, gates, choices, settings, without_probes, outbox };
        Ok(Connected { backend: Box::new(engines), events })
    }
}

impl Engines {
    fn try_gate(&mut self, code: &MappedCode) -> Result<Coverage> {
        let Settings { engine, pools, perf_links, no_return_probes, empty_probes, .. } =
            &self.settings;
        if *engine == EngineChoice::Probe {
            bail!("--engine probe was given");
        } else if pools.iter().any(pool::Spec::has_marker) {
            bail!("only probes can go on the USDT markers of a pool");
        } else if *engine == EngineChoice::Auto
            && (*perf_links || *no_return_probes || *empty_probes)
        {
            bail!("--testing was given");
        }
        self.gates.cover(code.process, &mut |pid| self.inner.seccomp_filters(pid))
    }

    /// Returns what is to trace a process from now on, after the gate has been refused for it.
    fn fall_back(&mut self, code: &MappedCode, refusal: anyhow::Error) -> Result<Choice> {
        if let Some(reason) = &self.without_probes {
            bail!("the gate cannot be used, since {refusal:#}; probes could be, but {reason}");
        } else if self.settings.engine == EngineChoice::Gate {
            bail!("the gate cannot be used, since {refusal:#}; use --engine probe");
        } else if !self.settings.launching || self.settings.engine != EngineChoice::Probe {
            self.gates.clear_leftovers(code.process)?;
        }
        Ok(Choice::Probes(Some(format!("{refusal:#}"))))
    }

    fn choose(&mut self, code: &MappedCode, choice: Choice) -> Result<Choice> {
        let process = code.process.id;
        let coverage = match (choice, self.gates.take_failure(process)) {
            (choice @ (Choice::Probes(_) | Choice::Stopped), _) => return Ok(choice),
            (Choice::Gate, Some(failure)) if failure.had_started => return Err(failure.error),
            (Choice::Gate, Some(failure)) => return self.fall_back(code, failure.error),
            (Choice::Gate, None) => match self.try_gate(code) {
                // The thread or the program has ended meanwhile, and the gate is as it was.
                Err(_)
                    if procfs::usage(code.process.live_thread).is_none()
                        || self.gates.has_ended(process) =>
                {
                    Coverage::Unchanged
                }
                covered => covered?,
            },
            (Choice::Open(known), _) => match self.try_gate(code) {
                Err(refusal) => return self.fall_back(code, refusal),
                Ok(Coverage::Nothing(limits)) => {
                    let new = limits.iter().filter(|limit| !known.contains(limit));
                    new.for_each(|limit| self.outbox.caveat(process, limit.clone()));
                    return Ok(Choice::Open(limits));
                }
                Ok(coverage) => {
                    let is_chosen = self.settings.engine == EngineChoice::Gate;
                    let reason =
                        if is_chosen { "--engine gate was given" } else { "it costs the least" };
                    self.outbox
                        .note(process, Engine { process, gate: true, reason: reason.into() });
                    coverage
                }
            },
        };
        if coverage == Coverage::Extended && code.timing == Timing::Late {
            self.outbox.caveat(process, Limit::ProbedLate);
        }
        Ok(Choice::Gate)
    }
}

impl Backend for Engines {
    fn instrument(&mut self, code: &MappedCode) -> Result<Instrumented> {
        let process = code.process.id;
        if self.settings.sampling == Sampling::Off {
            return self.inner.instrument(code);
        }
        let before = self.choices.insert(process, Choice::Stopped);
        let choice = self.choose(code, before.unwrap_or(Choice::Open(Vec::new())))?;
        let Choice::Probes(reason) = self.choices.entry(process).insert_entry(choice).into_mut()
        else {
            if !self.settings.events.events.is_empty() {
                self.inner.find_interpreter(code);
            }
            return Ok(Instrumented::Done);
        };
        let outcome = self.inner.instrument(code)?;
        if let Some(reason) = reason.take_if(|_| outcome == Instrumented::NewAllocator) {
            self.outbox.note(process, Engine { process, gate: false, reason });
        }
        Ok(outcome)
    }

    fn stop(&mut self, process: ProcessId) {
        self.choices.remove(&process);
        self.gates.release(process);
        self.inner.stop(process);
    }

    fn stop_heap(&mut self, process: ProcessId) {
        self.choices.entry(process).and_modify(|choice| *choice = Choice::Stopped);
        self.gates.release(process);
        self.inner.stop_heap(process);
    }

    fn stop_all(&mut self) {
        self.gates.stop_all();
        self.inner.stop_all();
    }

    fn restore_targets(&mut self) {
        self.gates.release_all();
    }

    fn steer(&mut self, request: Request) {
        match self.choices.get(&request.process()) {
            Some(Choice::Gate) => self.gates.steer(&request),
            // The ledger also asks to forget the blocks of a process that has ended.
            _ if self.gates.has_released(request.process()) => {}
            _ => self.inner.steer(request),
        }
    }

    fn has_gate(&self, process: ProcessId) -> bool {
        matches!(self.choices.get(&process), Some(Choice::Gate))
    }

    fn has_lost_its_memory(&self, process: ProcessId) -> bool {
        self.gates.has_ended(process)
    }

    fn added_memory(&self, process: ProcessId) -> AddedMemory {
        self.gates.added_memory(process).unwrap_or_default()
    }

    fn missing_pool(&self) -> Option<String> {
        let (for_gate, for_probes) = (self.gates.missing_pool(), self.inner.missing_pool());
        // An engine that has looked for the pool and gives no reason has found it.
        let has_gate = self.choices.values().any(|it| matches!(it, Choice::Gate));
        let has_probes = self.choices.values().any(|it| matches!(it, Choice::Probes(_)));
        let is_found = has_gate && for_gate.is_none() || has_probes && for_probes.is_none();
        for_probes.or(for_gate).filter(|_| !is_found)
    }

    // The rest is the other backend's business.

    fn start(&mut self, code: &MappedCode, time: Nanos) -> Result<()> {
        self.inner.start(code, time)
    }

    fn start_at_exec(&mut self, pid: u32) -> Result<()> {
        self.inner.start_at_exec(pid)
    }

    fn pause_heap(&mut self, process: ProcessId) -> Pause {
        self.inner.pause_heap(process)
    }

    fn resume_heap(&mut self, process: ProcessId) {
        self.inner.resume_heap(process)
    }

    fn current_process(&self, pid: u32) -> Option<ProcessId> {
        self.inner.current_process(pid)
    }

    fn pids(&self) -> Vec<u32> {
        self.inner.pids()
    }

    fn follows(&self, pid: u32) -> bool {
        self.inner.follows(pid)
    }

    fn withdraw(&mut self, pid: u32) {
        self.inner.withdraw(pid)
    }

    fn notify(&mut self, change: Change) {
        self.inner.notify(change)
    }

    fn flush(&mut self) -> Lifecycle {
        self.inner.flush()
    }

    fn work(&mut self) -> bool {
        self.inner.work()
    }

    fn tidy(&mut self) {
        self.inner.tidy()
    }

    fn thread_counts(&self) -> Vec<ThreadCounts> {
        self.inner.thread_counts()
    }

    fn depends_on_live_thread(&self) -> bool {
        self.inner.depends_on_live_thread()
    }

    fn take_own_signal(&mut self, tid: u32, signal: i32) -> bool {
        self.inner.take_own_signal(tid, signal)
    }

    fn first_targets_attached(&mut self) {
        self.inner.first_targets_attached()
    }

    fn take_cleanup(&mut self) -> Box<dyn FnOnce() + Send> {
        self.inner.take_cleanup()
    }
}
