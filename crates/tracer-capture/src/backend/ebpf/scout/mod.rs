//! The thread that finds more processes to trace.
//!
//! The kernel side tells of every `exec` at once. A search of all processes now and then finds those
//! that came to match by a new name or a move to another cgroup.

mod search;
mod seat;

use std::{
    collections::VecDeque,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use rustc_hash::FxHashSet;
use tracer_format::recording::{Missed, Scope};
use tracer_linux::procfs;

pub use self::search::Search;
use super::{Shared, targets::GRACE};
use crate::event::Fact;

/// The least time between searches, and how many times its own length a search rests.
const PAUSE: Duration = Duration::from_secs(1);
const REST: u32 = 100;
/// No word of an `exec` is later, and no pid comes round sooner.
const SETTLED_FOR: Duration = Duration::from_secs(2);

/// A process that is not traced, as it was when it called `exec`.
pub struct Stranger {
    pub pid: u32,
    pub cgroup: u64,
    pub name: Vec<u8>,
}

pub struct Scout {
    targets: Shared,
    search: Search,
    alert: Box<dyn Fn(String) + Send>,
    /// Those that cannot be traced, and are not tried again while they match.
    refused: FxHashSet<u32>,
    /// The last ones that were adopted or counted as missed. Word of an `exec` can come after either.
    settled: VecDeque<(u32, Instant)>,
    next_scan: Instant,
}

impl Scout {
    pub fn new(targets: Shared, search: Search, alert: Box<dyn Fn(String) + Send>) -> Self {
        targets.lock().send(Fact::Record(Scope { wanted: search.to_string() }.into()));
        Self {
            targets,
            search,
            alert,
            refused: FxHashSet::default(),
            settled: VecDeque::new(),
            next_scan: Instant::now(),
        }
    }

    /// Runs until the drain has ended.
    pub fn run(mut self, strangers: Receiver<Stranger>) {
        loop {
            match strangers.recv_timeout(self.next_scan.saturating_duration_since(Instant::now())) {
                Ok(first) => {
                    let batch: Vec<_> = [first].into_iter().chain(strangers.try_iter()).collect();
                    let wanted = self.search.among(&batch);
                    self.meet(wanted);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if Instant::now() >= self.next_scan {
                self.scan();
            }
        }
    }

    fn meet(&mut self, mut pids: Vec<u32>) {
        if pids.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_nanos(GRACE));
        pids.sort_unstable();
        pids.dedup();
        let mut missed = 0;
        for pid in pids {
            let known = self.settled.iter().any(|it| it.0 == pid);
            if self.adopt(pid).is_none() && !known && !self.targets.lock().kernel.is_enrolled(pid) {
                missed += 1;
                self.settle(pid);
            }
        }
        if missed > 0 {
            self.targets.lock().send(Fact::Record(Missed { processes: missed }.into()));
        }
    }

    /// Returns the pids that are traced from now on.
    pub fn scan(&mut self) -> Vec<u32> {
        let begun = Instant::now();
        let traced: FxHashSet<_> = self.targets.lock().kernel.pids().into_iter().collect();
        let mut found = self.search.all(&|pid| traced.contains(&pid));
        let pause = PAUSE.max(begun.elapsed() * REST);
        self.refused.retain(|pid| found.contains(pid));
        found.retain(|&pid| self.adopt(pid) == Some(true));
        self.next_scan = Instant::now() + pause;
        found
    }

    fn settle(&mut self, pid: u32) {
        while self.settled.pop_front_if(|it| it.1.elapsed() > SETTLED_FOR).is_some() {}
        self.settled.push_back((pid, Instant::now()));
    }

    /// Whether the process is traced from now on, or `None` if it has gone.
    fn adopt(&mut self, pid: u32) -> Option<bool> {
        let alive = || procfs::live_thread(pid, |_| false);
        if procfs::is_ours(pid) || self.refused.contains(&pid) {
            return Some(false);
        }
        alive()?;
        let adopted = self.targets.lock().adopt(pid);
        if matches!(adopted, Ok(true)) {
            self.settle(pid);
        }
        adopted.map(Some).unwrap_or_else(|error| {
            alive()?;
            (self.alert)(format!("cannot attach to {} ({pid}): {error:#}", procfs::name(pid)));
            self.refused.insert(pid);
            Some(false)
        })
    }
}
