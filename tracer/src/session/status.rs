//! The status of a live trace, which the recorder publishes and the main thread reads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracer_format::{model::Model, recording::Fate};

/// New alerts are dropped while this many are waiting to be read.
const MAX_ALERTS: usize = 64;

#[derive(Clone, Default)]
pub struct Status {
    pub live: u64,
    pub sampled: bool,
    pub allocations: u64,
    pub lost: u64,
    /// The largest share of a core that the probes have cost a running process.
    pub overhead: f64,
    /// The approximate number of bytes of memory that a roll would free.
    pub reclaimable: usize,
    /// The recording could not be written.
    pub recording_stopped: bool,
    /// Warnings to show to the user immediately.
    pub alerts: Vec<String>,
    /// Filled only in a rolling trace.
    pub exits: Vec<ProcessExit>,
}

/// The end of a traced process.
#[derive(Clone)]
pub struct ProcessExit {
    pub pid: u32,
    pub fate: Fate,
    pub out_of_memory: bool,
    /// One sentence about the exit, for the log.
    pub summary: String,
}

#[derive(Clone, Default)]
pub struct StatusBoard(Arc<Mutex<Status>>);

impl StatusBoard {
    pub(super) fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn alert(&self, alert: String) {
        let alerts = &mut self.lock().alerts;
        alerts.extend((alerts.len() < MAX_ALERTS).then_some(alert));
    }

    /// Returns the current status. Each alert and exit is returned only once.
    pub fn take(&self) -> Status {
        let status = &mut *self.lock();
        let (alerts, exits) =
            (std::mem::take(&mut status.alerts), std::mem::take(&mut status.exits));
        Status { alerts, exits, ..status.clone() }
    }

    pub(super) fn update(&self, model: &Model, reclaimable: usize) {
        let running = || model.processes().filter(|process| process.ended.is_none());
        let mut status = self.lock();
        status.live = running().map(|process| process.heap.live_bytes).sum();
        status.sampled = running().any(|process| process.is_sampled());
        status.allocations = running().map(|process| model.counted(process).blocks).sum();
        status.lost = model.losses.events() + model.lost_samples;
        status.overhead = running()
            .filter(|process| process.heap_ended.is_none() && !process.is_gated())
            .map(|process| model.overhead_share(process))
            .fold(0.0, f64::max);
        status.reclaimable = reclaimable;
    }
}
