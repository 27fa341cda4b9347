//! Reports what the eBPF programs could not send, so that a lost free never shows as a leak.

use std::mem::replace;

use tracer_common::state::Counter;
use tracer_format::{
    ids::ProcessId,
    recording::{Losses, SampleLosses},
};

use super::{kernel::Kernel, serials::SharedSerials};
use crate::{
    backend::{Lifecycle, Outbox},
    event::{Event, Fact, HeapEvent, Kind},
};

/// The kernel's counters as they were last reported.
#[derive(Default)]
pub struct LossCounters {
    events: Losses,
    perf_samples: u64,
}

impl LossCounters {
    pub fn report(
        &mut self,
        kernel: &mut Kernel,
        serials: &SharedSerials,
        outbox: &Outbox,
    ) -> Lifecycle {
        let total = Losses {
            allocations: kernel.counter(Counter::LostAllocations),
            late_frees: kernel.counter(Counter::LateFrees),
            frees: kernel.counter(Counter::LostFrees),
            lifecycle: kernel.counter(Counter::LostLifecycle),
            untracked_blocks: kernel.counter(Counter::UntrackedBlocks),
            untracked_tasks: kernel.counter(Counter::UntrackedTasks),
            ..Losses::default()
        };
        let total_samples = kernel.counter(Counter::LostSamples);
        let samples = total_samples.saturating_sub(replace(&mut self.perf_samples, total_samples));
        if samples > 0 {
            outbox.send(Fact::Record(SampleLosses { samples }.into()));
        }
        let new = total.combine(replace(&mut self.events, total), u64::saturating_sub);
        if new.late_frees > 0 {
            for (block, time) in kernel.take_late_frees() {
                outbox.late_event(Event {
                    time: time.saturating_sub(outbox.clock.epoch()),
                    process: serials.lock().process(block.process as u32),
                    kind: Kind::Heap(HeapEvent::LateFree(block.address)),
                });
            }
        }
        if new.frees + new.untracked_tasks > 0 {
            outbox.event(ProcessId(0), Kind::WriteOff { all: true });
        }
        if new != Losses::default() {
            outbox.send(Fact::Record(new.into()));
        }
        if new.lifecycle > 0 { Lifecycle::Lost } else { Lifecycle::Complete }
    }
}
