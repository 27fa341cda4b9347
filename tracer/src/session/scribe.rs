//! The slow end of a trace: names new frames, writes the recording, and keeps the model.

use std::{
    io::{self, Write},
    sync::{Arc, Mutex, PoisonError, mpsc::Receiver},
};

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::{
    analysis,
    ids::{Nanos, ProcessId, SECOND},
    model::Model,
    procfs::Root,
    recording::{Limit, Record, Start, Writer},
    symbolize::Symbolizer,
    unwind::NewFrame,
};

/// Frames to name, and then records to write.
#[derive(Default)]
pub struct Job {
    pub frames: Vec<NewFrame>,
    /// Of the processes that `frames` has generated code of.
    pub roots: FxHashMap<ProcessId, Arc<Root>>,
    pub records: Vec<Record>,
}

/// The figures of the status line.
#[derive(Clone, Default)]
pub struct Status {
    pub live: u64,
    pub sampled: bool,
    pub allocations: u64,
    pub lost: u64,
    /// The largest share of a core that the probes have cost a running process.
    pub overhead: f64,
    /// What the user should hear at once. The list only grows.
    pub alerts: Vec<String>,
}

type Recording = io::Result<Writer<Box<dyn Write + Send>>>;

pub struct Scribe {
    model: Model,
    /// The first error ends the recording, and the trace goes on.
    recording: Recording,
    status: Arc<Mutex<Status>>,
    flushed: Option<std::time::Instant>,
}

impl Scribe {
    pub fn new(start: Start, sink: Box<dyn Write + Send>, status: Arc<Mutex<Status>>) -> Self {
        let mut scribe = Self {
            model: Model::new(start.clone()),
            recording: Writer::new(sink),
            status,
            flushed: None,
        };
        scribe.record(|writer| writer.write(&start.into()).and_then(|()| writer.flush()));
        scribe
    }

    pub fn run(mut self, jobs: Receiver<Job>) -> Result<(Model, io::Result<()>)> {
        let mut symbolizer = Symbolizer::default();
        for Job { frames, roots, records } in jobs {
            let mut named = Vec::new();
            for frame in frames {
                match frame {
                    NewFrame::InFile(binary, offset) => {
                        symbolizer.in_file(&binary, offset, &mut named)
                    }
                    NewFrame::Kernel(address) => symbolizer.in_kernel(address, &mut named),
                    NewFrame::Generated(process, address) => {
                        named.push(symbolizer.generated(
                            process,
                            roots.get(&process).map(Arc::as_ref),
                            address,
                        ));
                    }
                }
            }
            named.into_iter().chain(records).try_for_each(|record| self.take(record))?;
            if self.model.complete
                || self.flushed.is_none_or(|at| at.elapsed().as_nanos() as Nanos > SECOND / 2)
            {
                self.flushed = Some(std::time::Instant::now());
                self.record(Writer::flush);
                self.update_status();
            }
        }
        Ok((self.model, self.recording.map(drop)))
    }

    fn take(&mut self, record: Record) -> Result<()> {
        self.record(|writer| writer.write(&record));
        if let Record::Caveat(caveat) = &record
            && let (Limit::TooCostly(_) | Limit::NotProbed(_), Some(process)) =
                (&caveat.limit, self.model.process(caveat.process))
        {
            self.alert(format!("{}: {}", process.label(), analysis::caveat(caveat)));
        }
        self.model.apply(record)
    }

    fn record(&mut self, write: impl FnOnce(&mut Writer<Box<dyn Write + Send>>) -> io::Result<()>) {
        if let Ok(Err(error)) = self.recording.as_mut().map(write) {
            self.alert(format!("the recording stops here ({error}), and the trace goes on"));
            self.recording = Err(error);
        }
    }

    fn alert(&self, alert: String) {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).alerts.push(alert);
    }

    fn update_status(&self) {
        let model = &self.model;
        let running = || model.processes().filter(|process| process.ended.is_none());
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        status.live = running().map(|process| process.live_bytes).sum();
        status.sampled = running().any(|process| process.is_sampled());
        status.allocations =
            running().flat_map(|it| model.threads(it)).map(|it| it.counted.blocks).sum();
        status.lost = model.losses.events() + model.lost_samples;
        status.overhead = running()
            .filter(|it| it.heap_cut.is_none())
            .map(|it| model.overhead_share(it))
            .fold(0.0, f64::max);
    }
}
