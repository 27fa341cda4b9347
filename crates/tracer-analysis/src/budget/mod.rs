//! Limits on each process, and whether a trace shows that they hold.

mod resident;

use tracer_format::{
    amount::{Amount, about},
    model::{Model, Place, Process},
    recording::{Fate, Layer, Limit},
    units::{counted, size},
};

use super::{
    Assessed, Assessment,
    culprit::{RankedStack, rank},
    trust,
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
    /// Absent where the trace as a whole falls short.
    pub process: Option<&'a Process>,
    pub outcome: Outcome,
    pub bytes: Option<u64>,
    /// A clause.
    pub reason: String,
    /// Those that are responsible, with their bytes.
    pub stacks: Vec<(Vec<&'a Place>, u64)>,
}

impl Budget {
    pub fn option(self) -> String {
        match self.measure {
            Measure::Blocks(view) => format!("--max-{}", view.name()),
            Measure::ResidentGrowth => "--max-rss-growth".into(),
        }
    }

    /// With a `pool`, a limit on blocks is on its blocks in place of the heap's.
    pub fn rule<'a>(
        self,
        model: &'a Model,
        assessed: &[Assessed<'a>],
        pool: Option<u32>,
    ) -> Vec<BudgetResult<'a>> {
        let any_allocates = model.processes().any(|it| !it.whole().heap.cells.is_empty());
        let rulings = assessed.iter().filter_map(|(process, assessment)| match self.measure {
            Measure::Blocks(view) => {
                self.on_blocks(view, pool, model, process, assessment, any_allocates)
            }
            Measure::ResidentGrowth => Some(self.on_resident(model, process, assessment)),
        });
        let mut rulings: Vec<_> = rulings.collect();
        let unproven = (0..).zip(&model.pools).find(|&(number, _)| {
            let proof = if self.measure == Measure::Blocks(View::Stranded) {
                Layer::Cached(number)
            } else {
                Layer::Taken(number)
            };
            let is_held = self.is_on_pools(pool) && pool.is_none_or(|pool| pool == number);
            is_held && model.processes().all(|it| it.layer_totals(proof).is_untouched())
        });
        let gap = if rulings.is_empty() && self.is_on_pools(pool) {
            "no pool was traced; add --pool ALLOC:FREE".into()
        } else if let Some((_, name)) = unproven {
            format!(
                "no block was seen to leave the pool {name} and go back; check the names and arguments in --pool"
            )
        } else if rulings.is_empty() {
            "no process was traced".into()
        } else if let missed @ 1.. = model.missed() {
            format!("{} ended too soon to be traced", counted(missed, "program"))
        } else if model.is_cut() && rulings.iter().all(|it| it.outcome == Outcome::Met) {
            "the recording is cut short".into()
        } else {
            return rulings;
        };
        rulings.push(self.ruling(None, Outcome::Undecided, None, gap));
        rulings
    }

    fn is_on_pools(self, pool: Option<u32>) -> bool {
        matches!(self.measure, Measure::Blocks(view) if view == View::Stranded || pool.is_some())
    }

    fn ruling<'a>(
        self,
        process: Option<&'a Process>,
        outcome: Outcome,
        bytes: Option<u64>,
        reason: String,
    ) -> BudgetResult<'a> {
        BudgetResult { budget: self, process, outcome, bytes, reason, stacks: Vec::new() }
    }

    /// `None` for a process that it does not apply to.
    fn on_blocks<'a>(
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
        let ranked =
            rank(model, assessment.exempt.rest(view, model, process, pool), Unit::Bytes, false);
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
        // Beside a program that allocates, a helper that does not is no sign of blindness.
        let idle_helper = process.caveats.is_empty() && !process.probed.is_empty() && any_allocates;
        let late = process
            .caveats
            .iter()
            .any(|it| matches!(it.limit, Limit::ProbedLate | Limit::ProbesMoved));
        let (outcome, reason) = if model.cuts_short(process) {
            (Outcome::Undecided, "the recording is cut short".into())
        } else if let Some(reason) = trust::blindness(model, process).filter(|_| !idle_helper) {
            (Outcome::Undecided, reason.trim_end_matches('.').into())
        } else if low > self.limit && process.heap_cut.is_none() {
            (Outcome::Exceeded, figure)
        } else if let Some((doubt, _)) = trust::doubt(model, process) {
            (Outcome::Undecided, format!("{figure}, but {doubt}"))
        } else if late || (model.since > 0 && process.started == model.since) {
            (Outcome::Undecided, format!("{figure}, but that is only the least that it can be"))
        } else if high <= self.limit && high.saturating_add(process.unplaced) > self.limit {
            let unplaced = size(process.unplaced);
            (
                Outcome::Undecided,
                format!(
                    "{figure}, but {unplaced} more have no whole stack to find the function in"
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
        let stacks =
            largest.map(|RankedStack { places, amount, .. }| (places, amount.bytes)).collect();
        Some(BudgetResult {
            stacks,
            ..self.ruling(Some(process), outcome, Some(amount.bytes), reason)
        })
    }
}
