//! Turns `--event` names into the perf events to open, and rejects events that this machine does
//! not support.

use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use tracer_common::sample_config::{GROUP_SIZE, SampleConfig};
use tracer_format::recording::{Measure, Source};
use tracer_linux::sys::perf::{self, Attributes};

use super::{names, tracepoint::Format};
use crate::settings::PerfRequest;

const DEFAULT_FREQUENCY: u64 = 99;
const MAX_EVENTS: usize = 32;

#[derive(Clone, Default)]
pub struct PerfPlan {
    /// A sample refers to its source by an index into this list.
    pub sources: Vec<Source>,
    /// The events that are opened on each thread and inherited by the threads and processes that it
    /// creates.
    pub inherited: Vec<(Attributes, SampleConfig)>,
    /// The events of the group, leader first. The group is opened separately on every thread,
    /// because eBPF cannot read an inherited event.
    pub group: Option<(Vec<Attributes>, SampleConfig)>,
    /// New threads are not stopped at creation, so a thread gets the group only after it has begun
    /// to run.
    pub group_late: bool,
    pub tracepoints: Vec<(Format, SampleConfig)>,
    pub off_cpu: Option<SampleConfig>,
    pub faults: bool,
    /// The source that samples all of a thread's CPU time.
    pub whole_cpu: Option<u32>,
}

/// Kernel frames cannot be symbolized if `/proc/kallsyms` hides its addresses.
fn kernel_symbols_are_readable() -> bool {
    let mut start = Vec::new();
    let _ = std::fs::File::open("/proc/kallsyms")
        .map(|file| file.take(1 << 16).read_to_end(&mut start));
    start.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"ffff"))
}

impl PerfPlan {
    pub fn new(request: &PerfRequest) -> Result<Self> {
        ensure!(
            request.events.len() <= MAX_EVENTS,
            "there are too many events; give at most {MAX_EVENTS}"
        );
        let kernel_symbols = request.events.is_empty() || kernel_symbols_are_readable();
        ensure!(
            kernel_symbols || !request.kernel_only,
            "the kernel hides its symbols; set kernel.kptr_restrict to 1, or drop --kernel-only"
        );
        let mut planner = Planner { request, kernel_symbols, plan: Self::default() };
        for name in &request.events {
            planner.add(name.trim()).with_context(|| format!("cannot sample {name}"))?;
        }
        let records_branches =
            planner.plan.inherited.iter().any(|(_, config)| config.has(SampleConfig::BRANCHES));
        ensure!(
            records_branches || !request.branches,
            "--branches needs a hardware event, and none is sampled; {}",
            names::available()
        );
        if records_branches {
            planner.source("taken-branches", Measure::Branches)?;
        }
        Ok(planner.plan)
    }
}

struct Planner<'a> {
    request: &'a PerfRequest,
    kernel_symbols: bool,
    plan: PerfPlan,
}

