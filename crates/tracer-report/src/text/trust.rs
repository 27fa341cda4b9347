//! The "Trust:" line, which says how complete and exact the figures are.

use std::io::{self, Write};

use tracer_analysis::{Assessment, Kind};
use tracer_format::{
    model::{Model, Process},
    recording::{Origin, Sampling},
    units::{count, counted, duration, size},
};

use super::{MIN_ALARM_BYTES, inspection, layout::paragraph};

pub fn write(model: &Model, process: &Process, out: &mut dyn Write) -> io::Result<()> {
    let several = model.processes().nth(1).is_some();
    match clauses(model, process, several).join("; ") {
        nothing if nothing.is_empty() => Ok(()),
        clauses => paragraph(out, &format!("Trust: {clauses}.")),
    }
}

/// The clauses of the line. `several` says whether the report covers other processes too.
pub fn clauses(model: &Model, process: &Process, several: bool) -> Vec<String> {
    let of_inspection = inspection::trust_clauses(model, process);
    if model.snapshot.is_some() {
        return of_inspection;
    }
    let mut clauses = vec![coverage(model, process)];
    if process.origin != Origin::Executed && !process.heap.sites.is_empty() {
        clauses.push("blocks from before the trace are not counted".into());
    }
    if model.since > 0 {
        clauses.push("after --since a free counts for the newest blocks of its stack, so live is the least that it can be".into());
    }
    clauses.extend(tracer_analysis::describe_caveats(model, process));
    clauses.extend(of_inspection);
    clauses.push(losses(model).unwrap_or("nothing lost".into()));
    let flaws = [
        (model.losses.truncated_stacks, "stack", "truncated"),
        (model.losses.guessed_stacks, "stack", "unwound partly by frame pointers"),
        (model.stacks.unresolved_frames, "frame", "without symbols"),
    ];
    let scope = if several { " in all processes" } else { "" };
    let flaws = flaws.into_iter().filter(|&(number, ..)| number > 0);
    clauses.extend(
        flaws.map(|(number, noun, flaw)| format!("{} {flaw}{scope}", counted(number, noun))),
    );
    if let Some(engine) = &process.engine {
        clauses.push(format!("{} engine ({})", process.engine_name(), engine.reason));
    }
    if process.longest_stop > 0 {
        clauses.push(format!(
            "its threads waited at most {} for the gate to go in",
            duration(process.longest_stop)
        ));
    }
    if process.overhead > 0 && !process.probed.is_empty() {
        let share = model.overhead_share(process) * 100.0;
        clauses.push(format!(
            "{} cost it about {} ({share:.0}% of a core)",
            if process.engine_name() == "gate" { "following its mappings" } else { "the probes" },
            duration(process.overhead)
        ));
    }
    clauses
}

fn coverage(model: &Model, process: &Process) -> String {
    let calls = model.counted(process);
    let allocators: Vec<_> = process.allocators().map(|it| it.name()).collect();
    let calls = counted(calls.blocks, "allocation");
    let about = if process.counts_calls() { "" } else { "about " };
    let calls = format!("{about}{calls} from {}", allocators.join(" and "));
    if model.start.sampling == Sampling::Off || process.probed.is_empty() {
        "the heap was not traced".into()
    } else if allocators.is_empty() {
        let probed: Vec<_> = process.probed.iter().map(|it| it.name()).collect();
        format!("no call to {} was seen", probed.join(" or "))
    } else if process.is_sampled() && model.start.sampling == Sampling::All {
        format!("~ marks estimates from {calls}")
    } else if process.is_sampled() {
        let up_to = if model.start.sampling == Sampling::Auto { "up to " } else { "" };
        format!(
            "~ marks estimates from {calls}, sampled {up_to}{} apart (--sample all is exact), and a \
             sampled peak runs high",
            size(process.mean.ceil() as u64)
        )
    } else if tracer_analysis::is_exact(model, process) {
        format!("exact, {calls}")
    } else {
        format!("unsampled but not complete, {calls}")
    }
}

fn losses(model: &Model) -> Option<String> {
    let events = model.losses.of_events().map(|loss| (loss.description, loss.count));
    let all = events
        .into_iter()
        .chain([("stacks lost", model.losses.stacks), ("samples lost", model.lost_samples)])
        .filter(|&(_, number)| number > 0);
    let all: Vec<_> = all.map(|(words, number)| format!("{} {words}", count(number))).collect();
    // The size of the gate's rings is not an option.
    let uses_buffers = model.lost_samples > 0 || !model.processes().all(Process::is_gated);
    let remedy = if uses_buffers { " (raise --buffer-size or --sample)" } else { "" };
    (!all.is_empty()).then(|| format!("{}{remedy}", all.join(", ")))
}

/// Warnings about losses and caveats, for the formats that cannot include them.
pub fn warnings(model: &Model) -> Vec<String> {
    let mut warnings: Vec<_> = losses(model).into_iter().collect();
    let none_seen = model.processes().all(|it| it.heap.sites.is_empty());
    for (process, assessment) in Assessment::all(model, &[]) {
        let verdict = assessment.verdict();
        let blind = verdict.kind == Kind::Unknown
            && model.sources.is_empty()
            && (verdict.bytes >= MIN_ALARM_BYTES || none_seen);
        if blind {
            warnings.push(format!("{}: {}", process.label(), verdict.summary));
        } else {
            let caveats = tracer_analysis::describe_caveats(model, process);
            warnings.extend(caveats.iter().map(|caveat| format!("{}: {caveat}", process.label())));
            let doubt = process.inspection.as_ref().and_then(|it| it.summary.doubt_about_leaks());
            warnings.extend(
                doubt
                    .filter(|_| model.snapshot.is_some())
                    .map(|it| format!("{}: {it}", process.label())),
            );
        }
    }
    warnings
}
