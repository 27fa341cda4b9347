//! What other threads ask of the control loop.

use tracer_format::ids::{Nanos, ProcessId};

use crate::{
    event::{Event, Kind},
    ledger::Request,
};

pub enum Order {
    /// Since `time`, this pid is a new process or has mapped new code.
    CodeChanged {
        pid: u32,
        time: Nanos,
    },
    /// The same for a process that is known. It says nothing about a later program of its pid.
    Reexamine {
        process: ProcessId,
        time: Nanos,
    },
    /// This pid runs a new program.
    Executed(u32),
    ThreadStarted(u32),
    ThreadExiting(u32),
    Ended(ProcessId),
    Steer(Request),
    /// Take the probes off a process, because they cost it `share` of a core.
    PauseHeap {
        process: ProcessId,
        share: f64,
    },
    Stop,
}

impl Order {
    /// Gives the orders that an event calls for. A thread that is `held` needs none, because its
    /// ptracer acts before it runs on.
    pub fn after(event: &Event, mut give: impl FnMut(Self)) {
        match event.kind {
            Kind::Fork { pid, held: false, .. } | Kind::Map { pid, held: false, .. } => {
                give(Self::CodeChanged { pid, time: event.time })
            }
            Kind::ThreadStart { tid, .. } => give(Self::ThreadStarted(tid)),
            Kind::ThreadExit { tid, held: false, .. } => give(Self::ThreadExiting(tid)),
            Kind::Exec { replaced, pid, held, .. } => {
                let executed = (!held).then_some(Self::Executed(pid));
                executed.into_iter().chain(replaced.map(Self::Ended)).for_each(give)
            }
            Kind::ProcessEnd { .. } => give(Self::Ended(event.process)),
            _ => {}
        }
    }
}
