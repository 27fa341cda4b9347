//! Forwards the tracer's signals to the launched command, unless the command received them too.
//!
//! A signal sent to the process group or the cgroup reaches both processes. It must not be sent
//! again, because many servers take a second SIGINT or SIGTERM as an order to quit without cleanup.

use std::time::{Duration, Instant};

use nix::{
    sys::{
        signal::{Signal, kill},
        signalfd::siginfo,
    },
    unistd::Pid,
};

/// A signal that reaches both processes within this time is taken to have been sent to both.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(100);

struct Arrival {
    signal: i32,
    at: Instant,
}

#[derive(Default)]
pub struct SignalForwarder {
    at_tracer: Vec<Arrival>,
    at_command: Vec<Arrival>,
    /// Signals that were forwarded and have not yet been seen to arrive.
    forwarded: Vec<i32>,
}

impl SignalForwarder {
    /// `command` is the command's pid, while it runs.
    pub fn tracer_received(&mut self, info: &siginfo, command: Option<u32>) {
        // The terminal always signals the whole group.
        if info.ssi_code != libc::SI_KERNEL && Some(info.ssi_pid) != command {
            self.at_tracer.push(Arrival { signal: info.ssi_signo as i32, at: Instant::now() });
        }
    }

    pub fn command_received(&mut self, signal: i32) {
        if self.forwarded.extract_if(.., |forwarded| *forwarded == signal).count() == 0 {
            self.at_command.push(Arrival { signal, at: Instant::now() });
        }
    }

    pub fn forward_pending(&mut self, command: Option<u32>) {
        self.at_tracer
            .retain(|arrival| self.at_command.iter().all(|other| other.signal != arrival.signal));
        self.at_command.retain(|arrival| arrival.at.elapsed() < DUPLICATE_WINDOW);
        for Arrival { signal: number, .. } in
            self.at_tracer.extract_if(.., |arrival| arrival.at.elapsed() >= DUPLICATE_WINDOW)
        {
            if let (Some(pid), Ok(signal)) = (command, Signal::try_from(number)) {
                self.forwarded.push(number);
                let _ = kill(Pid::from_raw(pid as i32), signal);
            }
        }
    }
}
