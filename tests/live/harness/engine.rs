//! Runs a test again on another engine.

use std::cell::Cell;

use super::Traced;

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Probes,
    Gate,
    /// The gate with `--sample auto` in place of `--sample all`. A small program is still traced
    /// exactly, but its calls go through the gate's sampling countdown and filter.
    SamplingGate,
}

thread_local! {
    static ENGINE: Cell<Option<Engine>> = const { Cell::new(None) };
}

impl Engine {
    pub fn run(self, test: impl FnOnce()) {
        ENGINE.set(Some(self));
        test();
        ENGINE.set(None);
    }

    fn name(self) -> &'static str {
        if self == Self::Probes { "probe" } else { "gate" }
    }
}

pub(super) fn add_options(line: &str) -> String {
    match (ENGINE.get(), line.split_once(' ')) {
        (Some(engine), Some((verb @ ("run" | "attach"), rest))) => {
            let sample =
                if engine == Engine::SamplingGate { "--sample auto" } else { "--sample all" };
            // The gate fills the ring faster than probes can.
            let buffer = if engine == Engine::Gate && !rest.contains("--buffer-size") {
                "--buffer-size 128M"
            } else {
                ""
            };
            format!(
                "{verb} --engine {} {buffer} {}",
                engine.name(),
                rest.replace("--sample all", sample)
            )
        }
        _ => line.into(),
    }
}

pub(super) fn assert_used(traced: &Traced) {
    let Some(engine) = ENGINE.get() else { return };
    let processes = traced.processes().iter();
    let with_heap: Vec<_> =
        processes.filter(|process| process["engine_reason"].is_string()).collect();
    assert!(!with_heap.is_empty(), "no heap was traced: {:#}", traced.json);
    for process in with_heap {
        assert_eq!(process["engine"], engine.name(), "{process:#}");
    }
}
