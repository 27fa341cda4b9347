//! Runs the stages of a trace in sequence on one thread, without a capture, for the fuzzer.

use std::{
    io,
    sync::{Arc, mpsc},
};

use anyhow::Result;
use tracer_capture::{Settings, Sink, allocator::pool, backend::ebpf::fuzzing, pipeline};
use tracer_format::{
    model::Model,
    recording::{Sampling, Start},
};
use tracer_linux::binary::Library;

use super::{Inbox, Recorder, StatusBoard};

/// The lowest bit of `choice` turns sampling on, and the next lets an exact trace be thinned.
pub fn replay(choice: u8, feed: impl FnOnce(&Settings, &mut dyn Sink)) -> Result<Model> {
    let sampling = if choice & 1 == 0 { Sampling::All } else { Sampling::Auto };
    let settings = Settings {
        // Small, so that short inputs reach the code that thins the tracked blocks.
        max_tracked: 16,
        thins_exact_trace: choice & 2 != 0,
        max_overhead: Some(0.25),
        pools: pool::parse("pool:give").into_iter().collect(),
        ..Settings::for_tests(sampling)
    };
    let (library, (jobs, job_queue)) = (Arc::new(Library::default()), mpsc::channel());
    let feed = |sink: &mut dyn Sink| feed(&settings, sink);
    pipeline::run_unthreaded(&settings, fuzzing::perf_sources(), library.clone(), jobs, feed);

    let start = Start { sampling, depth: settings.depth, ..Start::unknown() };
    let recorder =
        Recorder::new(start, Box::new(io::sink()), false, library, StatusBoard::default());
    let inbox =
        Inbox { jobs: job_queue, queries: mpsc::channel().1, next_recordings: mpsc::channel().1 };
    recorder.run(inbox).map(|(model, _)| model)
}
