//! Parks the other threads of a process that waits in `_exit`, in a signal handler of the gate's.
//!
//! Without us they would be dead by now. If they ran on, they could crash on what the exit handlers
//! have destroyed, and would move pointers while the heap is read. A ptrace stop would do too, but
//! then a tracer that is stopped would keep the parent from seeing the exit.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::shm::park::{FUTEX_VALUE, SIGNAL};
use tracer_heap::HeldThread;
use tracer_linux::{procfs, sys::signal::send_to_thread};

use super::ExitingThread;

/// A thread can be in an uninterruptible wait, or have the signal blocked by a raw system call.
const TIMEOUT: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

pub struct OtherThreads<'a> {
    /// The kernel has saved their registers on their stacks.
    pub parked: Vec<HeldThread<'a>>,
    pub are_all_parked: bool,
}

pub fn other_threads<'a>(pid: u32, exiting: &ExitingThread) -> OtherThreads<'a> {
    let (mut signalled, mut parked) = (FxHashSet::default(), FxHashMap::default());
    let deadline = Instant::now() + TIMEOUT;
    let are_all_parked = loop {
        // The workers of io_uring run no code of the program's, and take no signals.
        let is_running = |&tid: &u32| {
            tid != exiting.tid
                && !parked.contains_key(&tid)
                && procfs::usage(tid).is_some()
                && !procfs::raw_name(pid, tid).starts_with(b"iou-")
        };
        let running: Vec<_> = procfs::threads(pid).filter(is_running).collect();
        if running.is_empty() || !exiting.can_park_others || Instant::now() > deadline {
            break running.is_empty();
        }
        for &tid in running.iter().filter(|&&tid| signalled.insert(tid)) {
            let _ = send_to_thread(pid, tid, SIGNAL);
        }
        std::thread::sleep(POLL_INTERVAL);
        parked.extend(running.into_iter().filter_map(|tid| Some((tid, parked_at(tid)?))));
    };
    let held = |(tid, stack_pointer)| HeldThread { tid, stack_pointer, registers: &[] };
    OtherThreads { parked: parked.into_iter().map(held).collect(), are_all_parked }
}

/// The stack pointer of a thread, if it waits in the gate's handler.
fn parked_at(tid: u32) -> Option<u64> {
    let procfs::Wait { syscall, arguments: [_, _, value, ..], stack_pointer } =
        procfs::wait_of(tid)?;
    (syscall == libc::SYS_futex && value == u64::from(FUTEX_VALUE)).then_some(stack_pointer)
}
