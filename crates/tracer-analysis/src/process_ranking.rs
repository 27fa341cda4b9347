//! The order of processes in a report.

use std::cmp::Reverse;

use tracer_format::{
    ids::{Nanos, SECOND},
    model::{Model, Process},
    recording::{Fate, Limit},
};

use crate::{Assessment, View, suppress::Suppression};

/// In the agent's reports, processes that ended longer ago than this are listed last.
const RECENT: Nanos = 600 * SECOND;

/// A process with its assessment.
pub type Assessed<'a> = (&'a Process, Assessment<'a>);

/// The OOM killer's last victim comes first, followed by the processes whose verdicts explain the
/// most. A process that could not be traced comes before those in which nothing was found.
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
        let volume = (view.total(model, process, None).bytes, process.heap.sites.len());
        let is_final_image = process.fate != Some(Fate::Replaced);
        let is_untraced = process.caveats.iter().any(|it| matches!(it.limit, Limit::NotProbed(_)));
        Reverse((
            is_recent(process),
            Some(process.id) == victim,
            assessment.verdict().bytes,
            is_final_image,
            is_untraced,
            volume,
        ))
    });
    ranked
}
