//! Views: which blocks count towards a stack's total, such as the live ones or the freed ones.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use tracer_format::{
    amount::Amount,
    ids::{StackId, ThreadId},
    model::{BlockGroup, Inspection, Model, Place, Process},
    recording::{Backing, Layer},
};

use crate::{
    coverage::BlindSpot,
    describe::{describe_blind_spot, why_not_inspected},
    mapping_owner::MappingOwner,
};

pub const BACKINGS: [Backing; 3] = [Backing::Anonymous, Backing::File, Backing::Shared];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Live,
    Allocated,
    Freed,
    Peak,
    Temporary,
    Outlived,
    HandedOff,
    CrossThread,
    Stranded,
    Mapped,
    Released,
    Leaked,
    Reachable,
    Retained,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Blocks,
}

impl Unit {
    pub fn name(self) -> &'static str {
        if self == Self::Bytes { "bytes" } else { "blocks" }
    }

    pub fn of(self, amount: Amount) -> u64 {
        match self {
            Self::Bytes => amount.bytes,
            Self::Blocks => amount.blocks,
        }
    }
}

/// The blocks in a view that one thread allocated from one stack.
#[derive(Clone, Copy)]
pub struct Row {
    pub thread: ThreadId,
    pub stack: StackId,
    pub amount: Amount,
    pub layer: Layer,
}

impl From<&BlockGroup> for Row {
    fn from(&BlockGroup { owner: (thread, stack), amount, .. }: &BlockGroup) -> Self {
        Self { thread, stack, amount, layer: Layer::Heap }
    }
}

impl Row {
    /// From root to leaf. A mapping that is not the program's own gets a first frame
    /// that names its owner.
    pub fn places<'a>(&self, model: &'a Model) -> Vec<&'a Place> {
        let mut places = model.stacks.places(self.stack);
        if let Layer::Mapped(backing) = self.layer {
            places.splice(..0, MappingOwner::of(&places, backing).marker());
        }
        places
    }
}

pub fn total(rows: &[Row]) -> Amount {
    rows.iter().map(|row| row.amount).sum()
}

pub fn stacks(rows: &[Row]) -> FxHashSet<StackId> {
    rows.iter().map(|row| row.stack).collect()
}

/// Sums rows by a key.
pub fn totals_by<K: Ord>(
    rows: impl IntoIterator<Item = Row>,
    key: impl Fn(&Row) -> K,
) -> BTreeMap<K, Amount> {
    let mut totals = BTreeMap::new();
    for row in rows {
        *totals.entry(key(&row)).or_default() += row.amount;
    }
    totals
}

/// The layer of the blocks that a pool hands out, or else the heap.
pub fn layer_of(pool: Option<u32>) -> Layer {
    pool.map_or(Layer::Heap, Layer::Taken)
}

/// What is live in a layer.
pub fn live_in(process: &Process, layer: Layer) -> impl Iterator<Item = Row> {
    let sites = process.layer_totals(layer).sites.iter();
    let rows = sites.map(move |(&(thread, stack), site)| Row {
        thread,
        stack,
        amount: site.live(),
        layer,
    });
    rows.filter(|row| !row.amount.is_empty())
}

impl View {
    pub const ALL: [Self; 14] = [
        Self::Live,
        Self::Allocated,
        Self::Freed,
        Self::Peak,
        Self::Temporary,
        Self::Outlived,
        Self::HandedOff,
        Self::CrossThread,
        Self::Stranded,
        Self::Mapped,
        Self::Released,
        Self::Leaked,
        Self::Reachable,
        Self::Retained,
    ];

