//! The commands and their options.

use std::{ffi::OsString, hash::BuildHasher, path::PathBuf, time::Duration};

use clap::{
    Args, Parser, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use tracer_common::sampler::Mean;

use crate::{
    analysis::{Direction, Unit, View},
    capture,
    recording::{MAX_DEPTH, Sampling},
    report::{Format, Options},
    session, units,
};

const EXAMPLES: &str = "\
Examples:
  sudo tracer run -- ./app --port 8080
  sudo tracer attach -p 4312 --duration 30s
  tracer report tracer-app-20260105-101500.trace --view peak
  tracer report app.trace --format folded | inferno-flamegraph > live.svg";

/// Finds where a growing process's memory goes, by stack and by thread.
#[derive(Parser)]
#[command(name = "tracer", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Log what the loader and the eBPF programs do
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a program and trace it from its first allocation
    Run(Run),
    /// Trace running processes, until Ctrl-C or their end
    Attach(Attach),
    /// Report on a recording; needs no root
    Report(Report),
    /// Say what works on this machine, and how to fix what does not
    Doctor(Doctor),
}

#[derive(Args)]
pub struct Run {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub capture: Capture,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Attach {
    /// A process to trace; may be repeated
    #[arg(short, long, required = true, value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub pid: Vec<u32>,
    /// Stop after this long, such as 30s or 1m30s
    #[arg(long, value_parser = units::parse_duration)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    pub capture: Capture,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Report {
    /// A file that `run` or `attach` wrote, or - for standard input
    pub recording: PathBuf,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Doctor {
    /// Also say what would be seen of this process
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
}

#[derive(Parser)]
#[command(next_help_heading = "Capture")]
pub struct Capture {
    /// Where the recording goes, or - for standard output [default: a new tracer-NAME-TIME.trace]
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Write no recording
    #[arg(long, conflicts_with = "record")]
    pub no_record: bool,
    /// auto, all, off, or the mean bytes between samples, such as 512k
    #[arg(long, value_name = "HOW", default_value = "auto", value_parser = parse_sampling)]
    sample: Sampling,
    /// Also sample cpu, off-cpu, faults, a perf event, SUBSYSTEM:TRACEPOINT or a {group,of,events}; may be repeated
    #[arg(long, value_name = "NAME")]
    event: Vec<String>,
    /// Samples a second for each running thread [default: 99]
    #[arg(long, value_name = "HZ", requires = "event", value_parser = value_parser!(u64).range(1..=100_000))]
    frequency: Option<u64>,
    /// Events between samples instead; for a clock, nanoseconds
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
    /// How allocator calls are seen
    #[arg(long, default_value = "auto", value_parser = ["auto", "probe"])]
    engine: String,
    /// Take the probes off a process that they cost more of one core for 3 s, or off
    /// [default: 25 for attach, off for run and for --sample all]
    #[arg(long, value_name = "PERCENT", value_parser = parse_overhead)]
    max_overhead: Option<f64>,
    /// The most frames to keep of a stack
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    depth: u32,
    /// The size of the ring for stack copies; the event ring is half of it
    #[arg(long, value_name = "SIZE", default_value = "32M", value_parser = parse_buffer)]
    buffer_size: u32,
    /// The most sampled blocks to follow at once; more are thinned
    #[arg(long, value_name = "N", default_value_t = 500_000, value_parser = value_parser!(u32).range(16..=1 << 26))]
    max_tracked: u32,
    /// The most threads to trace at once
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

    /// Whether the trace will have a view of a perf event.
    pub fn provides(&self, view: &str) -> bool {
        let named = |name: &str| {
            self.event.iter().flat_map(|it| it.split(['{', ',', '}'])).any(|it| it.trim() == name)
        };
        match view {
            "wall" => named("cpu") && named("off-cpu"),
            "event:taken-branches" => self.branches,
            "event:cpu" | "event:off-cpu" | "event:faults" => false,
            _ => named(view.trim_start_matches("event:")),
        }
    }

