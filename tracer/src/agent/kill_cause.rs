//! Classifies the killing of a traced process, after which the agent saves the recording.

use tracer_format::recording::Fate;

use crate::session::ProcessExit;

/// Ordered by severity. Recordings with a more severe cause are kept longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KillCause {
    /// Ended by a signal that asks a process to exit: SIGTERM, SIGINT or SIGHUP.
    Stopped,
    Killed,
    OutOfMemory,
}

#[derive(Clone, Copy)]
pub struct KilledProcess {
    pub cause: KillCause,
    pub pid: u32,
}

impl KillCause {
    pub const ALL: [Self; 3] = [Self::Stopped, Self::Killed, Self::OutOfMemory];

    pub fn of(exit: &ProcessExit) -> Option<Self> {
        let Fate::Killed(signal) = exit.fate else { return None };
        Some(match i32::from(signal) {
            _ if exit.out_of_memory => Self::OutOfMemory,
            // SIGPIPE is the normal way for a command in a pipeline to end.
            libc::SIGPIPE => return None,
            libc::SIGTERM | libc::SIGINT | libc::SIGHUP => Self::Stopped,
            _ => Self::Killed,
        })
    }

    /// The name used in the recording's file name and in the `/recordings` listing.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Killed => "killed",
            Self::OutOfMemory => "oom",
        }
    }
}
