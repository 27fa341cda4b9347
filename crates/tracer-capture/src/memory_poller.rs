//! The thread that reads which pages of each process are resident, and what its cgroup holds.
//!
//! Each of these two tasks uses at most 1% of a core, so on a large host they are done less often.

use std::{
    cmp::Reverse,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND},
    recording::{Gauge, GaugeKind, Reading, tick_length},
};
use tracer_linux::{
    cgroup::{self, Hierarchies, Membership, memory::GroupReading},
    procfs::{self, AddedMemory, Resident},
    residency,
    sys::process::thread_time,
};

use crate::{
    backend::Outbox,
    clock::Clock,
    control::SharedController,
    event::{Fact, ResidentPages},
    process_table::Process,
};

/// The elapsed time that earns one unit of CPU time.
const IDLE_FACTOR: u64 = 100;
/// The CPU time that can be saved up for a burst of work.
const MAX_SAVED: i64 = SECOND as i64 / 50;
/// How long the last readings may delay the end of the trace.
const MAX_FINAL_DELAY: Nanos = SECOND / 2;
const ATTEMPTS: u32 = 3;
/// A process that shares less with others is not watched for copies of those pages.
const MIN_INHERITED: u64 = 4 << 20;
/// Counting `MADV_FREE` pages holds up the process's mapping calls. So it is done only when its
/// anonymous memory has grown by this many bytes and this share, and not in a huge process.
const LAZY_FREE_STEP: u64 = 4 << 20;
const LAZY_FREE_STEP_DIVISOR: u64 = 8;
const MAX_BYTES_FOR_LAZY_FREE: u64 = 2 << 30;

/// The smallest change for which the pages of a process with so many anonymous bytes are read
/// again.
fn noticeable(anonymous: u64) -> u64 {
    (64 << 10).max(anonymous / 200)
}

pub struct MemoryPoller {
    controller: SharedController,
    outbox: Outbox,
    clock: Clock,
    /// If false, only the kernel's totals are read.
    reads_pages: bool,
    mounted: Hierarchies,
    /// The cgroups that have been read in this round.
    groups: FxHashMap<Membership, Option<GroupReading>>,
    last_read: FxHashMap<ProcessId, LastRead>,
    reads_sent: FxHashMap<ProcessId, Vec<u64>>,
}

/// A process's figures when its pages were last read.
#[derive(Default)]
struct LastRead {
    totals: Resident,
    /// Present if it shared pages. Copying one is a fault, and changes none of the totals.
    faulted: Option<u64>,
    /// Its anonymous bytes when its `MADV_FREE` pages were last counted, or else at the first reading.
    anonymous_at_lazy_free: Option<u64>,
}

/// CPU time that is earned as the clock goes on.
struct Allowance {
    left: i64,
    earned: Nanos,
}

impl Allowance {
    fn spend(&mut self, now: Nanos, work: impl FnOnce()) {
        let used = || thread_time().as_nanos() as i64;
        let new = (now - std::mem::replace(&mut self.earned, now)) / IDLE_FACTOR;
        self.left = (self.left + new as i64).min(MAX_SAVED);
        if self.left > 0 {
            let before = used();
            work();
            self.left -= used() - before;
        }
    }
}

impl MemoryPoller {
    pub fn new(controller: SharedController, outbox: Outbox, reads_pages: bool) -> Self {
        let (clock, mounted) = (outbox.clock, Hierarchies::mounted());
        let (groups, last_read, reads_sent) = Default::default();
        Self { controller, outbox, clock, reads_pages, mounted, groups, last_read, reads_sent }
    }

    /// Runs until the other end of `stop` is dropped, and then reads everything once more.
    pub fn run(mut self, stop: Receiver<()>) {
        let [mut for_totals, mut for_pages] =
            [(); 2].map(|()| Allowance { left: MAX_SAVED, earned: 0 });
        let pause = |now| Duration::from_nanos(tick_length(now / 2));
        while stop.recv_timeout(pause(self.clock.now())) == Err(RecvTimeoutError::Timeout) {
            let mut changed = Vec::new();
            for_totals.spend(self.clock.now(), || changed = self.read_all_totals());
            for process in changed {
                for_pages.spend(self.clock.now(), || self.read_pages(process));
            }
        }
        let (clock, deadline) = (self.clock, self.clock.now() + MAX_FINAL_DELAY);
        let changed = self.read_all_totals().into_iter().take_while(|_| clock.now() < deadline);
        changed.for_each(|process| self.read_pages(process));
    }

    /// For a process that is stopped as it begins to exit.
    pub fn read_last(&mut self, process: Process) {
        self.groups.clear();
        let running = self.controller.lock().running();
        let traced = running.iter().chain([&process]).map(|process| process.pid).collect();
        self.read_totals(process, &traced, true);
        self.read_pages(process);
        self.last_read.clear();
        self.reads_sent.clear();
    }

