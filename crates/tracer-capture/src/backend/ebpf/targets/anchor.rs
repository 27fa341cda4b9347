//! Probes hang on one thread of their process, and have to move when it exits.

use anyhow::Result;
use tracer_common::event::kind;
use tracer_format::recording::Limit;
use tracer_linux::procfs;

use super::{Target, Targets, Timing};
use crate::capture::{
    kernel::refusal,
    prober::{Hook, Subject},
    programs::Mechanism,
};

impl Targets {
    pub(super) fn add_hook(&mut self, target: &mut Target, hook: Hook) -> Result<()> {
        let what = match &hook {
            Hook::Allocators(it) | Hook::Pools(it) => {
                format!("the probes on {}", it.path.display())
            }
            Hook::Gate(..) => "the probe on the gate".into(),
        };
        self.probe(target, &hook, true).map_err(|error| refusal(&what, error))?;
        target.hooks.push(hook);
        Ok(())
    }

    /// Unless the hook is `new` to the target, only what hangs on the anchor is attached.
    fn probe(&mut self, target: &mut Target, hook: &Hook, new: bool) -> Result<()> {
        let programs = &mut self.kernel.programs;
        if self.prober.features.mechanism == Mechanism::Perf {
            return self.prober.attach(programs, hook, target.subject, &mut target.anchored);
        }
        self.prober.pin(programs, hook, target.subject, &mut target.anchored)?;
        if new {
            self.prober.attach(programs, hook, target.subject, &mut target.links)
        } else {
            Ok(())
        }
    }

    /// Whether probes have gone with a thread, and word of why has yet to come.
    pub fn awaits_anchor(&self) -> bool {
        self.probes_die_with_anchor() && self.anchors.keys().any(|&it| procfs::usage(it).is_none())
    }

    fn probes_die_with_anchor(&self) -> bool {
        self.scope.heap && self.prober.features.mechanism == Mechanism::Perf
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
                let hooks = target.hooks.clone();
                moved = hooks.iter().all(|hook| self.probe(&mut target, hook, false).is_ok());
                self.closer.close(old);
            }
            self.by_pid.insert(pid, target);
        }
        self.anchors.remove(&task);
        if self.probes_die_with_anchor() && (timing == Timing::Late || !moved) {
            self.mailbox.post(kind::WRITE_OFF, id, 0, self.clock.monotonic());
            self.caveat(id, Limit::ProbesMoved);
        }
    }
}
