//! Turns `--event` names into what has to be opened, and refuses what this machine lacks.

use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use tracer_common::recipe::{GROUP_SIZE, Recipe};
use tracer_format::recording::{Measure, Source};
use tracer_linux::sys::perf::{self, Attributes};

use super::{names, tracepoint::Format};

const DEFAULT_FREQUENCY: u64 = 99;
const MAX_EVENTS: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct PerfRequest {
    pub events: Vec<String>,
    pub frequency: Option<u64>,
    pub period: Option<u64>,
    pub user_only: bool,
    pub kernel_only: bool,
    pub branches: bool,
}

#[derive(Clone, Default)]
pub struct Plan {
    /// Events name their source by its index here.
    pub sources: Vec<Source>,
    /// Opened on each thread, and inherited by all that it starts.
    pub inherited: Vec<(Attributes, Recipe)>,
    /// The members of the group, the leader first. eBPF cannot read an inherited event.
    pub group: Option<(Vec<Attributes>, Recipe)>,
    /// A new thread gets the group once it is seen, since nothing holds it until it has.
    pub group_late: bool,
    pub tracepoints: Vec<(Format, Recipe)>,
    pub off_cpu: Option<Recipe>,
    pub faults: bool,
    /// The source that samples all of a thread's CPU time.
    pub whole_cpu: Option<u32>,
}

/// Kernel frames are of no use where the kernel hides its symbols' addresses.
fn kernel_symbols_are_readable() -> bool {
    let mut start = Vec::new();
    let _ = std::fs::File::open("/proc/kallsyms")
        .map(|file| file.take(1 << 16).read_to_end(&mut start));
    start.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"ffff"))
}

impl Plan {
    pub fn new(wish: &PerfRequest) -> Result<Self> {
        ensure!(
            wish.events.len() <= MAX_EVENTS,
            "there are too many events; give at most {MAX_EVENTS}"
        );
        let readable = wish.events.is_empty() || kernel_symbols_are_readable();
        ensure!(
            readable || !wish.kernel_only,
            "the kernel hides its symbols; set kernel.kptr_restrict to 1, or drop --kernel-only"
        );
        let mut planner = Planner { wish, readable, plan: Self::default() };
        for name in &wish.events {
            planner.add(name.trim()).with_context(|| format!("cannot sample {name}"))?;
        }
        let branched = planner.plan.inherited.iter().any(|event| event.1.has(Recipe::BRANCHES));
        ensure!(
            branched || !wish.branches,
            "--branches needs a hardware event, and none is sampled; {}",
            names::available()
        );
        if branched {
            planner.source("taken-branches", Measure::Branches)?;
        }
        Ok(planner.plan)
    }
}

struct Planner<'a> {
    wish: &'a PerfRequest,
    readable: bool,
    plan: Plan,
}

