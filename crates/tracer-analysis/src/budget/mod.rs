//! Limits on each process, and whether a trace shows that they hold.

mod leaked;
mod resident;

use tracer_format::{
    amount::{Amount, about},
    model::{Model, Place, Process},
    recording::{Fate, Layer, Limit},
    units::{counted, size},
};

use crate::{
    Assessed, Assessment,
    coverage::{BlindSpot, DataGap},
    describe::{describe_blind_spot, describe_data_gap},
    stack_ranking::{RankedStack, rank_stacks},
    view::{Unit, View},
};

const MAX_STACKS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Blocks(View),
    /// From the first reading to the peak.
    ResidentGrowth,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub measure: Measure,
    pub limit: u64,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Met,
    Undecided,
    Exceeded,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Undecided => "undecided",
            Self::Exceeded => "exceeded",
        }
    }
}

pub struct BudgetResult<'a> {
    pub budget: Budget,
    /// `None` if the result is about the trace as a whole.
    pub process: Option<&'a Process>,
    pub outcome: Outcome,
    pub bytes: Option<u64>,
    /// The reason for the outcome, as a clause.
    pub reason: String,
    /// The stacks that are responsible for exceeding the budget.
    pub stacks: Vec<ResponsibleStack<'a>>,
}

pub struct ResponsibleStack<'a> {
    /// From root to leaf.
    pub places: Vec<&'a Place>,
    pub bytes: u64,
    /// The test that made the blocks, if they are lost.
    pub test: Option<String>,
}

impl Budget {
    /// The command-line option that sets this budget.
    pub fn option(self) -> String {
        match self.measure {
            Measure::Blocks(view) => format!("--max-{}", view.name()),
            Measure::ResidentGrowth => "--max-rss-growth".into(),
        }
    }

