//! The options that say what to trace and how.

use std::{hash::BuildHasher, path::PathBuf};

use anyhow::{bail, ensure};
use clap::{Args, Parser, value_parser};
use tracer_capture::{EngineChoice, Inspect, PerfRequest, allocator::pool};
use tracer_common::{pool::MAX_POOLS, sampler::Mean};
use tracer_format::{
    recording::{MAX_DEPTH, Sampling},
    units,
};

use crate::{cli::say, session};

/// The defaults of `--max-tracked`. The first takes about 800 MB of the tracer's memory.
const MAX_EXACT_BLOCKS: u32 = 10_000_000;
const MAX_SAMPLED_BLOCKS: u32 = 500_000;

/// How a trace finds its processes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// It starts a command, whose gate records into shared memory.
    Launch,
    /// It starts a command as its ptracer, for the eBPF backend.
    LaunchWithEbpf,
    Attach,
    Search,
}

impl Mode {
    pub fn is_launch(self) -> bool {
        matches!(self, Self::Launch | Self::LaunchWithEbpf)
    }
}

#[derive(Args)]
pub struct Inspection {
    /// Whether to look for leaks and holders in each heap at the end of the trace; auto does so where
    /// that is quick and does not disturb the process [default: auto, but always for --max-leaked]
    #[arg(long, value_name = "WHEN", value_parser = ["auto", "always", "never"], help_heading = "Capture")]
    inspect: Option<String>,
}

impl Inspection {
    /// `is_needed` says that the report or a budget depends on the inspection.
    pub fn policy(&self, is_needed: bool, sampling: Sampling) -> anyhow::Result<Inspect> {
        Ok(match self.inspect.as_deref() {
            Some("never") if is_needed => {
                bail!("--max-leaked and this --view need an inspection; leave --inspect never out")
            }
            Some("always") => Inspect::Always,
            None if is_needed => Inspect::Always,
            Some("never") => Inspect::Never,
            None if sampling == Sampling::Off => Inspect::Never,
            _ => Inspect::Auto,
        })
    }
}

#[derive(Args)]
pub struct Recording {
    /// Where the recording goes, or - for standard output [default: a new tracer-NAME-TIME.trace]
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Write no recording
    #[arg(long, conflicts_with = "record")]
    pub no_record: bool,
}

#[derive(Parser)]
#[command(next_help_heading = "Capture")]
pub struct Capture {
    #[command(flatten)]
    pub recording: Recording,
    /// auto, all, off, or the mean bytes between samples, such as 512k
    /// [default: for run, all up to --max-tracked blocks; otherwise auto]
    #[arg(long, value_name = "HOW", value_parser = parse_sampling)]
    sample: Option<Sampling>,
    /// Also trace a custom allocator, such as pool_get:pool_put, 'Pool::get,size=arg1:Pool::put,ptr=arg1',
    /// 'libx.so!get,size=64:put' or usdt:app:take:usdt:app:give; may be repeated
    #[arg(long, value_name = "ALLOC:FREE", value_parser = pool::parse)]
    pool: Vec<pool::Spec>,
    /// Do not trace mmap and related calls, and do not break down resident memory
    #[arg(long)]
    no_mappings: bool,
    /// Also sample cpu, off-cpu, faults, a perf event, SUBSYSTEM:TRACEPOINT or a {group,of,events}; may be repeated; needs root
    #[arg(long, value_name = "NAME")]
    event: Vec<String>,
    /// Samples a second for each running thread [default: 99, but 19 for the agent's own CPU samples]
    #[arg(long, value_name = "HZ", requires = "event", value_parser = value_parser!(u64).range(1..=100_000))]
    frequency: Option<u64>,
    /// Take a sample every N events instead of at a frequency; for a clock, every N nanoseconds
    #[arg(long, value_name = "N", requires = "event", conflicts_with = "frequency", value_parser = value_parser!(u64).range(1..1 << 62))]
    period: Option<u64>,
    /// Leave the kernel's time and frames out of events
    #[arg(long, requires = "event")]
    user_only: bool,
    /// Keep only the kernel's time and frames
    #[arg(long, requires = "event", conflicts_with = "user_only")]
    kernel_only: bool,
    /// Record taken branches with each sample of a hardware event
    #[arg(long, requires = "event")]
    branches: bool,
    /// probe traps into the kernel on every allocator call, and needs root; gate runs inside the target;
    /// auto uses the gate, and probes where the gate is refused
    #[arg(long, default_value = "auto", value_parser = ["auto", "probe", "gate"])]
    engine: String,
    /// Take the probes off a process while they would cost more than this share of one core; off for no limit
    /// [default: 25, but off for run and for --sample all]
    #[arg(long, value_name = "PERCENT", value_parser = parse_overhead)]
    max_overhead: Option<f64>,
    /// The maximum number of frames to keep of a stack
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    depth: u32,
    /// The size of eBPF's ring buffer for stack copies; the one for its events is half as large
    #[arg(long, value_name = "SIZE", default_value = "32M", value_parser = parse_buffer)]
    buffer_size: u32,
    /// The maximum number of blocks to track at once; beyond it, a random subset is kept
    /// [default: 10000000 for an exact run, and otherwise 500000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(16..=1 << 26))]
    max_tracked: Option<u32>,
    /// The maximum number of threads to trace at once
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = value_parser!(u32).range(1..=1 << 22))]
    max_threads: u32,
    /// Seed the sampler, so that the same program gives the same samples
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Show no status line
    #[arg(short, long)]
    pub quiet: bool,
    /// For tests and benchmarks: act as on an older kernel, or attach programs that do nothing
    #[arg(long, hide = true, value_delimiter = ',', value_parser = ["perf-links", "no-return-probes", "empty-probes"])]
    testing: Vec<String>,
}

