//! How a process ended, in words.

use nix::sys::signal::Signal;

use crate::{
    amount::about,
    model::{Model, Process},
    recording::Fate,
    units::size,
};

/// Its name, pid and container.
pub fn subject(process: &Process) -> String {
    let place = process.container_label().map(|it| format!(", container {it}")).unwrap_or_default();
    format!("{} (pid {}{place})", process.name, process.pid)
}

/// Words that follow its name.
pub fn ending(model: &Model, process: &Process) -> String {
    match process.fate {
        _ if process.out_of_memory => "was killed by the OOM killer".into(),
        Some(Fate::Exited(status)) => format!("exited with status {status}"),
        Some(Fate::Killed(signal)) => match Signal::try_from(i32::from(signal)) {
            Ok(signal) => format!("was killed by {signal}"),
            Err(_) => format!("was killed by signal {signal}"),
        },
        Some(Fate::Replaced) => "called exec".into(),
        Some(Fate::Unknown) => "ended, it is not known how".into(),
        None if model.goes_on => "was still running at --until".into(),
        None if model.complete => "was left running".into(),
        None if model.is_cut() => "was running when the recording was cut".into(),
        None => "is running".into(),
    }
}

/// One line for a log.
pub fn obituary(model: &Model, process: &Process) -> String {
    let resident = process.memory.last().map_or(0, |memory| memory.resident);
    format!(
        "{} {}, with {}{} of traced heap and {} last seen resident",
        subject(process),
        ending(model, process),
        about(process.is_sampled()),
        size(process.heap.live_bytes),
        size(resident)
    )
}
