//! The command line. The only user of clap and tokio.

mod args;
mod attach;
mod doctor;
mod files;
mod relay;
mod report;
mod run;
mod status;
mod trace;

use std::{io::Write, process::ExitCode};

use clap::Parser;

use self::args::{Cli, Command};
use crate::inert;

/// Runs the command that the process's arguments name, and returns its exit status.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    if cli.verbose {
        env_logger::Builder::new()
            .filter_module("tracer", log::LevelFilter::Debug)
            .format(|out, record| writeln!(out, "tracer: [{}] {}", record.target(), record.args()))
            .init();
    }
    let (result, failure) = match cli.command {
        Command::Run(arguments) => (run::run(arguments), run::FAILED),
        Command::Attach(arguments) => (attach::attach(arguments), 1),
        Command::Report(arguments) => (report::report(arguments), 1),
        Command::Doctor(arguments) => (doctor::doctor(arguments), 1),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        say(format!("{error:#}"));
        failure
    }))
}

/// One line on standard error. Unlike `eprintln!`, it survives a closed pipe.
fn say(message: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "tracer: {}", inert::text(message.as_ref()));
}

/// An error of the operating system in words alone.
fn cause(error: &std::io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => nix::errno::Errno::from_raw(code).desc().to_lowercase(),
        None => error.to_string(),
    }
}
