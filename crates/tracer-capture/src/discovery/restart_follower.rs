//! Follows one process across its restarts.

use nix::time::{ClockId, clock_gettime};
use tracer_linux::{
    cgroup::{self, Membership},
    procfs,
};

/// The unit of start times in `/proc`, whatever the kernel's own tick is.
const TICKS_PER_SECOND: u128 = 100;

/// A process, and whichever is started in its place when it has ended.
pub struct RestartFollower {
    pub pid: u32,
    pub name: String,
    started: Option<u64>,
    identity: Identity,
    /// When we began to follow it. An identical process that was running then is not its restart.
    since: Option<u64>,
}

/// What a restarted process has in common with the one before.
#[derive(PartialEq)]
struct Identity {
    program: Option<std::path::PathBuf>,
    user: Option<String>,
    groups: Vec<Membership>,
    command_line: Vec<u8>,
}

impl Identity {
    fn of(pid: u32) -> Self {
        let task = procfs::live_thread(pid, |_| false).unwrap_or(pid);
        let (command_line, user) = (procfs::command_line(task), procfs::status(task, "Uid"));
        Self { program: procfs::program(task), user, groups: cgroup::of(task), command_line }
    }
}

fn ticks_since_boot() -> Option<u64> {
    let now = std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
    Some((now.as_millis() * TICKS_PER_SECOND / 1000) as u64)
}

impl RestartFollower {
    pub fn of(pid: u32) -> Self {
        let (name, started) = (procfs::name(pid), procfs::start_time(pid));
        Self { pid, name, started, identity: Identity::of(pid), since: ticks_since_boot() }
    }

    fn is_running(&self) -> bool {
        procfs::start_time(self.pid) == self.started
            && procfs::live_thread(self.pid, |_| false).is_some()
    }

    /// Whether `pid` is the followed process. If it is that process's restart, it is followed from now.
    pub fn accepts(&mut self, pid: u32) -> bool {
        if pid == self.pid && self.is_running() {
            return true;
        }
        let is_restart = procfs::start_time(pid) > self.since
            && !self.is_running()
            && Identity::of(pid) == self.identity;
        if is_restart {
            *self = Self::of(pid);
        }
        is_restart
    }
}
