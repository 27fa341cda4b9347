//! One trace of one workload, and the files that it leaves.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};

use super::{launch::Launch, process::Process, programs::Programs, workload::Entry};
use crate::shell::target_dir;

pub const RUN_TIME: Duration = Duration::from_secs(5);
const ATTACH_TIME: Duration = Duration::from_secs(10);
/// Lets a script or a server start its children before the attach.
const START_TIME: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Run,
    Attach,
}

impl Mode {
    pub const ALL: [Self; 2] = [Self::Run, Self::Attach];

    pub fn name(self) -> &'static str {
        ["run", "attach"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct TracedRun {
    pub entry: Entry,
    pub mode: Mode,
    pub round: u32,
}

pub fn recordings() -> PathBuf {
    target_dir().join("verdicts")
}

impl TracedRun {
    pub fn recording(&self) -> PathBuf {
        let (name, mode) = (self.entry.workload.name, self.mode.name());
        recordings().join(format!("{name}-{mode}-{}.trace", self.round))
    }

    pub fn report(&self) -> PathBuf {
        self.recording().with_extension("json")
    }

    /// Traces the workload with default options.
    pub fn record(&self, tracer: &Path, programs: &Programs) -> Result<()> {
        for stale in [self.recording(), self.report()].iter().filter(|it| it.exists()) {
            fs::remove_file(stale)?;
        }
        let launch = Launch::prepare(self.entry.workload, programs)?;
        let mut command = Command::new(tracer);
        command.arg(self.mode.name()).arg("--record").arg(self.recording());
        command.arg("-o").arg(self.report());
        match self.mode {
            Mode::Run => {
                command.args(launch.user().map(|user| format!("--user={user}:{user}"))).arg("--");
                launch.run(launch.append_to(command), |_| {
                    sleep(RUN_TIME);
                    Ok(())
                })
            }
            Mode::Attach => launch.run(launch.command(""), |workload| {
                sleep(START_TIME);
                command.arg(format!("--pid={}", workload.pid()));
                finish(command.arg(format!("--duration={}s", ATTACH_TIME.as_secs())))
            }),
        }
    }

    /// Makes the report again from the recording.
    pub fn rejudge(&self, tracer: &Path) -> Result<()> {
        finish(
            Command::new(tracer).arg("report").arg(self.recording()).arg("-o").arg(self.report()),
        )
    }
}

fn finish(tracer: &mut Command) -> Result<()> {
    let log = tempfile::NamedTempFile::new()?;
    let status = Process::start(tracer.stdin(Stdio::null()).stderr(log.reopen()?))?.wait()?;
    ensure!(status.success(), "{tracer:?} failed: {}", fs::read_to_string(log)?.trim());
    Ok(())
}