    /// Returns the processes whose pages are due to be read, the one that has changed most first.
    fn read_all_totals(&mut self) -> Vec<Process> {
        let running = self.controller.lock().running();
        let (traced, ids): (FxHashSet<_>, FxHashSet<_>) =
            running.iter().map(|process| (process.pid, process.id)).unzip();
        self.groups.clear();
        self.last_read.retain(|id, _| ids.contains(id));
        self.reads_sent.retain(|id, _| ids.contains(id));
        let changes = running.into_iter().filter_map(|process| {
            let now = self.read_totals(process, &traced, false)?;
            let Some(LastRead { totals: then, faulted, .. }) = self.last_read.get(&process.id)
            else {
                return Some((process, u64::MAX));
            };
            let change = now.anonymous.abs_diff(then.anonymous)
                + now.file.abs_diff(then.file)
                + now.shared.abs_diff(then.shared)
                + faulted
                    .and_then(|then| procfs::faulted(process.pid)?.checked_sub(then))
                    .unwrap_or(0);
            (change > noticeable(now.anonymous)).then_some((process, change))
        });
        let mut changes: Vec<_> = changes.collect();
        changes.sort_by_key(|&(_, change)| Reverse(change));
        changes.into_iter().map(|(process, _)| process).collect()
    }

    fn read_totals(
        &mut self,
        process: Process,
        traced: &FxHashSet<u32>,
        last: bool,
    ) -> Option<Resident> {
        let Process { id, pid, live_thread: tid } = process;
        let resident = procfs::resident(tid)?.without(self.added_memory(process));
        let group = cgroup::memory::membership(tid).and_then(|membership| {
            let is_ours = |pid| traced.contains(&pid) || procfs::is_ours(pid);
            let read = |group: &_| cgroup::memory::read(&self.mounted, tid, group, &is_ours);
            *self.groups.entry(membership).or_insert_with_key(read)
        });
        if let Some(GroupReading { sockets, .. }) = group.filter(|it| it.memory.alone) {
            self.send_gauge(process, GaugeKind::SocketBytes, Some(sockets));
            self.send_gauge(process, GaugeKind::NegativeDentries, procfs::negative_dentries());
        }
        let (Resident { peak, shared, .. }, group) = (resident, group.map(|it| it.memory));
        let (read, written) = procfs::read_and_written(pid).unwrap_or_default();
        // Two readings show that a process which writes nothing is at work all the same.
        let sent = self.reads_sent.entry(id).or_default();
        if sent.len() < 2 && !sent.contains(&read) {
            sent.push(read);
            self.send_gauge(process, GaugeKind::ReadBytes, Some(read));
        }
        let time = self.clock.now();
        let reading = Reading { process: id, time, peak, shared, written, last, group };
        self.send(process, Fact::ProcessRecord(id, reading.into()));
        Some(resident)
    }

    fn read_pages(&mut self, process: Process) {
        for attempts_left in (0..ATTEMPTS).rev() {
            let (began, added) = (self.clock.now(), self.added_memory(process));
            let before = procfs::resident(process.live_thread).map(|it| it.without(added));
            // If the pages cannot be read, that is not tried again until the totals have changed.
            self.last_read.entry(process.id).or_default().totals = before.unwrap_or_default();
            let scan = self.reads_pages.then(|| residency::scan_pages(process.live_thread));
            let Some(Ok(mut scan)) = scan else { return };
            (scan.status, scan.added_anonymous) =
                (scan.status.without(self.added_memory(process)), added.anonymous);
            // Pages that were freed during the reading are in its parts but not in its total.
            let now = scan.status.anonymous;
            let freed = before.map_or(0, |before| before.anonymous.saturating_sub(now));
            if freed <= noticeable(now) || attempts_left == 0 {
                self.read_gauges(process, now, scan.inherited);
                let (finished, scan) = (self.clock.now(), Box::new(scan));
                let pages = ResidentPages { process: process.id, began, finished, scan };
                return self.send(process, Fact::ResidentPages(pages));
            }
        }
    }

    /// For a process whose pages have just been read.
    fn read_gauges(&mut self, process: Process, anonymous: u64, inherited: u64) {
        let last = self.last_read.entry(process.id).or_default();
        let is_sharing = inherited >= MIN_INHERITED;
        let faulted = (is_sharing || last.faulted.is_some()).then(|| procfs::faulted(process.pid));
        last.faulted = faulted.flatten().filter(|_| is_sharing);
        let before = last.anonymous_at_lazy_free.get_or_insert(anonymous);
        let step = LAZY_FREE_STEP.max(*before / LAZY_FREE_STEP_DIVISOR);
        if (*before + step..MAX_BYTES_FOR_LAZY_FREE).contains(&anonymous) {
            *before = anonymous;
            let lazy_free = procfs::lazy_free(process.live_thread);
            self.send_gauge(process, GaugeKind::LazyFreeBytes, lazy_free);
        }
        if let Some(faulted) = faulted {
            self.send_gauge(process, GaugeKind::InheritedBytes, Some(inherited));
            self.send_gauge(process, GaugeKind::FaultedBytes, faulted);
        }
    }

    fn send_gauge(&self, process: Process, kind: GaugeKind, value: Option<u64>) {
        if let Some(value) = value {
            let gauge = Gauge { process: process.id, time: self.clock.now(), kind, value };
            self.send(process, Fact::ProcessRecord(process.id, gauge.into()));
        }
    }

    fn added_memory(&self, process: Process) -> AddedMemory {
        self.controller.lock().backend.added_memory(process.id)
    }

    /// Drops the reading if the process has called `exec`, since it then describes another program.
    fn send(&self, process: Process, fact: Fact) {
        if self.controller.lock().is_current(process) {
            self.outbox.send(fact);
        }
    }
}
