//! The last stage of a trace: symbolizes new frames, writes the recording and updates the model.
//!
//! This work is slow, so it has a thread of its own and never delays the reading of events.

use std::{
    io::{self, Write},
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::Result;
use tracer_analysis::MappingOwner;
use tracer_capture::pipeline::{IdsInUse, Job, NewStacks};
use tracer_format::{
    ids::{Nanos, ProcessId},
    model::Model,
    recording::{Backing, End, Fate, Limit, Record, Start, Writer},
};
use tracer_linux::{binary::Library, files};
use tracer_symbols::Symbolizer;

use super::{
    ages, catch2,
    id_map::IdMap,
    query_state::QueryState,
    status::{ProcessExit, StatusBoard},
};

const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// The approximate memory used by the tables of one open binary.
const BYTES_PER_BINARY: usize = 256 << 10;

pub type Sink = Box<dyn Write + Send>;
pub type Query = Box<dyn FnOnce(&mut QueryState) + Send>;

/// The destination of the recording that a roll starts.
pub struct NextRecording {
    pub sink: Sink,
    /// Called with the result of writing the previous recording.
    pub closed: Box<dyn FnOnce(io::Result<()>) + Send>,
}

pub struct Inbox {
    pub jobs: Receiver<Job>,
    pub queries: Receiver<Query>,
    pub next_recordings: Receiver<NextRecording>,
}

pub struct Recorder {
    state: QueryState,
    /// The first write error ends the recording. The model is still updated afterwards.
    recording: io::Result<Writer<Sink>>,
    /// Present only in a trace that rolls over to new recordings.
    id_map: Option<IdMap>,
    library: Arc<Library>,
    board: StatusBoard,
    last_flush: Option<Instant>,
    footprint_after_roll: usize,
}

impl Recorder {
    pub fn new(
        start: Start,
        sink: Sink,
        rolling: bool,
        library: Arc<Library>,
        board: StatusBoard,
    ) -> Self {
        let mut recorder = Self {
            state: QueryState::new(Model::ongoing(start.clone())),
            recording: Writer::new(sink),
            id_map: rolling.then(IdMap::default),
            library,
            board,
            last_flush: None,
            footprint_after_roll: 0,
        };
        recorder.write(|writer| writer.write(&start.into()).and_then(|()| writer.flush()));
        recorder
    }

    pub fn run(mut self, inbox: Inbox) -> Result<(Model, io::Result<()>)> {
        let mut symbolizer = Symbolizer::default();
        for job in inbox.jobs {
            match job {
                Job::NewStacks(NewStacks { frames, roots, stacks }) => {
                    let mut named = symbolizer.name(frames, &roots);
                    named.iter_mut().for_each(|it| catch2::add_test_names(&self.state.model, it));
                    self.apply_all(named)?;
                    self.apply_all(stacks.into_iter().map(Record::from).collect())?;
                    symbolizer
                        .take_warnings()
                        .into_iter()
                        .for_each(|warning| self.board.alert(warning));
                }
                Job::Records(records) => {
                    let late = records.iter().flat_map(|record| match record {
                        Record::ProcessEnd(end) => symbolizer.finish(Some(end.id)),
                        Record::End(_) => symbolizer.finish(None),
                        _ => Vec::new(),
                    });
                    self.apply_all(late.collect())?;
                    self.apply_all(records)?
                }
                Job::Answer(now) => {
                    self.state.model.advance(now);
                    inbox.queries.try_recv().into_iter().for_each(|ask| ask(&mut self.state));
                }
                Job::FindAllocatorMemory(mappings, reply) => {
                    let ranges = mappings.into_iter().filter_map(|(range, stack)| {
                        let places = self.state.model.stacks.places(stack);
                        let owner = MappingOwner::of(&places, Backing::Anonymous);
                        (owner == MappingOwner::Allocator).then_some(range)
                    });
                    drop(reply.send(ranges.collect()));
                }
                Job::Roll(now, in_use) => {
                    symbolizer = Symbolizer::default();
                    self.roll(now, in_use, inbox.next_recordings.try_recv()?)?;
                }
            }
            if self.state.model.complete
                || self.last_flush.is_none_or(|at| at.elapsed() > FLUSH_INTERVAL)
            {
                self.flush();
            }
        }
        Ok((self.state.model, self.recording.map(drop)))
    }

    fn flush(&mut self) {
        self.last_flush = Some(Instant::now());
        self.write(Writer::flush);
        self.board
            .update(&self.state.model, self.footprint().saturating_sub(self.footprint_after_roll));
    }

    fn footprint(&self) -> usize {
        self.state.model.footprint() + self.library.open_files() * BYTES_PER_BINARY
    }

    /// Ends the recording and starts the next with a summary. The model is rebuilt from the same
    /// summary, so that it still equals what reading the recording would give.
    fn roll(
        &mut self,
        now: Nanos,
        in_use: IdsInUse,
        NextRecording { sink, closed }: NextRecording,
    ) -> Result<()> {
        self.state.model.advance(now);
        let (start, time) = (self.state.model.start.clone(), self.state.model.now);
        self.write(|writer| writer.write(&End { time }.into()).and_then(|()| writer.flush()));
        let ended = std::mem::replace(&mut self.recording, Writer::new(sink)).map(drop);
        let summary = self.id_map.get_or_insert_default().roll(&self.state.model, in_use);
        self.state.replace_model(Model::ongoing(start.clone()));
        self.write(|writer| writer.write(&start.into()));
        for record in summary {
            self.write(|writer| writer.write(&record));
            self.state.model.apply(record)?;
        }
        self.library.prune();
        self.footprint_after_roll = self.footprint();
        self.flush();
        closed(ended);
        Ok(())
    }

    fn apply_all(&mut self, records: Vec<Record>) -> Result<()> {
        let Some(id_map) = &mut self.id_map else {
            return records.into_iter().try_for_each(|record| self.apply(record));
        };
        let mut translated = Vec::new();
        records.into_iter().for_each(|record| id_map.translate(record, &mut translated));
        for record in translated {
            // A process's final record can arrive after a roll has dropped the process.
            if !self.state.model.refers_to_omitted(&record) {
                self.apply(record)?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, mut record: Record) -> Result<()> {
        if let Record::Ages(ages) = &mut record {
            ages::join_equal_stacks(&mut ages.stacks);
        }
        self.write(|writer| writer.write(&record));
        self.state.update_deltas(&record);
        let ended = if let Record::ProcessEnd(end) = &record { Some(end.id) } else { None };
        if let Record::Caveat(caveat) = &record
            && let (Limit::TooCostly(_) | Limit::NotProbed(_), Some(process)) =
                (&caveat.limit, self.state.model.process(caveat.process))
        {
            self.board.alert(format!(
                "{}: {}",
                process.label(),
                tracer_analysis::describe_caveat(caveat)
            ));
        }
        self.state.model.apply(record)?;
        if let Some(id) = ended.filter(|_| self.id_map.is_some()) {
            self.report_exit(id);
        }
        Ok(())
    }

    fn report_exit(&self, id: ProcessId) {
        let model = &self.state.model;
        if let Some(process) = model.process(id).filter(|process| model.is_listed(process))
            && let Some(fate) = process.fate.filter(|&fate| fate != Fate::Replaced)
        {
            let summary = tracer_analysis::exit_summary(model, process);
            let exit = ProcessExit {
                pid: process.pid,
                fate,
                out_of_memory: process.out_of_memory,
                summary,
            };
            self.board.lock().exits.push(exit);
        }
    }

    fn write(&mut self, write: impl FnOnce(&mut Writer<Sink>) -> io::Result<()>) {
        if let Ok(Err(error)) = self.recording.as_mut().map(write) {
            self.board.alert(format!("the recording stops here: {}", files::cause(&error)));
            self.recording = Err(error);
        }
        if self.recording.is_err() {
            self.board.lock().recording_stopped = true;
        }
    }
}
