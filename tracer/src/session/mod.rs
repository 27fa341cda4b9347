//! One trace from start to end: wires the stages together.
//!
//! ```text
//! capture -> intake (unwind) -> pipeline (ledger, meter) -> scribe (symbolize, recording, model)
//! ```

mod intake;
mod meter;
mod pipeline;
mod scribe;

use std::{
    io::{self, Write},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{Builder, JoinHandle},
};

use anyhow::{Result, anyhow};

pub use self::scribe::Status;
use self::{
    intake::Intake,
    meter::Meter,
    pipeline::Pipeline,
    scribe::{Job, Scribe},
};
use crate::{
    binary::Library,
    capture::{self, Capture, Detaching, Engine},
    ledger::{Ledger, Profile},
    model::Model,
    recording::Start,
    unwind::Unwinder,
};

pub struct Settings {
    pub capture: capture::Settings,
    pub depth: u32,
    /// The share of one core that the probes may cost a process.
    pub max_overhead: Option<f64>,
}

pub struct Session {
    pub capture: Capture,
    status: Arc<Mutex<Status>>,
    scribe: JoinHandle<Result<(Model, io::Result<()>)>>,
}

pub struct Outcome {
    pub model: Model,
    /// Whether the recording could be written to its end.
    pub recorded: io::Result<()>,
    pub _detaching: Detaching,
}

impl Session {
    pub fn start(
        engine: Engine,
        settings: &Settings,
        recording: Box<dyn Write + Send>,
    ) -> Result<Self> {
        let capture::Settings { sampling, max_tracked, seed, .. } = settings.capture;
        let start = Start {
            tracer_version: env!("CARGO_PKG_VERSION").into(),
            unix_seconds: jiff::Timestamp::now().as_second(),
            sampling,
            depth: settings.depth,
        };
        let (library, status) = (Arc::new(Library::default()), Arc::new(Mutex::default()));
        let ((batches, inbox), (jobs, desk)) = (mpsc::channel(), mpsc::channel());
        let meter = Meter::new(engine.features.costs, settings.max_overhead);
        let scribe = Scribe::new(start, recording, status.clone());
        let scribe = Builder::new().name("scribe".into()).spawn(move || scribe.run(desk))?;
        let unwinder = Unwinder::new(settings.depth as usize);
        let intake = Intake::new(unwinder, library.clone(), batches, jobs.clone());
        let (sources, whole_cpu) = engine.sources();
        let _ = jobs.send(Job {
            records: sources.iter().cloned().map(Into::into).collect(),
            ..Job::default()
        });
        let capture = engine.start(library, intake)?;
        let ledger = Ledger::new(sampling, max_tracked as usize, seed);
        let pipeline =
            Pipeline::new(ledger, Profile::new(sources, whole_cpu), meter, jobs, capture.orders());
        Builder::new().name("pipeline".into()).spawn(move || pipeline.run(inbox))?;
        Ok(Self { capture, status, scribe })
    }

    pub fn status(&self) -> Status {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn finish(self) -> Result<Outcome> {
        let _detaching = self.capture.stop();
        let (model, recorded) =
            self.scribe.join().map_err(|_| anyhow!("the scribe thread failed"))??;
        Ok(Outcome { model, recorded, _detaching })
    }
}
