//! The order of processes in a report.

use std::cmp::Reverse;

use super::{Assessment, View};
use crate::{
    ids::{Nanos, SECOND},
    model::{Model, Process},
    recording::Fate,
};

/// In the agent's reports, processes that ended longer ago make way for the present.
const RECENT: Nanos = 600 * SECOND;

/// The OOM killer's last victim comes first, and then those whose verdicts explain the most.
pub fn rank_processes(model: &Model, view: View) -> Vec<(&Process, Assessment<'_>)> {
    let mut ranked: Vec<_> = model.processes().map(|it| (it, Assessment::of(model, it))).collect();
    let is_recent = |it: &Process| {
        model.rolled.is_none() || model.now.saturating_sub(model.end_of(it)) < RECENT
    };
    let victim =
        model.processes().filter(|it| it.out_of_memory).max_by_key(|it| it.ended).map(|it| it.id);
    ranked.sort_by_cached_key(|(process, assessment)| {
        let volume = (view.total(model, process).bytes, process.cells.len());
        let lasting = process.fate != Some(Fate::Replaced);
        Reverse((
            is_recent(process),
            Some(process.id) == victim,
            assessment.verdict().bytes,
            lasting,
            volume,
        ))
    });
    ranked
}
