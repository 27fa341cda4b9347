//! Child processes that are never waited for without a limit, and that leave no descendants.

use std::{
    fs,
    process::{Child, Command, ExitStatus},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// Long enough for a server to start under valgrind on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Repeats an attempt until it gives a value.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        anyhow::ensure!(start.elapsed() < TIMEOUT, "timed out waiting for {what}");
        sleep(Duration::from_millis(20));
    }
}

/// The fields of `/proc/PID/stat`, from the state on.
pub fn stat(pid: Pid) -> Vec<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    text.rsplit(')').next().unwrap_or_default().split_whitespace().map(String::from).collect()
}

fn children(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let text: String =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    text.split_whitespace().flat_map(str::parse).map(Pid::from_raw).collect()
}

pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| format!("cannot run {command:?}"))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// This process and its descendants, with parents before their children.
    pub fn family(&self) -> Vec<Pid> {
        let (mut family, mut next) = (vec![self.pid()], 0);
        while let Some(&pid) = family.get(next) {
            family.extend(children(pid));
            next += 1;
        }
        family
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("a process to exit", || Ok(self.0.try_wait()?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            for pid in self.family() {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let _ = self.wait();
        }
    }
}
