//! The ends of processes that are worth a recording of their own.

use tracer_format::recording::Fate;

use crate::session::ProcessExit;

/// From the least to the most worth keeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kill {
    /// By a signal with which a process is asked to end.
    Stopped,
    Killed,
    OutOfMemory,
}

impl Kill {
    pub const ALL: [Self; 3] = [Self::Stopped, Self::Killed, Self::OutOfMemory];

    pub fn of(death: &ProcessExit) -> Option<Self> {
        let Fate::Killed(signal) = death.fate else { return None };
        Some(match i32::from(signal) {
            _ if death.out_of_memory => Self::OutOfMemory,
            // A closed pipe ends a filter, and is no accident.
            libc::SIGPIPE => return None,
            libc::SIGTERM | libc::SIGINT | libc::SIGHUP => Self::Stopped,
            _ => Self::Killed,
        })
    }

    /// As it stands in a file's name.
    pub fn word(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Killed => "killed",
            Self::OutOfMemory => "oom",
        }
    }
}
