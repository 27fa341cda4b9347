//! Takes the probes off a process that they slow too much, and tries them again later.

use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::Limit,
};

use super::Controller;
use crate::{
    backend::{Pause, Timing},
    event::Kind,
};

impl Controller {
    /// `share` is the share of a core that the probes cost the process.
    pub(super) fn pause_heap(&mut self, process: ProcessId, share: f64) {
        let entry = self.table.find_mut(process).filter(|entry| !entry.turns.have_ended());
        let Some(entry) = entry.filter(|_| !self.backend.has_gate(process)) else { return };
        // The event is sent first. While probes come off, frees can be missed before allocations are.
        self.outbox.event(process, Kind::HeapEnd);
        let pause = self.backend.pause_heap(process);
        if entry.turns.is_first() {
            self.outbox.caveat(process, Limit::TooCostly(share));
        }
        match pause {
            Pause::Resumable => entry.turns.pause(self.outbox.clock.now()),
            Pause::Final => {
                entry.turns.end();
                self.settle(process);
            }
        }
    }

    pub(super) fn resume_due_heaps(&mut self, now: Nanos) {
        for process in self.table.take_due_turns(now) {
            if self.is_current(process) && !self.is_stopped {
                self.backend.resume_heap(process.id);
                self.examine(process.pid, Timing::AtAttach);
                // The event is sent last, when every free is seen again.
                if self.table.find_mut(process.id).is_some_and(|it| !it.turns.have_ended()) {
                    self.outbox.event(process.id, Kind::HeapResume);
                }
            }
        }
    }
}
