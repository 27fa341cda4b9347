//! Collects the records of a tick, and sends them so that none names something recorded later.

use std::sync::mpsc::Sender;

use rustc_hash::FxHashSet;
use tracer_format::{ids::ProcessId, recording::Record};

use super::Job;

pub struct Output {
    jobs: Sender<Job>,
    pub records: Vec<Record>,
    /// These can overtake the event that announces their process, and then wait for it.
    process_records: Vec<(ProcessId, Record)>,
}

impl Output {
    pub fn new(jobs: Sender<Job>) -> Self {
        Self { jobs, records: Vec::new(), process_records: Vec::new() }
    }

    pub fn push(&mut self, record: impl Into<Record>) {
        self.records.push(record.into());
    }

    /// Adds a record that goes at the end of a tick, once its process is known.
    pub fn push_for(&mut self, process: ProcessId, record: impl Into<Record>) {
        self.process_records.push((process, record.into()));
    }

    pub fn forget(&mut self, forgotten: ProcessId) {
        self.process_records.retain(|&(process, _)| process != forgotten);
    }

    pub fn publish(&mut self, known: &FxHashSet<ProcessId>) {
        let mut records = std::mem::take(&mut self.records);
        let ready = self.process_records.extract_if(.., |(process, _)| known.contains(process));
        records.extend(ready.map(|(_, record)| record));
        self.send(Job::Records(records));
    }

    pub fn send(&self, job: Job) {
        // The recorder ends early only with an error, which the session reports.
        let _ = self.jobs.send(job);
    }
}
