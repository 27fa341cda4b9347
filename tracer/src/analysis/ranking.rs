//! The order of processes in a report.

use std::cmp::Reverse;

use super::{Assessment, View};
use crate::{
    model::{Model, Process},
    recording::Fate,
};

/// The process that most needs a look comes first.
pub fn rank_processes(model: &Model, view: View) -> Vec<(&Process, Assessment<'_>)> {
    let mut ranked: Vec<_> = model.processes().map(|it| (it, Assessment::of(model, it))).collect();
    ranked.sort_by_cached_key(|(process, assessment)| {
        let volume = (view.total(model, process).bytes, process.cells.len());
        let lasting = process.fate != Some(Fate::Replaced);
        Reverse((process.out_of_memory, assessment.verdict().bytes, lasting, volume))
    });
    ranked
}
