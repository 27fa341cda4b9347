//! The budgets' outcomes, and what each suppression matched.

use serde_json::{Value, json};
use tracer_analysis::{Assessed, SUPPRESSED_VIEWS, budget::BudgetResult};
use tracer_format::model::Model;

use super::{blocks::amount, names};
use crate::Options;

pub fn budgets(budget_results: &[BudgetResult]) -> Value {
    let budget_results = budget_results.iter().map(|it| {
        let stacks = it.stacks.iter().map(|stack| {
            let mut value = json!({ "bytes": stack.bytes, "stack": names(&stack.places) });
            stack.test.iter().for_each(|test| value["test"] = json!(test));
            value
        });
        json!({
            "option": it.budget.option(),
            "limit": it.budget.limit,
            "process": it.process.map(|process| process.id.0),
            "outcome": it.outcome.name(),
            "bytes": it.bytes,
            "reason": it.reason,
            "stacks": stacks.collect::<Value>(),
        })
    });
    budget_results.collect()
}

pub fn suppressions(model: &Model, options: &Options, assessed: &[Assessed]) -> Value {
    let totals = tracer_analysis::suppression_totals(model, options.suppressions.len(), assessed);
    let all = options.suppressions.iter().zip(totals).map(|(it, totals)| {
        let mut value = json!({ "file": it.file, "line": it.line, "pattern": it.pattern });
        for (view, total) in SUPPRESSED_VIEWS.into_iter().zip(totals) {
            value[view.name()] = amount(total, 0.0);
        }
        value
    });
    all.collect()
}