    /// Checks the budget against each process. With a `pool`, a limit on blocks applies to that
    /// pool instead of the heap.
    pub fn check<'a>(
        self,
        model: &'a Model,
        assessed: &[Assessed<'a>],
        pool: Option<u32>,
    ) -> Vec<BudgetResult<'a>> {
        let any_allocates = model.processes().any(|it| !it.unfiltered().heap.sites.is_empty());
        let results = assessed.iter().filter_map(|(process, assessment)| match self.measure {
            Measure::Blocks(view) if view.needs_inspection() && pool.is_some() => {
                let reason = "only the heap is inspected, so leave --layer out".into();
                Some(self.result(Some(process), Outcome::Undecided, None, reason))
            }
            Measure::Blocks(view)
                if view.needs_inspection() || view == View::Live && model.snapshot.is_some() =>
            {
                self.check_inspected(view, model, process, assessment)
            }
            _ if model.snapshot.is_some() => {
                let reason = "a snapshot shows only one moment; use `tracer attach`".into();
                Some(self.result(Some(process), Outcome::Undecided, None, reason))
            }
            Measure::Blocks(view) => {
                self.check_blocks(view, pool, model, process, assessment, any_allocates)
            }
            Measure::ResidentGrowth => Some(self.check_resident(model, process, assessment)),
        });
        let mut results: Vec<_> = results.collect();
        let unused_pool = (0..).zip(&model.pools).find(|&(number, _)| {
            let layer = if self.measure == Measure::Blocks(View::Stranded) {
                Layer::Cached(number)
            } else {
                Layer::Taken(number)
            };
            let is_limited = self.is_on_pools(pool) && pool.is_none_or(|pool| pool == number);
            is_limited && model.processes().all(|it| it.layer_totals(layer).is_untouched())
        });
        let is_met = results.iter().all(|it| it.outcome == Outcome::Met);
        let gap = if results.is_empty() && self.is_on_pools(pool) {
            "no pool was traced; add --pool ALLOC:FREE".into()
        } else if let Some((_, name)) = unused_pool {
            format!(
                "no block was seen to leave the pool {name} and go back; check the names and arguments in --pool"
            )
        } else if results.is_empty() {
            "no process was traced".into()
        } else if let missed @ 1.. = model.missed() {
            format!("{} ended too soon to be traced", counted(missed, "program"))
        } else if is_met && model.is_truncated() {
            "the recording is cut short".into()
        } else if is_met && model.losses.lifecycle > 0 {
            "the start of a process or a thread was missed, so some may not have been traced".into()
        } else {
            return results;
        };
        results.push(self.result(None, Outcome::Undecided, None, gap));
        results
    }

    fn is_on_pools(self, pool: Option<u32>) -> bool {
        matches!(self.measure, Measure::Blocks(view) if view == View::Stranded || pool.is_some())
    }

    fn result<'a>(
        self,
        process: Option<&'a Process>,
        outcome: Outcome,
        bytes: Option<u64>,
        reason: String,
    ) -> BudgetResult<'a> {
        BudgetResult { budget: self, process, outcome, bytes, reason, stacks: Vec::new() }
    }

    /// `None` if the budget does not apply to the process.
    fn check_blocks<'a>(
        self,
        view: View,
        pool: Option<u32>,
        model: &'a Model,
        process: &'a Process,
        assessment: &Assessment<'a>,
        any_allocates: bool,
    ) -> Option<BudgetResult<'a>> {
        let pooled = !self.is_on_pools(pool) || !process.pools.is_empty();
        if process.fate == Some(Fate::Replaced) || !pooled {
            return None;
        }
        let ranked = rank_stacks(
            model,
            assessment.exclusions.included(view, model, process, pool),
            Unit::Bytes,
            false,
        );
        let (amount, mean) =
            (ranked.iter().map(|it| it.amount).sum::<Amount>(), view.mean(process, pool));
        let (low, high) = amount.interval(mean);
        let place = match pool {
            Some(pool) => format!(" in the pool {}", model.pools[pool as usize]),
            None if view != View::Stranded && !process.pools.is_empty() => {
                " in the heap (--layer holds a pool to it)".into()
            }
            None => String::new(),
        };
        let figure = format!("{}{} {}{place}", about(mean > 0.0), size(amount.bytes), view.name());
        // If another process allocates, the probes work, and one that does not is merely idle.
        let is_idle = process.caveats.is_empty() && !process.probed.is_empty() && any_allocates;
        let late = process
            .caveats
            .iter()
            .any(|it| matches!(it.limit, Limit::ProbedLate | Limit::ProbesMoved));
        let (outcome, reason) = if model.is_truncated_during(process) {
            (Outcome::Undecided, "the recording is cut short".into())
        } else if let Some(blind_spot) = BlindSpot::of(model, process).filter(|_| !is_idle) {
            (Outcome::Undecided, describe_blind_spot(&blind_spot).trim_end_matches('.').into())
        } else if low > self.limit && process.heap_ended.is_none() {
            (Outcome::Exceeded, figure)
        } else if let Some(gap) = DataGap::of(model, process) {
            (Outcome::Undecided, format!("{figure}, but {}", describe_data_gap(gap)))
        } else if late || (model.since > 0 && process.started == model.since) {
            (Outcome::Undecided, format!("{figure}, but that is only the least that it can be"))
        } else if high <= self.limit && high.saturating_add(process.unattributed_bytes) > self.limit
        {
            let unattributed = size(process.unattributed_bytes);
            (
                Outcome::Undecided,
                format!(
                    "{figure}, but {unattributed} more have no whole stack to find the function in"
                ),
            )
        } else if high > self.limit {
            (
                Outcome::Undecided,
                format!(
                    "{figure}, but it may be {} to {}; use --sample all",
                    size(low),
                    size(high)
                ),
            )
        } else {
            (Outcome::Met, figure)
        };
        let largest =
            ranked.into_iter().take(if outcome == Outcome::Exceeded { MAX_STACKS } else { 0 });
        let stacks = largest
            .map(|RankedStack { places, amount, .. }| ResponsibleStack {
                places,
                bytes: amount.bytes,
                test: None,
            })
            .collect();
        Some(BudgetResult {
            stacks,
            ..self.result(Some(process), outcome, Some(amount.bytes), reason)
        })
    }
}
