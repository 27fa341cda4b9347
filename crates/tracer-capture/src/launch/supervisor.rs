//! The command's ptracer, which keeps it stopped wherever it must be instrumented before it runs
//! on.
//!
//! That is at `exec`, in a new child, after code is mapped, and before the thread that has the
//! probes exits. No breakpoint is set, so the command runs on unharmed if we die.

use std::{ffi::CString, io, time::Duration};

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_linux::{
    arch::ProbeTestCode,
    procfs,
    sys::{
        process::{
            Additions, InheritedState, PausedChild, fork_command, fork_confined, raise_priority,
        },
        ptrace::{self, Stop},
    },
};

use super::{interrupted_calls::InterruptedCalls, stop_finder::StopFinder};
use crate::{
    FORWARDED_SIGNALS, Progress,
    backend::{Change, Timing},
    control::SharedController,
    inspect::{ExitingThread, Inspector},
    memory_poller::MemoryPoller,
    process_table::Process,
};

/// A program that has not set up its threads after this many stops is not going to.
const MAX_STEPS: u32 = 20_000;
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Supervisor {
    controller: SharedController,
    command: PausedChild,
    known: FxHashSet<u32>,
    exiting: FxHashSet<u32>,
    /// The tasks that stop at each system call, and how often they have.
    stepping: FxHashMap<u32, u32>,
    interrupted_calls: InterruptedCalls,
    memory: MemoryPoller,
    inspector: Option<Inspector>,
    /// The processes of which the exit has already taken a thread, with whatever it pointed to.
    without_a_thread: FxHashSet<u32>,
}

impl Supervisor {
    /// Must be called on the thread that will call [`Self::run`]: a ptracer is a thread.
    pub fn start(
        controller: SharedController,
        memory: MemoryPoller,
        inspector: Option<Inspector>,
        arguments: &[CString],
        inheritance: InheritedState,
    ) -> Result<Self> {
        let mut command = fork_command(arguments, inheritance, Additions::default())
            .context("cannot start a process")?;
        ptrace::seize(command.pid).context(
            "ptrace is not allowed here, so the command cannot be held while probes go in; \
             add CAP_SYS_PTRACE, or start it yourself and use `tracer attach`",
        )?;
        controller.lock().backend.start_at_exec(command.pid)?;
        command.release()?;
        raise_priority();
        let (known, exiting, stepping, interrupted_calls, without_a_thread) = Default::default();
        Ok(Self {
            controller,
            command,
            known,
            exiting,
            stepping,
            interrupted_calls,
            memory,
            inspector,
            without_a_thread,
        })
    }

