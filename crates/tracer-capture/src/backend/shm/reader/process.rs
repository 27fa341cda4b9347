//! Reads the rings of one process, and merges their records by their stamps.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed},
    },
};

use tracer_common::shm::{Header, offset, stop};
use tracer_format::{
    ids::Nanos,
    recording::{Caveat, Limit, Losses, Record},
};

use super::{
    decode::{Decoder, RingState, Thread},
    pass::Pass,
    ring::{Corrupt, RingReader},
};
use crate::{
    backend::shm::{process_file::ProcessFile, stamp::Stamper},
    event::{Event, Fact, Kind, ThreadCounts},
};

/// How many records are read from a ring before their room is given back.
const RECORDS_PER_RELEASE: usize = 1024;
/// A record's stamp may be this far ahead of our clock, which is about a second.
const MAX_STAMP_LEAD: u64 = 1 << 32;
/// The gate counts a loss only in rare cases, so a larger count was not written by it.
const MAX_LOSSES: u64 = 1 << 40;

struct Ring {
    reader: RingReader,
    state: RingState,
}

pub struct ProcessReader {
    pub decoder: Decoder,
    /// Absent if the process has no gate, or once the gate has stopped.
    file: Option<Arc<ProcessFile>>,
    /// In the order of the file, which breaks ties between stamps.
    rings: Vec<Ring>,
    rings_end: u64,
    /// The stamp of the first record that the last reading has left.
    pub next_stamp: Option<u64>,
    /// The gate's counters of losses and of untraced children, as last reported.
    reported: [u64; 4],
}

impl ProcessReader {
    pub fn new(decoder: Decoder, file: Option<Arc<ProcessFile>>) -> Self {
        Self {
            decoder,
            file,
            rings: Vec::new(),
            rings_end: offset::RINGS,
            next_stamp: None,
            reported: [0; _],
        }
    }

    /// Passes on the records up to the stamp `until`, and returns how many there were.
    ///
    /// A thread publishes a free before the block can be reused, and an allocation before the block
    /// can be handed on. So if `until` was read before this call, no record that one of these depends
    /// on can still be missing.
    pub fn read(&mut self, until: u64, limits: &Limits, pass: &mut Pass) -> usize {
        self.next_stamp = None;
        let Some(file) = self.file.clone() else { return 0 };
        // What the gate has recorded before it stopped must be read first.
        let stopped = file.header.stopped.load(Acquire);
        let is_ours = file.is_dismissed() || limits.is_stopped;
        let until = if stopped == 0 || is_ours { until } else { limits.stamper.now().stamp };
        let read = self.read_rings(&file, until, limits, pass);
        self.decoder.send_blocks(pass);
        let checked = read.and_then(|count| self.report_losses(&file.header, pass).map(|()| count));
        match checked {
            Ok(_) if self.rings.len() > limits.max_threads => self.give_up(
                format!("it has more than {} threads; raise --max-threads", limits.max_threads),
                pass,
            ),
            Ok(count) if stopped == 0 || stopped == stop::BY_TRACER && is_ours => return count,
            Ok(_) if let Some(reason) = explain(stopped) => self.give_up(reason.into(), pass),
            _ => {
                let write_off = Event {
                    time: pass.interval.end.time,
                    process: self.decoder.id,
                    kind: Kind::WriteOff { all: false },
                };
                pass.sink.event(write_off, None);
                pass.sink
                    .input(Fact::Record(Losses { frees: 1, ..Losses::default() }.into()).into());
                self.give_up(
                    "it has overwritten the memory that it shares with the tracer".into(),
                    pass,
                );
            }
        }
        0
    }

    fn read_rings(
        &mut self,
        file: &ProcessFile,
        until: u64,
        limits: &Limits,
        pass: &mut Pass,
    ) -> Result<usize, Corrupt> {
        let end = file.header.rings_end.load(Acquire);
        while self.rings_end < end && self.rings.len() <= limits.max_threads {
            let reader = RingReader::open(&file.file, self.rings_end, end)?;
            self.rings_end += reader.bytes;
            self.rings.push(Ring { reader, state: RingState::default() });
        }
        let mut next = BinaryHeap::new();
        for (index, Ring { reader, .. }) in self.rings.iter_mut().enumerate() {
            reader.refresh()?;
            match reader.peek()?.map(|record| record.stamp) {
                Some(stamp) if stamp <= until => next.push(Reverse((stamp, index))),
                Some(stamp) if stamp > limits.stamper.now().stamp + MAX_STAMP_LEAD => {
                    return Err(Corrupt);
                }
                later => {
                    self.next_stamp = self.next_stamp.into_iter().chain(later).min();
                    reader.release();
                }
            }
        }
        let mut count = 0;
        while let Some(Reverse((_, index))) = next.pop() {
            let Ring { reader, state } = &mut self.rings[index];
            let rival = next.peek().map_or(until, |&Reverse((stamp, _))| stamp);
            let (mut is_first, mut is_finished) = (true, true);
            while let Some(record) = reader.peek()? {
                if record.stamp > rival && !std::mem::take(&mut is_first) {
                    is_finished = record.stamp > until;
                    let left = is_finished.then_some(record.stamp);
                    self.next_stamp = self.next_stamp.into_iter().chain(left).min();
                    next.extend((!is_finished).then_some(Reverse((record.stamp, index))));
                    break;
                }
                is_first = false;
                let head = record.head;
                self.decoder.decode(record, state, pass)?;
                reader.consume(head);
                count += 1;
                if count % RECORDS_PER_RELEASE == 0 {
                    reader.release();
                }
            }
            if is_finished {
                reader.release();
            }
        }
        for closed in self.rings.extract_if(.., |ring| ring.state.is_closed) {
            file.file.discard(closed.reader.offset, closed.reader.bytes);
        }
        Ok(count)
    }

