//! How far the figures can be trusted.

use tracer_format::{
    ids::Nanos,
    model::{Model, Process},
    recording::{Caveat, Layer, Limit, Sampling},
    units,
};

/// Whether every block of the process in the window was seen and counted.
pub fn is_exact(model: &Model, process: &Process) -> bool {
    !model.is_cut()
        && model.since == 0
        && model.start.sampling != Sampling::Off
        && model.losses.events() == 0
        && !process.is_sampled()
        && !process.probed.is_empty()
        && process.caveats.iter().all(|it| it.limit == Limit::EventsPartial)
}

/// Why its heap was not seen, as a sentence.
pub fn blindness(model: &Model, process: &Process) -> Option<String> {
    let process = process.whole();
    let hidden = process
        .caveats
        .iter()
        .find(|it| matches!(it.limit, Limit::GoHeap | Limit::NoSymbols | Limit::NotProbed(_)));
    let pooled = process
        .pools
        .iter()
        .any(|&pool| !process.layer_totals(Layer::Taken(pool)).cells.is_empty());
    let silent = !pooled && !model.has_allocated(process);
    Some(if model.start.sampling == Sampling::Off {
        "The heap was not traced, because of --sample off.".into()
    } else if let Some(hidden) = hidden.filter(|it| silent || it.limit == Limit::GoHeap) {
        format!("Its heap cannot be seen: {}.", caveat(hidden))
    } else if process.probed.is_empty() {
        "No allocator was found in it, so its heap was not seen; docs/allocators.md lists those that can be.".into()
    } else if silent {
        "No allocation was seen: it was idle, or it takes its memory from somewhere other than malloc.".into()
    } else {
        return None;
    })
}

/// Why its heap may hold more than was seen, as a clause, and what to do about it.
pub fn doubt(model: &Model, process: &Process) -> Option<(&'static str, &'static str)> {
    if model.last_loss.is_some_and(|loss| loss >= process.started) {
        Some(("events were lost", "Raise --buffer-size."))
    } else if process.heap_cut.is_some() {
        Some(("the probes were taken off early", "Pass --engine gate, or --max-overhead off."))
    } else {
        let partly = process.caveats.iter().any(|it| matches!(it.limit, Limit::NotProbed(_)));
        partly.then_some(("not all of its allocator was probed", "`tracer doctor --pid` says why."))
    }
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
             core (--engine gate costs far less, but changes its code while it is traced; \
             --max-overhead off accepts the cost)",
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