impl Planner<'_> {
    fn source(&mut self, name: &str, measure: Measure) -> Result<SampleConfig> {
        let sources = &mut self.plan.sources;
        ensure!(
            sources.iter().all(|source| source.name != name),
            "{name} is named twice; give it once"
        );
        let wants_kernel_frames =
            !self.request.user_only && !matches!(measure, Measure::Faults | Measure::Branches);
        sources.push(Source {
            name: name.to_owned(),
            measure,
            kernel_frames_denied: wants_kernel_frames && !self.kernel_symbols,
        });
        let user = if self.request.kernel_only && wants_kernel_frames {
            0
        } else {
            SampleConfig::USER_FRAMES
        };
        let kernel = if wants_kernel_frames && self.kernel_symbols {
            SampleConfig::KERNEL_FRAMES
        } else {
            0
        };
        Ok(SampleConfig((sources.len() as u32 - 1) | user | kernel))
    }

    fn add(&mut self, name: &str) -> Result<()> {
        if let Some(members) = name.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            return self.add_group(members);
        }
        match (name, name.split_once(':')) {
            ("cpu", _) => {
                let config = self.source(name, Measure::Cpu)?;
                // A thread's run time cannot be split into user time and kernel time.
                self.plan.whole_cpu = (self.exclusions() == 0).then_some(config.source());
                match self.sampling("cycles") {
                    Ok(cycles) if self.exclusions() == 0 => {
                        self.inherit(cycles, config.0 | SampleConfig::RUN_TIME)?
                    }
                    _ => self.inherit(self.sampling("task-clock")?, config.0)?,
                }
            }
            ("off-cpu", _) => self.plan.off_cpu = Some(self.source(name, Measure::OffCpu)?),
            ("faults", _) => {
                let config = self.source(name, Measure::Faults)?;
                self.plan.faults = true;
                let steps = [
                    ("page-faults", SampleConfig::FAULT_BEGINS),
                    ("minor-faults", SampleConfig::FAULT_ENDS),
                    ("major-faults", SampleConfig::FAULT_ENDS),
                ];
                for (event, step) in steps {
                    self.inherit(Attributes { rate: 1, ..look_up(event)? }, config.0 | step)?;
                }
            }
            (_, Some((subsystem, event))) => {
                let tracepoint =
                    (Format::read(subsystem, event)?, self.source(name, Measure::Count)?);
                self.plan.tracepoints.push(tracepoint);
            }
            _ => {
                let config = self.source(name, Measure::Count)?;
                self.inherit(self.sampling(name)?, config.0)?;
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
            !members.iter().any(|name| matches!(*name, "cpu" | "off-cpu" | "faults")),
            "cpu, off-cpu and faults cannot be in a group; use task-clock, context-switches or page-faults"
        );
        let mut events = vec![self.sampling(members[0])?];
        let config = self.source(members[0], Measure::Count)?;
        for name in &members[1..] {
            let event = look_up(name)?;
            events
                .push(check_supported(Attributes { flags: self.exclusions_of(&event), ..event })?);
            self.source(name, Measure::Count)?;
        }
        self.plan.group = Some((events, SampleConfig(config.0 | SampleConfig::GROUP)));
        Ok(())
    }

    fn exclusions(&self) -> u64 {
        (u64::from(self.request.user_only) * perf::EXCLUDE_KERNEL)
            | (u64::from(self.request.kernel_only) * perf::EXCLUDE_USER)
    }

    fn exclusions_of(&self, event: &Attributes) -> u64 {
        if names::is_scheduling(event) { 0 } else { self.exclusions() }
    }

    /// The attributes for sampling an event. By default every software event is sampled, since
    /// those are rare, while clocks and hardware events are sampled by frequency.
    fn sampling(&self, name: &str) -> Result<Attributes> {
        let event = look_up(name)?;
        let (rate, frequency_flag) = match (self.request.period, self.request.frequency) {
            (Some(period), _) => (period, 0),
            (None, None) if event.kind == names::SOFTWARE && !names::is_clock(&event) => (1, 0),
            (None, frequency) => (frequency.unwrap_or(DEFAULT_FREQUENCY), perf::FREQUENCY),
        };
        // The kernel silently raises a shorter period to 10,000 ns, which would give each sample
        // too little weight.
        ensure!(
            frequency_flag != 0 || !names::is_clock(&event) || rate >= 10_000,
            "a clock's period is in nanoseconds; give at least 10000"
        );
        check_supported(Attributes {
            rate,
            flags: frequency_flag | self.exclusions_of(&event),
            ..event
        })
    }

    fn inherit(&mut self, mut event: Attributes, mut config: u32) -> Result<()> {
        const BRANCH_STACK: u64 = 1 << 11;
        const ANY_USER_BRANCH: u64 = 1 | 1 << 3;
        if self.request.branches && event.kind != names::SOFTWARE {
            (event.sample_type, event.branch_sample_type) = (BRANCH_STACK, ANY_USER_BRANCH);
            check_supported(event)
                .map_err(|_| anyhow!("this CPU records no branches; drop --branches"))?;
            config |= SampleConfig::BRANCHES;
        }
        self.plan.inherited.push((event, SampleConfig(config)));
        Ok(())
    }
}

fn look_up(name: &str) -> Result<Attributes> {
    names::look_up(name).with_context(|| {
        format!("{name} is no software, hardware or raw event; {}", names::available())
    })
}

/// Checks that the event is supported by opening it, disabled, on the tracer itself.
fn check_supported(event: Attributes) -> Result<Attributes> {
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
