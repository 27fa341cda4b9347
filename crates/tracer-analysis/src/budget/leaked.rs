//! The limits that are decided by an inspection of the heap.

use std::{cmp::Reverse, collections::BTreeMap};

use tracer_format::{
    amount::Amount,
    model::{Model, Process},
    recording::Fate,
    units::{counted, size},
};

use super::{Budget, BudgetResult, MAX_STACKS, Outcome, ResponsibleStack};
use crate::{
    Assessment,
    coverage::BlindSpot,
    describe::{describe_blind_spot, why_not_inspected},
    stack_ranking::{RankedStack, rank_stacks},
    test_name::test_name,
    view::{Unit, View},
};

impl Budget {
    /// `None` for a program that called `exec`, which released its heap.
    pub(super) fn check_inspected<'a>(
        self,
        view: View,
        model: &'a Model,
        process: &'a Process,
        assessment: &Assessment<'a>,
    ) -> Option<BudgetResult<'a>> {
        if process.fate == Some(Fate::Replaced) {
            return None;
        }
        let undecided = |reason| Some(self.result(Some(process), Outcome::Undecided, None, reason));
        let Some(inspection) = &process.inspection else {
            let reason = why_not_inspected(model, process);
            return undecided(format!("its heap was not inspected: {reason}"));
        };
        let rows = assessment.exclusions.included(view, model, process, None);
        let ranked = rank_stacks(model, rows, Unit::Bytes, false);
        let included: Amount = ranked.iter().map(|stack| stack.amount).sum();
        // The inspection's total is exact even where the stacks are known only from samples.
        let all = view.total(model, process, None);
        let excluded = all - included;
        let amount = if view == View::Leaked { inspection.summary.leaked } else { all } - excluded;
        let error = match excluded.is_empty() {
            true => 0,
            false => excluded.interval(process.mean).1 - excluded.bytes,
        };
        let figure = match amount.blocks {
            0 => format!("nothing is {}", view.name()),
            _ => format!(
                "{} {} in {}",
                size(amount.bytes),
                view.name(),
                counted(amount.blocks, "block")
            ),
        };
        let found_blocks = !(inspection.summary.leaked + inspection.summary.reachable).is_empty();
        let hidden = BlindSpot::of(model, process).filter(|blind_spot| match blind_spot {
            BlindSpot::Hidden(_) => true,
            BlindSpot::NoAllocator => !found_blocks,
            BlindSpot::SamplingOff | BlindSpot::NoAllocations => false,
        });
        let doubt = inspection.summary.doubt_about_leaks().map(String::from);
        let doubt = doubt.filter(|_| view == View::Leaked || all.is_empty());
        let (outcome, reason) = if amount.bytes.saturating_sub(error) > self.limit {
            (Outcome::Exceeded, figure)
        } else if let Some(blind_spot) = hidden {
            return undecided(describe_blind_spot(&blind_spot));
        } else if let Some(doubt) = doubt {
            (
                Outcome::Undecided,
                format!("{} is proved {}, but {doubt}", size(amount.bytes), view.name()),
            )
        } else if amount.bytes.saturating_add(error) > self.limit {
            let doubt = "what is suppressed is known only from samples; use --sample all";
            (Outcome::Undecided, format!("{figure}, but {doubt}"))
        } else {
            (Outcome::Met, figure)
        };
        let stacks =
            if outcome == Outcome::Exceeded { responsible(model, ranked) } else { Vec::new() };
        Some(BudgetResult {
            stacks,
            ..self.result(Some(process), outcome, Some(amount.bytes), reason)
        })
    }
}

/// The largest stacks of each test, and of the code outside tests.
fn responsible<'a>(model: &Model, ranked: Vec<RankedStack<'a>>) -> Vec<ResponsibleStack<'a>> {
    let mut by_test: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for RankedStack { places, amount, threads, .. } in ranked {
        let test = test_name(&places, &model.thread(threads[0]).name);
        let stack = ResponsibleStack { places, bytes: amount.bytes, test: test.clone() };
        by_test.entry(test).or_default().push(stack);
    }
    let mut tests: Vec<_> = by_test.into_values().collect();
    tests.sort_by_key(|stacks| Reverse(stacks[0].bytes));
    tests.into_iter().flat_map(|stacks| stacks.into_iter().take(MAX_STACKS)).collect()
}
