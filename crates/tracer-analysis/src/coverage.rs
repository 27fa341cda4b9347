//! How much of a process's heap the trace has seen.

use tracer_format::{
    model::{Model, Process},
    recording::{Caveat, Layer, Limit, Sampling},
};

/// Whether every block of the process in the window was seen and counted.
pub fn is_exact(model: &Model, process: &Process) -> bool {
    if model.snapshot.is_some() {
        return process.inspection.as_ref().is_some_and(|it| it.summary.doubts.is_empty());
    }
    !model.is_truncated()
        && model.since == 0
        && model.start.sampling != Sampling::Off
        && model.losses.events() == 0
        && !process.is_sampled()
        && !process.probed.is_empty()
        && process.caveats.iter().all(|it| it.limit == Limit::EventsPartial)
}

/// Why a process's heap was not seen at all.
#[derive(Clone, Debug, PartialEq)]
pub enum BlindSpot {
    SamplingOff,
    /// The allocator could not be probed, for the reason in the caveat.
    Hidden(Caveat),
    NoAllocator,
    NoAllocations,
}

impl BlindSpot {
    pub fn of(model: &Model, process: &Process) -> Option<Self> {
        let process = process.unfiltered();
        let hidden = process
            .caveats
            .iter()
            .find(|it| matches!(it.limit, Limit::GoHeap | Limit::NoSymbols | Limit::NotProbed(_)));
        let used_pool = process
            .pools
            .iter()
            .any(|&pool| !process.layer_totals(Layer::Taken(pool)).sites.is_empty());
        let saw_nothing = !used_pool && !model.has_allocated(process);
        if model.start.sampling == Sampling::Off {
            Some(Self::SamplingOff)
        } else if let Some(caveat) = hidden.filter(|it| saw_nothing || it.limit == Limit::GoHeap) {
            Some(Self::Hidden(caveat.clone()))
        } else if process.probed.is_empty() {
            Some(Self::NoAllocator)
        } else {
            saw_nothing.then_some(Self::NoAllocations)
        }
    }
}

/// Why a process's heap may hold more than was seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DataGap {
    EventsLost,
    ProbesRemoved,
    PartlyProbed,
    GateLostEvents,
    /// The gate has stopped, or has missed a part of the process. A caveat has the reason.
    GateLeftOut,
}

impl DataGap {
    pub fn of(model: &Model, process: &Process) -> Option<Self> {
        let has_lost = model.last_loss.is_some_and(|loss| loss >= process.started);
        let partly = process.caveats.iter().any(|it| matches!(it.limit, Limit::NotProbed(_)));
        if process.is_gated() && partly {
            Some(Self::GateLeftOut)
        } else if has_lost {
            Some(if process.is_gated() { Self::GateLostEvents } else { Self::EventsLost })
        } else if process.has_heap_gap() {
            Some(Self::ProbesRemoved)
        } else {
            partly.then_some(Self::PartlyProbed)
        }
    }
}
