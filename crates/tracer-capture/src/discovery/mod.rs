//! The thread that finds more processes to trace.
//!
//! The backend reports every `exec` at once. A periodic scan of all processes finds those that have
//! come to match by a new name or by a move to another cgroup.

pub mod descendants;
mod restart_follower;
mod search;

use std::{
    collections::VecDeque,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use rustc_hash::FxHashSet;
use tracer_format::recording::{Missed, Scope};
use tracer_linux::procfs;

pub use self::search::Search;
use crate::{
    backend::Outbox,
    control::{GRACE, SharedController},
    event::{Fact, UntracedExec},
};

const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a scan is at least this many times as long as the scan took.
const PAUSE_FACTOR: u32 = 100;
/// No `exec` event is later than this, and no pid is reused sooner.
const REMEMBER_FOR: Duration = Duration::from_secs(2);

pub struct Discovery {
    controller: SharedController,
    outbox: Outbox,
    search: Search,
    alert: Box<dyn Fn(String) + Send>,
    /// The pids that cannot be traced. They are not tried again for as long as they match.
    refused: FxHashSet<u32>,
    /// The pids that were lately adopted or counted as missed. An `exec` event can follow either.
    handled: VecDeque<Handled>,
    next_scan: Instant,
}

struct Handled {
    pid: u32,
    at: Instant,
}

impl Discovery {
    pub fn new(
        controller: SharedController,
        outbox: Outbox,
        search: Search,
        alert: Box<dyn Fn(String) + Send>,
    ) -> Self {
        outbox.send(Fact::Record(Scope { wanted: search.to_string() }.into()));
        Self {
            controller,
            outbox,
            search,
            alert,
            refused: FxHashSet::default(),
            handled: VecDeque::new(),
            next_scan: Instant::now(),
        }
    }

    /// Runs until the trace has ended.
    pub fn run(mut self, execs: Receiver<UntracedExec>) {
        loop {
            match execs.recv_timeout(self.next_scan.saturating_duration_since(Instant::now())) {
                Ok(first) => {
                    let batch: Vec<_> = [first].into_iter().chain(execs.try_iter()).collect();
                    let wanted = self.search.among(&batch);
                    self.adopt_after_grace(wanted);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if Instant::now() >= self.next_scan {
                self.scan();
            }
        }
    }

    fn adopt_after_grace(&mut self, mut pids: Vec<u32>) {
        if pids.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_nanos(GRACE));
        pids.sort_unstable();
        pids.dedup();
        let mut missed = 0;
        for pid in pids {
            let known = self.handled.iter().any(|handled| handled.pid == pid);
            if self.adopt(pid).is_none() && !known && !self.controller.lock().backend.follows(pid) {
                missed += 1;
                self.remember(pid);
            }
        }
        if missed > 0 {
            self.outbox.send(Fact::Record(Missed { processes: missed }.into()));
        }
    }

    /// Returns the pids that are traced from now on.
    pub fn scan(&mut self) -> Vec<u32> {
        let begun = Instant::now();
        let traced: FxHashSet<_> = self.controller.lock().backend.pids().into_iter().collect();
        let mut found = self.search.all(&|pid| traced.contains(&pid));
        let pause = MIN_SCAN_INTERVAL.max(begun.elapsed() * PAUSE_FACTOR);
        self.refused.retain(|pid| found.contains(pid));
        found.retain(|&pid| self.adopt(pid) == Some(true));
        self.next_scan = Instant::now() + pause;
        found
    }

    fn remember(&mut self, pid: u32) {
        while self.handled.pop_front_if(|it| it.at.elapsed() > REMEMBER_FOR).is_some() {}
        self.handled.push_back(Handled { pid, at: Instant::now() });
    }

    /// Whether the process is traced from now on, or `None` if it has gone.
    fn adopt(&mut self, pid: u32) -> Option<bool> {
        let alive = || procfs::live_thread(pid, |_| false);
        if procfs::is_ours(pid) || self.refused.contains(&pid) {
            return Some(false);
        }
        alive()?;
        let adopted = self.controller.lock().adopt(pid);
        if matches!(adopted, Ok(true)) {
            self.remember(pid);
            if self.search.takes_descendants {
                descendants::adopt(&self.controller, &[pid], &self.alert);
            }
        }
        adopted.map(Some).unwrap_or_else(|error| {
            alive()?;
            (self.alert)(format!("cannot attach to {} ({pid}): {error:#}", procfs::name(pid)));
            self.refused.insert(pid);
            Some(false)
        })
    }
}
