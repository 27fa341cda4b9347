//! The output formats of tracer, with one module for each format.
//!
//! [`write()`] renders a model in the [`Format`] that the [`Options`] select. All formats read the
//! same filtered model through the views of `tracer-analysis`, so their figures agree. [`diff`]
//! compares two recordings, and [`pprof`] also builds the agent's profiles.
//!
//! To add a format, write a module with a `write` function, add it to [`Format`], and call it from
//! [`write()`]. This crate does not depend on an operating system or a CPU architecture.

pub mod diff;
mod folded;
mod html;
mod json;
mod options;
pub mod pprof;
mod speedscope;
mod svg;
#[cfg(test)]
mod tests;
mod text;
mod weights;

use std::io::{self, Write};

use tracer_analysis::budget::Outcome;
use tracer_format::model::Model;

pub use self::{
    options::{Format, Options, missing_layer, missing_view, parse_view},
    text::warnings,
};

/// Writes the report in the format that `options` selects.
pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let write = match options.format {
        Format::Html => return html::write(model, options, out),
        Format::Text => text::write,
        Format::Json => json::write,
        Format::Folded => folded::write,
        Format::Svg => svg::write,
        Format::Pprof => pprof::write,
        Format::Speedscope => speedscope::write,
    };
    write(&options.filter.apply(model), options, out)
}

impl Options {
    /// The worst outcome among the budgets, and the text that reports the budgets and suppressions.
    pub fn outcome(&self, model: &Model) -> (Outcome, String) {
        if self.budgets.is_empty() && self.suppressions.is_empty() {
            return (Outcome::Met, String::new());
        }
        let model = &*self.filter.apply(model);
        let (assessed, mut text) = (self.assess(model), Vec::new());
        let budget_results = self.budget_results(model, &assessed);
        let _ = text::budgets::write(model, self, &assessed, &budget_results, &mut text);
        (
            budget_results.iter().map(|it| it.outcome).max().unwrap_or(Outcome::Met),
            String::from_utf8_lossy(&text).into(),
        )
    }
}