    fn report_losses(&mut self, header: &Header, pass: &mut Pass) -> Result<(), Corrupt> {
        let counters = [
            &header.lost_allocations,
            &header.lost_frees,
            &header.lost_others,
            &header.untraced_children,
        ];
        let totals = counters.map(|counter| counter.load(Relaxed));
        let before = std::mem::replace(&mut self.reported, totals);
        if totals == before {
            return Ok(());
        }
        let new: [u64; 4] = std::array::from_fn(|index| totals[index].wrapping_sub(before[index]));
        let [allocations, frees, lifecycle, untraced] =
            Some(new).filter(|it| it.iter().all(|&count| count < MAX_LOSSES)).ok_or(Corrupt)?;
        let (process, time) = (self.decoder.id, pass.interval.end.time);
        if frees > 0 {
            pass.sink.event(Event { time, process, kind: Kind::WriteOff { all: false } }, None);
        }
        if untraced > 0 && before[3] == 0 {
            let reason = "it has run a program without the gate, since the tracer could not be reached from there; as root, --engine probe traces it";
            self.note(Caveat { process, time, limit: Limit::NotProbed(reason.into()) }, pass);
        }
        let losses =
            Losses { allocations, frees, lifecycle: lifecycle + untraced, ..Losses::default() };
        pass.sink.input(Fact::Record(losses.into()).into());
        Ok(())
    }

    fn note(&self, record: impl Into<Record>, pass: &mut Pass) {
        pass.sink.input(Fact::ProcessRecord(self.decoder.id, record.into()).into());
    }

    /// Ends the process's heap figures here, and has its gate stop.
    fn give_up(&mut self, reason: String, pass: &mut Pass) {
        let (process, time) = (self.decoder.id, pass.interval.end.time);
        if let Some(file) = self.file.take() {
            file.dismiss();
        }
        self.note(
            Caveat {
                process,
                time,
                limit: Limit::NotProbed(format!("tracing ended early, since {reason}")),
            },
            pass,
        );
        for kind in [Kind::HeapEnd, Kind::Settled] {
            pass.sink.event(Event { time, process, kind }, None);
        }
    }

    /// Shows a gate that was attached that we are running.
    pub fn beat(&self) {
        let own = self.file.as_ref().and_then(|file| file.own.as_ref());
        own.inspect(|own| _ = own.doorbell.heartbeat.fetch_add(1, Relaxed));
    }

    pub fn counts(&self) -> impl Iterator<Item = ThreadCounts> {
        let threads = self.rings.iter().filter_map(|ring| ring.state.thread.as_ref());
        let counts = |thread: &Thread| ThreadCounts {
            process: self.decoder.id,
            thread: thread.id,
            counts: thread.reported_counts(),
        };
        threads.chain(self.decoder.ringless.values()).map(counts)
    }

    /// Ends every thread, for a process that has exited or called `exec`.
    pub fn end_threads(mut self, time: Nanos, pass: &mut Pass) {
        let ringless = std::mem::take(&mut self.decoder.ringless).into_values();
        for thread in self.rings.into_iter().filter_map(|ring| ring.state.thread).chain(ringless) {
            self.decoder.end_thread(thread, time, pass);
        }
    }
}

pub struct Limits {
    pub stamper: Stamper,
    pub max_threads: usize,
    /// The trace has ended, so the gates have been told to stop.
    pub is_stopped: bool,
}

/// Why a gate has stopped by itself.
fn explain(reason: u64) -> Option<&'static str> {
    Some(match reason {
        stop::TRACER_UNRESPONSIVE => {
            "the tracer did not respond, and the program went on without it"
        }
        stop::SECCOMP => {
            "it installed a seccomp filter that forbids the gate's system calls; as root, --engine probe traces it"
        }
        stop::CODE_DIFFERS => {
            "a debugger or another tool has changed a function that the gate redirects"
        }
        stop::CODE_NOT_WRITABLE => {
            "it cannot write to its code through /proc; as root, --engine probe traces it"
        }
        stop::NO_MEMORY => {
            "it had no address space left for the gate; raise its limit (ulimit -v or -l)"
        }
        stop::TAKEN_OVER => "another tracer has attached to it",
        stop::NO_CLOCK => "it disabled the CPU's time stamp counter",
        _ => return None,
    })
}
