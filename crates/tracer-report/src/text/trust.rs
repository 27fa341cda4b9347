//! The last paragraph of a report, which says how complete and exact the figures are.

use std::io::{self, Write};

use tracer_analysis::{Assessment, Kind, View};
use tracer_format::{
    model::{Model, Process},
    recording::{Origin, Sampling},
    units::{count, counted, duration, size},
};

use super::{MIN_ALARM_BYTES, inspection, layout::paragraph};

pub fn write(model: &Model, process: &Process, out: &mut dyn Write) -> io::Result<()> {
    let several = model.processes().nth(1).is_some();
    match sentences(model, process, several).join(" ") {
        nothing if nothing.is_empty() => Ok(()),
        sentences => paragraph(out, &sentences),
    }
}

/// `several` says whether the report covers other processes too.
pub fn sentences(model: &Model, process: &Process, several: bool) -> Vec<String> {
    // Any other first word may be the name of a file or a function.
    const ORDINARY_WORDS: &str =
        "a all an any about blocks after figures following it its no not only some the there this";
    let sentence = |mut clause: String| {
        if ORDINARY_WORDS.split(' ').any(|word| clause.split(' ').next() == Some(word)) {
            clause[..1].make_ascii_uppercase();
        }
        clause + "."
    };
    clauses(model, process.unfiltered(), several).into_iter().map(sentence).collect()
}

fn clauses(model: &Model, process: &Process, several: bool) -> Vec<String> {
    let of_inspection = inspection::trust_clauses(model, process);
    if model.snapshot.is_some() {
        return of_inspection;
    }
    let mut clauses = vec![coverage(model, process)];
    if process.origin != Origin::Executed && !process.heap.sites.is_empty() {
        let start = if model.since > 0 { "--since" } else { "the trace" };
        clauses.push(format!("blocks from before {start} are not counted"));
    }
    if model.since > 0 {
        clauses.push("after --since a free counts for the newest blocks of its stack, so live is the least that it can be".into());
    }
    clauses.extend(tracer_analysis::describe_caveats(model, process));
    clauses.extend(of_inspection);
    clauses.extend(losses(model).map(|losses| format!("the trace is incomplete: {losses}")));
    let flaws = [
        (model.losses.truncated_stacks, "stack", ["is", "are"], "truncated"),
        (model.losses.guessed_stacks, "stack", ["was", "were"], "unwound partly by frame pointers"),
        (model.stacks.unresolved_frames, "frame", ["has", "have"], "no symbol"),
    ];
    let scope = if several { " in all processes" } else { "" };
    let flaws = flaws.into_iter().filter(|&(number, ..)| number > 0);
    clauses.extend(flaws.map(|(number, noun, verbs, flaw)| {
        format!("{}{scope} {} {flaw}", counted(number, noun), verbs[usize::from(number > 1)])
    }));
    if let Some(engine) = process.engine.as_ref().filter(|_| !process.probed.is_empty()) {
        let name = if process.engine_name() == "gate" { "the gate" } else { "probes" };
        clauses.push(format!("it was traced with {name}, because {}", engine.reason));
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
    let allocators: Vec<_> = process.allocators().map(|it| it.name()).collect();
    // The counters are read less often than the ticks are written.
    let is_part = model.since > 0 || model.ends_at_until;
    let calls =
        if is_part { View::Allocated.total(model, process, None) } else { model.counted(process) }
            .blocks;
    let (about, were) = (
        if process.counts_calls() && !(is_part && process.is_sampled()) { "" } else { "about " },
        if calls == 1 { "was" } else { "were" },
    );
    let calls =
        format!("{about}{} from {}", counted(calls, "allocation"), allocators.join(" and "));
    if model.start.sampling == Sampling::Off || process.probed.is_empty() {
        "the heap was not traced".into()
    } else if allocators.is_empty() {
        let probed: Vec<_> = process.probed.iter().map(|it| it.name()).collect();
        format!("no call to {} was seen", probed.join(" or "))
    } else if process.is_sampled() && model.start.sampling == Sampling::All {
        format!("figures with ~ are estimated from a part of {calls}")
    } else if process.is_sampled() {
        let up_to = if model.start.sampling == Sampling::Auto { "up to " } else { "" };
        format!(
            "figures with ~ are estimated from samples of {calls}, taken {up_to}{} apart. A sampled peak \
             tends to be too high. --sample all is exact",
            size(process.mean.ceil() as u64)
        )
    } else if tracer_analysis::is_exact(model, process) {
        format!("all {calls} {were} recorded")
    } else {
        format!("{calls} {were} recorded without sampling, but others may be missing")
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
