//! Starts a command and holds it, as its ptracer, wherever probes must go in before it runs on.
//!
//! That is at `exec`, in a new child, after code is mapped, and before the thread that probes hang
//! on exits. No breakpoint is set, so the command runs on unharmed if we die.

use std::{ffi::CString, io};

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_linux::{
    procfs,
    sys::{
        Decoy,
        process::{Inheritance, Waiting, fork_command, fork_confined, raise_priority},
        ptrace::{self, Stop},
    },
};

use super::{Shared, stops::Stops, surveyor::Surveyor, targets::Timing, waits::Waits};

/// A program that has not set up its threads after this many stops is not going to.
const MAX_STEPS: u32 = 20_000;

/// The signals that `run` passes on to its command.
pub const PASSED_ON: [i32; 6] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2];

/// What becomes of the command.
pub enum Progress {
    Started(u32),
    /// It got one of [`PASSED_ON`].
    Signalled(i32),
    /// `exec` failed.
    NotStarted(io::Error),
    /// With the status that `wait` gave.
    Ended(i32),
    /// The processes that it started have ended too.
    AllEnded,
}

pub struct Supervisor {
    targets: Shared,
    command: Waiting,
    known: FxHashSet<u32>,
    leaving: FxHashSet<u32>,
    /// The tasks that stop at each system call, and how often they have.
    stepping: FxHashMap<u32, u32>,
    waits: Waits,
    surveyor: Surveyor,
}

impl Supervisor {
    /// Must be called on the thread that will call [`Self::run`]: a ptracer is a thread.
    pub fn start(
        targets: Shared,
        surveyor: Surveyor,
        arguments: &[CString],
        inheritance: Inheritance,
    ) -> Result<Self> {
        let mut command = fork_command(arguments, inheritance).context("cannot start a process")?;
        ptrace::seize(command.pid).context(
            "ptrace is not allowed here, so the command cannot be held while probes go in; \
             add CAP_SYS_PTRACE, or start it yourself and use `tracer attach`",
        )?;
        {
            let targets = &mut *targets.lock();
            targets.kernel.enroll_at_exec(command.pid)?;
            // Samples count only from its `exec` on, since it has no serial until then.
            targets.events.cover(command.pid, &[command.pid], &mut targets.kernel)?;
        }
        command.release()?;
        raise_priority();
        let (known, leaving, stepping, waits) = Default::default();
        Ok(Self { targets, command, known, leaving, stepping, waits, surveyor })
    }

    pub fn run(mut self, tell: impl Fn(Progress)) {
        let mut command = Some(self.command.pid);
        tell(Progress::Started(self.command.pid));
        let mut stops = Stops::new();
        loop {
            match stops.next(&self.known) {
                Ok((task, Stop::Ended(status))) => {
                    self.known.remove(&task);
                    self.leaving.remove(&task);
                    self.waits.forget(task);
                    self.stepping.remove(&task);
                    if command.take_if(|pid| *pid == task).is_some() {
                        tell(
                            self.command
                                .failure()
                                .map_or(Progress::Ended(status), Progress::NotStarted),
                        );
                    }
                }
                // A request fails only when the task has just been killed, which the next wait tells.
                Ok((task, Stop::Group)) => drop(ptrace::listen(task)),
                Ok((task, stop)) => {
                    if stop == Stop::Cloned {
                        ptrace::event(task).into_iter().for_each(|new| stops.expect(new));
                    }
                    let signal = self.handle(task, stop);
                    if PASSED_ON.contains(&signal) && procfs::process_of(task) == command {
                        tell(Progress::Signalled(signal));
                    }
                    let stepped = self.stepping.contains_key(&task) || self.waits.is_watching(task);
                    drop(ptrace::resume(task, signal, stepped));
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return tell(Progress::AllEnded),
            }
        }
    }

    /// Returns the signal to deliver.
    fn handle(&mut self, task: u32, stop: Stop) -> i32 {
        match stop {
            Stop::Signal(signal) => return self.signal(task, signal),
            // Only a process has a pid in the kernel's map, so a new thread costs one look-up.
            Stop::Attached if self.known.insert(task) => {
                let mut targets = self.targets.lock();
                targets.add_group(task);
                targets.holding(task, |it| it.refresh(task, Timing::InTime));
            }
            Stop::Exec => self.exec(task),
            Stop::Syscall => self.step(task),
            Stop::Exiting
                if ptrace::registers(task).is_ok_and(|it| it.syscall() == libc::SYS_exit) =>
            {
                self.leaving.insert(task);
                self.targets.lock().move_from(
                    task,
                    &|other| self.leaving.contains(&other),
                    Timing::InTime,
                );
            }
            // At an `exec`, the other threads exit and the process goes on.
            Stop::Exiting if ptrace::ends_process(task) => {
                let leaving = self.targets.lock().take_leaving(task);
                leaving.into_iter().for_each(|subject| self.surveyor.last_look(subject));
            }
            _ => {}
        }
        0
    }

    fn signal(&mut self, task: u32, signal: i32) -> i32 {
        self.waits.interrupted(task, signal);
        if !matches!(signal, libc::SIGURG | libc::SIGWINCH) {
            return signal;
        }
        let mut targets = self.targets.lock();
        if !targets.kernel.take_hold(task, signal) {
            return signal;
        }
        targets.holding(task, |it| {
            it.refresh(procfs::process_of(task).unwrap_or(task), Timing::InTime)
        });
        0
    }

    /// A program that starts with both of our signals blocked cannot be stopped by them. It is
    /// stepped from one system call to the next until the loader has mapped its libraries.
    fn exec(&mut self, task: u32) {
        const BOTH: u64 = 1 << (libc::SIGURG - 1) | 1 << (libc::SIGWINCH - 1);
        self.leaving.remove(&task);
        self.stepping.remove(&task);
        let deaf = procfs::status_bits(task, "SigBlk") & BOTH == BOTH;
        if deaf {
            self.stepping.insert(task, 0);
        }
        let timing = if deaf { Timing::Stepped } else { Timing::InTime };
        self.targets.lock().holding(task, |it| it.executed(task, timing));
    }

    fn step(&mut self, task: u32) {
        let Ok(registers) = ptrace::registers(task) else { return };
        self.waits.at_syscall(task, &registers);
        let Some(steps) = self.stepping.get_mut(&task) else { return };
        *steps += 1;
        if registers.syscall() == libc::SYS_set_tid_address || *steps > MAX_STEPS {
            self.stepping.remove(&task);
            self.targets.lock().holding(task, |it| it.refresh(task, Timing::InTime));
        } else if registers.syscall() == libc::SYS_mmap {
            self.targets.lock().holding(task, |it| it.refresh(task, Timing::Stepped));
        }
    }
}

/// Whether we may be the ptracer of a child.
pub fn can_hold() -> bool {
    let Ok(child) = fork_confined(Decoy::STEPPED) else { return false };
    let seized = ptrace::seize(child.pid).is_ok();
    // Never released, it exits.
    drop(child);
    while let Ok((task, _)) = ptrace::wait() {
        drop(ptrace::resume(task, 0, false));
    }
    seized
}
