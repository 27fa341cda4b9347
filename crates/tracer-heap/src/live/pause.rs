//! Holds a process still for a moment, by stopping only the threads that a stop cannot harm.
//!
//! A waiting thread is still already. Its count of context switches shows afterwards whether it
//! stayed so. Nothing is written to the process, and if the tracer dies the kernel resumes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use tracer_linux::{
    procfs::{self, Interruption},
    sys::{
        interrupted_call::InterruptedCall,
        process::use_realtime_priority,
        ptrace::{self, Stop},
        saved_registers::SavedRegisters,
    },
};

use super::threads::{self, Habits, State, States};
use crate::{Request, arch::RED_ZONE, image::Thread};

/// A wait that began less than this ago may start again, which delays its timeout by as much.
const RECENT: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_micros(20);
/// A thread that is not scheduled within this time is treated as running.
const STOP_TIMEOUT: Duration = Duration::from_millis(10);
/// How long to wait for such a thread afterwards. One in a throttled cgroup is scheduled by then.
const LATE_STOP_TIMEOUT: Duration = Duration::from_millis(250);
/// Each round stops the threads that have started, woken or become safe to stop since the last.
const MAX_ROUNDS: usize = 16;
/// A stop also gives the vector registers, but takes time. So only this many waiting threads are
/// stopped if the kernel can show their other registers.
const MAX_WAITING_STOPPED: usize = 32;

pub struct Pauser<'a> {
    pub request: &'a Request<'a>,
    pub habits: Habits,
}

/// The threads during a pause.
#[derive(Default)]
pub struct Paused {
    pub threads: Vec<Thread>,
    /// How many waiting threads have unknown registers.
    pub unread: u32,
    /// How many threads were running, and could not be stopped.
    pub running: u32,
    /// No thread ran during the pause.
    pub was_still: bool,
    pub duration: Duration,
}

