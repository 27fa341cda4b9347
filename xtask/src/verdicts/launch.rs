//! Starts a workload, alone or under a tool, keeps it loaded, and ends it.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, TcpListener},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, AtomicU16, Ordering},
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::kill,
    unistd::{Pid, geteuid},
};
use tempfile::TempDir;

use super::{
    load::{Channel, Sink},
    process::{Process, stat, wait_for},
    programs::{self, NOBODY, Programs},
    workload::Workload,
};
use crate::shell::Run;

/// A port below the ephemeral range, so that no client takes it before the server listens.
fn free_port() -> Result<u16> {
    static TRIED: AtomicU16 = AtomicU16::new(0);
    let offset = std::process::id().wrapping_mul(1009) as u16;
    (0..1000)
        .map(|_| 12_000 + TRIED.fetch_add(1, Ordering::Relaxed).wrapping_add(offset) % 20_000)
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("no port is free")
}

/// One run of a workload, in a temporary folder.
pub struct Launch<'a> {
    workload: &'a Workload,
    program: PathBuf,
    arguments: Vec<String>,
    port: u16,
    folder: TempDir,
}

impl<'a> Launch<'a> {
    pub fn prepare(workload: &'a Workload, programs: &Programs) -> Result<Self> {
        let (folder, port) = (TempDir::new()?, free_port()?);
        let fill = |text: &str| {
            text.replace("{port}", &port.to_string())
                .replace("{sources}", &programs::sources().to_string_lossy())
                .replace("{programs}", &programs.folder.to_string_lossy())
                .replace("\"\"", "")
        };
        let mut words = workload.line.split_whitespace().map(fill);
        let program = programs.find(&words.next().context("the command is empty")?);
        let arguments = words.chain(workload.script.map(String::from)).collect();
        let config = fs::read_to_string(programs::sources().join("nginx.conf"))?;
        fs::write(folder.path().join("nginx.conf"), fill(&config))?;
        // Another user may not be able to read the checkout.
        fs::copy(programs.folder.join("libfault.so"), folder.path().join("libfault.so"))?;
        if workload.load.channel == Channel::Postgres {
            Command::new("cp").arg("-a").arg(programs.database()).arg(folder.path()).run()?;
            programs::give_to_nobody(folder.path())?;
        }
        Ok(Self { workload, program, arguments, port, folder })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The user to run as. postgres refuses to run as root.
    pub fn user(&self) -> Option<u32> {
        (self.workload.load.channel == Channel::Postgres && geteuid().is_root()).then_some(NOBODY)
    }

    /// A command that starts the workload as its user, under a tool if the line names one.
    pub fn command(&self, tool: &str) -> Command {
        let mut words = tool.split_whitespace().map(Path::new).chain([self.program.as_path()]);
        let mut command = Command::new(words.next().unwrap_or(&self.program));
        command.args(words).args(&self.arguments);
        if let Some(user) = self.user() {
            command.uid(user).gid(user);
        }
        command
    }

    /// Completes the command of a tool that changes the user by itself.
    pub fn append_to(&self, mut tool: Command) -> Command {
        tool.arg(&self.program).args(&self.arguments);
        tool
    }

    /// Starts the command, and keeps the workload loaded from when it is ready until `meanwhile` returns.
    pub fn run<T>(
        &self,
        command: Command,
        meanwhile: impl FnOnce(&Process) -> Result<T>,
    ) -> Result<T> {
        let log = self.folder().join("stderr");
        let process = self.start(command, File::create(&log)?)?;
        self.supervise(process, meanwhile).with_context(|| {
            let printed = fs::read_to_string(log).unwrap_or_default();
            format!("{} failed, and printed {:?}", self.workload.name, printed.trim())
        })
    }

    fn start(&self, mut command: Command, log: File) -> Result<Process> {
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.folder());
        // Without this, perl loses a few blocks when it exits.
        command.env("PERL_DESTRUCT_LEVEL", "2");
        if let Some(fault) = self.workload.fault {
            let name = self.program.file_name().unwrap_or_default().display();
            command.env("FAULT", format!("{name} {fault}"));
            command.env("LD_PRELOAD", self.folder().join("libfault.so"));
        }
        // grep would stop at its first match if its output were /dev/null.
        let output = File::create(self.folder().join("stdout"))?;
        command.current_dir(self.folder()).stdin(Stdio::piped()).stdout(output).stderr(log);
        Process::start(&mut command)
    }

    fn supervise<T>(
        &self,
        mut process: Process,
        meanwhile: impl FnOnce(&Process) -> Result<T>,
    ) -> Result<T> {
        let (load, stop) = (self.workload.load, AtomicBool::new(false));
        let sink = wait_for("the program to be ready", || {
            ensure!(process.0.try_wait()?.is_none(), "it exited at once");
            Ok(match load.channel {
                Channel::Input => {
                    let is_waiting = stat(self.pid(&process)).first().is_some_and(|it| it == "S");
                    process.0.stdin.take_if(|_| is_waiting).map(Sink::Input)
                }
                channel => Sink::connect(channel, self.port).ok(),
            })
        })?;
        let pid = self.pid(&process);
        let value = thread::scope(|scope| {
            let driver = scope.spawn(|| load.drive(sink, &stop));
            let value = meanwhile(&process);
            let has_exited = process.0.try_wait();
            stop.store(true, Ordering::Relaxed);
            driver.join().expect("no panic")?;
            ensure!(has_exited?.is_none(), "it exited early");
            value
        })?;
        if load.channel != Channel::Input {
            kill(pid, self.workload.signal)?;
        }
        let status = process.wait()?;
        let _ = fs::remove_file(format!("/tmp/perf-{pid}.map"));
        // A tool reports the signal that ended its command as a shell does.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        ensure!(
            status.success() || signal == Some(self.workload.signal as i32),
            "it ended with {status}"
        );
        Ok(value)
    }

    /// The workload's first process. valgrind runs the workload in its own.
    fn pid(&self, process: &Process) -> Pid {
        let program = self.program.canonicalize().ok();
        let mut family = process.family().into_iter();
        let found = family.find(|pid| fs::read_link(format!("/proc/{pid}/exe")).ok() == program);
        found.unwrap_or(process.pid())
    }
}
