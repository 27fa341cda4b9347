//! Limits on each process, and whether a trace shows that they hold.

use std::cmp::Reverse;

use super::{
    Assessed, Assessment,
    accounting::peak_resident,
    culprit::{Culprit, rank},
    maker::Maker,
    trust,
    view::{Row, Unit, View},
};
use crate::{
    amount::Amount,
    model::{Model, Place, Process},
    recording::{Backing, Fate, Layer, Limit, Origin},
    units::{counted, size},
};

const MOST_STACKS: usize = 3;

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

pub struct Ruling<'a> {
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

    pub fn rule<'a>(self, model: &'a Model, assessed: &[Assessed<'a>]) -> Vec<Ruling<'a>> {
        let rulings = assessed.iter().filter_map(|(process, assessment)| match self.measure {
            Measure::Blocks(view) => self.on_blocks(view, model, process, assessment),
            Measure::ResidentGrowth => Some(self.on_resident(model, process, assessment)),
        });
        let mut rulings: Vec<_> = rulings.collect();
        let gap = match model.missed() {
            _ if rulings.is_empty() && self.measure == Measure::Blocks(View::Stranded) => {
                "no pool was traced; add --pool ALLOC:FREE".into()
            }
            _ if rulings.is_empty() => "no process was traced".into(),
            0 if model.is_cut() && rulings.iter().all(|it| it.outcome == Outcome::Met) => {
                "the recording is cut short".into()
            }
            0 => return rulings,
            missed => format!("{} ended too soon to be traced", counted(missed, "program")),
        };
        rulings.push(self.ruling(None, Outcome::Undecided, None, gap));
        rulings
    }

    fn ruling<'a>(
        self,
        process: Option<&'a Process>,
        outcome: Outcome,
        bytes: Option<u64>,
        reason: String,
    ) -> Ruling<'a> {
        Ruling { budget: self, process, outcome, bytes, reason, stacks: Vec::new() }
    }

    /// `None` for a process that it does not apply to.
    fn on_blocks<'a>(
        self,
        view: View,
        model: &'a Model,
        process: &'a Process,
        assessment: &Assessment<'a>,
    ) -> Option<Ruling<'a>> {
        let pooled = view != View::Stranded || !process.pools.is_empty();
        if process.fate == Some(Fate::Replaced) || !pooled {
            return None;
        }
        let ranked =
            rank(model, assessment.exempt.rest(view, model, process, None), Unit::Bytes, false);
        let (amount, mean) =
            (ranked.iter().map(|it| it.amount).sum::<Amount>(), view.mean(process, None));
        let (low, high) = amount.interval(mean);
        let figure =
            format!("{}{} {}", if mean > 0.0 { "~" } else { "" }, size(amount.bytes), view.name());
        // Beside a program that allocates, a helper that does not is no sign of blindness.
        let idle_helper = process.caveats.is_empty()
            && !process.probed.is_empty()
            && model.processes().any(|it| !it.heap.cells.is_empty());
        let late = process
            .caveats
            .iter()
            .any(|it| matches!(it.limit, Limit::ProbedLate | Limit::ProbesMoved));
        let (outcome, reason) = if model.is_cut() && process.fate.is_none() {
            (Outcome::Undecided, "the recording is cut short".into())
        } else if let Some(reason) = trust::blindness(model, process).filter(|_| !idle_helper) {
            (Outcome::Undecided, reason.trim_end_matches('.').into())
        } else if low > self.limit && process.heap_cut.is_none() {
            (Outcome::Exceeded, figure)
        } else if let Some((doubt, _)) = trust::doubt(model, process) {
            (Outcome::Undecided, format!("{figure}, but {doubt}"))
        } else if late || (model.since > 0 && process.started == model.since) {
            (Outcome::Undecided, format!("{figure}, but that is only the least that it can be"))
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
            ranked.into_iter().take(if outcome == Outcome::Exceeded { MOST_STACKS } else { 0 });
        let stacks = largest.map(|Culprit { places, amount, .. }| (places, amount.bytes)).collect();
        Some(Ruling { stacks, ..self.ruling(Some(process), outcome, Some(amount.bytes), reason) })
    }

    fn on_resident<'a>(
        self,
        model: &'a Model,
        process: &'a Process,
        assessment: &Assessment<'a>,
    ) -> Ruling<'a> {
        let (Some(first), Some(last), Some(peak)) =
            (process.memory.first(), process.memory.last(), peak_resident(process))
        else {
            return self.ruling(
                Some(process),
                Outcome::Undecided,
                None,
                "its memory was never read".into(),
            );
        };
        let start = if process.origin == Origin::Executed { 0 } else { first.resident };
        let grown = peak.saturating_sub(start);
        // What it may have added after the last reading, at the fastest rate seen.
        let held_at_exit = process.readings.last().is_some_and(|it| it.last)
            || process.fate == Some(Fate::Replaced);
        let rates = process.memory.windows(2).map(|it| {
            it[1].resident.saturating_sub(it[0].resident) as f64
                / it[1].time.saturating_sub(it[0].time).max(1) as f64
        });
        let unseen =
            process.ended.filter(|_| !held_at_exit).map_or(0, |end| end.saturating_sub(last.time));
        let at_most =
            last.resident.saturating_sub(start) as f64 + rates.fold(0.0, f64::max) * unseen as f64;
        let figure = format!("resident memory grew by {} to its peak", size(grown));
        let (outcome, reason) = if grown > self.limit {
            (Outcome::Exceeded, figure)
        } else if model.is_cut() && process.fate.is_none() {
            (Outcome::Undecided, "the recording is cut short".into())
        } else if at_most > self.limit as f64 || (unseen > 0 && process.memory.len() < 2) {
            (Outcome::Undecided, format!("{figure}, but it ended between two readings"))
        } else {
            (Outcome::Met, figure)
        };
        let stacks = if outcome == Outcome::Exceeded {
            responsible(model, process, assessment)
        } else {
            Vec::new()
        };
        Ruling { stacks, ..self.ruling(Some(process), outcome, Some(grown), reason) }
    }
}

/// The findings' stacks. Where the growth was a passing one, those of the peak: the heap's or the mappings'.
fn responsible<'a>(
    model: &'a Model,
    process: &'a Process,
    assessment: &Assessment<'a>,
) -> Vec<(Vec<&'a Place>, u64)> {
    let found = assessment.findings.iter().filter(|it| it.kind.is_alarm() && !it.stack.is_empty());
    let mut stacks: Vec<_> = found.map(|it| (it.stack.clone(), it.bytes)).collect();
    let (layer, heap) = (Layer::Mapped(Backing::Anonymous), View::Peak.rows(model, process, None));
    let book = process.book(layer);
    let mapped = book.cells.iter().map(|(&(thread, stack), cell)| Row {
        thread,
        stack,
        amount: book.at_peak(cell),
        layer,
    });
    let own = mapped.filter(|row| {
        Maker::of(&model.stacks.places(row.stack), Backing::Anonymous) == Maker::Program
    });
    stacks.extend(
        rank(model, heap.chain(own), Unit::Bytes, false)
            .into_iter()
            .map(|it| (it.places, it.amount.bytes)),
    );
    stacks.sort_by_key(|it| Reverse(it.1));
    stacks.dedup_by(|one, other| one.0 == other.0);
    stacks.truncate(MOST_STACKS);
    stacks
}
