//! What the threads of a process do, as far as can be seen without touching them.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant},
};

use rustc_hash::FxHashSet;
use tracer_linux::procfs::{self, Interruption, Switches, Wait, WriteCalls};

use crate::{Request, arch::RED_ZONE, image::Thread};

const WATCH_TIME: Duration = Duration::from_millis(20);
const WATCH_INTERVAL: Duration = Duration::from_micros(200);
/// A write of this size to a pipe is never split.
const PIPE_BUF: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct State {
    pub switches: Switches,
    /// `None` while the thread runs or is ready to.
    pub wait: Option<Wait>,
}

impl State {
    /// `None` if the thread has ended. A thread that runs between the two reads gets a count that is
    /// older than its wait, so it is seen to have run.
    pub fn of(task: u32) -> Option<Self> {
        Some(Self { switches: procfs::switches(task)?, wait: procfs::wait_of(task) })
    }

    /// Whether the thread has not run since this state was read.
    pub fn still_holds(&self, task: u32) -> bool {
        self.wait.is_some()
            && procfs::wait_of(task) == self.wait
            && procfs::switches(task) == Some(self.switches)
    }

    /// A waiting thread shows its stack pointer and the arguments of its call.
    pub fn thread(&self, pid: u32, task: u32) -> Thread {
        let registers =
            self.wait.iter().flat_map(|it| it.arguments.into_iter().chain([it.stack_pointer]));
        Thread {
            name: procfs::thread_name(pid, task),
            stack_start: self.wait.and_then(|wait| wait.stack_pointer.checked_sub(RED_ZONE)),
            registers: registers.collect(),
            may_be_allocating: true,
            frames: Vec::new(),
        }
    }
}

/// The threads of the process that the caller does not hold.
pub fn free_threads(request: &Request) -> impl Iterator<Item = u32> {
    procfs::threads(request.pid).filter(|&task| request.held.iter().all(|held| held.tid != task))
}

pub type States = BTreeMap<u32, State>;

pub fn states(request: &Request) -> States {
    free_threads(request).filter_map(|task| Some((task, State::of(task)?))).collect()
}

/// The threads that have run since `states` were read. A new thread needs one of them to start it.
pub fn have_run(states: &States) -> Vec<u32> {
    states
        .iter()
        .filter(|&(&task, state)| !state.still_holds(task))
        .map(|(&task, _)| task)
        .collect()
}

pub fn held_threads(request: &Request) -> impl Iterator<Item = Thread> {
    request.held.iter().map(|held| Thread {
        name: procfs::thread_name(request.pid, held.tid),
        stack_start: Some(held.stack_pointer),
        registers: [held.registers, &[held.stack_pointer]].concat(),
        ..Default::default()
    })
}

/// Watches threads for a moment, and returns those that make calls which a stop would cut short.
/// Such a thread may be inside one even while it is shown as running.
pub fn making_transfers(tasks: &[u32]) -> FxHashSet<u32> {
    let counters = |&task: &u32| Some((procfs::write_calls(task)?, procfs::switches(task)?));
    let before: Vec<_> = tasks.iter().map(counters).collect();
    let (mut found, start) = (FxHashSet::default(), Instant::now());
    while start.elapsed() < WATCH_TIME {
        found.extend(tasks.iter().filter(|&&task| {
            procfs::wait_of(task).is_some_and(|it| it.interruption(task) == Interruption::CutsShort)
        }));
        sleep(WATCH_INTERVAL);
    }
    for (task, before) in tasks.iter().zip(before) {
        let Some(((old, old_switches), (WriteCalls { calls, bytes }, switches))) =
            before.zip(counters(task))
        else {
            continue;
        };
        // A call that is still under way is not counted yet, but the earlier ones give its likely size.
        let (calls, bytes) = match calls.saturating_sub(old.calls) {
            0 => (calls, bytes),
            recent => (recent, bytes.saturating_sub(old.bytes)),
        };
        if bytes > calls * PIPE_BUF && switches.voluntary != old_switches.voluntary {
            found.insert(*task);
        }
    }
    found
}
