//! How much each suppression has hidden.

use tracer_format::{amount::Amount, model::Model};

use crate::{Assessed, Assessment, View};

/// The views in which a suppression's effect is reported.
pub const SUPPRESSED_VIEWS: [View; 3] = [View::Live, View::Stranded, View::Mapped];

/// What each of `count` suppressions covers in each of [`SUPPRESSED_VIEWS`], over these processes.
pub fn suppression_totals(model: &Model, count: usize, processes: &[Assessed]) -> Vec<[Amount; 3]> {
    let mut totals = vec![[Amount::default(); 3]; count];
    for (process, Assessment { exclusions, .. }) in processes.iter().filter(|_| count > 0) {
        for (at, view) in SUPPRESSED_VIEWS.into_iter().enumerate() {
            for row in view.rows(model, process, None) {
                if let Some(index) = exclusions.suppression(&row) {
                    totals[index][at] += row.amount;
                }
            }
        }
    }
    totals
}
