//! Runs a test again on another engine.

use std::cell::Cell;

use super::Traced;

#[derive(Clone, Copy, PartialEq)]
pub enum On {
    Probes,
    Gate,
    /// With `--sample auto` in place of `--sample all`. That is exact for a modest program too, and
    /// goes through the gate's countdown and filter.
    SamplingGate,
}

thread_local! {
    static ENGINE: Cell<Option<On>> = const { Cell::new(None) };
}

impl On {
    pub fn run(self, test: impl FnOnce()) {
        ENGINE.set(Some(self));
        test();
        ENGINE.set(None);
    }

    pub fn is_set(self) -> bool {
        ENGINE.get() == Some(self)
    }

    fn name(self) -> &'static str {
        if self == Self::Probes { "probe" } else { "gate" }
    }
}

pub(super) fn adapt(line: &str) -> String {
    match (ENGINE.get(), line.split_once(' ')) {
        (Some(on), Some((verb @ ("run" | "attach"), rest))) => {
            let sample = if on == On::SamplingGate { "--sample auto" } else { "--sample all" };
            // The gate fills the ring faster than probes can.
            let room = if on == On::Gate && !rest.contains("--buffer-size") {
                "--buffer-size 128M"
            } else {
                ""
            };
            format!("{verb} --engine {} {room} {}", on.name(), rest.replace("--sample all", sample))
        }
        _ => line.into(),
    }
}

pub(super) fn confirm(traced: &Traced) {
    let Some(engine) = ENGINE.get() else { return };
    let processes = traced.processes().iter();
    let with_heap: Vec<_> = processes.filter(|process| process["engine_reason"].is_string()).collect();
    assert!(!with_heap.is_empty(), "no heap was traced: {:#}", traced.json);
    for process in with_heap {
        assert_eq!(process["engine"], engine.name(), "{process:#}");
    }
}
