//! Stops every thread of a running process for a moment. If we die, the kernel lets them go on.

use std::{
    collections::BTreeMap,
    io::IoSliceMut,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

use super::Again;
use crate::{
    procfs,
    sys::{
        Registers,
        process::take_precedence,
        ptrace::{self, Stop},
    },
};

pub const POLL: Duration = Duration::from_micros(20);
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
    let halt = || {
        take_precedence();
        let (began, mut stopped) = (Instant::now(), Vec::new());
        let result = stop_all(pid, began + patience, &mut stopped).and_then(|()| work(&stopped));
        stopped.iter().for_each(|it| drop(ptrace::detach(it.task, it.signal)));
        (result, began.elapsed())
    };
    // A ptracer is a thread. Its end lets go of those that never stopped, or that have exited.
    let done = thread::scope(|scope| {
        thread::Builder::new().name("halt".into()).spawn_scoped(scope, halt).ok()?.join().ok()
    });
    done.unwrap_or((Err(anyhow!("no thread could be started to stop it")), Duration::ZERO))
}

fn stop_all(pid: u32, deadline: Instant, stopped: &mut Vec<Stopped>) -> Result<()> {
    // Whether each is still awaited.
    let mut seized = BTreeMap::new();
    let mut failure = None;
    loop {
        let known = seized.len();
        for task in procfs::threads(pid).collect::<Vec<_>>() {
            if failure.is_some() || seized.contains_key(&task) {
                continue;
            }
            match ptrace::interrupt(task) {
                Err(_) if procfs::usage(task).is_none() => seized.insert(task, false),
                Err(error) => {
                    failure = Some(error);
                    continue;
                }
                Ok(()) => seized.insert(task, !settle(task, stopped)),
            };
        }
        while seized.values().any(|&awaited| awaited) {
            if Instant::now() > deadline {
                bail!(Again("one of its threads does not stop"));
            }
            thread::sleep(POLL);
            for (&task, awaited) in seized.iter_mut().filter(|it| *it.1) {
                // A main thread that has exited is not reported before the others.
                *awaited = !settle(task, stopped) && (task != pid || procfs::usage(pid).is_some());
            }
        }
        if let Some(error) = failure {
            return Err(error).context("ptrace is not allowed on it; add CAP_SYS_PTRACE");
        }
        if seized.len() == known {
            return if stopped.is_empty() { Err(anyhow!("it has exited")) } else { Ok(()) };
        }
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
        buffer.resize(DEEPEST_HANDLER / 8, 0);
        let remote = RemoteIoVec { base: self.registers.sp() as usize & !7, len: DEEPEST_HANDLER };
        let local = IoSliceMut::new(bytemuck::cast_slice_mut(buffer));
        let len = process_vm_readv(Pid::from_raw(self.task as i32), &mut [local], &[remote]);
        let span = addresses.first().copied().unwrap_or(1)..=addresses.last().copied().unwrap_or(0);
        let words = &buffer[..len.unwrap_or(0) / 8];
        words.iter().any(|word| span.contains(word) && addresses.binary_search(word).is_ok())
    }
}
