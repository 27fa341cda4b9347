//! The processes that have ended lately. A word of one can still be on its way.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use tracer_format::ids::ProcessId;

/// By the time that this many more have ended, every queue has been emptied of a process.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Departed {
    order: VecDeque<ProcessId>,
    all: FxHashSet<ProcessId>,
}

impl Departed {
    pub fn contains(&self, process: ProcessId) -> bool {
        self.all.contains(&process)
    }

    /// Returns the process that is forgotten to make room.
    pub fn insert(&mut self, process: ProcessId) -> Option<ProcessId> {
        self.order.extend(self.all.insert(process).then_some(process));
        let oldest = self.order.pop_front_if(|_| self.all.len() > REMEMBERED)?;
        self.all.take(&oldest)
    }
}
