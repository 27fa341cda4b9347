//! One trace from start to end: connects a capture to the recorder.
//!
//! ```text
//! capture (backend, merge, unwind, ledger) -> recorder (symbolize, recording, model)
//! ```

mod ages;
mod catch2;
#[cfg(test)]
mod fake_backend_tests;
mod id_map;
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
    Capture, Detaching, Search,
    backend::{Outbox, Prepared},
    event::{Fact, Input},
};
use tracer_format::{model::Model, recording::Start};
use tracer_linux::binary::Library;

use self::recorder::{Inbox, Query, Recorder};
#[cfg(any(test, feature = "fuzzing"))]
pub use self::replay::replay;
pub use self::{
    query_state::{DeltaId, DeltaKind, DeltaProfile, QueryState, span_until_now},
    recorder::{NextRecording, Sink},
    status::{ProcessExit, Status, StatusBoard},
};

pub struct Settings {
    pub capture: tracer_capture::Settings,
    /// [`RecorderHandle::roll`] will be called.
    pub rolling: bool,
}

pub struct Session {
    pub capture: Capture,
    pub board: StatusBoard,
    pub recorder: RecorderHandle,
    recorder_thread: JoinHandle<Result<(Model, io::Result<()>)>>,
}

pub struct Outcome {
    pub model: Model,
    /// Whether the recording could be written to its end.
    pub recorded: io::Result<()>,
    pub _detaching: Detaching,
}

impl Session {
    pub fn start(backend: Box<dyn Prepared>, settings: &Settings, recording: Sink) -> Result<Self> {
        let start = Start {
            tracer_version: env!("CARGO_PKG_VERSION").into(),
            unix_seconds: jiff::Timestamp::now().as_second(),
            sampling: settings.capture.sampling,
            depth: settings.capture.depth,
        };
        let (library, board) = (Arc::new(Library::default()), StatusBoard::default());
        let (jobs, job_queue) = mpsc::channel();
        let (queries, query_queue) = mpsc::channel();
        let (next_recordings, recording_queue) = mpsc::channel();
        let inbox =
            Inbox { jobs: job_queue, queries: query_queue, next_recordings: recording_queue };
        let recorder =
            Recorder::new(start, recording, settings.rolling, library.clone(), board.clone());
        let recorder_thread =
            Builder::new().name("recorder".into()).spawn(move || recorder.run(inbox))?;
        let capture = Capture::start(backend, &settings.capture, library, jobs)?;
        let recorder = RecorderHandle { outbox: capture.outbox(), queries, next_recordings };
        Ok(Self { capture, board, recorder, recorder_thread })
    }

    /// As [`Capture::search`], with its failures shown as alerts.
    pub fn search(&mut self, search: Search) -> Result<Vec<u32>> {
        let board = self.board.clone();
        self.capture.search(search, move |alert| board.alert(alert))
    }

    /// True if the recorder has ended with an error, which [`Self::finish`] returns.
    pub fn has_failed(&self) -> bool {
        self.recorder_thread.is_finished()
    }

    pub fn finish(self) -> Result<Outcome> {
        let _detaching = self.capture.stop();
        let (model, recorded) =
            self.recorder_thread.join().map_err(|_| anyhow!("the recorder thread failed"))??;
        Ok(Outcome { model, recorded, _detaching })
    }
}

/// Reaches the recorder from any thread. Once the trace has ended, requests are dropped.
#[derive(Clone)]
pub struct RecorderHandle {
    outbox: Outbox,
    queries: Sender<Query>,
    next_recordings: Sender<NextRecording>,
}

impl RecorderHandle {
    /// Runs `query` on the recorder's thread, once the events up to now are in the model.
    pub fn ask(&self, query: impl FnOnce(&mut QueryState) + Send + 'static) {
        drop(self.queries.send(Box::new(query)));
        self.outbox.send(Fact::Query);
    }

    /// Ends the recording and begins another, which can be read alone. This frees memory.
    pub fn roll(&self, next: NextRecording) {
        drop(self.next_recordings.send(next));
        self.outbox.send(Input::Roll);
    }
}