    /// `launching` is true for `run`.
    pub fn settings(&self, launching: bool) -> session::Settings {
        let testing = |name| self.testing.iter().any(|given| given == name);
        let guarded = !launching && self.sample != Sampling::All;
        let capture = capture::Settings {
            sampling: self.sample,
            events: capture::Wish {
                events: self.event.clone(),
                frequency: self.frequency,
                period: self.period,
                user_only: self.user_only,
                kernel_only: self.kernel_only,
                branches: self.branches,
            },
            buffer: self.buffer_size,
            max_tracked: self.max_tracked,
            max_threads: self.max_threads,
            seed: self.seed.unwrap_or_else(|| std::hash::RandomState::new().hash_one(0)),
            hold: launching,
            perf_links: testing("perf-links"),
            no_return_probes: testing("no-return-probes"),
            empty_probes: testing("empty-probes"),
        };
        let max_overhead =
            self.max_overhead.or(guarded.then_some(0.25)).filter(|limit| limit.is_finite());
        session::Settings { capture, depth: self.depth, max_overhead }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct Output {
    /// [default: from the output's extension, else text]
    #[arg(long, value_parser = one_of(&FORMATS))]
    format: Option<Format>,
    /// Where the report goes [default: standard error for run, else standard output]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// live (the default), allocated, freed, peak, temporary, outlived, handed-off, cross-thread,
    /// cpu, off-cpu, wall, faults or event:NAME
    #[arg(long, value_parser = parse_view)]
    view: Option<String>,
    /// Which way the call tree of an event runs
    #[arg(long, default_value = "top-down", value_parser = one_of(&[("top-down", Direction::TopDown), ("bottom-up", Direction::BottomUp)]))]
    tree: Direction,
    /// What to weigh stacks by
    #[arg(long, default_value = "bytes", value_parser = one_of(&[("bytes", Unit::Bytes), ("blocks", Unit::Blocks)]))]
    unit: Unit,
    /// Keep each thread's stacks apart
    #[arg(long)]
    per_thread: bool,
    /// How many stacks to list in text and JSON
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
}

const FORMATS: [(&str, Format); 3] =
    [("text", Format::Text), ("json", Format::Json), ("folded", Format::Folded)];

impl Output {
    pub fn options(&self) -> anyhow::Result<Options> {
        let extension = self.output.as_ref().and_then(|path| path.extension()).unwrap_or_default();
        let implied = FORMATS.into_iter().find(|format| extension.eq_ignore_ascii_case(format.0));
        let graphic = ["svg", "html"]
            .into_iter()
            .find(|it| self.format.is_none() && extension.eq_ignore_ascii_case(it));
        if let Some(format) = graphic {
            anyhow::bail!(
                "there is no {format} format; write --format folded and give that to a flame graph tool"
            );
        }
        let format = self.format.or(implied.map(|format| format.1)).unwrap_or(Format::Text);
        let heap = View::ALL.into_iter().find(|view| self.view.as_deref() == Some(view.name()));
        Ok(Options {
            format,
            lens: self.view.clone().filter(|_| heap.is_none()),
            overview: self.view.is_none(),
            tree: self.tree,
            view: heap.unwrap_or(View::Live),
            unit: self.unit,
            per_thread: self.per_thread,
            top: self.top,
        })
    }
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &[(&'static str, T)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let choices = choices.to_vec();
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(move |name| {
        choices.iter().find(|it| it.0 == name).map(|it| it.1).ok_or("no such value")
    })
}

fn parse_view(text: &str) -> Result<String, String> {
    let names = View::ALL.map(View::name).into_iter().chain(["cpu", "off-cpu", "wall", "faults"]);
    if text.starts_with("event:") || names.clone().any(|name| name == text) {
        return Ok(text.to_owned());
    }
    Err(format!("expected {} or event:NAME", names.collect::<Vec<_>>().join(", ")))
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

/// As a share of one core. `off` is infinite.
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
