//! What the threads of a process do, as far as can be seen without touching them.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant},
};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_linux::{
    procfs::{self, Interruption, Switches, Wait},
    sys::saved_registers::SavedRegisters,
};

use crate::{Request, arch::RED_ZONE, image::Thread};

/// Long enough for a computing thread to be charged a clock tick.
const WATCH_TIME: Duration = Duration::from_millis(30);
const MAX_WATCH_TIME: Duration = Duration::from_millis(100);
/// On a busy machine, a thread that is ready to run may need this long to be charged one.
const MAX_STARVED_TIME: Duration = Duration::from_millis(500);
/// A call that takes a tenth of a thread's time escapes so many looks once in 150 watches.
const MIN_LOOKS: u32 = 48;
const WATCH_INTERVAL: Duration = Duration::from_micros(200);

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

/// The states of the threads, if none of them runs for a moment.
pub fn if_idle(request: &Request) -> Option<States> {
    let states =
        Some(states(request)).filter(|all| all.values().all(|state| state.wait.is_some()))?;
    sleep(WATCH_TIME);
    have_run(&states).is_empty().then_some(states)
}

pub fn held_threads(request: &Request) -> impl Iterator<Item = Thread> {
    request.held.iter().map(|held| Thread {
        name: procfs::thread_name(request.pid, held.tid),
        stack_start: Some(held.stack_pointer),
        registers: [held.registers, &[held.stack_pointer]].concat(),
        ..Default::default()
    })
}

/// What busy threads were seen to do. A thread that is shown as running may be inside any call.
#[derive(Default)]
pub struct Habits {
    /// These make calls that a stop would cut short.
    pub transferring: FxHashSet<u32>,
    /// These were seen so often, each time in a later wait, that such a call would have shown.
    pub well_known: FxHashSet<u32>,
    /// These have run their own code without ever waiting, with their count of waits.
    pub computing: FxHashMap<u32, u64>,
}

impl Habits {
    pub fn watch(&mut self, tasks: &[u32]) {
        let counters =
            |&task: &u32| Some((procfs::switches(task)?.voluntary, procfs::user_ticks(task)?));
        let before: Vec<_> = tasks.iter().map(counters).collect();
        let start = Instant::now();
        let (mut looks, mut last) = (vec![0; tasks.len()], vec![None; tasks.len()]);
        // A busy machine may leave a thread, or us, without a CPU for most of the time.
        let is_learning = |looks: &[u32]| looks.iter().any(|looks| (2..MIN_LOOKS).contains(looks));
        let is_starved = |(task, before): (&u32, &Option<_>)| {
            before.is_some() && *before == counters(task) && procfs::wait_of(*task).is_none()
        };
        while start.elapsed() < if is_learning(&looks) { MAX_WATCH_TIME } else { WATCH_TIME }
            || start.elapsed() < MAX_STARVED_TIME && tasks.iter().zip(&before).any(is_starved)
        {
            for ((&task, looks), last) in tasks.iter().zip(&mut looks).zip(&mut last) {
                let waits = procfs::switches(task).map(|it| it.voluntary);
                *looks += u32::from(std::mem::replace(last, waits) != waits);
            }
            self.transferring.extend(tasks.iter().filter(|&&task| {
                let call = procfs::wait_of(task)
                    .or_else(|| Some(SavedRegisters::of_thread(task)?.last_call()));
                call.is_some_and(|call| call.interruption(task) == Interruption::CutsShort)
            }));
            sleep(WATCH_INTERVAL);
        }
        let seen = tasks.iter().zip(looks).filter(|&(_, looks)| looks >= MIN_LOOKS);
        self.well_known.extend(seen.map(|(&task, _)| task));
        self.computing =
            FxHashMap::from_iter(tasks.iter().zip(before).filter_map(|(task, before)| {
                let ((old_waits, old_ticks), (waits, ticks)) = before.zip(counters(task))?;
                (waits == old_waits && ticks > old_ticks).then_some((*task, waits))
            }));
    }
}
