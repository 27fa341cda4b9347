//! How far the figures can be trusted.

use crate::{
    ids::Nanos,
    model::{Model, Process},
    recording::{Caveat, Limit, Sampling},
    units,
};

/// Whether every block of the process in the window was seen and counted.
pub fn is_exact(model: &Model, process: &Process) -> bool {
    !model.is_cut()
        && model.start.sampling != Sampling::Off
        && model.losses.events() == 0
        && !process.is_sampled()
        && !process.probed.is_empty()
        && process.caveats.iter().all(|it| it.limit == Limit::EventsPartial)
}

/// What the figures do not cover and what to do about it, as a clause.
pub fn caveat(caveat: &Caveat) -> String {
    limit(&caveat.limit, caveat.time)
}

pub fn limit(limit: &Limit, since: Nanos) -> String {
    match limit {
        Limit::ProbedLate => "it ran for a moment before its allocator was probed, so its first \
                              blocks may be missing (`tracer run` misses none)"
            .into(),
        Limit::ProbesMoved => format!(
            "the thread that its probes hung on exited at {}, so it ran unseen for a moment and the \
             blocks from before count as freed",
            units::duration(since)
        ),
        Limit::TooCostly(share) => format!(
            "the heap figures end at {}, when the probes were taken off for costing it {:.0}% of a \
             core (to accept that, pass --max-overhead off, or trace it under a lighter load)",
            units::duration(since),
            share * 100.0
        ),
        Limit::GoHeap => "it is a Go program, whose heap never passes through malloc (use its \
                          pprof heap profile for that)"
            .into(),
        Limit::NoSymbols => {
            "it is static and stripped, so its allocator cannot be found (trace an \
                             unstripped build, or install its debug file)"
                .into()
        }
        Limit::EventsPartial => "its threads came and went too fast to be sure that all have the perf events (`tracer run` misses none)".into(),
Limit::NotProbed(reason) => reason.clone(),
    }
}
