//! The processes and threads that the events have announced so far.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    ids::{ProcessId, ThreadId},
    recording::ProcessEnd,
};

use crate::{event::Counts, recently_ended::RecentlyEnded};

#[derive(Default)]
pub struct Tasks {
    /// The processes that are running, and those in `ended`.
    pub processes: FxHashSet<ProcessId>,
    pub ended: RecentlyEnded<ProcessId>,
    /// An end is recorded after the process's last tick, so that a recording which is cut short
    /// never has the end without the final figures.
    pub unrecorded_ends: BTreeMap<ProcessId, ProcessEnd>,
    /// The threads that are running.
    pub threads: FxHashMap<ThreadId, ProcessId>,
    /// Counters that have overtaken the event that announces their thread.
    pub early_counts: FxHashMap<ThreadId, Counts>,
}

impl Tasks {
    /// Drops a process, and returns those of its threads whose exit events were lost.
    pub fn forget(&mut self, id: ProcessId) -> Vec<ThreadId> {
        self.processes.remove(&id);
        self.threads.extract_if(|_, process| *process == id).map(|(thread, _)| thread).collect()
    }
}
