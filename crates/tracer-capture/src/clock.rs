//! The one clock of a trace.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use tracer_format::ids::Nanos;

/// Counts from the start of the trace, on the kernel's monotonic clock.
#[derive(Clone, Copy)]
pub struct Clock {
    epoch: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { epoch: monotonic() }
    }

    pub fn now(self) -> Nanos {
        monotonic().saturating_sub(self.epoch)
    }

    /// The reading of `CLOCK_MONOTONIC` at which the trace started.
    pub fn epoch(self) -> u64 {
        self.epoch
    }
}

fn monotonic() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |now| Duration::from(now).as_nanos() as u64)
}
