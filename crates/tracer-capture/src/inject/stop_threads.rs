//! Briefly stops every thread of a running process with ptrace. If the tracer dies meanwhile, the
//! kernel resumes the threads.

use std::{
    collections::BTreeMap,
    io::IoSliceMut,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use tracer_linux::{
    arch::Registers,
    procfs,
    sys::{
        process::use_realtime_priority,
        ptrace::{self, Stop},
    },
};

use super::retry::Transient;

pub const POLL_INTERVAL: Duration = Duration::from_micros(20);
/// The timeout grows by this much for each thread. Otherwise a process with many threads would time
/// out, and be stopped again for every retry.
const TIMEOUT_PER_THREAD: Duration = Duration::from_micros(100);
/// How long to keep waiting for threads that had not stopped at the timeout. A thread in a
/// throttled cgroup is scheduled within this time.
const LATE_STOP_TIMEOUT: Duration = Duration::from_millis(250);
/// How far above a thread's stack pointer to search for a signal frame.
const MAX_HANDLER_STACK: usize = 128 << 10;

pub struct StoppedThread {
    pub task: u32,
    /// The signal that the thread was about to receive, or zero.
    pub signal: i32,
    pub registers: Registers,
}

/// The result of [`while_stopped`].
pub struct Timed<T> {
    pub result: Result<T>,
    /// The time from stopping the first thread to resuming them all.
    pub stopped: Duration,
}

/// Runs `work` while all threads are stopped. Fails with a [`Transient`] error if they take longer
/// than `timeout` to stop.
pub fn while_stopped<T: Send>(
    pid: u32,
    timeout: Duration,
    work: impl FnOnce(&[StoppedThread]) -> Result<T> + Send,
) -> Timed<T> {
    let (alive, finished) = mpsc::channel::<()>();
    let run = move || {
        let (_alive, mut stopper) =
            (alive, Stopper { pid, awaited: BTreeMap::new(), stopped: Vec::new() });
        use_realtime_priority();
        let began = Instant::now();
        let result = stopper.stop_all(began + timeout).and_then(|()| work(&stopper.stopped));
        stopper.release();
        let took = began.elapsed();
        // A thread that stops late may also need its system call restarted before it resumes.
        while stopper.is_awaiting() && began.elapsed() < took + LATE_STOP_TIMEOUT {
            stopper.poll();
            stopper.release();
        }
        Timed { result, stopped: took }
    };
    // ptrace attaches to the calling thread. Using a short-lived thread means that its exit
    // detaches the threads that never stopped, which `PTRACE_DETACH` cannot do.
    let done = thread::scope(|scope| {
        let ptracer =
            thread::Builder::new().name("stop-threads".into()).spawn_scoped(scope, run).ok()?;
        // An `exec` in the target waits until we have reaped its other threads, and blocks
        // `PTRACE_SEIZE` meanwhile. Reaping from this thread breaks the deadlock.
        let mut wait = timeout;
        while finished.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            let others = procfs::threads(pid).filter(|&task| task != pid);
            wait = timeout + TIMEOUT_PER_THREAD * others.map(ptrace::reap_if_ended).count() as u32;
        }
        ptracer.join().ok()
    });
    done.unwrap_or_else(|| Timed {
        result: Err(anyhow!("no thread could be started to stop the process")),
        stopped: Duration::ZERO,
    })
}

struct Stopper {
    pid: u32,
    /// For each thread seen so far, whether we are still waiting for it to stop.
    awaited: BTreeMap<u32, bool>,
    stopped: Vec<StoppedThread>,
}

impl Stopper {
    /// Repeats until no new thread appears, because a running thread can start another.
    fn stop_all(&mut self, mut deadline: Instant) -> Result<()> {
        loop {
            let new: Vec<_> =
                procfs::threads(self.pid).filter(|it| !self.awaited.contains_key(it)).collect();
            if new.is_empty() {
                ensure!(!self.stopped.is_empty(), "the process has exited");
                return Ok(());
            }
            deadline += TIMEOUT_PER_THREAD * new.len() as u32;
            for task in new {
                let seized = ptrace::interrupt(task);
                self.awaited.insert(task, seized.is_ok());
                if seized.is_err() && procfs::usage(task).is_some() {
                    return seized
                        .context("ptrace is not allowed on the process; add CAP_SYS_PTRACE");
                }
            }
            while self.is_awaiting() {
                self.poll();
                if self.is_awaiting() && Instant::now() > deadline {
                    bail!(Transient("a thread of the process does not stop"));
                }
            }
        }
    }

    fn is_awaiting(&self) -> bool {
        self.awaited.values().any(|&awaited| awaited)
    }

    fn poll(&mut self) {
        // The threads need CPU time in order to stop, so poll less often when there are many.
        let awaited = self.awaited.values().filter(|&&awaited| awaited).count();
        thread::sleep(POLL_INTERVAL + TIMEOUT_PER_THREAD / 50 * awaited as u32);
        for (&task, awaited) in self.awaited.iter_mut().filter(|(_, awaited)| **awaited) {
            // The kernel does not report the exit of a main thread until all other threads have
            // exited.
            *awaited = !collect_if_stopped(task, &mut self.stopped)
                && (task != self.pid || procfs::usage(task).is_some());
        }
    }

    fn release(&mut self) {
        self.stopped.drain(..).for_each(|it| drop(ptrace::detach(it.task, it.signal)));
    }
}

/// Adds the task to `stopped` if it has stopped. Returns whether it has stopped or exited.
fn collect_if_stopped(task: u32, stopped: &mut Vec<StoppedThread>) -> bool {
    let Some(stop) = ptrace::state(task) else { return false };
    if let Ok(mut registers) = ptrace::registers(task) {
        // The kernel does not restart calls such as `epoll_wait`, so the program would see `EINTR`.
        if registers.was_interrupted() {
            registers = registers.restarting();
            drop(ptrace::set_registers(task, registers));
        }
        let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
        stopped.push(StoppedThread { task, signal, registers });
    }
    true
}

impl StoppedThread {
    /// Whether the thread may be in a signal handler that will return to one of the sorted
    /// `addresses`. The test is conservative: it looks for those values anywhere near the top of
    /// the stack.
    pub fn may_return_to(&self, addresses: &[u64], buffer: &mut Vec<u64>) -> bool {
        let Some((&first, &last)) = addresses.first().zip(addresses.last()) else { return false };
        buffer.resize(MAX_HANDLER_STACK / 8, 0);
        let remote =
            RemoteIoVec { base: self.registers.sp() as usize & !7, len: MAX_HANDLER_STACK };
        let local = IoSliceMut::new(bytemuck::cast_slice_mut(buffer));
        let len = process_vm_readv(Pid::from_raw(self.task as i32), &mut [local], &[remote]);
        let words = &buffer[..len.unwrap_or(0) / 8];
        words
            .iter()
            .any(|word| (first..=last).contains(word) && addresses.binary_search(word).is_ok())
    }
}