    /// If it `releases` the command, that and its children are followed as by `attach` from then on.
    pub fn run(mut self, releases: bool, report: impl Fn(Progress)) {
        let (mut command, mut has_started) = (Some(self.command.pid), false);
        report(Progress::Started(self.command.pid));
        let mut stops = StopFinder::new();
        loop {
            match stops.next(&self.known) {
                Ok((task, Stop::Ended(status))) => {
                    self.known.remove(&task);
                    self.exiting.remove(&task);
                    self.without_a_thread.remove(&task);
                    self.interrupted_calls.forget(task);
                    self.stepping.remove(&task);
                    if command.take_if(|pid| *pid == task).is_some() {
                        report(
                            self.command
                                .failure()
                                .map_or(Progress::Ended(status), Progress::NotStarted),
                        );
                    }
                }
                // A request fails only when the task has just been killed, which the next wait
                // reports.
                Ok((task, Stop::Group)) => drop(ptrace::listen(task)),
                Ok((task, stop)) => {
                    if stop == Stop::Cloned {
                        ptrace::event(task).into_iter().for_each(|new| stops.expect(new));
                    }
                    let signal = self.handle(task, stop);
                    if FORWARDED_SIGNALS.contains(&signal) && procfs::process_of(task) == command {
                        report(Progress::Signalled(signal));
                    }
                    has_started |= stop == Stop::Exec;
                    let has_loader = || procfs::auxiliary_value(task, libc::AT_BASE) != Some(0);
                    if releases && stop == Stop::Exec && has_loader() {
                        self.stepping.insert(task, 0);
                    } else if releases && stop == Stop::Exec {
                        self.stop_stepping(task);
                    }
                    if releases && has_started && !self.stepping.contains_key(&task) {
                        drop(ptrace::detach(task, signal));
                        continue;
                    }
                    let stepped = self.stepping.contains_key(&task)
                        || self.interrupted_calls.is_watching(task);
                    drop(ptrace::resume(task, signal, stepped));
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
        }
        while releases && !self.controller.lock().is_idle() {
            std::thread::sleep(IDLE_POLL_INTERVAL);
        }
        report(Progress::AllEnded);
    }

    /// Returns the signal to deliver.
    fn handle(&mut self, task: u32, stop: Stop) -> i32 {
        match stop {
            Stop::Signal(signal) => return self.signal(task, signal),
            // The backend knows only processes by pid, so a new thread costs one lookup.
            Stop::Attached if self.known.insert(task) => {
                let (mut controller, timing) = (self.controller.lock(), Timing::Stopped(task));
                controller.backend.notify(Change::ThreadStarted { tid: task, timing });
                controller.examine(task, timing);
            }
            Stop::Exec => self.exec(task),
            Stop::Syscall => self.step(task),
            Stop::Exiting
                if ptrace::registers(task).is_ok_and(|it| it.syscall() == libc::SYS_exit) =>
            {
                self.exiting.insert(task);
                let is_exiting = |other| self.exiting.contains(&other);
                self.controller.lock().thread_exiting(task, &is_exiting, Timing::Stopped(task));
            }
            // Other threads also exit at an `exec`, after which the process goes on.
            Stop::Exiting if ptrace::ends_process(task) => {
                let process = self.controller.lock().process_exiting(task);
                if let Some(process) = process {
                    self.memory.read_last(process);
                    self.inspect(process, task);
                }
            }
            Stop::Exiting => self.without_a_thread.extend(procfs::process_of(task)),
            _ => {}
        }
        0
    }

    /// For a thread that is stopped as its process ends. The kernel is already killing the others.
    fn inspect(&self, process: Process, tid: u32) {
        let registers =
            ptrace::registers(tid).ok().filter(|it| it.syscall() == libc::SYS_exit_group);
        let Some((inspector, registers)) = self.inspector.as_ref().zip(registers) else { return };
        let has_others =
            procfs::threads(process.pid).any(|it| it != tid && !self.exiting.contains(&it));
        if has_others || self.without_a_thread.contains(&process.pid) {
            let reason = "it still had other threads at its exit, which only the gate can hold";
            return inspector.record(process, Err(anyhow::anyhow!(reason)));
        }
        let (stack_pointer, registers) = (registers.sp(), registers.callee_saved());
        let thread = ExitingThread { tid, stack_pointer, registers, can_park_others: false };
        inspector.at_exit(process, &thread);
    }

    fn signal(&mut self, task: u32, signal: i32) -> i32 {
        self.interrupted_calls.interrupted(task, signal);
        if !matches!(signal, libc::SIGURG | libc::SIGWINCH) {
            return signal;
        }
        let mut controller = self.controller.lock();
        if !controller.backend.take_own_signal(task, signal) {
            return signal;
        }
        controller.examine(procfs::process_of(task).unwrap_or(task), Timing::Stopped(task));
        0
    }

    /// A program that starts with both of our signals blocked cannot be stopped by them. It is
    /// stepped from one system call to the next until the loader has mapped its libraries.
    fn exec(&mut self, task: u32) {
        const BOTH: u64 = 1 << (libc::SIGURG - 1) | 1 << (libc::SIGWINCH - 1);
        self.exiting.remove(&task);
        self.stepping.remove(&task);
        self.without_a_thread.remove(&task);
        let blocks_both = procfs::status_bits(task, "SigBlk") & BOTH == BOTH;
        if blocks_both {
            self.stepping.insert(task, 0);
        }
        let timing = if blocks_both { Timing::Stepped(task) } else { Timing::Stopped(task) };
        self.controller.lock().executed(task, timing);
    }

    fn step(&mut self, task: u32) {
        let Ok(registers) = ptrace::registers(task) else { return };
        self.interrupted_calls.at_syscall(task, &registers);
        let Some(steps) = self.stepping.get_mut(&task) else { return };
        *steps += 1;
        if registers.syscall() == libc::SYS_set_tid_address || *steps > MAX_STEPS {
            self.stop_stepping(task);
        } else if registers.syscall() == libc::SYS_mmap {
            self.controller.lock().examine(task, Timing::Stepped(task));
        }
    }

    fn stop_stepping(&mut self, task: u32) {
        if self.stepping.remove(&task).is_some() {
            self.controller.lock().examine(task, Timing::Stopped(task));
        }
    }
}

/// Whether we may be the ptracer of a child.
pub fn can_ptrace() -> bool {
    let Ok(child) = fork_confined(ProbeTestCode::STEPPED) else { return false };
    let seized = ptrace::seize(child.pid).is_ok();
    // A child that is never released exits.
    drop(child);
    while let Ok((task, _)) = ptrace::wait() {
        drop(ptrace::resume(task, 0, false));
    }
    seized
}
