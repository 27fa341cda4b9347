//! Starts the tracer and the programs of the benchmark in a scratch folder.

use std::{
    io::{BufRead, BufReader, Read},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;

use crate::{arch::Arch, programs, shell::Run};

/// The options for probes that stay on, whatever they cost.
pub const PROBES: &str = "--engine probe --max-overhead off";

/// The binaries that the benchmark runs, and a scratch folder to run them in.
pub struct Harness {
    tracer: PathBuf,
    pub pairs: PathBuf,
    pub scratch: TempDir,
}

impl Harness {
    /// Measures the tracer that is built from this checkout.
    pub fn new() -> Result<Self> {
        Self::with_tracer(Arch::HOST.build_tracer()?)
    }

    pub fn with_tracer(tracer: PathBuf) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "the benchmark sends signals to the tracers that it starts; run it as root"
        );
        Ok(Self { tracer, pairs: programs::build_plain("pairs")?, scratch: TempDir::new()? })
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.scratch).env_remove("SUDO_UID");
        command
    }

    pub fn tracer(&self, arguments: &str) -> Command {
        let mut command = self.command(&self.tracer);
        command.args(arguments.split_whitespace());
        command
    }

    /// Starts the loop, which then waits for its standard input to close.
    pub fn start_loop(&self, pairs: u64) -> Result<Process> {
        let mut command = self.command(&self.pairs);
        command.args(["timed", &pairs.to_string()]).stderr(Stdio::null());
        let mut process = Process::reading_stdout(&mut command)?;
        process.line_with("ready")?;
        Ok(process)
    }

    /// Returns once the tracing has begun.
    pub fn attach(&self, to: &Process, options: &str) -> Result<Process> {
        let line =
            format!("attach -p {} --record bench.trace -o bench.json {options}", to.child.id());
        let mut child = self.tracer(&line).stderr(Stdio::piped()).spawn()?;
        let mut tracer = Process {
            output: BufReader::new(Box::new(child.stderr.take().context("no pipe")?)),
            child,
        };
        tracer.line_with("tracing ")?;
        Ok(tracer)
    }

    /// The seconds that `getppid` takes now, in an untraced process.
    pub fn system_call_seconds(&self) -> Result<f64> {
        let printed = self.command(&self.pairs).args(["system_calls", "100000"]).read()?;
        Ok(printed.trim().parse::<f64>()? / 1e9)
    }

    /// Reads the last report. A run that lost events did less work than it should have, so it is an
    /// error.
    pub fn check_report(&self) -> Result<serde_json::Value> {
        let report: serde_json::Value =
            serde_json::from_slice(&std::fs::read(self.scratch.path().join("bench.json"))?)?;
        let trust = &report["trust"];
        ensure!(
            trust["lost_events"] == 0 && trust["lost_stacks"] == 0,
            "the tracer could not keep up: {trust}"
        );
        Ok(report)
    }
}

/// A child that is killed when it is dropped.
pub struct Process {
    pub child: Child,
    output: BufReader<Box<dyn Read + Send>>,
}

impl Process {
    pub fn reading_stdout(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self {
            output: BufReader::new(Box::new(child.stdout.take().context("no pipe")?)),
            child,
        })
    }

    /// What follows `start` on the next line that begins with it.
    pub fn line_with(&mut self, start: &str) -> Result<String> {
        let mut lines = self.output.by_ref().lines().map_while(Result::ok);
        lines
            .find_map(|line| Some(line.strip_prefix(start)?.to_owned()))
            .with_context(|| format!("no line with {start:?}"))
    }

    pub fn interrupt(&self) -> Result<()> {
        Ok(kill(Pid::from_raw(self.child.id() as i32), Signal::SIGINT)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
