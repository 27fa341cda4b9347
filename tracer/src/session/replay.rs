//! Runs the stages of a trace in sequence on one thread, without a capture, for the fuzzer.

use std::{
    io,
    sync::{Arc, mpsc},
};

use anyhow::Result;
use tracer_capture::{
    capture,
    event::{Sink, TrapCosts},
    ledger::{Ledger, Profile, Spaces},
    unwind::Unwinder,
};
use tracer_format::{
    model::Model,
    recording::{Pool, Record, Sampling, Start},
};
use tracer_linux::binary::Library;

use super::{Inbox, Intake, Job, Meter, Pipeline, Recorder, StatusBoard};

const DEPTH: u32 = 8;
/// Small, so that short inputs reach the code that thins the tracked blocks.
const MAX_TRACKED: usize = 16;

pub fn replay(is_exact: bool, feed: impl FnOnce(&mut dyn Sink)) -> Result<Model> {
    let sampling = if is_exact { Sampling::All } else { Sampling::Auto };
    let (library, (batches, inbox)) = (Arc::new(Library::default()), mpsc::channel());
    feed(&mut Intake::new(Unwinder::new(DEPTH as usize), library.clone(), batches));

    let (jobs, state) = mpsc::channel();
    let sources = capture::sources().into_iter().map(Record::from);
    drop(jobs.send(Job::Records(sources.chain([Pool { name: "pool".into() }.into()]).collect())));
    let ledger = Ledger::new(sampling, MAX_TRACKED, 0);
    let (profile, spaces) = (Profile::new(capture::sources(), Some(0)), Some(Spaces::default()));
    let meter = Meter::new(TrapCosts { emulated: 500, stepped: 5000, returned: 900 }, Some(0.25));
    Pipeline::new(ledger, profile, spaces, meter, jobs, mpsc::channel().0).run(inbox);

    let start = Start { sampling, depth: DEPTH, ..Start::unknown() };
    let recorder =
        Recorder::new(start, Box::new(io::sink()), false, library, StatusBoard::default());
    let inbox =
        Inbox { jobs: state, questions: mpsc::channel().1, next_recordings: mpsc::channel().1 };
    recorder.run(inbox).map(|(model, _)| model)
}
