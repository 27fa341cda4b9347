//! One pass over the rings of all processes.

use tracer_common::shm::rule;

use crate::{
    Sink,
    backend::shm::{shared::Wait, stamp::Interval},
    event::{BlockEvents, Event},
    process_table::IdAllocator,
};

/// What decoding needs of the trace and of the current poll.
pub struct Pass<'a> {
    pub sink: &'a mut dyn Sink,
    /// The table of the processes that have none of their own.
    pub rules: rule::Table<'a>,
    pub ids: &'a IdAllocator,
    pub interval: Interval,
    pub is_sampled: bool,
    pub depth: usize,
    pub pool_count: usize,
    /// Collects the requests of threads that wait, and the events that the control loop must see.
    pub waits: &'a mut Vec<Wait>,
    pub notices: &'a mut Vec<Event>,
    /// Of the process that is being read, and not passed on yet.
    pub blocks: BlockEvents,
    /// A gate has lacked a rule, and is likely to lack others soon.
    pub has_copied: bool,
}
