//! How a process ended, in words.

use tracer_format::{
    amount::about,
    model::{Model, Process},
    recording::Fate,
    units::size,
};

/// A recording has Linux's signal numbers, whichever system reads it.
fn signal_name(number: u8) -> Option<&'static str> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
                         STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO \
                         PWR SYS";
    NAMES.split(' ').nth(usize::from(number).checked_sub(1)?)
}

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
        Some(Fate::Killed(signal)) => match signal_name(signal) {
            Some(name) => format!("was killed by SIG{name}"),
            None => format!("was killed by signal {signal}"),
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
pub fn exit_summary(model: &Model, process: &Process) -> String {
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
