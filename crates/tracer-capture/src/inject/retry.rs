//! Retries an operation on a running process after a transient failure.

use std::{fmt, time::Duration};

use anyhow::Result;

const MAX_RETRIES: u32 = 18;

/// An error that may not recur, so that [`retry`] makes another attempt.
#[derive(Debug)]
pub struct Transient(pub &'static str);

impl fmt::Display for Transient {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

impl std::error::Error for Transient {}

/// Runs `attempt` until it succeeds, fails with an error other than [`Transient`], or has been
/// retried [`MAX_RETRIES`] times.
///
/// `attempt` receives the time that it may wait for threads to stop. The time starts short and
/// grows, because the threads that have already stopped are held up for as long.
pub fn retry<T>(mut attempt: impl FnMut(Duration) -> Result<T>) -> Result<T> {
    let mut number = 0;
    loop {
        match attempt(Duration::from_millis(10 << (number / 3))) {
            Err(error) if error.is::<Transient>() && number < MAX_RETRIES => number += 1,
            result => return result,
        }
        std::thread::sleep(Duration::from_millis(number.into()));
    }
}
