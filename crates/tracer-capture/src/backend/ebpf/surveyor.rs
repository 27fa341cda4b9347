//! The thread that reads where each process's resident memory is, and what its cgroup holds.
//!
//! It uses at most a hundredth of a core for each of the two, so on a large host they are read less often.

use std::{
    cmp::Reverse,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::{Group, Reading, tick_length},
};
use tracer_linux::{
    cgroup::{self, Hierarchies, Membership},
    procfs::{self, Resident},
    residency,
    sys::process::thread_time,
};

use super::{Clock, Shared, prober::Subject};
use crate::event::Fact;

const REST: u64 = 100;
/// The CPU time that can be saved up for a burst of work.
const MAX_SAVED: i64 = SECOND as i64 / 50;
/// How long the last surveys may put off the end of the window.
const LAST_SURVEYS: Nanos = SECOND / 2;
const ATTEMPTS: u32 = 3;

/// The least change that is worth a survey, in a process with so many anonymous bytes.
fn noticeable(anonymous: u64) -> u64 {
    (64 << 10).max(anonymous / 200)
}

pub struct Surveyor {
    targets: Shared,
    clock: Clock,
    /// Whether pages are surveyed, or only the kernel's totals read.
    pages: bool,
    mounted: Hierarchies,
    /// This round's.
    groups: FxHashMap<Membership, Option<Group>>,
    /// What each process had at its last survey.
    surveyed: FxHashMap<ProcessId, Resident>,
}

/// CPU time that is earned as the clock goes on.
struct Allowance {
    left: i64,
    earned: Nanos,
}

impl Allowance {
    fn spend(&mut self, now: Nanos, work: impl FnOnce()) {
        let used = || thread_time().as_nanos() as i64;
        let new = (now - std::mem::replace(&mut self.earned, now)) / REST;
        self.left = (self.left + new as i64).min(MAX_SAVED);
        if self.left > 0 {
            let before = used();
            work();
            self.left -= used() - before;
        }
    }
}

impl Surveyor {
    pub fn new(targets: Shared, clock: Clock, pages: bool) -> Self {
        let (groups, surveyed) = Default::default();
        Self { targets, clock, pages, mounted: Hierarchies::mounted(), groups, surveyed }
    }

    /// Runs until the other end of `stop` is dropped, and then takes a last look.
    pub fn run(mut self, stop: Receiver<()>) {
        let [mut reading, mut surveying] =
            [(); 2].map(|()| Allowance { left: MAX_SAVED, earned: 0 });
        let pause = |now| Duration::from_nanos(tick_length(now / 2));
        while stop.recv_timeout(pause(self.clock.now())) == Err(RecvTimeoutError::Timeout) {
            let mut changed = Vec::new();
            reading.spend(self.clock.now(), || changed = self.read_all());
            for subject in changed {
                surveying.spend(self.clock.now(), || self.survey(subject));
            }
        }
        let (clock, deadline) = (self.clock, self.clock.now() + LAST_SURVEYS);
        let changed = self.read_all().into_iter().take_while(|_| clock.now() < deadline);
        changed.for_each(|subject| self.survey(subject));
    }

    /// For a process that is held as it begins to exit. `anchor` is the thread that is.
    pub fn last_look(&mut self, subject: Subject) {
        self.groups.clear();
        let traced =
            self.targets.lock().subjects().iter().chain([&subject]).map(|it| it.pid).collect();
        self.read(subject, &traced, true);
        self.survey(subject);
        self.surveyed.clear();
    }

    /// Returns those that are due for a survey, the one that has changed most first.
    fn read_all(&mut self) -> Vec<Subject> {
        let subjects = self.targets.lock().subjects();
        let (traced, ids): (FxHashSet<_>, FxHashSet<_>) =
            subjects.iter().map(|it| (it.pid, it.id)).unzip();
        self.groups.clear();
        self.surveyed.retain(|id, _| ids.contains(id));
        let changes = subjects.into_iter().filter_map(|subject| {
            let now = self.read(subject, &traced, false)?;
            let Some(then) = self.surveyed.get(&subject.id) else {
                return Some((subject, u64::MAX));
            };
            let change = now.anonymous.abs_diff(then.anonymous)
                + now.file.abs_diff(then.file)
                + now.shared.abs_diff(then.shared);
            (change > noticeable(now.anonymous)).then_some((subject, change))
        });
        let mut changes: Vec<_> = changes.collect();
        changes.sort_by_key(|change| Reverse(change.1));
        changes.into_iter().map(|change| change.0).collect()
    }

    fn read(&mut self, subject: Subject, traced: &FxHashSet<u32>, last: bool) -> Option<Resident> {
        let Subject { id: process, pid, anchor } = subject;
        let resident = procfs::resident(anchor)?;
        let group = cgroup::memory::membership(anchor).and_then(|membership| {
            let is_ours = |pid| traced.contains(&pid) || procfs::is_ours(pid);
            *self
                .groups
                .entry(membership)
                .or_insert_with_key(|it| cgroup::memory::read(&self.mounted, anchor, it, &is_ours))
        });
        let (Resident { peak, shared, .. }, written) =
            (resident, procfs::written(pid).unwrap_or(0));
        let reading =
            Reading { process, time: self.clock.now(), peak, shared, written, last, group };
        self.tell(subject, Fact::Note(process, reading.into()));
        Some(resident)
    }

    fn survey(&mut self, subject: Subject) {
        for attempts_left in (0..ATTEMPTS).rev() {
            let (began, before) = (self.clock.now(), procfs::resident(subject.anchor));
            // One that cannot be surveyed is not tried again until it has changed.
            self.surveyed.extend(before.map(|before| (subject.id, before)));
            let Some(Ok(survey)) = self.pages.then(|| residency::survey(subject.anchor)) else {
                return;
            };
            // Pages that went while it was under way are in its parts but not in its total.
            let now = survey.status.anonymous;
            let gone = before.map_or(0, |it| it.anonymous.saturating_sub(now));
            if gone <= noticeable(now) || attempts_left == 0 {
                let (done, survey) = (self.clock.now(), Box::new(survey));
                return self
                    .tell(subject, Fact::Survey { process: subject.id, began, done, survey });
            }
        }
    }

    /// After an `exec`, the figures are another program's.
    fn tell(&self, subject: Subject, fact: Fact) {
        let targets = self.targets.lock();
        if targets.kernel.process(subject.pid) == Some(subject.id) {
            targets.send(fact);
        }
    }
}
