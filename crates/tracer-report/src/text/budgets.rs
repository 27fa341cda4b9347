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

use super::{layout::paragraph, stack::describe_stack};
use crate::Options;

/// How many failing processes are listed for each budget. The rest are counted.
const MAX_PROCESSES: usize = 5;

pub fn write(
    model: &Model,
    options: &Options,
    assessed: &[Assessed],
    budget_results: &[BudgetResult],
    out: &mut dyn Write,
) -> io::Result<()> {
    let totals = tracer_analysis::suppression_totals(model, options.suppressions.len(), assessed);
    let about = about(model.processes().any(|it| it.is_sampled()));
    for (it, totals) in options.suppressions.iter().zip(totals) {
        let matched =
            SUPPRESSED_VIEWS.into_iter().zip(totals).filter(|(_, amount)| !amount.is_empty());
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
    for budget_results in
        budget_results.chunk_by(|one, other| one.budget.measure == other.budget.measure)
    {
        let budget = format!(
            "{} {}",
            budget_results[0].budget.option(),
            size(budget_results[0].budget.limit)
        );
        let mut failed: Vec<_> =
            budget_results.iter().filter(|it| it.outcome != Outcome::Met).collect();
        failed.sort_by_key(|it| std::cmp::Reverse((it.outcome, it.bytes)));
        if let (true, Some(closest)) =
            (failed.is_empty(), budget_results.iter().max_by_key(|it| it.bytes))
        {
            let among = if budget_results.len() > 1 { "at most " } else { "" };
            paragraph(out, &format!("Budget {budget}: met; {among}{}.", closest.reason))?;
        }
        for result in failed.iter().take(MAX_PROCESSES) {
            let whose = result.process.map(|it| format!(" for {}", it.label())).unwrap_or_default();
            paragraph(
                out,
                &format!("Budget {budget}: {}{whose}: {}.", result.outcome.name(), result.reason),
            )?;
            for (number, stack) in (1..).zip(&result.stacks) {
                describe_stack(number, &stack.places, None, out)?;
                let test = stack.test.as_ref().map(|it| format!(", in the test {it}"));
                writeln!(out, "    {}{}", size(stack.bytes), test.unwrap_or_default())?;
            }
        }
        if let more @ 1.. = failed.len().saturating_sub(MAX_PROCESSES) {
            writeln!(out, "  and so for {} more, which --format json lists", count(more as u64))?;
        }
    }
    Ok(())
}
