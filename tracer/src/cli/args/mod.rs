//! The commands and their options.

mod capture;
mod output;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, value_parser};

pub use self::{capture::Capture, output::Output};
use crate::units;

const EXAMPLES: &str = "\
Examples:
  sudo tracer run -- ./app --port 8080
  sudo tracer attach -p 4312 --duration 30s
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
