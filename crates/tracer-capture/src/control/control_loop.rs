//! The thread that carries out orders, and that periodically reads losses, counters and memory.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use tracer_format::ids::{Nanos, SECOND};
use tracer_linux::sys::process::raise_priority;

use super::{Controller, Order, SharedController};
use crate::{
    backend::{Change, Timing},
    clock::Clock,
    event::Fact,
};

const ROUND_INTERVAL: Nanos = SECOND / 20;
const COUNT_INTERVAL: Nanos = SECOND / 2;
/// The pause between portions of a backend's queued work, in which others can take the lock.
const WORK_PAUSE: Nanos = 100_000;

/// When each periodic task is next due.
struct Timers {
    round: Nanos,
    memory: Nanos,
    counts: Nanos,
}

/// Runs until it is ordered to stop, and returns the time at which the trace ended.
pub fn run_control_loop(shared: SharedController, clock: Clock, orders: Receiver<Order>) -> Nanos {
    raise_priority();
    let mut timers = Timers { round: 0, memory: 0, counts: COUNT_INTERVAL };
    let mut wake: Nanos = 0;
    loop {
        let order = orders.recv_timeout(Duration::from_nanos(wake.saturating_sub(clock.now())));
        let controller = &mut *shared.lock();
        match order {
            Ok(Order::CodeChanged { pid, time }) => controller.code_changed(pid, time),
            Ok(Order::Reexamine { process, time }) => controller.reexamine(process, time),
            Ok(Order::Executed(pid)) => controller.executed(pid, Timing::Late),
            Ok(Order::ThreadStarted(tid)) => {
                controller.backend.notify(Change::ThreadStarted { tid, timing: Timing::Late })
            }
            Ok(Order::ThreadExiting(tid)) => {
                controller.thread_exiting(tid, &|_| false, Timing::Late)
            }
            Ok(Order::Ended(process)) => controller.ended(process),
            Ok(Order::Steer(request)) => controller.backend.steer(request),
            Ok(Order::PauseHeap { process, share }) => controller.pause_heap(process, share),
            Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => {
                let end = controller.stop();
                controller.flush_backend();
                send_counts(controller);
                return end;
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        timers.run_due(controller, clock.now());
        wake = controller.examine_due().map_or(timers.round, |due| due.min(timers.round));
        if controller.backend.work() {
            wake = clock.now() + WORK_PAUSE;
        }
    }
}

impl Timers {
    fn run_due(&mut self, controller: &mut Controller, now: Nanos) {
        if now < self.round {
            return;
        }
        self.round = now + ROUND_INTERVAL;
        controller.backend.tidy();
        controller.resume_due_heaps(now);
        controller.flush_backend();
        if now >= self.memory {
            self.memory = now + (now / 20).min(SECOND);
            controller.find_vanished();
            controller.record_all_memory();
        }
        if now >= self.counts {
            self.counts = now + COUNT_INTERVAL;
            send_counts(controller);
        }
    }
}

fn send_counts(controller: &Controller) {
    let threads = controller.backend.thread_counts();
    controller.outbox.send(Fact::Counts(threads));
}
