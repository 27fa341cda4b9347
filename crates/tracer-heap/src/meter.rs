//! Reports the progress of one step, and notices when the inspection is cancelled.

use crate::{Cancelled, Control};

const BYTES_PER_REPORT: u64 = 4 << 20;

pub struct Meter<'a> {
    control: &'a Control<'a>,
    step: &'static str,
    done: u64,
    total: u64,
    next_report: u64,
}

impl<'a> Meter<'a> {
    pub fn new(control: &'a Control<'a>, step: &'static str, total: u64) -> Self {
        Self { control, step, done: 0, total, next_report: 0 }
    }

    #[inline]
    pub fn advance(&mut self, bytes: u64) -> Result<(), Cancelled> {
        self.done = self.done.saturating_add(bytes);
        if self.done < self.next_report {
            return Ok(());
        }
        self.next_report = self.done.saturating_add(BYTES_PER_REPORT);
        self.control.report(self.step, self.done.min(self.total), self.total)
    }
}
