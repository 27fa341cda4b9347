//! The limit on resident memory, which is known only at its readings and by its high-water mark.

use std::{cmp::Reverse, collections::BTreeSet};

use tracer_format::{
    model::{Model, Process},
    recording::{Backing, Fate, Layer, Origin},
    units::size,
};

use super::{Budget, BudgetResult, MAX_STACKS, Outcome, ResponsibleStack};
use crate::{
    Assessment,
    accounting::{peak_is_in_window, peak_resident},
    mapping_owner::MappingOwner,
    stack_ranking::rank_stacks,
    view::{Row, Unit, View},
};

impl Budget {
    pub(super) fn check_resident<'a>(
        self,
        model: &'a Model,
        process: &'a Process,
        assessment: &Assessment<'a>,
    ) -> BudgetResult<'a> {
        let Some((first, peak)) = process.memory.first().zip(peak_resident(process)) else {
            return self.result(
                Some(process),
                Outcome::Undecided,
                None,
                "its memory was never read".into(),
            );
        };
        let start = if process.origin == Origin::Executed { 0 } else { first.resident };
        let (grown, most) = (peak.saturating_sub(start), start.saturating_add(self.limit));
        let figure = format!("{} more resident at its peak", size(grown));
        let (outcome, reason) = if grown > self.limit {
            (Outcome::Exceeded, figure)
        } else if model.is_truncated_during(process) {
            (Outcome::Undecided, "the recording is cut short".into())
        } else if max_after_last_reading(model, process) > most {
            (Outcome::Undecided, format!("{figure}, but it ended between two readings"))
        } else if max_between_readings(process, peak) > most {
            (
                Outcome::Undecided,
                format!(
                    "{figure}, but a higher peak from before the window may hide one between two readings"
                ),
            )
        } else {
            (Outcome::Met, figure)
        };
        let stacks = if outcome == Outcome::Exceeded {
            responsible(model, process, assessment)
        } else {
            Vec::new()
        };
        BudgetResult { stacks, ..self.result(Some(process), outcome, Some(grown), reason) }
    }
}

/// An upper bound on what was resident between the last reading and the end of the process.
fn max_after_last_reading(model: &Model, process: &Process) -> u64 {
    let (Some(last), Some(end)) = (process.memory.last(), process.ended) else { return 0 };
    if process.readings.last().is_some_and(|it| it.last) || end <= last.time {
        0
    } else if process.fate == Some(Fate::Replaced) {
        at_peak(model, process).fold(last.resident, |sum, row| sum.saturating_add(row.amount.bytes))
    } else {
        let rates = process.memory.windows(2).map(|it| {
            it[1].resident.saturating_sub(it[0].resident) as f64
                / it[1].time.saturating_sub(it[0].time).max(1) as f64
        });
        let fastest = rates.reduce(f64::max).unwrap_or(f64::INFINITY);
        last.resident.saturating_add((fastest * (end - last.time) as f64) as u64)
    }
}

/// An upper bound on a peak between two readings. Such a peak exceeds the highest reading by no
/// more than was released in one tick.
fn max_between_readings(process: &Process, peak: u64) -> u64 {
    let Some(reading) = process.readings.last().filter(|_| !peak_is_in_window(process)) else {
        return peak;
    };
    if process.censuses.is_empty() {
        return reading.peak;
    }
    let ticks =
        process.layer_totals(Layer::Released).history.chunk_by(|one, other| one.time == other.time);
    let released =
        ticks.map(|tick| tick.iter().fold(0u64, |sum, it| sum.saturating_add_signed(it.bytes)));
    peak.saturating_add(released.max().unwrap_or(0)).min(reading.peak)
}

/// The heap at its peak, and the program's own mappings at theirs.
fn at_peak<'a>(model: &'a Model, process: &'a Process) -> impl Iterator<Item = Row> + 'a {
    let layer = Layer::Mapped(Backing::Anonymous);
    let layer_totals = process.layer_totals(layer);
    let mapped = layer_totals.sites.iter().map(move |(&(thread, stack), site)| Row {
        thread,
        stack,
        amount: layer_totals.at_peak(site),
        layer,
    });
    let own = mapped.filter(|row| {
        MappingOwner::of(&model.stacks.places(row.stack), Backing::Anonymous)
            == MappingOwner::Program
    });
    View::Peak.rows(model, process, None).chain(own)
}

/// The largest stacks among those of the findings and, for growth that did not last, of the peak.
fn responsible<'a>(
    model: &'a Model,
    process: &'a Process,
    assessment: &Assessment<'a>,
) -> Vec<ResponsibleStack<'a>> {
    let found = assessment.findings.iter().filter(|it| it.kind.is_alarm() && !it.stack.is_empty());
    let mut stacks: Vec<_> = found
        .map(|it| ResponsibleStack { places: it.stack.clone(), bytes: it.bytes, test: None })
        .collect();
    let peak = rank_stacks(model, at_peak(model, process), Unit::Bytes, false);
    stacks.extend(peak.into_iter().map(|it| ResponsibleStack {
        places: it.places,
        bytes: it.amount.bytes,
        test: None,
    }));
    stacks.sort_by_key(|stack| Reverse(stack.bytes));
    let mut seen = BTreeSet::new();
    stacks.into_iter().filter(|stack| seen.insert(stack.places.clone())).take(MAX_STACKS).collect()
}
