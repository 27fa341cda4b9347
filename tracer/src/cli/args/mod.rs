//! The commands and their options.

mod agent;
mod capture;
mod layers;
mod output;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, builder::NonEmptyStringValueParser, value_parser};

pub use self::{
    agent::Agent,
    capture::{Capture, Mode},
    output::Output,
};
use crate::units;

const EXAMPLES: &str = "\
Examples:
  sudo tracer run -- ./app --port 8080
  sudo tracer attach -p 4312 --duration 30s
  sudo tracer attach -p 4312 --engine gate --duration 1h
  sudo tracer attach --container 3f2a --duration 1m
  sudo tracer agent --name app --dir /var/lib/tracer
  sudo tracer run --sample off --event cpu --event off-cpu --view wall -- ./app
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
    /// Take options from a TOML file. TRACER_* variables go before it, and flags before those
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a program and trace it from its first allocation
    Run(Run),
    /// Trace running processes, until Ctrl-C or their end
    Attach(Attach),
    /// Trace for weeks: serve metrics and profiles, push them, and keep rolling recordings
    Agent(Box<Agent>),
    /// Report on a recording; needs no root
    Report(Report),
    /// The gate as a library, for a service or an image to preload
    #[command(subcommand)]
    Gate(Gate),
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
#[group(required = true, multiple = false)]
pub struct Target {
    /// A process to trace; may be repeated
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub pid: Vec<u32>,
    /// The processes of this name, now and later; may be repeated
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub name: Vec<String>,
    /// The processes in this cgroup and below it, now and later; may be repeated
    #[arg(long, value_name = "PATH")]
    pub cgroup: Vec<PathBuf>,
    /// The processes of a container, by its id, the beginning of that, or its name; may be repeated
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub container: Vec<String>,
    /// Every process in sight: the host's, or in a sidecar, the pod's
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct Attach {
    #[command(flatten)]
    pub target: Target,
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
    /// A file that `run`, `attach` or `agent` wrote, or - for standard input
    pub recording: PathBuf,
    /// Leave out the time before this, counted from the start of the recording
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    pub since: Option<Duration>,
    /// Leave out the time after this
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    pub until: Option<Duration>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Subcommand)]
pub enum Gate {
    /// Write the library into a folder, and print its path for LD_PRELOAD; needs no root
    Install {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(Args)]
pub struct Doctor {
    /// Also say what would be seen of this process
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
}

fn parse_moment(text: &str) -> Result<Duration, String> {
    if matches!(text.trim(), "0" | "0s") { Ok(Duration::ZERO) } else { units::parse_duration(text) }
}
