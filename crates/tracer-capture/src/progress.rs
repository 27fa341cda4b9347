//! What the caller of [`Capture::launch`](crate::Capture::launch) hears of its command.

use std::io;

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
