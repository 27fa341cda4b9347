//! The live blocks that are excluded from leaks: the runtime's own, and the suppressed ones.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    amount::Amount,
    ids::StackId,
    model::{BlockGroup, Model, Place, Process},
    recording::Layer,
};

use crate::{
    runtime::{is_runtime_owned, is_stream_buffer},
    suppress::Suppression,
    view::{Row, View, live_in},
};

/// The first frame, in a graph, of the blocks that no verdict counts.
pub const SET_ASIDE_MARKER: &str = "[set aside: the runtime keeps these on purpose]";

/// A runtime keeps little for itself. More than this from one stack is attributed to the program.
const MAX_RUNTIME_BYTES: u64 = 256 << 10;
/// More stream buffers than this from one stack belong to files that are never closed.
const STANDARD_STREAMS: u64 = 3;

/// The excluded stacks of one process.
pub struct Exclusions {
    /// The blocks that the runtime keeps on purpose for the life of the process.
    runtime_owned: FxHashMap<StackId, Amount>,
    /// The index of the first suppression that covers each stack.
    suppressed: FxHashMap<StackId, usize>,
    /// The part of `suppressed` that a pattern matches itself.
    matched: FxHashMap<StackId, usize>,
}

fn groups(process: &Process) -> impl Iterator<Item = &BlockGroup> {
    process.inspection.iter().flat_map(|inspection| &inspection.groups)
}

impl Exclusions {
    pub fn find(model: &Model, process: &Process, suppressions: &[Suppression]) -> Self {
        let mut runtime_owned: FxHashMap<StackId, Amount> = FxHashMap::default();
        for row in live_in(process, Layer::Heap) {
            *runtime_owned.entry(row.stack).or_default() += row.amount;
        }
        runtime_owned.retain(|&stack, amount| {
            let places = model.stacks.places(stack);
            let unclosed = !process.is_sampled()
                && amount.blocks > STANDARD_STREAMS
                && is_stream_buffer(&places);
            let (low, _) = amount.interval(process.mean);
            low <= MAX_RUNTIME_BYTES && !unclosed && is_runtime_owned(&places)
        });
        let layers =
            process.all_layers().map(|(layer, _)| layer).filter(|_| !suppressions.is_empty());
        let inspected = groups(process).filter(|_| !suppressions.is_empty()).map(Row::from);
        let stacks: FxHashSet<_> = layers
            .flat_map(|it| live_in(process, it))
            .chain(inspected)
            .map(|row| row.stack)
            .chain(
                process
                    .heap
                    .history
                    .iter()
                    .filter(|_| !suppressions.is_empty())
                    .map(|it| it.owner.1),
            )
            .collect();
        let suppressed =
            stacks.into_iter().filter(|it| !runtime_owned.contains_key(it)).filter_map(|stack| {
                let places = model.stacks.places(stack);
                Some((stack, suppressions.iter().position(|it| it.covers(model, &places))?))
            });
        let suppressed: FxHashMap<_, _> = suppressed.collect();
        let mut exclusions = Self { matched: suppressed.clone(), suppressed, runtime_owned };
        exclusions.add_stacks_under_suppressed(process);
        exclusions
    }

    /// The suppression that covers a lost block from which these blocks can be reached. As in
    /// LeakSanitizer, it covers them too.
    fn suppression_above(&self, group: &BlockGroup) -> Option<usize> {
        group.under.iter().filter_map(|stack| self.matched.get(stack).copied()).min()
    }

    /// Adds the stacks of which every block hangs from a suppressed one.
    fn add_stacks_under_suppressed(&mut self, process: &Process) {
        let mut covered: FxHashMap<StackId, Option<usize>> = FxHashMap::default();
        for group @ BlockGroup { owner: (_, stack), .. } in groups(process) {
            let above = self.suppression_above(group);
            covered.entry(*stack).and_modify(|first| *first = above.min(*first)).or_insert(above);
        }
        for (stack, index) in covered.into_iter().filter_map(|(stack, it)| Some((stack, it?))) {
            self.suppressed.entry(stack).or_insert(index);
        }
    }

    /// The total that the runtime keeps for itself.
    pub fn runtime_total(&self) -> Amount {
        self.runtime_owned.values().copied().sum()
    }

    /// The index of the suppression that covers a row.
    pub fn suppression(&self, row: &Row) -> Option<usize> {
        self.suppressed.get(&row.stack).copied()
    }

    pub fn belongs_to_runtime(&self, row: &Row) -> bool {
        row.layer == Layer::Heap && self.runtime_owned.contains_key(&row.stack)
    }

    pub(crate) fn covers(&self, row: &Row) -> bool {
        self.suppression(row).is_some() || self.belongs_to_runtime(row)
    }

    /// A row's stack for a graph. In a view of possible leaks, the runtime's own blocks go under a marker.
    pub fn drawn_places<'a>(&self, model: &'a Model, view: View, row: &Row) -> Vec<&'a Place> {
        static SET_ASIDE: LazyLock<Place> = LazyLock::new(|| Place::marker(SET_ASIDE_MARKER));
        let mut places = row.places(model);
        places.splice(
            ..0,
            (view.shows_leaks() && self.belongs_to_runtime(row)).then_some(&*SET_ASIDE),
        );
        places
    }

    /// The rows of a view, without the suppressed ones if it is a view of possible leaks.
    pub fn unsuppressed<'a>(
        &'a self,
        view: View,
        model: &'a Model,
        process: &'a Process,
        pool: Option<u32>,
    ) -> impl Iterator<Item = Row> + 'a {
        let rows: Box<dyn Iterator<Item = Row>> = if view == View::Leaked && pool.is_none() {
            let lost = groups(process).filter(|group| group.reach.is_lost());
            Box::new(lost.filter(|group| self.suppression_above(group).is_none()).map(Row::from))
        } else {
            Box::new(view.rows(model, process, pool))
        };
        rows.filter(move |row| !view.shows_leaks() || self.suppression(row).is_none())
    }

    /// As [`Self::unsuppressed`], and without the runtime's own blocks too.
    pub fn included<'a>(
        &'a self,
        view: View,
        model: &'a Model,
        process: &'a Process,
        pool: Option<u32>,
    ) -> impl Iterator<Item = Row> + 'a {
        self.unsuppressed(view, model, process, pool)
            .filter(move |row| !view.shows_leaks() || !self.belongs_to_runtime(row))
    }
}
