//! Following one process across its restarts.

use nix::time::{ClockId, clock_gettime};
use tracer_linux::{
    cgroup::{self, Membership},
    procfs,
};

/// `/proc` gives start times in these, whatever the kernel's own tick is.
const TICKS_A_SECOND: u128 = 100;

/// A process, and whichever is started in its place when it has ended.
pub struct Seat {
    pub pid: u32,
    pub name: String,
    started: Option<u64>,
    marks: Marks,
    /// When it took the seat. A twin that ran already then is no successor.
    since: Option<u64>,
}

/// What a restarted process has in common with the one before.
#[derive(PartialEq)]
struct Marks {
    program: Option<std::path::PathBuf>,
    user: Option<String>,
    groups: Vec<Membership>,
    command_line: Vec<u8>,
}

impl Marks {
    fn of(pid: u32) -> Self {
        let task = procfs::live_thread(pid, |_| false).unwrap_or(pid);
        let (command_line, user) = (procfs::command_line(task), procfs::status(task, "Uid"));
        Self { program: procfs::program(task), user, groups: cgroup::of(task), command_line }
    }
}

fn ticks_since_boot() -> Option<u64> {
    let now = std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
    Some((now.as_millis() * TICKS_A_SECOND / 1000) as u64)
}

impl Seat {
    pub fn of(pid: u32) -> Self {
        let (name, started) = (procfs::name(pid), procfs::start_time(pid));
        Self { pid, name, started, marks: Marks::of(pid), since: ticks_since_boot() }
    }

    fn is_taken(&self) -> bool {
        procfs::start_time(self.pid) == self.started
            && procfs::live_thread(self.pid, |_| false).is_some()
    }

    /// Whether `pid` has the seat, or takes it now.
    pub fn offer(&mut self, pid: u32) -> bool {
        if pid == self.pid && self.is_taken() {
            return true;
        }
        let succeeds = procfs::start_time(pid) > self.since
            && !self.is_taken()
            && Marks::of(pid) == self.marks;
        if succeeds {
            *self = Self::of(pid);
        }
        succeeds
    }
}
