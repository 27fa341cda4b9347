//! The slow end of a trace: names new frames, writes the recording, and keeps the model.

use std::{
    io::{self, Write},
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{Nanos, ProcessId},
    model::Model,
    recording::{End, Fate, Limit, Record, Stacks, Start, Writer},
};
use tracer_linux::{
    binary::{CodeLocation, Library},
    files,
    procfs::Root,
};
use tracer_symbols::Symbolizer;

use super::{
    renamer::{Held, IdMap},
    state::QueryState,
    status::{ProcessExit, StatusBoard},
};

const FLUSH_EVERY: Duration = Duration::from_millis(500);
/// About what the tables of one open file take.
const BYTES_A_BINARY: usize = 256 << 10;

pub enum Job {
    Names(Names),
    Records(Vec<Record>),
    /// The records up to this time are in, so a [`Question`] can have its answer.
    Answer(Nanos),
    Roll(Nanos, Held),
}

/// Frames to name, and the stacks that they make.
pub struct Names {
    pub frames: Vec<CodeLocation>,
    /// Of the processes that `frames` has generated code of.
    pub roots: FxHashMap<ProcessId, Arc<Root>>,
    pub stacks: Vec<Stacks>,
}

pub type Sink = Box<dyn Write + Send>;
pub type Question = Box<dyn FnOnce(&mut QueryState) + Send>;

/// Where the next recording goes, and who hears how the last one ended.
pub struct NextRecording {
    pub sink: Sink,
    pub closed: Box<dyn FnOnce(io::Result<()>) + Send>,
}

pub struct Inbox {
    pub jobs: Receiver<Job>,
    pub questions: Receiver<Question>,
    pub sequels: Receiver<NextRecording>,
}

pub struct Recorder {
    state: QueryState,
    /// The first error ends the recording. The model goes on.
    recording: io::Result<Writer<Sink>>,
    /// Present in a trace that rolls.
    renamer: Option<IdMap>,
    library: Arc<Library>,
    board: StatusBoard,
    flushed: Option<Instant>,
    /// The footprint right after the last roll.
    least: usize,
}

impl Recorder {
    pub fn new(
        start: Start,
        sink: Sink,
        rolling: bool,
        library: Arc<Library>,
        board: StatusBoard,
    ) -> Self {
        let mut scribe = Self {
            state: QueryState::new(Model::ongoing(start.clone())),
            recording: Writer::new(sink),
            renamer: rolling.then(IdMap::default),
            library,
            board,
            flushed: None,
            least: 0,
        };
        scribe.record(|writer| writer.write(&start.into()).and_then(|()| writer.flush()));
        scribe
    }

    pub fn run(mut self, inbox: Inbox) -> Result<(Model, io::Result<()>)> {
        let mut symbolizer = Symbolizer::default();
        for job in inbox.jobs {
            match job {
                Job::Names(Names { frames, roots, stacks }) => {
                    self.take_all(symbolizer.name(frames, &roots))?;
                    self.take_all(stacks.into_iter().map(Record::from).collect())?;
                    symbolizer.take_warnings().into_iter().for_each(|it| self.board.alert(it));
                }
                Job::Records(records) => {
                    for record in &records {
                        if let Record::ProcessEnd(end) = record {
                            symbolizer.forget(end.id);
                        }
                    }
                    self.take_all(records)?
                }
                Job::Answer(now) => {
                    self.state.model.advance(now);
                    inbox.questions.try_recv().into_iter().for_each(|ask| ask(&mut self.state));
                }
                Job::Roll(now, held) => {
                    symbolizer = Symbolizer::default();
                    self.roll(now, held, inbox.sequels.try_recv()?)?;
                }
            }
            if self.state.model.complete || self.flushed.is_none_or(|at| at.elapsed() > FLUSH_EVERY)
            {
                self.flush();
            }
        }
        Ok((self.state.model, self.recording.map(drop)))
    }

    fn flush(&mut self) {
        self.flushed = Some(Instant::now());
        self.record(Writer::flush);
        self.board.update(&self.state.model, self.footprint().saturating_sub(self.least));
    }

    fn footprint(&self) -> usize {
        self.state.model.footprint() + self.library.len() * BYTES_A_BINARY
    }

    /// Ends the recording, and begins the next with a summary. The model begins again from the
    /// same summary, so that it is still what the recording gives.
    fn roll(
        &mut self,
        now: Nanos,
        held: Held,
        NextRecording { sink, closed }: NextRecording,
    ) -> Result<()> {
        self.state.model.advance(now);
        let (start, time) = (self.state.model.start.clone(), self.state.model.now);
        self.record(|writer| writer.write(&End { time }.into()).and_then(|()| writer.flush()));
        let ended = std::mem::replace(&mut self.recording, Writer::new(sink)).map(drop);
        let summary = self.renamer.get_or_insert_default().roll(&self.state.model, held);
        self.state.replace_model(Model::ongoing(start.clone()));
        self.record(|writer| writer.write(&start.into()));
        for record in summary {
            self.record(|writer| writer.write(&record));
            self.state.model.apply(record)?;
        }
        self.library.prune();
        self.least = self.footprint();
        self.flush();
        closed(ended);
        Ok(())
    }

    fn take_all(&mut self, records: Vec<Record>) -> Result<()> {
        let Some(renamer) = &mut self.renamer else {
            return records.into_iter().try_for_each(|record| self.take(record));
        };
        let mut renamed = Vec::new();
        records.into_iter().for_each(|record| renamer.rename(record, &mut renamed));
        for record in renamed {
            // A last word of a process can come after a roll has left the process out.
            if !self.state.model.has_forgotten(&record) {
                self.take(record)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, record: Record) -> Result<()> {
        self.record(|writer| writer.write(&record));
        self.state.feed_taps(&record);
        let ended = if let Record::ProcessEnd(end) = &record { Some(end.id) } else { None };
        if let Record::Caveat(caveat) = &record
            && let (Limit::TooCostly(_) | Limit::NotProbed(_), Some(process)) =
                (&caveat.limit, self.state.model.process(caveat.process))
        {
            self.board.alert(format!("{}: {}", process.label(), tracer_analysis::caveat(caveat)));
        }
        self.state.model.apply(record)?;
        ended.filter(|_| self.renamer.is_some()).into_iter().for_each(|id| self.tell_death(id));
        Ok(())
    }

    fn tell_death(&self, id: ProcessId) {
        let model = &self.state.model;
        if let Some(process) = model.process(id).filter(|it| model.is_listed(it))
            && let Some(fate) = process.fate.filter(|&fate| fate != Fate::Replaced)
        {
            let words = tracer_analysis::exit_summary(model, process);
            let death =
                ProcessExit { pid: process.pid, fate, out_of_memory: process.out_of_memory, words };
            self.board.lock().deaths.push(death);
        }
    }

    fn record(&mut self, write: impl FnOnce(&mut Writer<Sink>) -> io::Result<()>) {
        if let Ok(Err(error)) = self.recording.as_mut().map(write) {
            self.board.alert(format!("the recording stops here: {}", files::cause(&error)));
            self.recording = Err(error);
        }
        if self.recording.is_err() {
            self.board.lock().recording_stopped = true;
        }
    }
}
