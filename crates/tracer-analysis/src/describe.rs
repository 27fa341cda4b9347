//! Phrases that reports, logs and the verdict share: a process, its end, and what its trace missed.

use tracer_format::{
    amount::about,
    ids::Nanos,
    model::{Model, Process},
    recording::{Caveat, Fate, Limit, Sampling},
    units::{duration, size},
};

use crate::{
    coverage::{BlindSpot, DataGap},
    languages::missing_frames,
};

/// A recording has Linux's signal numbers, whichever system reads it.
fn signal_name(number: u8) -> Option<&'static str> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
                         STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO \
                         PWR SYS";
    NAMES.split(' ').nth(usize::from(number).checked_sub(1)?)
}

/// The process's name, pid and container.
pub fn describe_process(process: &Process) -> String {
    let place = process.container_label().map(|it| format!(", container {it}")).unwrap_or_default();
    format!("{} (pid {}{place})", process.name, process.pid)
}

/// How the process ended, as a phrase that follows its name.
pub fn describe_ending(model: &Model, process: &Process) -> String {
    match process.fate {
        _ if process.out_of_memory => "was killed by the OOM killer".into(),
        Some(Fate::Exited(status)) => format!("exited with status {status}"),
        Some(Fate::Killed(signal)) => match signal_name(signal) {
            Some(name) => format!("was killed by SIG{name}"),
            None => format!("was killed by signal {signal}"),
        },
        Some(Fate::Replaced) => "called exec".into(),
        Some(Fate::Unknown) => "ended, it is not known how".into(),
        None if model.ends_at_until => "was still running at --until".into(),
        None if model.complete => "was left running".into(),
        None if model.is_truncated() => "was running when the recording was cut".into(),
        None => "is running".into(),
    }
}

/// Why a process has no inspection of its heap, as a clause.
pub fn why_not_inspected(model: &Model, process: &Process) -> String {
    match (&process.not_inspected, process.fate, process.caveats.first()) {
        _ if model.since > 0 || model.ends_at_until => {
            "an inspection covers the whole trace, so leave --since and --until out".into()
        }
        (Some(reason), ..) => reason.clone(),
        _ if model.is_truncated_during(process) => "the recording is cut short".into(),
        (_, Some(Fate::Killed(_)), _) => format!(
            "it {}; have it exit, or use `tracer snapshot` while it runs",
            describe_ending(model, process)
        ),
        (_, Some(Fate::Replaced), _) => "it called exec".into(),
        (.., Some(caveat)) => describe_caveat(caveat),
        _ => "the trace did not see it at its end; use `tracer run --inspect always`, or \
              `tracer snapshot` while it runs"
            .into(),
    }
}

/// One line for the log when a process ends.
pub fn exit_summary(model: &Model, process: &Process) -> String {
    let resident = process.memory.last().map_or(0, |memory| memory.resident);
    format!(
        "{} {}, with {}{} of traced heap and {} last seen resident",
        describe_process(process),
        describe_ending(model, process),
        about(process.is_sampled()),
        size(process.heap.live_bytes),
        size(resident)
    )
}

/// What the figures do not cover and what to do about it, as a clause.
pub fn describe_caveat(caveat: &Caveat) -> String {
    describe_limit(&caveat.limit, caveat.time)
}

/// What a process's figures do not cover.
pub fn describe_caveats(model: &Model, process: &Process) -> Vec<String> {
    const THINNED: &str = "the command had more live blocks than --max-tracked, so only a random \
                           part of them was kept, and the figures are estimates (raise it for exact ones)";
    let is_thinned = model.start.sampling == Sampling::All && process.is_sampled();
    let others =
        is_thinned.then(|| THINNED.into()).into_iter().chain(missing_frames(model, process));
    process.caveats.iter().map(describe_caveat).chain(others).collect()
}

/// As [`describe_caveat`], for a limit that has applied from the time `since`.
pub fn describe_limit(limit: &Limit, since: Nanos) -> String {
    match limit {
        Limit::ProbedLate => "it ran for a moment before its allocator was traced, so its first \
                              blocks may be missing (`tracer run` misses none)"
            .into(),
        Limit::ProbesMoved => format!(
            "the thread that its probes hung on exited at {}, so it ran unseen for a moment and the \
             blocks from before count as freed",
            duration(since)
        ),
        Limit::TooCostly(share) => format!(
            "the probes were taken off at {} for costing it {:.0}% of a core, and while they are off \
             its heap is judged by how its allocator's memory grows (--max-overhead off accepts the cost)",
            duration(since),
            share * 100.0
        ),
        Limit::ProbedInTurns => format!(
            "from {} on it was probed in turns, and the blocks from before the last turn count as \
             freed",
            duration(since)
        ),
        Limit::GoHeap => "it is a Go program, whose heap never passes through malloc (use its \
                          pprof heap profile for that)"
            .into(),
        Limit::NoSymbols => {
            "it is static and stripped, so its allocator cannot be found (trace an \
                             unstripped build, or install its debug file)"
                .into()
        }
        Limit::EventsPartial => "its threads came and went too fast to be sure that all have the perf events (`tracer run` misses none)".into(),
        Limit::NotProbed(reason) => reason.clone(),
    }
}

/// A sentence without its full stop.
pub fn describe_blind_spot(blind_spot: &BlindSpot) -> String {
    match blind_spot {
        BlindSpot::SamplingOff => "The heap was not traced, because of --sample off".into(),
        BlindSpot::Hidden(caveat) => format!("Its heap cannot be seen: {}", describe_caveat(caveat)),
        BlindSpot::NoAllocator => "No allocator was found in it, so its heap was not seen; docs/allocators.md lists those that can be".into(),
        BlindSpot::NoAllocations => "No allocation was seen: it was idle, or it takes its memory from somewhere other than malloc".into(),
    }
}

/// A clause that can follow "but".
pub fn describe_data_gap(gap: DataGap) -> &'static str {
    match gap {
        DataGap::EventsLost | DataGap::GateLostEvents => "events were lost",
        DataGap::ProbesRemoved => "the probes were taken off early",
        DataGap::PartlyProbed => "not all of its allocator was traced",
        DataGap::GateLeftOut => "a part of its run was not traced",
    }
}

pub fn remedy_for_data_gap(gap: DataGap) -> &'static str {
    match gap {
        DataGap::EventsLost => "Raise --buffer-size.",
        DataGap::ProbesRemoved => {
            "Pass --max-overhead off. `tracer doctor --pid` says why the gate was not used."
        }
        DataGap::PartlyProbed => "`tracer doctor --pid` says why.",
        DataGap::GateLostEvents => "Raise --sample, or use --engine probe as root.",
        DataGap::GateLeftOut => "The Trust line says why, as do the caveats in JSON.",
    }
}
