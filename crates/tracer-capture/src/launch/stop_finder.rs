//! Finds the next tracee that has stopped, at a cost that does not grow with their number.
//!
//! For a wait on any tracee, the kernel goes through all of them. So when there are many, we wait
//! only on the one that SIGCHLD names. The kernel merges signals that arrive together, so a wait on
//! any tracee, called a sweep here, follows soon after to find the others.

use std::{
    io,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};
use rustc_hash::FxHashSet;
use tracer_linux::sys::{
    ptrace::{self, Stop},
    signal::is_ignored,
};

const MANY_TRACEES: usize = 256;
/// How long a sweep is delayed for each tracee, which is about ten times what the sweep takes.
const SWEEP_DELAY: Duration = Duration::from_nanos(200);
/// This many waits on any tracee cost about as much as polling each tracee once.
const FINDS_BEFORE_POLLING_EACH: u32 = 16;

pub struct StopFinder {
    /// Absent unless every thread of ours blocks the signal.
    signals: Option<SignalFd>,
    likely: Vec<u32>,
    /// When to sweep. `None` if no stop can have been missed.
    due: Option<Instant>,
    finds: u32,
}

impl StopFinder {
    pub fn new() -> Self {
        let is_blocked = SigSet::thread_get_mask().is_ok_and(|it| it.contains(Signal::SIGCHLD));
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let signals = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags).ok();
        let signals = signals.filter(|_| is_blocked && !is_ignored(libc::SIGCHLD));
        Self { signals, likely: Vec::new(), due: None, finds: 0 }
    }

    /// Fails with `ECHILD` when no tracee is left.
    pub fn next(&mut self, known: &FxHashSet<u32>) -> io::Result<(u32, Stop)> {
        let Some(signals) = self.signals.as_ref().filter(|_| known.len() >= MANY_TRACEES) else {
            self.likely.clear();
            self.due = Some(Instant::now());
            return ptrace::wait();
        };
        loop {
            while let Some(task) = self.likely.pop() {
                if let Ok(Some(found)) = ptrace::poll(Some(task)) {
                    return Ok(found);
                }
            }
            if self.due.is_some_and(|due| due <= Instant::now()) {
                if let Some(found) = ptrace::poll(None)? {
                    self.finds += 1;
                    if self.finds.is_multiple_of(FINDS_BEFORE_POLLING_EACH) {
                        self.likely.extend(known);
                    }
                    return Ok(found);
                }
                (self.due, self.finds) = (None, 0);
            }
            let left = self.due.map(|due| due.saturating_duration_since(Instant::now()).into());
            ppoll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], left, None)?;
            if let Some(signal) = signals.read_signal()? {
                self.likely.push(signal.ssi_pid);
                self.due.get_or_insert_with(|| Instant::now() + SWEEP_DELAY * known.len() as u32);
            }
        }
    }

    /// Says that a task is about to stop, as a new one is.
    pub fn expect(&mut self, task: u32) {
        self.likely.push(task);
    }
}
