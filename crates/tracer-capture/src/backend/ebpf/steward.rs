//! The thread that does the capture's chores: orders from the other stages, losses, and counters.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use tracer_common::{event::kind, state::Counter};
use tracer_format::{
    ids::{Nanos, ProcessId, SECOND, ThreadId},
    recording::{Losses, SampleLosses},
};
use tracer_linux::sys::process::raise_priority;

use super::{
    Clock, Order, Shared, decode,
    targets::{Targets, Timing},
};
use crate::{event::Fact, ledger::Request};

const ROUND: Nanos = SECOND / 20;
const COUNT_EVERY: Nanos = SECOND / 2;

pub struct Steward {
    targets: Shared,
    clock: Clock,
    lost: Losses,
    lost_samples: u64,
    next_round: Nanos,
    next_memory: Nanos,
    next_count: Nanos,
}

impl Steward {
    pub fn new(targets: Shared, clock: Clock) -> Self {
        Self {
            targets,
            clock,
            lost: Losses::default(),
            lost_samples: 0,
            next_round: 0,
            next_memory: 0,
            next_count: COUNT_EVERY,
        }
    }

    /// Runs until it is ordered to stop, and returns the time at which the window ended.
    pub fn run(mut self, orders: Receiver<Order>) -> Nanos {
        raise_priority();
        let shared = self.targets.clone();
        let (mut idle, mut wake) = (true, self.next_round);
        loop {
            let wait = if idle { wake.saturating_sub(self.clock.now()) } else { 100_000 };
            let order = orders.recv_timeout(Duration::from_nanos(wait));
            let targets = &mut *shared.lock();
            match order {
                Ok(Order::Refresh(pid, time)) => targets.refresh_since(pid, time),
                Ok(Order::MoveFrom(task)) => targets.move_from(task, &|_| false, Timing::Late),
                Ok(Order::AddGroup(task)) => targets.add_group(task),
                Ok(Order::Executed(pid)) => targets.executed(pid, Timing::Late),
                Ok(Order::Ended(process)) => targets.ended(process),
                Ok(Order::Ledger(Request::SetMean(process, mean))) => {
                    targets.set_mean(process, mean)
                }
                Ok(Order::Ledger(Request::Credit(process, renewal))) => {
                    targets.control(process, |gate| gate.change_credit(|it| renewal.applied_to(it)))
                }
                Ok(Order::Ledger(Request::Forget(process, blocks))) => {
                    targets.mailbox.forget(process, &blocks)
                }
                Ok(Order::Ledger(Request::Settle(process))) => {
                    self.account_losses(targets);
                    targets.settle(process);
                }
                Ok(Order::Relieve(process, share)) => targets.relieve(process, share),
                Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    return self.finish(targets);
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if self.clock.now() >= self.next_round {
                self.round(targets);
            }
            wake = targets.refresh_due().map_or(self.next_round, |due| due.min(self.next_round));
            idle = targets.mailbox.deliver(&mut targets.kernel);
        }
    }

    fn round(&mut self, targets: &mut Targets) {
        let now = self.clock.now();
        self.next_round = now + ROUND;
        targets.events.review(&mut targets.kernel);
        self.account_losses(targets);
        if now >= self.next_memory {
            self.next_memory = now + (now / 20).min(SECOND);
            targets.review();
        }
        if now >= self.next_count {
            self.next_count = now + COUNT_EVERY;
            self.count(targets);
        }
    }

    fn finish(&mut self, targets: &mut Targets) -> Nanos {
        targets.stop();
        let end = self.clock.now();
        targets.close_gates();
        self.account_losses(targets);
        self.count(targets);
        targets.mailbox.drop_forgets();
        targets.mailbox.deliver_all(&mut targets.kernel);
        end
    }

    fn count(&self, targets: &Targets) {
        let threads = targets.kernel.threads().filter(|thread| thread.announced != 0);
        let counts = threads
            .map(|it| (ProcessId(it.process), ThreadId(it.serial), decode::counts(&it.tally)));
        targets.send(Fact::Counts(self.clock.now(), counts.collect()));
    }

    /// Reports what the kernel side has lost, and sees to it that no lost free shows as a leak.
    fn account_losses(&mut self, targets: &mut Targets) {
        let counter = |counter| targets.kernel.counter(counter);
        let total = Losses {
            allocations: counter(Counter::LostAllocations),
            late_frees: counter(Counter::LateFrees),
            frees: counter(Counter::LostFrees),
            lifecycle: counter(Counter::LostLifecycle),
            untracked_blocks: counter(Counter::UntrackedBlocks),
            untracked_tasks: counter(Counter::UntrackedTasks),
            ..Losses::default()
        };
        let samples = counter(Counter::LostSamples);
        if let new @ 1.. =
            samples.saturating_sub(std::mem::replace(&mut self.lost_samples, samples))
        {
            targets.send(Fact::Record(SampleLosses { samples: new }.into()));
        }
        let new = total.combine(std::mem::replace(&mut self.lost, total), u64::saturating_sub);
        if new.late_frees > 0 {
            for (key, time) in targets.kernel.take_late_frees() {
                targets.mailbox.post(
                    kind::LATE_FREE,
                    ProcessId(key.process as u32),
                    key.address,
                    time,
                );
            }
        }
        if new.frees + new.untracked_tasks > 0 {
            targets.mailbox.post(kind::WRITE_OFF, ProcessId(0), 0, self.clock.monotonic());
        }
        if new.lifecycle > 0 {
            targets.kernel.pids().into_iter().for_each(|pid| targets.refresh(pid, Timing::Late));
        }
        if new != Losses::default() {
            targets.send(Fact::Record(new.into()));
        }
    }
}