impl Capture {
    pub fn defaults() -> Self {
        Self::parse_from(["tracer"])
    }

    /// Whether the trace will sample the perf events that `view` needs.
    pub fn provides(&self, view: &str) -> bool {
        let named = |name: &str| {
            self.event
                .iter()
                .flat_map(|list| list.split(['{', ',', '}']))
                .any(|event| event.trim() == name)
        };
        match view {
            "wall" => named("cpu") && named("off-cpu"),
            "event:taken-branches" => self.branches,
            "event:cpu" | "event:off-cpu" | "event:faults" => false,
            _ => named(view.trim_start_matches("event:")),
        }
    }

    /// The option that a command can be traced with only through eBPF, if one was given.
    pub fn option_needing_ebpf(&self) -> Option<&'static str> {
        let options = [
            ("--engine probe", self.engine == "probe"),
            ("--event", !self.event.is_empty()),
            ("a pool of USDT markers", self.pool.iter().any(pool::Spec::has_marker)),
            ("--max-overhead", self.max_overhead.is_some_and(f64::is_finite)),
            ("--testing", !self.testing.is_empty()),
        ];
        options.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
    }

    /// Warns if an event is sampled by a tracepoint, which fires in every process.
    pub fn warn_of_cost_to_others(&self) {
        let is_global =
            |name: &&String| ["off-cpu", "faults"].contains(&&***name) || name.contains(':');
        if let Some(name) = self.event.iter().find(is_global) {
            say(format!(
                "warning: --event {name} uses a kernel tracepoint, which also slows processes that are not traced"
            ));
        }
    }

    pub fn wants_only_gate(&self) -> bool {
        self.engine == "gate"
    }

    /// With `has_heap_budget`, a launched command is traced exactly by default, whatever that takes.
    pub fn settings(&self, mode: Mode, has_heap_budget: bool) -> anyhow::Result<session::Settings> {
        let launching = mode.is_launch();
        let is_exact_by_default = mode == Mode::Launch || launching && has_heap_budget;
        let sampling =
            self.sample.unwrap_or(if is_exact_by_default { Sampling::All } else { Sampling::Auto });
        let thins_exact_trace = mode == Mode::Launch && self.sample.is_none() && !has_heap_budget;
        ensure!(
            self.pool.len() <= MAX_POOLS,
            "at most {MAX_POOLS} pools can be traced at once; give fewer --pool options"
        );
        ensure!(
            self.pool.is_empty() || sampling != Sampling::Off,
            "--pool needs to see calls to free, which --sample off does not see; use --sample 1G"
        );
        let testing = |name| self.testing.iter().any(|given| given == name);
        let limit_overhead = !launching && sampling != Sampling::All;
        let capture = tracer_capture::Settings {
            sampling,
            engine: match self.engine.as_str() {
                "probe" => EngineChoice::Probe,
                "gate" => EngineChoice::Gate,
                _ => EngineChoice::Auto,
            },
            inspect: Inspect::Never,
            pools: self.pool.clone(),
            mappings: !self.no_mappings,
            events: PerfRequest {
                events: self.event.clone(),
                frequency: self.frequency,
                period: self.period,
                user_only: self.user_only,
                kernel_only: self.kernel_only,
                branches: self.branches,
            },
            depth: self.depth,
            max_overhead: self
                .max_overhead
                .or(limit_overhead.then_some(0.25))
                .filter(|limit| limit.is_finite()),
            buffer: self.buffer_size,
            max_tracked: self.max_tracked.unwrap_or(if thins_exact_trace {
                MAX_EXACT_BLOCKS
            } else {
                MAX_SAMPLED_BLOCKS
            }),
            thins_exact_trace,
            max_threads: self.max_threads,
            seed: self.seed.unwrap_or_else(|| std::hash::RandomState::new().hash_one(0)),
            launching,
            releases_command: self.option_needing_ebpf().is_none() && !has_heap_budget,
            searching: mode == Mode::Search,
            perf_links: testing("perf-links"),
            no_return_probes: testing("no-return-probes"),
            empty_probes: testing("empty-probes"),
        };
        Ok(session::Settings { capture, rolling: false })
    }
}

fn parse_sampling(text: &str) -> Result<Sampling, String> {
    Ok(match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Sampling::Auto,
        "all" => Sampling::All,
        "off" => Sampling::Off,
        size => match units::parse_size(size) {
            Ok(mean) if (1.0..=Mean::MAX_BYTES as f64).contains(&mean) => {
                Sampling::Every(Mean::from_bytes(mean).bytes())
            }
            _ => {
                return Err(
                    "expected auto, all, off, or a size from 1 byte to 1T, such as 512k".into()
                );
            }
        },
    })
}

/// Returns a fraction of one core, or infinity for `off`.
fn parse_overhead(text: &str) -> Result<f64, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(f64::INFINITY);
    }
    let percent =
        text.trim_end_matches('%').trim().parse::<f64>().ok().filter(|&percent| percent > 0.0);
    percent
        .map(|percent| percent / 100.0)
        .ok_or("expected off, or a percentage above zero, such as 25".into())
}

fn parse_buffer(text: &str) -> Result<u32, String> {
    let bytes = units::parse_size(text)?;
    if (8192.0..=f64::from(1 << 30)).contains(&bytes) {
        Ok(bytes as u32)
    } else {
        Err("expected a size from 8k to 1G".into())
    }
}
