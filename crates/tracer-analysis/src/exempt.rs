//! The live blocks that are not blamed: those that the runtime keeps on purpose, and suppressed ones.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_format::{
    amount::Amount,
    ids::StackId,
    model::{Model, Process},
    recording::Layer,
};

use super::{
    Assessed, Assessment,
    runtime::{is_kept, is_stream_buffer},
    suppress::Suppression,
    view::{Row, View, live_in},
};

/// A runtime's own blocks are few. More than this from one stack is the program's doing.
const MAX_KEPT: u64 = 256 << 10;
/// More buffers than this from one stack are of files that are never closed.
const STANDARD_STREAMS: u64 = 3;

pub struct Exempt {
    kept: FxHashMap<StackId, Amount>,
    /// The index of the first suppression that covers each stack.
    suppressed: FxHashMap<StackId, usize>,
}

impl Exempt {
    pub fn find(model: &Model, process: &Process, suppressions: &[Suppression]) -> Self {
        let mut kept: FxHashMap<StackId, Amount> = FxHashMap::default();
        for row in live_in(process, Layer::Heap) {
            *kept.entry(row.stack).or_default() += row.amount;
        }
        kept.retain(|&stack, amount| {
            let places = model.stacks.places(stack);
            let unclosed = !process.is_sampled()
                && amount.blocks > STANDARD_STREAMS
                && is_stream_buffer(&places);
            amount.interval(process.mean).0 <= MAX_KEPT && !unclosed && is_kept(&places)
        });
        let layers = process.all_layers().map(|it| it.0).filter(|_| !suppressions.is_empty());
        let stacks: FxHashSet<_> =
            layers.flat_map(|it| live_in(process, it)).map(|row| row.stack).collect();
        let suppressed =
            stacks.into_iter().filter(|it| !kept.contains_key(it)).filter_map(|stack| {
                let places = model.stacks.places(stack);
                Some((stack, suppressions.iter().position(|it| it.covers(model, &places))?))
            });
        Self { suppressed: suppressed.collect(), kept }
    }

    pub fn set_aside(&self) -> Amount {
        self.kept.values().copied().sum()
    }

    /// The index of the suppression that covers a row.
    pub fn suppression(&self, row: &Row) -> Option<usize> {
        self.suppressed.get(&row.stack).copied()
    }

    fn is_set_aside(&self, row: &Row) -> bool {
        row.layer == Layer::Heap && self.kept.contains_key(&row.stack)
    }

    pub fn covers(&self, row: &Row) -> bool {
        self.suppression(row).is_some() || self.is_set_aside(row)
    }

    /// The rows of a view, without the suppressed ones if the view could blame them.
    pub fn unsuppressed<'a>(
        &'a self,
        view: View,
        model: &'a Model,
        process: &'a Process,
        pool: Option<u32>,
    ) -> impl Iterator<Item = Row> + 'a {
        view.rows(model, process, pool)
            .filter(move |row| !view.blames() || self.suppression(row).is_none())
    }

    /// The same without what the runtime keeps, too.
    pub fn rest<'a>(
        &'a self,
        view: View,
        model: &'a Model,
        process: &'a Process,
        pool: Option<u32>,
    ) -> impl Iterator<Item = Row> + 'a {
        self.unsuppressed(view, model, process, pool)
            .filter(move |row| !view.blames() || !self.is_set_aside(row))
    }
}

/// The views that a suppression's effect is told in.
pub const SUPPRESSED_VIEWS: [View; 3] = [View::Live, View::Stranded, View::Mapped];

/// What each suppression covers in each of [`SUPPRESSED_VIEWS`], over these processes.
pub fn suppressed(model: &Model, count: usize, processes: &[Assessed]) -> Vec<[Amount; 3]> {
    let mut totals = vec![[Amount::default(); 3]; count];
    for (process, Assessment { exempt, .. }) in processes.iter().filter(|_| count > 0) {
        for (at, view) in SUPPRESSED_VIEWS.into_iter().enumerate() {
            for row in view.rows(model, process, None) {
                if let Some(index) = exempt.suppression(&row) {
                    totals[index][at] += row.amount;
                }
            }
        }
    }
    totals
}
