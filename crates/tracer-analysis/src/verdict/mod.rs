//! The verdict on a process, reached in three steps:
//!
//! 1. [`evidence`] gathers numbers, with their sampling error, from the model.
//! 2. [`rules`] holds the thresholds, and turns evidence into typed [`conclusion`]s.
//! 3. [`wording`] turns each conclusion into sentences.
//!
//! To add a verdict, add a `Diagnosis` in `conclusion.rs`, a rule that reaches it, and its wording.

mod conclusion;
mod evidence;
mod rules;
#[cfg(test)]
mod tests;
mod wording;

use tracer_format::{
    model::{Model, Place, Process},
    recording::Layer,
};

pub use self::conclusion::Kind;
use self::{
    conclusion::{Conclusion, Diagnosis},
    evidence::{Attribution, Evidence, LongestTraced, ProofEvidence, Proved},
    wording::{Context, Sentences},
};
use crate::{
    accounting::Accounting,
    exclusions::Exclusions,
    languages::missing_frames,
    suppress::Suppression,
    view::{Row, View},
};

/// One conclusion about a process, ready to be reported.
pub struct Finding<'a> {
    pub kind: Kind,
    /// The view that shows its stacks, if that is not `live`.
    pub view: Option<View>,
    /// Its mappings if they were unmapped as the process ended, so that no view has them.
    pub unmapped: Vec<Row>,
    /// How much memory the finding explains.
    pub bytes: u64,
    /// What was found, as a sentence.
    pub summary: String,
    /// What to do about it. Empty if there is nothing to do.
    pub next: String,
    /// The stack that holds the most, from root to leaf.
    pub stack: Vec<&'a Place>,
    /// The growth rate in bytes.
    pub per_second: Option<i64>,
    /// How many of its bytes are proved lost, if the heap was inspected.
    pub leaked: Option<u64>,
    /// The test that made its blocks.
    pub test: Option<String>,
}

impl<'a> Finding<'a> {
    fn new(
        model: &'a Model,
        process: &'a Process,
        conclusion: &Conclusion,
        evidence: &Evidence<'a>,
    ) -> Self {
        let are_lost = conclusion.diagnosis.kind() == Kind::Leak;
        let attribution =
            Attribution::of(model, process, &conclusion.rows, are_lost).unwrap_or_default();
        let proved = evidence.proof.as_ref().map(|proof| proved(conclusion, evidence, proof));
        let leaked = proved.as_ref().map(|proved| proved.lost_bytes);
        let context = Context {
            proved: proved.unwrap_or_default(),
            is_snapshot: evidence.process.is_snapshot,
            was_not_inspected: process.not_inspected.is_some(),
            sampled: process.is_sampled(),
            mean: process.mean,
            heap_window: model.heap_window(process),
            recording_continues: model.ends_at_until,
            runtime: evidence.process.runtime,
            pid: process.pid,
            missing_frames: missing_frames(model, process),
        };
        let Sentences { summary, next } = wording::sentences(conclusion, &attribution, &context);
        let per_second = match conclusion.diagnosis {
            Diagnosis::SharedMemoryGrowing { per_second }
            | Diagnosis::KernelMemoryGrowing { per_second, .. }
            | Diagnosis::MappedUntilExit { per_second, .. }
            | Diagnosis::GrewUntilExit { per_second, .. } => Some(per_second as i64),
            // These stacks are from the heap's peak, so their present rate says nothing.
            Diagnosis::AllocatorRetention(_) => None,
            Diagnosis::LeakedUntraced => None,
            _ => attribution.per_second,
        };
        let (kind, bytes) = (conclusion.diagnosis.kind(), conclusion.bytes);
        Self {
            kind,
            view: conclusion.diagnosis.view(),
            unmapped: match conclusion.diagnosis {
                Diagnosis::MappedUntilExit { .. } => conclusion.rows.clone(),
                _ => Vec::new(),
            },
            bytes,
            summary,
            next,
            stack: attribution.stack,
            per_second,
            leaked,
            test: attribution.test,
        }
    }
}

/// What the inspection says about the blocks of a conclusion.
fn proved<'a>(
    conclusion: &Conclusion,
    evidence: &Evidence,
    proof: &ProofEvidence<'a>,
) -> Proved<'a> {
    let is_of_heap = conclusion.rows.first().is_some_and(|row| row.layer == Layer::Heap)
        && !matches!(conclusion.diagnosis, Diagnosis::GrewUntilExit { .. });
    match conclusion.diagnosis.kind() {
        Kind::Leak => Proved { lost_bytes: conclusion.bytes, ..Proved::default() },
        Kind::NoGrowth => proof.about(&evidence.heap.blocks.rows),
        Kind::HeapGrowth | Kind::Outlived | Kind::Unknown if is_of_heap => {
            proof.about(&conclusion.rows)
        }
        _ => Proved::default(),
    }
}

/// Everything that the analysis concludes about one process.
pub struct Assessment<'a> {
    /// The most important first, and never empty.
    pub findings: Vec<Finding<'a>>,
    pub exclusions: Exclusions,
    pub accounting: Option<Accounting>,
}

impl<'a> Assessment<'a> {
    pub fn of(model: &'a Model, process: &'a Process, suppressions: &[Suppression]) -> Self {
        Self::new(model, process, suppressions, &LongestTraced::default())
    }

    /// Assesses each process that the model lists.
    pub fn all(
        model: &'a Model,
        suppressions: &[Suppression],
    ) -> impl Iterator<Item = (&'a Process, Self)> {
        let longest_traced = LongestTraced::default();
        model
            .processes()
            .map(move |process| (process, Self::new(model, process, suppressions, &longest_traced)))
    }

    fn new(
        model: &'a Model,
        process: &'a Process,
        suppressions: &[Suppression],
        longest_traced: &LongestTraced,
    ) -> Self {
        let process = process.unfiltered();
        let exclusions = Exclusions::find(model, process, suppressions);
        let accounting = Accounting::of(model, process);
        let evidence = Evidence::gather(model, process, &exclusions, accounting, longest_traced);
        let conclusions = rules::conclude(&evidence);
        let findings =
            conclusions.iter().map(|it| Finding::new(model, process, it, &evidence)).collect();
        Self { findings, exclusions, accounting }
    }

    /// The finding that explains the most.
    pub fn verdict(&self) -> &Finding<'a> {
        &self.findings[0]
    }
}
