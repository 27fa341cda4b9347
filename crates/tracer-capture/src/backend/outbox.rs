//! The channel by which user space adds its own events and inputs to those of a backend.

use std::sync::mpsc::{self, Receiver, Sender};

use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::{Caveat, Limit, Record},
};

use crate::{
    clock::Clock,
    event::{Event, Fact, Input, Kind},
};

pub(crate) enum Message {
    /// Passed on as soon as it is read.
    Input(Input),
    /// Passed on after every event from before `sent`.
    Event { sent: Nanos, event: Event },
}

#[derive(Clone)]
pub struct Outbox {
    pub clock: Clock,
    messages: Sender<Message>,
}

impl Outbox {
    pub(crate) fn new(clock: Clock) -> (Self, Receiver<Message>) {
        let (messages, receiver) = mpsc::channel();
        (Self { clock, messages }, receiver)
    }

    pub fn send(&self, input: impl Into<Input>) {
        self.post(Message::Input(input.into()));
    }

    /// Sends a record about a process.
    pub fn note(&self, process: ProcessId, record: impl Into<Record>) {
        self.send(Fact::ProcessRecord(process, record.into()));
    }

    /// Records a limit of the process's figures.
    pub fn caveat(&self, process: ProcessId, limit: Limit) {
        self.note(process, Caveat { process, time: self.clock.now(), limit });
    }

    /// Sends an event that happens now.
    pub fn event(&self, process: ProcessId, kind: Kind) {
        self.late_event(Event { time: self.clock.now(), process, kind });
    }

    /// Sends an event that keeps its own time, but is ordered as if it happened now.
    pub fn late_event(&self, event: Event) {
        self.post(Message::Event { sent: self.clock.now(), event });
    }

    fn post(&self, message: Message) {
        // The receiver is gone only once the trace has ended.
        let _ = self.messages.send(message);
    }
}
