//! What the scribe tells the main thread as the trace goes on.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracer_format::{model::Model, recording::Fate};

/// Past this many, those that nobody has taken yet are enough.
const MAX_ALERTS: usize = 64;

#[derive(Clone, Default)]
pub struct Status {
    pub live: u64,
    pub sampled: bool,
    pub allocations: u64,
    pub lost: u64,
    /// The largest share of a core that the probes have cost a running process.
    pub overhead: f64,
    /// About how many bytes of memory a roll would give back.
    pub surplus: usize,
    /// The recording could not be written.
    pub recording_stopped: bool,
    /// What the user should hear at once.
    pub alerts: Vec<String>,
    /// Only a rolling trace tells these.
    pub deaths: Vec<ProcessExit>,
}

/// The end of a traced process.
#[derive(Clone)]
pub struct ProcessExit {
    pub pid: u32,
    pub fate: Fate,
    pub out_of_memory: bool,
    /// One sentence.
    pub words: String,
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

    /// Each alert and death is given once.
    pub fn take(&self) -> Status {
        let status = &mut *self.lock();
        let (alerts, deaths) =
            (std::mem::take(&mut status.alerts), std::mem::take(&mut status.deaths));
        Status { alerts, deaths, ..status.clone() }
    }

    pub(super) fn update(&self, model: &Model, surplus: usize) {
        let running = || model.processes().filter(|process| process.ended.is_none());
        let mut status = self.lock();
        status.live = running().map(|process| process.heap.live_bytes).sum();
        status.sampled = running().any(|process| process.is_sampled());
        status.allocations = running().map(|it| model.counted(it).blocks).sum();
        status.lost = model.losses.events() + model.lost_samples;
        status.overhead = running()
            .filter(|it| it.heap_cut.is_none())
            .map(|it| model.overhead_share(it))
            .fold(0.0, f64::max);
        status.surplus = surplus;
    }
}