impl Planner<'_> {
    fn source(&mut self, name: &str, measure: Measure) -> Result<Recipe> {
        let sources = &mut self.plan.sources;
        ensure!(
            sources.iter().all(|source| source.name != name),
            "{name} is named twice; give it once"
        );
        let wanted =
            !self.wish.user_only && !matches!(measure, Measure::Faults | Measure::Branches);
        sources.push(Source {
            name: name.to_owned(),
            measure,
            kernel_frames_denied: wanted && !self.readable,
        });
        let user = if self.wish.kernel_only && wanted { 0 } else { Recipe::USER_FRAMES };
        let kernel = if wanted && self.readable { Recipe::KERNEL_FRAMES } else { 0 };
        Ok(Recipe((sources.len() as u32 - 1) | user | kernel))
    }

    fn add(&mut self, name: &str) -> Result<()> {
        if let Some(members) = name.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            return self.add_group(members);
        }
        match (name, name.split_once(':')) {
            ("cpu", _) => {
                let recipe = self.source(name, Measure::Cpu)?;
                // Run time cannot be split into the user's and the kernel's.
                self.plan.whole_cpu = (self.exclusions() == 0).then_some(recipe.source());
                match self.sampling("cycles") {
                    Ok(cycles) if self.exclusions() == 0 => {
                        self.inherit(cycles, recipe.0 | Recipe::RUN_TIME)?
                    }
                    _ => self.inherit(self.sampling("task-clock")?, recipe.0)?,
                }
            }
            ("off-cpu", _) => self.plan.off_cpu = Some(self.source(name, Measure::OffCpu)?),
            ("faults", _) => {
                let recipe = self.source(name, Measure::Faults)?;
                self.plan.faults = true;
                let steps = [
                    ("page-faults", Recipe::FAULT_BEGINS),
                    ("minor-faults", Recipe::FAULT_ENDS),
                    ("major-faults", Recipe::FAULT_ENDS),
                ];
                for (event, step) in steps {
                    self.inherit(Attributes { rate: 1, ..look_up(event)? }, recipe.0 | step)?;
                }
            }
            (_, Some((subsystem, event))) => {
                let tracepoint =
                    (Format::read(subsystem, event)?, self.source(name, Measure::Count)?);
                self.plan.tracepoints.push(tracepoint);
            }
            _ => {
                let recipe = self.source(name, Measure::Count)?;
                self.inherit(self.sampling(name)?, recipe.0)?;
            }
        }
        Ok(())
    }

    fn add_group(&mut self, members: &str) -> Result<()> {
        let members: Vec<_> = members.split(',').map(str::trim).collect();
        ensure!(
            self.plan.group.is_none() && members.len() <= GROUP_SIZE,
            "give one group, of at most {GROUP_SIZE} events"
        );
        ensure!(
            !members.iter().any(|it| matches!(*it, "cpu" | "off-cpu" | "faults")),
            "cpu, off-cpu and faults cannot be in a group; use task-clock, context-switches or page-faults"
        );
        let mut events = vec![self.sampling(members[0])?];
        let recipe = self.source(members[0], Measure::Count)?;
        for name in &members[1..] {
            let event = look_up(name)?;
            events.push(tried(Attributes { flags: self.exclusions_of(&event), ..event })?);
            self.source(name, Measure::Count)?;
        }
        self.plan.group = Some((events, Recipe(recipe.0 | Recipe::GROUP)));
        Ok(())
    }

    fn exclusions(&self) -> u64 {
        (u64::from(self.wish.user_only) * perf::EXCLUDE_KERNEL)
            | (u64::from(self.wish.kernel_only) * perf::EXCLUDE_USER)
    }

    fn exclusions_of(&self, event: &Attributes) -> u64 {
        if names::is_scheduling(event) { 0 } else { self.exclusions() }
    }

    /// Software events are rare enough to take each one. Clocks and hardware events go by frequency.
    fn sampling(&self, name: &str) -> Result<Attributes> {
        let event = look_up(name)?;
        let (rate, by) = match (self.wish.period, self.wish.frequency) {
            (Some(period), _) => (period, 0),
            (None, None) if event.kind == names::SOFTWARE && !names::is_clock(&event) => (1, 0),
            (None, frequency) => (frequency.unwrap_or(DEFAULT_FREQUENCY), perf::FREQUENCY),
        };
        // The kernel would quietly use this period, and each sample would stand for too little.
        ensure!(
            by != 0 || !names::is_clock(&event) || rate >= 10_000,
            "a clock's period is in nanoseconds; give at least 10000"
        );
        tried(Attributes { rate, flags: by | self.exclusions_of(&event), ..event })
    }

    fn inherit(&mut self, mut event: Attributes, mut recipe: u32) -> Result<()> {
        const BRANCH_STACK: u64 = 1 << 11;
        const ANY_USER_BRANCH: u64 = 1 | 1 << 3;
        if self.wish.branches && event.kind != names::SOFTWARE {
            (event.sample_type, event.branch_sample_type) = (BRANCH_STACK, ANY_USER_BRANCH);
            tried(event).map_err(|_| anyhow!("this CPU records no branches; drop --branches"))?;
            recipe |= Recipe::BRANCHES;
        }
        self.plan.inherited.push((event, Recipe(recipe)));
        Ok(())
    }
}

fn look_up(name: &str) -> Result<Attributes> {
    names::look_up(name).with_context(|| {
        format!("{name} is no software, hardware or raw event; {}", names::available())
    })
}

/// Opens the event on ourselves, without starting it.
fn tried(event: Attributes) -> Result<Attributes> {
    match perf::open(Attributes { flags: event.flags | perf::DISABLED, ..event }, 0, None) {
        Ok(_) => Ok(event),
        Err(error)
            if error.raw_os_error() == Some(libc::EINVAL)
                && event.flags & perf::FREQUENCY != 0
                && event.rate > DEFAULT_FREQUENCY =>
        {
            Err(anyhow!(
                "the frequency is above kernel.perf_event_max_sample_rate; lower --frequency"
            ))
        }
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            Err(anyhow!("perf events are forbidden here; run as root, outside any seccomp filter"))
        }
        Err(_) => {
            Err(anyhow!("this CPU or its hypervisor has no such counter; {}", names::available()))
        }
    }
}
