//! What each suppression matched, and the budgets' outcomes.

use std::io::{self, Write};

use tracer_analysis::{
    Assessed, SUPPRESSED_VIEWS,
    budget::{BudgetResult, Outcome},
};
use tracer_format::{
    amount::about,
    model::Model,
    units::{count, counted, size},
};

use super::{evidence::describe_stack, layout::paragraph};
use crate::Options;

/// For each budget, beyond which the rest is counted.
const MAX_PROCESSES: usize = 5;

pub fn write(
    model: &Model,
    options: &Options,
    assessed: &[Assessed],
    rulings: &[BudgetResult],
    out: &mut dyn Write,
) -> io::Result<()> {
    let totals = tracer_analysis::suppressed(model, options.suppressions.len(), assessed);
    let about = about(model.processes().any(|it| it.is_sampled()));
    for (it, totals) in options.suppressions.iter().zip(totals) {
        let matched = SUPPRESSED_VIEWS.into_iter().zip(totals).filter(|it| !it.1.is_empty());
        let matched = matched.map(|(view, it)| {
            format!("{about}{} {} in {}", size(it.bytes), view.name(), counted(it.blocks, "block"))
        });
        let matched = Some(matched.collect::<Vec<_>>().join(", ")).filter(|it| !it.is_empty());
        paragraph(
            out,
            &format!(
                "Suppressed by leak:{} ({}:{}): {}.",
                it.pattern,
                it.file,
                it.line,
                matched.as_deref().unwrap_or("nothing")
            ),
        )?;
    }
    for rulings in rulings.chunk_by(|one, other| one.budget.measure == other.budget.measure) {
        let budget = format!("{} {}", rulings[0].budget.option(), size(rulings[0].budget.limit));
        let mut failed: Vec<_> = rulings.iter().filter(|it| it.outcome != Outcome::Met).collect();
        failed.sort_by_key(|it| std::cmp::Reverse((it.outcome, it.bytes)));
        if let (true, Some(closest)) = (failed.is_empty(), rulings.iter().max_by_key(|it| it.bytes))
        {
            let among = if rulings.len() > 1 { "at most " } else { "" };
            paragraph(out, &format!("Budget {budget}: met; {among}{}.", closest.reason))?;
        }
        for ruling in failed.iter().take(MAX_PROCESSES) {
            let whose = ruling.process.map(|it| format!(" for {}", it.label())).unwrap_or_default();
            paragraph(
                out,
                &format!("Budget {budget}: {}{whose}: {}.", ruling.outcome.name(), ruling.reason),
            )?;
            for (number, (places, bytes)) in (1..).zip(&ruling.stacks) {
                describe_stack(number, places, None, out)?;
                writeln!(out, "    {}", size(*bytes))?;
            }
        }
        if let more @ 1.. = failed.len().saturating_sub(MAX_PROCESSES) {
            writeln!(out, "  and so for {} more, which --format json lists", count(more as u64))?;
        }
    }
    Ok(())
}