    /// As it is typed after `--view`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Allocated => "allocated",
            Self::Freed => "freed",
            Self::Peak => "peak",
            Self::Temporary => "temporary",
            Self::Outlived => "outlived",
            Self::HandedOff => "handed-off",
            Self::CrossThread => "cross-thread",
            Self::Stranded => "stranded",
            Self::Mapped => "mapped",
            Self::Released => "released",
            Self::Leaked => "leaked",
            Self::Reachable => "reachable",
            Self::Retained => "retained",
        }
    }

    /// The view's heading in a report.
    pub fn heading(self) -> &'static str {
        match self {
            Self::Live => "Live at the end",
            Self::Allocated => "Allocated",
            Self::Freed => "Freed",
            Self::Peak => "Live when the heap was largest",
            Self::Temporary => "Freed before the thread's next allocation",
            Self::Outlived => "Live at the end, from threads that have exited",
            Self::HandedOff => "Freed after the allocating thread had exited",
            Self::CrossThread => "Freed by another thread",
            Self::Stranded => "Left in a pool by threads that have exited",
            Self::Mapped => "Mapped at the end",
            Self::Released => "Unmapped, or given back with madvise",
            Self::Leaked => "Leaked",
            Self::Reachable => "Still reachable",
            Self::Retained => "Retained, by the path from a root",
        }
    }

    /// Which kind of stack the view shows, as in "by allocating stack".
    pub fn stack_kind(self) -> &'static str {
        match self {
            Self::Stranded | Self::Released => "releasing",
            Self::Mapped => "mapping",
            _ => "allocating",
        }
    }

    /// Whether the view shows possible leaks, so that suppressions apply to it.
    pub fn shows_leaks(self) -> bool {
        self.has_history() || self == Self::Leaked
    }

    /// Whether the view's blocks can be followed over time.
    pub fn has_history(self) -> bool {
        matches!(self, Self::Live | Self::Outlived | Self::Stranded | Self::Mapped)
    }

    /// Whether the view comes from an inspection of the heap.
    pub fn needs_inspection(self) -> bool {
        matches!(self, Self::Leaked | Self::Reachable | Self::Retained)
    }

    /// Why the trace has not seen the view's blocks, as a sentence. Its figures are then unknown, and not zero.
    pub fn why_unknown(
        self,
        model: &Model,
        process: &Process,
        pool: Option<u32>,
    ) -> Option<String> {
        let process = process.unfiltered();
        if self.rows(model, process, pool).next().is_some() {
            return None;
        }
        let has_none = |layer| process.layer_totals(layer).sites.is_empty();
        match self {
            _ if self.needs_inspection() || model.snapshot.is_some() => {
                let doubt =
                    |it: &Inspection| it.summary.doubt_about_leaks().map(|it| it.to_string());
                match &process.inspection {
                    None => Some(format!(
                        "The heap was not inspected: {}.",
                        why_not_inspected(model, process)
                    )),
                    Some(it) => doubt(it)
                        .filter(|_| self != Self::Reachable)
                        .map(|it| format!("No leak can be proved: {it}.")),
                }
            }
            Self::Stranded if process.pools.is_empty() => {
                Some("No pool was traced; add --pool ALLOC:FREE.".into())
            }
            Self::Mapped | Self::Released => Self::Mapped
                .layers(process, None)
                .into_iter()
                .all(has_none)
                .then(|| "No mapping was traced.".into()),
            _ if !has_none(layer_of(pool)) => None,
            _ if let Some(pool) = pool => (!process.pools.contains(&pool))
                .then(|| "The pool was not traced in this process.".into()),
            _ => {
                let blind_spot =
                    BlindSpot::of(model, process).filter(|it| *it != BlindSpot::NoAllocations)?;
                Some(format!("{}.", describe_blind_spot(&blind_spot)))
            }
        }
    }

    /// The sampling mean of the view's amounts. Only the heap is sampled.
    pub fn mean(self, process: &Process, pool: Option<u32>) -> f64 {
        let is_of_samples = self != Self::Retained && self.layers(process, pool) == [Layer::Heap];
        if is_of_samples { process.mean } else { 0.0 }
    }

    pub fn layers(self, process: &Process, pool: Option<u32>) -> Vec<Layer> {
        match self {
            Self::Mapped => BACKINGS.map(Layer::Mapped).into(),
            Self::Released => vec![Layer::Released],
            Self::Stranded => {
                let wanted = pool.map_or(0..=u32::MAX, |pool| pool..=pool);
                process.pools.range(wanted).copied().map(Layer::Cached).collect()
            }
            _ => vec![layer_of(pool)],
        }
    }

    /// The rows that are not empty. With `pool`, a view of the heap is of that pool's blocks
    /// instead.
    pub fn rows<'a>(
        self,
        model: &'a Model,
        process: &'a Process,
        pool: Option<u32>,
    ) -> impl Iterator<Item = Row> + 'a {
        let traced = self.layers(process, pool).into_iter().flat_map(move |layer| {
            let layer_totals = process.layer_totals(layer);
            layer_totals.sites.iter().filter_map(move |(&(thread, stack), site)| {
                let amount = match self {
                    Self::Outlived | Self::Stranded if !model.is_outlived(process, thread) => {
                        return None;
                    }
                    Self::Outlived | Self::Stranded => site.left_behind(),
                    Self::Live | Self::Mapped | Self::Released => site.live(),
                    Self::Allocated => site.allocated,
                    Self::Freed => site.freed,
                    Self::Peak => layer_totals.at_peak(site).as_highest_of(layer_totals.samples),
                    Self::Temporary => site.temporary,
                    Self::HandedOff => site.handed_off,
                    Self::CrossThread => site.cross_thread,
                    Self::Leaked | Self::Reachable | Self::Retained => return None,
                };
                (!amount.is_empty()).then_some(Row { thread, stack, amount, layer })
            })
        });
        let inspection = process.inspection.as_ref().filter(|_| pool.is_none());
        traced.chain(inspection.into_iter().flat_map(move |it| self.inspected_rows(model, it)))
    }

    fn inspected_rows(self, model: &Model, inspection: &Inspection) -> Vec<Row> {
        let groups = inspection.groups.iter();
        match self {
            Self::Live if model.snapshot.is_some() => groups.map(Row::from).collect(),
            Self::Leaked => groups.filter(|it| it.reach.is_lost()).map(Row::from).collect(),
            Self::Reachable => groups.filter(|it| !it.reach.is_lost()).map(Row::from).collect(),
            Self::Retained => {
                let holders = inspection.holders.iter().filter(|holder| !holder.own.is_empty());
                let (thread, layer) = (ThreadId::UNKNOWN, Layer::Heap);
                holders.map(|it| Row { thread, stack: it.path, amount: it.own, layer }).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn total(self, model: &Model, process: &Process, pool: Option<u32>) -> Amount {
        self.rows(model, process, pool).map(|row| row.amount).sum()
    }

    /// The view's total for each thread.
    pub fn by_thread(
        self,
        model: &Model,
        process: &Process,
        pool: Option<u32>,
    ) -> BTreeMap<ThreadId, Amount> {
        totals_by(self.rows(model, process, pool), |row| row.thread)
    }
}
