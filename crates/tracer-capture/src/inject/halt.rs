//! Stops every thread of a running process for a moment. If we die, the kernel lets them go on.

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
    procfs,
    sys::{
        Registers,
        process::take_precedence,
        ptrace::{self, Stop},
    },
};

use super::Again;

pub const POLL: Duration = Duration::from_micros(20);
/// Patience grows by this, since to give up on a crowd and try again would stop it many times.
const TIME_A_THREAD: Duration = Duration::from_micros(100);
/// A thread in a throttled cgroup gets its turn within this time.
const STRAGGLERS: Duration = Duration::from_millis(250);
/// A signal's frame lies no further above the stack pointer of its handler.
const DEEPEST_HANDLER: usize = 128 << 10;

pub struct Stopped {
    pub task: u32,
    /// The signal that it was about to get, or zero.
    pub signal: i32,
    pub registers: Registers,
}

/// Does `work` while the threads are stopped, unless they take longer than `patience` to stop.
/// Returns for how long the first of them was.
pub fn while_stopped<T: Send>(
    pid: u32,
    patience: Duration,
    work: impl FnOnce(&[Stopped]) -> Result<T> + Send,
) -> (Result<T>, Duration) {
    let (alive, over) = mpsc::channel::<()>();
    let halt = move || {
        let (_alive, mut halt) =
            (alive, Halt { pid, awaited: BTreeMap::new(), stopped: Vec::new() });
        take_precedence();
        let began = Instant::now();
        let result = halt.stop_all(began + patience).and_then(|()| work(&halt.stopped));
        halt.release();
        let took = began.elapsed();
        // Those that stop only now have to be set right too.
        while halt.is_awaiting() && began.elapsed() < took + STRAGGLERS {
            halt.poll();
            halt.release();
        }
        (result, took)
    };
    // A ptracer is a thread. Its end lets go of those that never stopped.
    let done = thread::scope(|scope| {
        let halter = thread::Builder::new().name("halt".into()).spawn_scoped(scope, halt).ok()?;
        // An `exec` waits for us to reap the other threads, and holds up our seizing meanwhile.
        let mut rest = patience;
        while over.recv_timeout(rest) == Err(RecvTimeoutError::Timeout) {
            let others = procfs::threads(pid).filter(|&task| task != pid);
            rest = patience + TIME_A_THREAD * others.map(ptrace::reap_if_ended).count() as u32;
        }
        halter.join().ok()
    });
    done.unwrap_or((Err(anyhow!("no thread could be started to stop it")), Duration::ZERO))
}

struct Halt {
    pid: u32,
    /// For each thread that was met, whether it has yet to stop.
    awaited: BTreeMap<u32, bool>,
    stopped: Vec<Stopped>,
}

impl Halt {
    fn stop_all(&mut self, mut deadline: Instant) -> Result<()> {
        loop {
            let new: Vec<_> =
                procfs::threads(self.pid).filter(|it| !self.awaited.contains_key(it)).collect();
            if new.is_empty() {
                ensure!(!self.stopped.is_empty(), "it has exited");
                return Ok(());
            }
            deadline += TIME_A_THREAD * new.len() as u32;
            for task in new {
                let seized = ptrace::interrupt(task);
                self.awaited.insert(task, seized.is_ok());
                if seized.is_err() && procfs::usage(task).is_some() {
                    return seized.context("ptrace is not allowed on it; add CAP_SYS_PTRACE");
                }
            }
            while self.is_awaiting() {
                self.poll();
                if self.is_awaiting() && Instant::now() > deadline {
                    bail!(Again("one of its threads does not stop"));
                }
            }
        }
    }

    fn is_awaiting(&self) -> bool {
        self.awaited.values().any(|&awaited| awaited)
    }

    fn poll(&mut self) {
        // They need a core to stop on, and asking a crowd would take it.
        let awaited = self.awaited.values().filter(|&&awaited| awaited).count();
        thread::sleep(POLL + TIME_A_THREAD / 50 * awaited as u32);
        for (&task, awaited) in self.awaited.iter_mut().filter(|it| *it.1) {
            // A main thread that has exited is not reported before the others.
            *awaited = !settle(task, &mut self.stopped)
                && (task != self.pid || procfs::usage(task).is_some());
        }
    }

    fn release(&mut self) {
        self.stopped.drain(..).for_each(|it| drop(ptrace::detach(it.task, it.signal)));
    }
}

/// Returns whether the task has stopped or ended.
fn settle(task: u32, stopped: &mut Vec<Stopped>) -> bool {
    let Some(stop) = ptrace::state(task) else { return false };
    if let Ok(mut registers) = ptrace::registers(task) {
        // The kernel does not make `epoll_wait` and its like again by itself.
        if registers.was_interrupted() {
            registers = registers.restarting();
            drop(ptrace::set_registers(task, registers));
        }
        let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
        stopped.push(Stopped { task, signal, registers });
    }
    true
}

impl Stopped {
    /// Whether it may be in a signal handler that returns to one of these sorted addresses.
    pub fn may_return_to(&self, addresses: &[u64], buffer: &mut Vec<u64>) -> bool {
        let Some((&first, &last)) = addresses.first().zip(addresses.last()) else { return false };
        buffer.resize(DEEPEST_HANDLER / 8, 0);
        let remote = RemoteIoVec { base: self.registers.sp() as usize & !7, len: DEEPEST_HANDLER };
        let local = IoSliceMut::new(bytemuck::cast_slice_mut(buffer));
        let len = process_vm_readv(Pid::from_raw(self.task as i32), &mut [local], &[remote]);
        let words = &buffer[..len.unwrap_or(0) / 8];
        words
            .iter()
            .any(|word| (first..=last).contains(word) && addresses.binary_search(word).is_ok())
    }
}
