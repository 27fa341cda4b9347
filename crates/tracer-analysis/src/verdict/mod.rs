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

use tracer_format::model::{Model, Place, Process};

pub use self::conclusion::Kind;
use self::{
    conclusion::{Conclusion, Diagnosis},
    evidence::{Attribution, Evidence, LongestTraced},
    wording::{Context, Sentences},
};
use crate::{accounting::Accounting, exclusions::Exclusions, suppress::Suppression};

/// One conclusion about a process, ready to be reported.
pub struct Finding<'a> {
    pub kind: Kind,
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
}

impl<'a> Finding<'a> {
    fn new(model: &'a Model, process: &'a Process, conclusion: &Conclusion) -> Self {
        let attribution = Attribution::of(model, process, &conclusion.rows).unwrap_or_default();
        let context = Context {
            sampled: process.is_sampled(),
            heap_window: model.heap_window(process),
            recording_continues: model.ends_at_until,
        };
        let Sentences { summary, next } = wording::sentences(conclusion, &attribution, &context);
        let per_second = match conclusion.diagnosis {
            Diagnosis::SharedMemoryGrowing { per_second } => Some(per_second as i64),
            // These stacks are from the heap's peak, so their present rate says nothing.
            Diagnosis::AllocatorRetention(_) => None,
            _ => attribution.per_second,
        };
        let (kind, bytes) = (conclusion.diagnosis.kind(), conclusion.bytes);
        Self { kind, bytes, summary, next, stack: attribution.stack, per_second }
    }
}

/// Everything that the analysis concludes about one process.
pub struct Assessment<'a> {
    /// Ordered by the bytes that they explain, and never empty.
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
        let findings = conclusions.iter().map(|it| Finding::new(model, process, it)).collect();
        Self { findings, exclusions, accounting }
    }

    /// The finding that explains the most.
    pub fn verdict(&self) -> &Finding<'a> {
        &self.findings[0]
    }
}
