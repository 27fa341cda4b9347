//! Probes hang on one thread of their process, and have to move when it exits.

use std::sync::Arc;

use anyhow::Result;
use tracer_common::event::kind;

use super::{Target, Targets, Timing};
use crate::{
    binary::Binary,
    capture::{prober::Subject, programs::Mechanism},
    procfs,
    recording::Limit,
};

impl Targets {
    /// Unless the binary is `new` to the target, only what hangs on the anchor is attached.
    pub(super) fn probe(
        &mut self,
        target: &mut Target,
        binary: &Arc<Binary>,
        new: bool,
    ) -> Result<()> {
        let programs = &mut self.kernel.programs;
        if self.prober.features.mechanism == Mechanism::Perf {
            return self.prober.attach(programs, binary, target.subject, &mut target.anchored);
        }
        self.prober.pin(programs, binary, target.subject, &mut target.anchored)?;
        if new {
            self.prober.attach(programs, binary, target.subject, &mut target.links)
        } else {
            Ok(())
        }
    }

    /// Moves the probes that hang on `task` to another thread, which is not one that is `leaving`.
    pub fn move_from(&mut self, task: u32, leaving: &dyn Fn(u32) -> bool, timing: Timing) {
        let Some(Subject { id, pid, .. }) = self.anchors.get(&task).copied() else { return };
        let next = procfs::live_thread(pid, |other| other == task || leaving(other));
        let mut moved = next.is_none();
        let target = self.by_pid.extract_if(pid..=pid, |_, it| it.subject.id == id).next();
        if let Some((_, mut target)) = target {
            if let Some(next) = next {
                let old = std::mem::take(&mut target.anchored);
                target.subject.anchor = next;
                self.anchors.insert(next, target.subject);
                let probed = target.probed.clone();
                moved = probed.iter().all(|binary| self.probe(&mut target, binary, false).is_ok());
                self.closer.close(old);
            }
            self.by_pid.insert(pid, target);
        }
        self.anchors.remove(&task);
        let by_perf = self.scope.heap && self.prober.features.mechanism == Mechanism::Perf;
        if by_perf && (timing == Timing::Late || !moved) {
            self.mailbox.post(kind::WRITE_OFF, id, 0, self.clock.monotonic());
            self.caveat(id, Limit::ProbesMoved);
        }
    }
}