impl Pauser<'_> {
    /// Runs `work` during a pause. With `expected`, the pause counts as still only if no thread has
    /// run since those states were read.
    pub fn pause<T: Send>(
        &self,
        expected: Option<&States>,
        work: impl FnOnce(&mut [Thread]) -> T + Send,
    ) -> std::io::Result<(Paused, T)> {
        // ptrace attaches to the calling thread. The end of a thread of our own detaches a thread
        // that never stopped, which no request can do.
        thread::scope(|scope| {
            let run = || self.run(expected, work);
            let ptracer = thread::Builder::new().name("pause".into()).spawn_scoped(scope, run)?;
            // An `exec` waits until we have reaped the other threads, and blocks ptrace meanwhile.
            let start = Instant::now();
            while !ptracer.is_finished() {
                sleep(RECENT);
                if start.elapsed() > LATE_STOP_TIMEOUT {
                    let others =
                        procfs::threads(self.request.pid).filter(|&it| it != self.request.pid);
                    others.for_each(ptrace::reap_if_ended);
                }
            }
            Ok(ptracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn run<T>(
        &self,
        expected: Option<&States>,
        work: impl FnOnce(&mut [Thread]) -> T,
    ) -> (Paused, T) {
        let pid = self.request.pid;
        let mut waiting = threads::states(self.request);
        let needs_kernel = waiting.len() > MAX_WAITING_STOPPED
            || expected.is_none()
            || waiting.iter().any(|(&task, it)| !self.may_stop(task, it, Some(it), true));
        let saved = needs_kernel.then(|| SavedRegisters::of(pid)).flatten();
        use_realtime_priority();
        if expected.is_none() {
            waiting = threads::states(self.request);
            sleep(RECENT);
        }
        let mut is_as_expected = expected.is_none_or(|states| threads::have_run(states).is_empty());

        let (mut stopper, mut waiting_stopped, start) = (Stopper::default(), 0, Instant::now());
        for round in 0..MAX_ROUNDS {
            let (before, mut is_any_running) = (stopper.tasks.len(), false);
            for task in threads::free_threads(self.request) {
                if stopper.tasks.contains_key(&task) {
                    continue;
                }
                let (earlier, Some(state)) = (waiting.remove(&task), State::of(task)) else {
                    continue;
                };
                let is_asleep = state.wait.is_some() && earlier == Some(state);
                is_as_expected &= is_asleep || expected.is_none();
                let wants_registers = saved.is_none() || waiting_stopped < MAX_WAITING_STOPPED;
                let may_stop =
                    |state: State| self.may_stop(task, &state, earlier.as_ref(), wants_registers);
                let may_stop_now = || may_stop(State { wait: procfs::wait_of(task), ..state });
                if may_stop(state) && stopper.interrupt(task, may_stop_now) {
                    waiting_stopped += usize::from(is_asleep);
                } else {
                    is_any_running |= state.wait.is_none() && !self.request.never_stop;
                    waiting.insert(task, state);
                }
            }
            stopper.wait(STOP_TIMEOUT.saturating_sub(start.elapsed()).max(POLL_INTERVAL));
            if stopper.tasks.len() == before && !is_any_running
                || round > 0 && start.elapsed() > STOP_TIMEOUT
            {
                break;
            }
            sleep(POLL_INTERVAL);
        }

        let mut paused = Paused { running: stopper.awaited().count() as u32, ..Default::default() };
        paused.threads.extend(stopper.threads(pid).chain(threads::held_threads(self.request)));
        let mut saved =
            saved.filter(|_| !waiting.is_empty()).and_then(|it| it.read().ok()).unwrap_or_default();
        saved.sort_unstable_by_key(|it| it.stack_pointer());
        for (&task, state) in &waiting {
            let mut thread = state.thread(pid, task);
            let first = state.wait.map(|wait| {
                let first = saved.partition_point(|it| it.stack_pointer() < wait.stack_pointer);
                saved[first..].iter().take_while(move |it| it.stack_pointer() == wait.stack_pointer)
            });
            let known = thread.registers.len();
            thread.registers.extend(first.into_iter().flatten().flat_map(|it| it.words()));
            match state.wait {
                None => paused.running += 1,
                Some(_) => paused.unread += u32::from(thread.registers.len() == known),
            }
            paused.threads.push(thread);
        }
        let result = work(&mut paused.threads);
        let is_known = |task| stopper.tasks.contains_key(&task) || waiting.contains_key(&task);
        paused.was_still = is_as_expected
            && paused.running == 0
            && threads::have_run(&waiting).is_empty()
            && threads::free_threads(self.request)
                .all(|it| is_known(it) || State::of(it).is_none());
        paused.duration = stopper.release();
        (paused, result)
    }

    fn may_stop(
        &self,
        task: u32,
        state: &State,
        earlier: Option<&State>,
        wants_registers: bool,
    ) -> bool {
        // A thread that is active may begin another call just before it stops.
        let (has_run, is_known) = (earlier != Some(state), self.habits.well_known.contains(&task));
        let is_computing = self.habits.computing.get(&task) == Some(&state.switches.voluntary);
        !self.request.never_stop
            && match state.wait.map(|wait| wait.interruption(task)) {
                _ if self.habits.transferring.contains(&task) => false,
                None if !is_known && !is_computing => false,
                None => match SavedRegisters::of_thread(task) {
                    Some(saved) => saved.last_call().interruption(task) != Interruption::CutsShort,
                    None => is_computing,
                },
                Some(Interruption::Harmless) if !has_run => wants_registers,
                Some(Interruption::Harmless | Interruption::RestartsTimeout) => {
                    has_run && is_known && InterruptedCall::can_be_repeated()
                }
                Some(Interruption::CutsShort | Interruption::Unknown) => false,
            }
    }
}

enum Tracee {
    Awaited,
    /// With the signal that the thread was about to receive or zero, and the call that it is to repeat.
    Stopped(i32, Option<Box<InterruptedCall>>),
    Gone,
}

#[derive(Default)]
struct Stopper {
    attached: BTreeSet<u32>,
    /// The threads that were asked to stop.
    tasks: BTreeMap<u32, Tracee>,
    began: Option<Instant>,
}

impl Stopper {
    /// Fails if ptrace is not allowed, or if the thread has a ptracer already. Attaching takes locks
    /// and can be slow, and the thread may begin another call meanwhile. So `is_safe` is asked last.
    fn interrupt(&mut self, task: u32, is_safe: impl FnOnce() -> bool) -> bool {
        if !self.attached.contains(&task) && ptrace::seize_thread(task).is_err() {
            return false;
        }
        self.attached.insert(task);
        let is_interrupted = is_safe() && ptrace::interrupt_again(task).is_ok();
        if is_interrupted {
            self.began.get_or_insert_with(Instant::now);
            self.tasks.insert(task, Tracee::Awaited);
        }
        is_interrupted
    }

    fn awaited(&self) -> impl Iterator<Item = u32> {
        self.tasks.iter().filter(|(_, it)| matches!(it, Tracee::Awaited)).map(|(&task, _)| task)
    }

    fn wait(&mut self, timeout: Duration) {
        let start = Instant::now();
        while self.awaited().next().is_some() && start.elapsed() < timeout {
            sleep(POLL_INTERVAL);
            for task in Vec::from_iter(self.awaited()) {
                self.tasks.insert(task, poll(task));
            }
        }
    }

    fn threads(&self, pid: u32) -> impl Iterator<Item = Thread> {
        self.tasks.keys().filter_map(move |&task| {
            let registers = ptrace::registers(task).ok()?;
            Some(Thread {
                name: procfs::thread_name(pid, task),
                stack_start: registers.sp().checked_sub(RED_ZONE),
                registers: [registers.general(), ptrace::vector_registers(task)].concat(),
                may_be_allocating: true,
                frames: Vec::new(),
            })
        })
    }

    /// Resumes all threads, and returns for how long they were stopped.
    fn release(mut self) -> Duration {
        self.detach_stopped();
        let (duration, start) = (self.began.map(|began| began.elapsed()), Instant::now());
        // A thread that stops late may also need its call restarted.
        while self.awaited().next().is_some() && start.elapsed() < LATE_STOP_TIMEOUT {
            self.wait(POLL_INTERVAL);
            self.detach_stopped();
        }
        duration.unwrap_or_default()
    }

    fn detach_stopped(&mut self) {
        for (&task, tracee) in &mut self.tasks {
            if let Tracee::Stopped(signal, ref call) = *tracee {
                call.iter().for_each(|call| call.fail_for_handler(signal));
                let _ = ptrace::detach(task, signal);
                *tracee = Tracee::Gone;
            }
        }
    }
}

fn poll(task: u32) -> Tracee {
    let signal = match ptrace::state(task) {
        // The end of a main thread is not reported until all other threads have ended.
        None if procfs::usage(task).is_some() => return Tracee::Awaited,
        None | Some(Stop::Ended(_)) => return Tracee::Gone,
        Some(Stop::Signal(signal)) => signal,
        Some(_) => 0,
    };
    Tracee::Stopped(
        signal,
        InterruptedCall::of(task).inspect(InterruptedCall::repeat).map(Box::new),
    )
}
