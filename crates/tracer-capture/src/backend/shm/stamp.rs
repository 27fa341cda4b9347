//! The time stamps of records, and their conversion to the trace's clock.

use tracer_format::ids::Nanos;
use tracer_linux::arch;

use crate::clock::Clock;

/// Reads the same clock as the gate does.
#[derive(Clone, Copy)]
pub struct Stamper {
    pub uses_cpu_counter: bool,
    clock: Clock,
}

/// Both clocks at one moment.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub stamp: u64,
    pub time: Nanos,
}

impl Stamper {
    /// The CPU's counter is used if the kernel has found it to be steady and in step on all CPUs.
    pub fn new(clock: Clock) -> Self {
        let path = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
        let sources = std::fs::read_to_string(path).unwrap_or_default();
        Self {
            uses_cpu_counter: sources.split_whitespace().any(|it| it == arch::CPU_COUNTER_NAME),
            clock,
        }
    }

    pub fn now(self) -> Moment {
        let time = self.clock.now();
        let stamp = if self.uses_cpu_counter {
            arch::cpu_counter()
        } else {
            self.clock.epoch() + self.clock.now()
        };
        Moment { stamp, time }
    }
}

const FRACTION_BITS: u32 = 32;

/// Converts the stamps that lie between two polls.
#[derive(Clone, Copy)]
pub struct Interval {
    start: Moment,
    pub end: Moment,
    /// With [`FRACTION_BITS`].
    nanos_per_stamp: u64,
}

impl Interval {
    pub fn new(start: Moment, end: Moment) -> Self {
        let nanos = u128::from(end.time.saturating_sub(start.time)) << FRACTION_BITS;
        let rate = nanos / u128::from(end.stamp.saturating_sub(start.stamp).max(1));
        Self { start, end, nanos_per_stamp: u64::try_from(rate).unwrap_or(u64::MAX) }
    }

    /// The last stamp that counts as being from `time` or before, or about that.
    pub fn stamp_of(&self, time: Nanos) -> u64 {
        if time >= self.end.time {
            return self.end.stamp;
        }
        let nanos = u128::from(time.saturating_sub(self.start.time)) << FRACTION_BITS;
        self.start.stamp + (nanos / u128::from(self.nanos_per_stamp.max(1))) as u64
    }

    /// A record from before the interval is one that was published late, or that shares the stamp of
    /// an earlier record. It counts as being from the interval's start.
    #[inline]
    pub fn time_of(&self, stamp: u64) -> Nanos {
        let elapsed = stamp.min(self.end.stamp).saturating_sub(self.start.stamp);
        self.start.time
            + ((u128::from(elapsed) * u128::from(self.nanos_per_stamp)) >> FRACTION_BITS) as u64
    }
}
