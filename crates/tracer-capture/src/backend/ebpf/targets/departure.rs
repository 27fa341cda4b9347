//! Letting go of processes, and of all at the end of the window.

use rustc_hash::FxHashSet;
use tracer_common::{event::kind, state::command};
use tracer_format::ids::ProcessId;
use tracer_linux::procfs;

use super::{Target, Targets};
use crate::capture::{prober::Subject, programs::Link};

impl Targets {
    pub fn ended(&mut self, process: ProcessId) {
        self.drop_if(|target| target.subject.id == process);
    }

    /// Marks in the ring that all is told of a process whose heap figures have ended.
    pub fn settle(&mut self, process: ProcessId) {
        let runs = |subject: &Subject| self.kernel.process(subject.pid) == Some(process);
        self.anchors.retain(|_, subject| subject.id != process || runs(subject));
        self.mailbox.post(kind::SETTLED, process, 0, self.clock.monotonic());
    }

    /// Reads the memory of those that run, and lets go of those whose end went unheard.
    pub fn review(&mut self) {
        // A round later, so that the kernel's own word comes first if there is one.
        for process in std::mem::take(&mut self.departed) {
            self.mailbox.post(kind::GONE, process, 0, self.clock.monotonic());
        }
        let mut gone = FxHashSet::default();
        for &Subject { id, pid, anchor } in self.by_pid.values().map(|target| &target.subject) {
            // One that was enrolled in its last moment has nobody to take its entry out.
            if procfs::usage(anchor).is_none()
                && procfs::has_ended(pid)
                && self.kernel.process(pid) == Some(id)
            {
                self.kernel.withdraw(pid);
            }
            gone.extend((self.kernel.process(pid) != Some(id)).then_some(id));
        }
        self.drop_if(|target| gone.contains(&target.subject.id));
        self.departed.extend(gone);
        let released = self.events.release(|pid| !self.kernel.is_enrolled(pid));
        self.closer.close(released);
        self.sample_all_memory();
    }

    pub fn is_idle(&self) -> bool {
        self.by_pid.is_empty() && self.kernel.pids().is_empty()
    }

    /// Silences every program at once.
    pub fn stop(&mut self) {
        self.sample_all_memory();
        self.kernel.command([command::STOP]);
        self.stopped = true;
    }

    /// All probes and events, for the caller to close.
    pub fn take_links(&mut self) -> Vec<Link> {
        let targets = std::mem::take(&mut self.by_pid).into_values();
        let links = targets.flat_map(|target| target.links.into_iter().chain(target.anchored));
        links.chain([self.events.close()]).collect()
    }

    pub(super) fn drop_if(&mut self, gone: impl Fn(&Target) -> bool) {
        for (_, target) in self.by_pid.extract_if(.., |_, target| gone(target)) {
            self.closer.close(target.links.into_iter().chain(target.anchored));
        }
    }
}
