//! The command line. The only user of clap.

mod agent;
mod args;
mod attach;
mod backend;
mod destination;
mod diff;
mod doctor;
mod gate;
mod launch;
mod live_trace;
mod manual;
mod read_recording;
mod report;
mod run;
mod signal_forwarding;
mod snapshot;
mod status_line;
mod target;
mod top;
mod user;

use std::{io::Write, process::ExitCode};

use tracer_format::escape;
use tracer_linux::files::cause;
use tracer_symbols::child;

use self::args::{Cli, Command};

/// Runs the command that the process's arguments name, and returns its exit status.
pub fn main() -> ExitCode {
    if child::is_requested() {
        return ExitCode::from(u8::from(child::serve().is_err()));
    }
    let cli = Cli::parse_with_config().unwrap_or_else(|error| error.exit());
    if cli.verbose {
        env_logger::Builder::new()
            .filter_module("tracer", log::LevelFilter::Debug)
            .format(|out, record| writeln!(out, "tracer: [{}] {}", record.target(), record.args()))
            .init();
    }
    let (result, failure_status) = match cli.command {
        Command::Run(arguments) => (run::run(arguments), run::FAILED),
        Command::Attach(arguments) => (attach::attach(arguments), 1),
        Command::Snapshot(arguments) => (snapshot::snapshot(arguments), 1),
        Command::Report(arguments) => (report::report(arguments), 1),
        Command::Agent(arguments) => (agent::agent(*arguments), 1),
        Command::Gate(args::Gate::Install { folder }) => (gate::install(&folder), 1),
        Command::Top(arguments) => (top::top(arguments), 1),
        Command::Diff(arguments) => (diff::diff(arguments), 1),
        Command::Completions { shell } => (manual::completions(shell), 1),
        Command::Man { folder } => (manual::pages(&folder), 1),
        Command::Doctor(arguments) => (doctor::doctor(arguments), 1),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        say(format!("{error:#}"));
        failure_status
    }))
}

/// Prints one line on standard error. Unlike `eprintln!`, it does not panic on a closed pipe.
fn say(message: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "tracer: {}", escape::text(message.as_ref()));
}
