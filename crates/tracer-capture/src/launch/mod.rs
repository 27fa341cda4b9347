//! Starts the command of `run`, and follows it to its end.

mod interrupted_calls;
mod stop_finder;
mod supervisor;

use std::io;

pub use self::supervisor::{Supervisor, can_ptrace};

/// The signals that `run` passes on to its command.
pub const FORWARDED_SIGNALS: [i32; 6] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2];

/// What becomes of the command.
pub enum Progress {
    Started(u32),
    /// It received one of [`FORWARDED_SIGNALS`].
    Signalled(i32),
    /// `exec` failed.
    NotStarted(io::Error),
    /// With the status that `wait` gave.
    Ended(i32),
    /// The processes that it started have ended too.
    AllEnded,
}
