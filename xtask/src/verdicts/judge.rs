//! Compares the first finding of a report with the workload's label.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{traced_run::TracedRun, workload::Workload};

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Quiet,
    FalseLeak,
    FalseAlarm,
    Missed,
    Unknown,
    WronglyBlamed,
    Found,
    /// The workload or tracer failed, so there is no verdict.
    Failed,
}

pub struct Judgement {
    pub run: TracedRun,
    pub outcome: Outcome,
    pub kind: String,
    pub summary: String,
}

impl Judgement {
    /// Judges a run, given the result of making its report.
    pub fn of(run: TracedRun, reported: Result<()>) -> Self {
        match reported.and_then(|()| first_finding(&run)) {
            Ok((kind, summary)) => {
                Self { run, outcome: outcome(run.entry.workload, &kind, &summary), kind, summary }
            }
            Err(error) => {
                let summary = format!("{error:#}");
                Self { run, outcome: Outcome::Failed, kind: "failed".into(), summary }
            }
        }
    }

    pub fn is_right(&self) -> bool {
        matches!(self.outcome, Outcome::Quiet | Outcome::Found)
    }
}

fn first_finding(run: &TracedRun) -> Result<(String, String)> {
    let report: Value = serde_json::from_slice(&fs::read(run.report())?)?;
    let processes = report["processes"].as_array().context("the report has no processes")?;
    let first = processes.iter().find(|it| it["rank"] == 1).context("no process ranks first")?;
    let finding = &first["findings"][0];
    let text = |key| finding[key].as_str().map(String::from).context("the report has no finding");
    Ok((text("kind")?, text("summary")?))
}

fn outcome(workload: &Workload, kind: &str, summary: &str) -> Outcome {
    match (workload.is_healthy(), kind) {
        (_, "unknown") => Outcome::Unknown,
        (true, "no-growth") => Outcome::Quiet,
        (true, "leak") => Outcome::FalseLeak,
        (true, _) => Outcome::FalseAlarm,
        (false, "no-growth") => Outcome::Missed,
        _ if workload.accepted_functions().any(|it| blames(summary, it)) => Outcome::Found,
        _ => Outcome::WronglyBlamed,
    }
}

/// Whether the first share in the summary, such as "all from" or "80% from", is the function's.
fn blames(summary: &str, function: &str) -> bool {
    let mut pieces = summary.match_indices(" from ").map(|(at, _)| summary.split_at(at));
    let share = pieces.find(|(before, _)| before.ends_with("all") || before.ends_with('%'));
    let rest = share.and_then(|(_, after)| after.strip_prefix(" from ")?.strip_prefix(function));
    rest.is_some_and(|it| {
        !it.starts_with(|next: char| next.is_alphanumeric() || "_:".contains(next))
    })
}

#[cfg(test)]
mod tests {
    use super::blames;

    #[test]
    fn only_the_whole_name_of_the_first_share_is_blamed() {
        assert!(blames("It went from 1 B to 2 B, all from parse.", "parse"));
        assert!(blames("2 B are lost, 88% from parse(long), and more.", "parse"));
        assert!(!blames("2 B are lost, all from parse_line.", "parse"));
        assert!(!blames("2 B are lost, 60% from obtain and 40% from parse.", "parse"));
    }
}
