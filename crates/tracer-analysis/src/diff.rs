//! What differs between two recordings. Stacks are matched by the names of their functions alone,
//! so the two may be of different builds.

use std::{cmp::Reverse, collections::BTreeMap};

use tracer_format::{
    amount::Amount,
    model::{Model, Place, Process},
    recording::{Fate, Layer},
    units::signed_size,
};

use crate::{
    Exclusions, Unit, View,
    budget::{Budget, Measure, Outcome},
    heap_diff::HeapComparison,
    rank_processes,
    runtime::innermost_program_frame,
    suppress::Suppression,
};

/// What a compiler adds to the name of a copy or a part of a function.
const CLONE_SUFFIXES: [&str; 7] =
    [".constprop.", ".isra.", ".part.", ".cold", ".llvm.", ".lto_priv.", " [clone "];

/// One side of a comparison.
#[derive(Clone, Copy, Default)]
pub struct Figure {
    pub amount: Amount,
    /// The largest sampling mean in the recording.
    pub mean: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Change {
    /// Before and after.
    pub sides: [Figure; 2],
}

impl Change {
    pub fn by(self, unit: Unit) -> i128 {
        let [before, after] = self.sides.map(|it| i128::from(unit.of(it.amount)));
        after - before
    }

    /// The least and the most by which the bytes can have grown, from the two confidence intervals.
    /// This is wider than 95% on purpose: at 95%, one stack in twenty would change by chance.
    pub fn bounds(self) -> (i128, i128) {
        let [(before_low, before_high), (after_low, after_high)] =
            self.sides.map(|it| it.amount.interval(it.mean));
        (
            i128::from(after_low) - i128::from(before_high),
            i128::from(after_high) - i128::from(before_low),
        )
    }

    pub fn is_estimated(self) -> bool {
        self.sides.iter().any(|it| it.mean > 0.0)
    }

    /// Whether the change exceeds the sampling error.
    pub fn is_real(self, unit: Unit) -> bool {
        let (least, most) = self.bounds();
        self.by(unit) != 0 && (!self.is_estimated() || least > 0 || most < 0)
    }
}

/// The function names of a stack, from root to leaf.
pub type Names<'a> = Vec<&'a str>;

#[derive(Clone, Copy)]
pub struct StackChange {
    pub change: Change,
    /// The index of the stack's innermost function that is the program's own.
    program_frame: usize,
}

/// The change of all stacks that have the same innermost function of the program.
pub struct FunctionChange<'a> {
    pub change: Change,
    /// The stack that changed most, from the root down to the function.
    pub stack: &'a [&'a str],
    /// By how much that stack changed, in either direction.
    stack_change: u128,
}

pub struct Comparison<'a> {
    /// Why the figures may not be comparable, each as a clause.
    pub doubts: Vec<String>,
    /// The bytes of the second recording that a filter by function could not place.
    unattributed_bytes: u64,
    pub view: View,
    pub total: Change,
    /// Present if both recordings have an inspection of the heap.
    pub heaps: Option<HeapComparison<'a>>,
    pub is_of_snapshots: bool,
    pub stacks: BTreeMap<Names<'a>, StackChange>,
}

/// A frame without a name is identified by its module, since its offset differs from build to
/// build.
fn function(place: &Place) -> &str {
    let unnamed =
        place.name.strip_prefix(&place.module).is_some_and(|rest| rest.starts_with("+0x"));
    let end = CLONE_SUFFIXES.iter().filter_map(|it| place.name.find(it)).min();
    if unnamed { &place.module } else { &place.name[..end.unwrap_or(place.name.len())] }
}

/// The processes to compare. What a program holds when it calls `exec` is released, not leaked.
fn compared(model: &Model, view: View) -> impl Iterator<Item = &Process> {
    model.processes().filter(move |it| !view.shows_leaks() || it.fate != Some(Fate::Replaced))
}

/// Why a recording's figures are incomplete: whatever leaves even an unlimited budget undecided.
fn doubt(model: &Model, view: View, pool: Option<u32>) -> Option<String> {
    let follows_mappings = |it: &Process| {
        it.unfiltered().all_layers().any(|(layer, _)| matches!(layer, Layer::Mapped(_)))
            || !it.censuses.is_empty()
    };
    if matches!(view, View::Mapped | View::Released) && !model.processes().any(follows_mappings) {
        return Some("mappings were not followed".into());
    }
    let budget = Budget { measure: Measure::Blocks(view), limit: u64::MAX };
    let results = budget.check(model, &rank_processes(model, view, &[]), pool);
    results.into_iter().find(|it| it.outcome == Outcome::Undecided).map(|it| it.reason)
}

