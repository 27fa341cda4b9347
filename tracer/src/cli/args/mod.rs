//! The commands and their options.

mod agent;
mod capture;
mod config;
mod examples;
mod output;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, builder::NonEmptyStringValueParser, value_parser};
use tracer_format::units;

pub use self::{
    agent::Agent,
    capture::{Capture, Inspection, Mode, Recording},
    output::Output,
};

/// Finds where a growing process's memory goes, by stack and by thread.
#[derive(Parser)]
#[command(name = "tracer", version, after_help = examples::ALL, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Log details, such as why a function cannot be patched or an eBPF program is refused
    #[arg(short, long, global = true)]
    pub verbose: bool,
    /// Read options from a TOML file. TRACER_* variables override the file, and flags override both
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a program and trace it from its first allocation; needs no root
    #[command(after_help = examples::RUN)]
    Run(Run),
    /// Trace running processes, until they exit or you press Ctrl-C
    #[command(after_help = examples::ATTACH)]
    Attach(Attach),
    /// Say what is leaked in a running process or a core file, and what holds the rest of its heap
    #[command(after_help = examples::SNAPSHOT)]
    Snapshot(Snapshot),
    /// Watch processes, threads and stacks grow, live
    #[command(after_help = examples::TOP)]
    Top(Top),
    /// Trace for weeks: serve metrics and profiles, push them, and keep rolling recordings
    #[command(after_help = examples::AGENT)]
    Agent(Box<Agent>),
    /// Report on a recording; needs no root
    #[command(after_help = examples::REPORT)]
    Report(Report),
    /// Say what grew between two recordings; needs no root
    #[command(after_help = examples::DIFF)]
    Diff(Diff),
    /// Write the gate as a library to preload, which is rarely needed
    #[command(subcommand, after_help = examples::GATE)]
    Gate(Gate),
    /// Say what works on this machine, and how to fix what does not
    #[command(after_help = examples::DOCTOR)]
    Doctor(Doctor),
    /// Print a shell's completions
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(after_help = examples::MAN)]
    Man {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(Args)]
pub struct Run {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub capture: Capture,
    #[command(flatten)]
    pub inspection: Inspection,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Identity {
    /// Start the command as this user: a name, a uid or UID:GID [default: whoever called sudo]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub user: Option<String>,
}

#[derive(Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("Target").required(true).args(["pid", "name", "cgroup", "container", "all"])))]
pub struct Target {
    /// A process to trace, with its descendants; may be repeated
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub pid: Vec<u32>,
    /// Current and future processes with this name; may be repeated
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub name: Vec<String>,
    /// Current and future processes in this cgroup and below it; may be repeated
    #[arg(long, value_name = "PATH")]
    pub cgroup: Vec<PathBuf>,
    /// The processes of a container, by its id, a prefix of its id, or its name; may be repeated
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub container: Vec<String>,
    /// Every visible process: those of the host or, in a sidecar, those of the pod
    #[arg(long)]
    pub all: bool,
    /// With --pid, leave out the descendants that exist already; later ones are still traced
    #[arg(long, conflicts_with_all = ["name", "cgroup", "container", "all"])]
    pub no_children: bool,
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
    pub inspection: Inspection,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
#[command(mut_group("Target", |target| target.arg("command")))]
pub struct Top {
    #[command(flatten)]
    pub target: Target,
    /// A program to start and its arguments, in place of a target
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    /// Where the command's output goes, if it would go to the terminal [default: nowhere]
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    #[command(flatten)]
    pub identity: Identity,
    #[command(flatten)]
    pub capture: Capture,
    #[command(flatten)]
    pub inspection: Inspection,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
#[command(
    mut_group("Target", |target| target.arg("core")),
    mut_arg("pid", |option| option.help("A process to inspect; may be repeated")),
    mut_arg("name", |option| option.help("The processes with this name; may be repeated")),
    mut_arg("cgroup", |option| option.help("The processes in this cgroup and below it; may be repeated"))
)]
pub struct Snapshot {
    #[command(flatten)]
    pub target: Target,
    /// A core file of the kernel's or of gcore's, in place of a target
    #[arg(long, value_name = "FILE")]
    pub core: Option<PathBuf>,
    #[command(flatten)]
    pub recording: Recording,
    /// Show no progress bar
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Symbols {
    /// Symbolize frames with the debug files or unstripped binaries in this folder; may be repeated.
    /// The servers in DEBUGINFOD_URLS are asked too
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Diff {
    /// The recording to compare with
    pub before: PathBuf,
    /// The recording that may have grown
    pub after: PathBuf,
    #[command(flatten)]
    pub symbols: Symbols,
    #[command(flatten)]
    pub output: Output,
    /// Exit with 3 if the view has grown by more than this, or with 4 if the recordings are inconclusive
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, help_heading = "Budgets")]
    pub max_growth: Option<f64>,
}

#[derive(Args)]
pub struct Report {
    /// A file that `run`, `attach`, `snapshot` or `agent` wrote, or - for standard input
    pub recording: PathBuf,
    /// Leave out the time before this, counted from the start of the recording
    #[arg(long, value_name = "TIME", value_parser = parse_offset)]
    pub since: Option<Duration>,
    /// Leave out the time after this
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    pub until: Option<Duration>,
    #[command(flatten)]
    pub symbols: Symbols,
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
    /// Also check what could be traced in this process
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
}

fn parse_offset(text: &str) -> Result<Duration, String> {
    if matches!(text.trim(), "0" | "0s") { Ok(Duration::ZERO) } else { units::parse_duration(text) }
}
