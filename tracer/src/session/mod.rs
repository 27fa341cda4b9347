//! One trace from start to end: wires the stages together.
//!
//! ```text
//! capture -> intake (unwind) -> pipeline (ledger, meter) -> recorder (symbolize, recording, model)
//! ```

mod departed;
mod id_map;
mod intake;
mod meter;
mod pipeline;
mod query_state;
mod recorder;
#[cfg(any(test, feature = "fuzzing"))]
mod replay;
#[cfg(test)]
mod rolling_tests;
mod status;

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread::{Builder, JoinHandle},
};

use anyhow::{Result, anyhow};
use tracer_capture::{
    capture::{self, Capture, Detaching, Engine, Search},
    event::{Fact, Input},
    ledger::{Ledger, Profile, Spaces},
    unwind::Unwinder,
};
use tracer_format::{
    model::Model,
    recording::{Pool, Start},
};
use tracer_linux::{binary::Library, sys::process::raise_priority};

#[cfg(any(test, feature = "fuzzing"))]
pub use self::replay::replay;
use self::{
    intake::Intake,
    meter::Meter,
    pipeline::Pipeline,
    recorder::{Inbox, Job, Question, Recorder},
};
pub use self::{
    query_state::{DeltaId, DeltaKind, DeltaProfile, QueryState},
    recorder::{NextRecording, Sink},
    status::{ProcessExit, Status, StatusBoard},
};

pub struct Settings {
    pub capture: capture::Settings,
    pub depth: u32,
    /// The share of one core that the probes may cost a process.
    pub max_overhead: Option<f64>,
    /// [`RecorderHandle::roll`] will be called.
    pub rolling: bool,
}

pub struct Session {
    pub capture: Capture,
    pub board: StatusBoard,
    pub remote: RecorderHandle,
    recorder: JoinHandle<Result<(Model, io::Result<()>)>>,
}

pub struct Outcome {
    pub model: Model,
    /// Whether the recording could be written to its end.
    pub recorded: io::Result<()>,
    pub _detaching: Detaching,
}

impl Session {
    pub fn start(engine: Engine, settings: &Settings, recording: Sink) -> Result<Self> {
        let capture::Settings { sampling, max_tracked, seed, .. } = settings.capture;
        let start = Start {
            tracer_version: env!("CARGO_PKG_VERSION").into(),
            unix_seconds: jiff::Timestamp::now().as_second(),
            sampling,
            depth: settings.depth,
        };
        let (library, board) = (Arc::new(Library::default()), StatusBoard::default());
        let ((batches, inbox), (jobs, state)) = (mpsc::channel(), mpsc::channel());
        let ((questions, asked), (next_recordings, planned)) = (mpsc::channel(), mpsc::channel());
        let meter = Meter::new(engine.features.costs, settings.max_overhead);
        let recorder =
            Recorder::new(start, recording, settings.rolling, library.clone(), board.clone());
        let state = Inbox { jobs: state, questions: asked, next_recordings: planned };
        let recorder = Builder::new().name("recorder".into()).spawn(move || recorder.run(state))?;
        let intake = Intake::new(Unwinder::new(settings.depth as usize), library.clone(), batches);
        let (sources, whole_cpu) = engine.sources();
        let pools =
            settings.capture.pools.iter().map(|it| Pool { name: it.take.name.to_string() }.into());
        let _ =
            jobs.send(Job::Records(sources.iter().cloned().map(Into::into).chain(pools).collect()));
        let capture = engine.start(library, intake)?;
        let spaces = settings.capture.mappings.then(Spaces::default);
        let ledger = Ledger::new(sampling, max_tracked as usize, seed);
        let pipeline = Pipeline::new(
            ledger,
            Profile::new(sources, whole_cpu),
            spaces,
            meter,
            jobs,
            capture.orders(),
        );
        Builder::new().name("pipeline".into()).spawn(move || {
            raise_priority();
            pipeline.run(inbox)
        })?;
        let remote = RecorderHandle { inputs: capture.inputs(), questions, next_recordings };
        Ok(Self { capture, board, remote, recorder })
    }

    /// As [`Capture::search`], with its failures among the alerts.
    pub fn search(&mut self, search: Search) -> Result<Vec<u32>> {
        let board = self.board.clone();
        self.capture.search(search, move |alert| board.alert(alert))
    }

    /// True if the recorder has met an error, which [`Self::finish`] gives.
    pub fn has_failed(&self) -> bool {
        self.recorder.is_finished()
    }

    pub fn finish(self) -> Result<Outcome> {
        let _detaching = self.capture.stop();
        let (model, recorded) =
            self.recorder.join().map_err(|_| anyhow!("the recorder thread failed"))??;
        Ok(Outcome { model, recorded, _detaching })
    }
}

/// Reaches the recorder from any thread. Once the trace has ended, what is handed over is dropped.
#[derive(Clone)]
pub struct RecorderHandle {
    inputs: Sender<Input>,
    questions: Sender<Question>,
    next_recordings: Sender<NextRecording>,
}

impl RecorderHandle {
    /// Has `question` run on the recorder's thread, once the events up to now are in the model.
    pub fn ask(&self, question: impl FnOnce(&mut QueryState) + Send + 'static) {
        drop(self.questions.send(Box::new(question)));
        drop(self.inputs.send(Fact::Mark.into()));
    }

    /// Ends the recording and begins another, which stands alone. Memory is given back.
    pub fn roll(&self, sequel: NextRecording) {
        drop(self.next_recordings.send(sequel));
        drop(self.inputs.send(Input::Roll));
    }
}
