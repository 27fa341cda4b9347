//! The order of processes in a report.

use std::cmp::Reverse;

use tracer_format::{
    ids::{Nanos, SECOND},
    model::{Model, Process},
    recording::{Fate, Limit},
};

use crate::{Assessment, Kind, View, suppress::Suppression};

/// In the agent's reports, processes that ended longer ago than this are listed last.
const RECENT: Nanos = 600 * SECOND;

/// Programs that mostly start the one that the user cares about.
const LAUNCHERS: [&str; 12] = [
    "sh", "dash", "bash", "zsh", "ksh", "busybox", "env", "timeout", "nice", "sudo", "make",
    "xargs",
];
/// What a launcher loses or keeps below this size says nothing about the user's program.
const MIN_LAUNCHER_BYTES: u64 = 64 << 10;
/// The program's file is among the outermost frames of nearly every stack.
const STACKS_TO_READ: usize = 8;

/// A shell takes the name of the script that it runs, so it is known by its file.
fn is_launcher(model: &Model, process: &Process) -> bool {
    let stacks = process.heap.sites.keys().rev().take(STACKS_TO_READ);
    let mut roots = stacks.filter_map(|&(_, stack)| model.stacks.places(stack).first().copied());
    LAUNCHERS.contains(&process.name.as_str())
        || roots.any(|root| LAUNCHERS.contains(&root.module.as_str()))
}

/// A process with its assessment.
pub type Assessed<'a> = (&'a Process, Assessment<'a>);

/// The OOM killer's last victim comes first, followed by the processes whose verdicts explain the
/// most. A process that could not be traced comes before those in which nothing was found.
/// A wrapper script comes after the programs that it starts, unless it grows itself.
pub fn rank_processes<'a>(
    model: &'a Model,
    view: View,
    suppressions: &[Suppression],
) -> Vec<Assessed<'a>> {
    let mut ranked: Vec<_> = Assessment::all(model, suppressions).collect();
    let is_recent = |process: &Process| {
        model.summary_end.is_none() || model.now.saturating_sub(model.end_of(process)) < RECENT
    };
    let victim =
        model.processes().filter(|it| it.out_of_memory).max_by_key(|it| it.ended).map(|it| it.id);
    ranked.sort_by_cached_key(|(process, assessment)| {
        let (verdict, is_over) = (assessment.verdict(), process.ended.is_some());
        let is_wrapper = verdict.bytes < MIN_LAUNCHER_BYTES
            && verdict.per_second.is_none_or(|rate| rate <= 0 || verdict.kind != Kind::HeapGrowth)
            && is_launcher(model, process);
        // What a process left to the kernel says little about its size.
        let view = if view == View::Live && is_over { View::Peak } else { view };
        let volume = (view.total(model, process, None).bytes, process.heap.sites.len());
        let is_final_image = process.fate != Some(Fate::Replaced);
        let is_untraced = process.caveats.iter().any(|it| matches!(it.limit, Limit::NotProbed(_)));
        Reverse((
            is_recent(process),
            Some(process.id) == victim,
            !is_wrapper,
            verdict.bytes,
            is_final_image,
            is_untraced,
            volume,
        ))
    });
    ranked
}