impl<'a> Comparison<'a> {
    /// `pools` has the pool to compare in each model, in place of the heap.
    pub fn of(
        models: [&'a Model; 2],
        view: View,
        unit: Unit,
        pools: [Option<u32>; 2],
        suppressions: &[Suppression],
    ) -> Self {
        let nothing = Change {
            sides: [0, 1].map(|side| {
                let means = compared(models[side], view).map(|it| view.mean(it, pools[side]));
                Figure { amount: Amount::default(), mean: means.fold(0.0, f64::max) }
            }),
        };
        let (mut total, mut stacks) = (nothing, BTreeMap::new());
        for (side, model) in models.into_iter().enumerate() {
            for process in compared(model, view) {
                let exclusions = Exclusions::find(model, process.unfiltered(), suppressions);
                for row in exclusions.unsuppressed(view, model, process, pools[side]) {
                    let places = row.places(model);
                    let stack = stacks.entry(places.iter().map(|it| function(it)).collect());
                    let program_frame = innermost_program_frame(&places);
                    let stack = stack.or_insert(StackChange { change: nothing, program_frame });
                    stack.change.sides[side].amount += row.amount;
                    total.sides[side].amount += row.amount;
                }
            }
        }
        let doubts = ["first", "second"].into_iter().enumerate().filter_map(|(side, which)| {
            Some(format!("in the {which} recording: {}", doubt(models[side], view, pools[side])?))
        });
        let unattributed_bytes = compared(models[1], view)
            .fold(0u64, |sum, it| sum.saturating_add(it.unattributed_bytes));
        let mut doubts: Vec<_> = doubts.collect();
        let [first, second] = models.map(|model| model.snapshot.is_some());
        if first != second {
            doubts.push("about the pair: only one of the two is a snapshot".into());
        }
        let (heaps, is_of_snapshots) = (HeapComparison::of(models, unit), first && second);
        Self { doubts, unattributed_bytes, view, total, heaps, is_of_snapshots, stacks }
    }

    /// The changes summed by the program's innermost function, the largest growth first.
    pub fn functions(&self, unit: Unit) -> Vec<FunctionChange<'_>> {
        let mut all: BTreeMap<&str, FunctionChange> = BTreeMap::new();
        for (names, &StackChange { change, program_frame }) in &self.stacks {
            let (stack, stack_change) = (&names[..=program_frame], change.by(unit).unsigned_abs());
            all.entry(names[program_frame])
                .and_modify(|function| {
                    for (sum, side) in function.change.sides.iter_mut().zip(change.sides) {
                        sum.amount += side.amount;
                    }
                    if stack_change > function.stack_change {
                        (function.stack, function.stack_change) = (stack, stack_change);
                    }
                })
                .or_insert(FunctionChange { change, stack, stack_change });
        }
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by_key(|function| Reverse(function.change.by(unit)));
        all
    }

    /// Whether the total has grown by no more than `limit`, with the reason as a clause.
    pub fn check(&self, limit: u64) -> (Outcome, String) {
        let ((least, most), limit) = (self.total.bounds(), i128::from(limit));
        let about = if self.total.is_estimated() { "about " } else { "" };
        let figure = format!(
            "{} changed by {about}{}",
            self.view.name(),
            signed_size(self.total.by(Unit::Bytes))
        );
        let most = most + i128::from(self.unattributed_bytes);
        match self.doubts.first() {
            Some(doubt) => (Outcome::Undecided, format!("{figure}, but {doubt}")),
            None if least > limit => (Outcome::Exceeded, figure),
            None if most <= limit => (Outcome::Met, figure),
            None => {
                let [least, most] = [least, most].map(signed_size);
                (
                    Outcome::Undecided,
                    format!("{figure}, but it may be {least} to {most}; record with --sample all"),
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn function_name_omits_what_differs_between_builds() {
        let place = |name: &str| Place { module: "app".into(), ..Place::marker(name) };
        for (name, known) in [
            ("parse.constprop.0.isra.0", "parse"),
            ("shop::fill(int) [clone .cold]", "shop::fill(int)"),
            ("app+0x1a2b", "app"),
            ("append", "append"),
        ] {
            assert_eq!(function(&place(name)), known);
        }
    }
}
