//! Passes the signals that we get on to the command, unless it got them too.
//!
//! One sent to the process group or the cgroup reaches both of us, and many servers take a second
//! SIGINT or SIGTERM as the order to quit without cleaning up.

use std::time::{Duration, Instant};

use nix::{
    sys::{
        signal::{Signal, kill},
        signalfd::siginfo,
    },
    unistd::Pid,
};

/// A signal that reaches both of us within this time was sent to both.
const TOGETHER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Relay {
    /// The command, while it runs.
    pub command: Option<u32>,
    ours: Vec<(i32, Instant)>,
    theirs: Vec<(i32, Instant)>,
    /// Sent by us, and not yet seen to arrive.
    passed: Vec<i32>,
}

impl Relay {
    pub fn received(&mut self, info: &siginfo) {
        // The terminal always signals the whole group.
        if info.ssi_code != libc::SI_KERNEL && Some(info.ssi_pid) != self.command {
            self.ours.push((info.ssi_signo as i32, Instant::now()));
        }
    }

    pub fn delivered(&mut self, signal: i32) {
        if self.passed.extract_if(.., |passed| *passed == signal).count() == 0 {
            self.theirs.push((signal, Instant::now()));
        }
    }

    pub fn pass_on(&mut self) {
        self.ours.retain(|ours| self.theirs.iter().all(|theirs| theirs.0 != ours.0));
        self.theirs.retain(|theirs| theirs.1.elapsed() < TOGETHER);
        for (number, _) in self.ours.extract_if(.., |ours| ours.1.elapsed() >= TOGETHER) {
            if let (Some(pid), Ok(signal)) = (self.command, Signal::try_from(number)) {
                self.passed.push(number);
                let _ = kill(Pid::from_raw(pid as i32), signal);
            }
        }
    }
}
