//! Times the malloc and free loop under each tool.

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

use crate::{
    packages, programs,
    shell::{Run, build_tracer},
};

/// What the benchmark runs, and a folder to run it in.
pub struct Stage {
    tracer: PathBuf,
    pub pairs: PathBuf,
    pub scratch: TempDir,
}

impl Stage {
    pub fn set() -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "the benchmark signals its tracers; run it as root"
        );
        let stage = Self {
            tracer: build_tracer()?,
            pairs: programs::build_plain("pairs")?,
            scratch: TempDir::new()?,
        };
        // bcc compiles against kernel headers. Its programs read no kernel structure, so any will do.
        let patterns = [
            r"^linux-headers-6\.1\.0-[0-9]+-common$",
            r"^linux-headers-6\.1\.0-[0-9]+-cloud-amd64$",
        ];
        let merge = r#"mkdir headers && for part in "$0"/usr/src/*/include "$0"/usr/src/*/arch; do cp -r "$part" headers; done"#;
        stage
            .command("sh")
            .args(["-c", merge])
            .arg(packages::unpacked("linux-headers", &patterns)?)
            .run()?;
        Ok(stage)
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
    pub fn start_loop(&self, wrapper: Option<&str>, pairs: u64) -> Result<Process> {
        let mut command = self.command(wrapper.unwrap_or("env"));
        command.arg(&self.pairs).args(["timed", &pairs.to_string()]).stderr(Stdio::null());
        let mut process = Process::reading_stdout(&mut command)?;
        process.line_with("ready")?;
        Ok(process)
    }

    /// Returns once the probes are in place.
    pub fn attach(&self, to: &Process, options: &str) -> Result<Process> {
        let line = format!(
            "attach -p {} --max-overhead off --record bench.trace -o bench.json {options}",
            to.child.id()
        );
        let mut child = self.tracer(&line).stderr(Stdio::piped()).spawn()?;
        let mut tracer = Process {
            output: BufReader::new(Box::new(child.stderr.take().context("no pipe")?)),
            child,
        };
        tracer.line_with("tracing ")?;
        Ok(tracer)
    }

    /// The seconds that a running tracer adds to each system call, in every process of the machine.
    pub fn toll(&self) -> Result<f64> {
        let time = |mut wrapper: Command| -> Result<f64> {
            Ok(wrapper.arg(&self.pairs).args(["system_calls", "200000"]).read()?.trim().parse()?)
        };
        let traced = time(self.tracer("run --quiet --no-record -o bench.json --"))?;
        Ok((traced - time(self.command("env"))?) / 1e9)
    }

    /// A run that lost events did less work than it should have, and must not count.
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

pub enum Contender {
    Untraced,
    Tracer(&'static str),
    Memleak,
    Heaptrack,
}

impl Contender {
    /// In nanoseconds. Each runs for about a second.
    pub fn time_pair(&self, stage: &Stage) -> Result<f64> {
        let mut target = match self {
            Self::Untraced => stage.start_loop(None, 30_000_000)?,
            Self::Heaptrack => stage.start_loop(Some("heaptrack"), 1_500_000)?,
            Self::Tracer(_) => stage.start_loop(None, 500_000)?,
            Self::Memleak => stage.start_loop(None, 100_000)?,
        };
        let tool = match self {
            Self::Untraced | Self::Heaptrack => None,
            Self::Tracer(options) => Some(stage.attach(&target, options)?),
            Self::Memleak => Some(memleak(stage, target.child.id())?),
        };
        drop(target.child.stdin.take());
        let time = target.line_with("pair ")?.parse()?;
        target.child.wait()?;
        if let (Self::Tracer(_), Some(mut tracer)) = (self, tool) {
            ensure!(tracer.child.wait()?.success(), "the tracer failed");
            stage.check_report()?;
        }
        Ok(time)
    }
}

pub fn memleak(stage: &Stage, pid: u32) -> Result<Process> {
    let mut command = stage.command("/usr/sbin/memleak-bpfcc");
    command.args(["-p", &pid.to_string(), "3"]).stderr(Stdio::null());
    command
        .env("BCC_KERNEL_SOURCE", stage.scratch.path().join("headers"))
        .env("PYTHONUNBUFFERED", "1");
    let mut memleak = Process::reading_stdout(&mut command)?;
    // Its first periodic report is the only sign that every probe is in place.
    memleak.line_with("[").context("memleak did not start")?;
    Ok(memleak)
}
