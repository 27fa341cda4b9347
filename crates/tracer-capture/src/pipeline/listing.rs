//! Answers an inspection's request for the live blocks of a process.

use std::{
    ops::Range,
    sync::mpsc::{self, Receiver, Sender},
};

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::ProcessId,
    recording::{Allocator, Limit, Origin, Record},
};

use super::{Job, Pipeline};
use crate::ledger::LiveBlocks;

pub struct ListRequest {
    /// No thread of the process will run again.
    pub is_final: bool,
    /// With more live blocks than this, the reply is `None`.
    pub max_blocks: usize,
    pub reply: Sender<Option<Listing>>,
}

pub struct Listing {
    pub live: LiveBlocks,
    pub origin: Origin,
    /// No event was lost and every allocator function was traced.
    pub is_without_gaps: bool,
    /// The recorder sends this once it has named the stacks of the mappings.
    pub allocator_memory: Option<Receiver<Vec<Range<u64>>>>,
}

/// What the records so far say about the trace of each process.
#[derive(Default)]
pub struct Coverage {
    has_losses: bool,
    processes: FxHashMap<ProcessId, ProcessCoverage>,
}

#[derive(Clone, Copy, Default)]
struct ProcessCoverage {
    origin: Option<Origin>,
    has_gaps: bool,
    /// It has an allocator whose own structures an inspection cannot read.
    has_other_allocator: bool,
}

impl Coverage {
    pub fn open(&mut self, process: ProcessId, origin: Origin) {
        self.processes.entry(process).or_default().origin = Some(origin);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.processes.remove(&process);
    }

    pub fn note(&mut self, record: &Record) {
        match record {
            Record::Losses(losses) => self.has_losses |= losses.events() > 0,
            Record::Caveat(it) if it.limit != Limit::EventsPartial => {
                self.processes.entry(it.process).or_default().has_gaps = true
            }
            Record::Probed(it) if !matches!(it.allocator, Allocator::Glibc | Allocator::Musl) => {
                self.processes.entry(it.process).or_default().has_other_allocator = true
            }
            _ => {}
        }
    }
}

impl Pipeline {
    pub(super) fn list_blocks(&mut self, process: ProcessId, request: ListRequest) {
        let ledger = &mut self.accounts.ledger;
        if ledger.live_count(process) > request.max_blocks {
            return drop(request.reply.send(None));
        }
        let known = self.coverage.processes.get(&process).copied().unwrap_or_default();
        let origin = known.origin.unwrap_or(Origin::Attached);
        let live = ledger.live_blocks(process, request.is_final.then_some(self.time.now));
        let is_without_gaps = !self.coverage.has_losses && !known.has_gaps;
        // A forked process has blocks in that memory which the trace has not seen.
        let needs_mappings = known.has_other_allocator && origin == Origin::Executed;
        let spaces = self.accounts.spaces.as_ref().filter(|_| needs_mappings && request.is_final);
        let allocator_memory = spaces.map(|spaces| {
            let (reply, answer) = mpsc::channel();
            self.output.send(Job::FindAllocatorMemory(spaces.anonymous_mappings(process), reply));
            answer
        });
        drop(request.reply.send(Some(Listing { live, origin, is_without_gaps, allocator_memory })));
    }
}
