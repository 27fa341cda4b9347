//! Reports that compare two recordings.

mod json;
mod text;

use std::io::{self, Write};

use tracer_analysis::{Unit, View, budget::Outcome, diff::Comparison};
use tracer_format::{model::Model, units::signed_size};

use super::{Format, Options, folded, svg};

/// The result of checking `--max-growth`.
struct GrowthResult {
    limit: u64,
    outcome: Outcome,
    reason: String,
}

pub struct Diff<'a> {
    comparison: Comparison<'a>,
    options: &'a Options,
    growth: Option<GrowthResult>,
}

impl<'a> Diff<'a> {
    pub const FORMATS: [Format; 4] = [Format::Text, Format::Json, Format::Svg, Format::Folded];

    /// `unmatched` says which filter matches nothing in the second recording.
    pub fn new(
        models: [&'a Model; 2],
        options: &'a Options,
        max_growth: Option<u64>,
        unmatched: Option<String>,
    ) -> Self {
        let pools = models.map(|it| options.pool(it));
        let mut comparison =
            Comparison::of(models, options.view, options.unit, pools, &options.suppressions);
        comparison.doubts.extend(unmatched.map(|it| format!("in the second recording: {it}")));
        let growth = max_growth.map(|limit| {
            let (outcome, reason) = comparison.check(limit);
            GrowthResult { limit, outcome, reason }
        });
        Self { comparison, options, growth }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match self.options.format {
            Format::Json => json::write(self, out),
            Format::Folded => self.lines().iter().try_for_each(|line| writeln!(out, "{line}")),
            Format::Svg => {
                let key = "Widths are of the second recording. Red grew, blue shrank, and white is the same or within the sampling error.";
                svg::draw(&self.lines(), self.headline(), key.into(), self.options.unit.name(), out)
            }
            _ => text::write(self, out),
        }
    }

    /// Folded stacks with the values before and after. A change within the sampling error is
    /// written as no change.
    fn lines(&self) -> Vec<String> {
        let unit = self.options.unit;
        let lines = self.comparison.stacks.iter().map(|(names, stack)| {
            let change = stack.change;
            let [before, after] = change.sides.map(|it| unit.of(it.amount));
            format!(
                "{} {} {after}",
                folded::stack(names),
                if change.is_real(unit) { before } else { after }
            )
        });
        let mut lines: Vec<_> = lines.filter(|it| !it.ends_with(" 0 0")).collect();
        lines.sort_unstable();
        lines
    }

    fn format_value(&self, change: i128) -> String {
        if self.options.unit == Unit::Bytes {
            signed_size(change)
        } else {
            format!("{change:+} blocks")
        }
    }

    fn headline(&self) -> String {
        let (total, unit) = (self.comparison.total, self.options.unit);
        let change = match (total.is_real(unit), total.is_estimated()) {
            (true, estimated) => {
                format!(
                    "{}{}",
                    if estimated { "about " } else { "" },
                    self.format_value(total.by(unit))
                )
            }
            (false, true) => "no change beyond the sampling error".into(),
            (false, false) => "no change".into(),
        };
        let is_in_use = self.comparison.is_of_snapshots && self.options.view == View::Live;
        format!("{}: {change}", if is_in_use { "In use" } else { self.options.view.heading() })
    }

    /// The line that reports `--max-growth`, if that option was given.
    pub fn verdict(&self) -> Option<String> {
        let GrowthResult { limit, outcome, reason } = self.growth.as_ref()?;
        Some(format!(
            "--max-growth {} is {}: {reason}.",
            tracer_format::units::size(*limit),
            outcome.name()
        ))
    }

    /// The outcome of `--max-growth`, which is met if the option was not given.
    pub fn outcome(&self) -> Outcome {
        self.growth.as_ref().map_or(Outcome::Met, |growth| growth.outcome)
    }

    pub fn doubts(&self) -> &[String] {
        &self.comparison.doubts
    }
}
