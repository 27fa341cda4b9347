//! The figures of one process's views, by thread and stack. A table is a flat list of numbers.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tracer_analysis::{Assessment, EventView, Row, View, layer_of};
use tracer_format::{
    ids::{StackId, ThreadId},
    model::{Model, Process},
    recording::Layer,
};

use super::{
    buckets::{Buckets, Change},
    stack_tree::StackTree,
};

#[derive(Serialize)]
pub struct Table {
    pub name: String,
    title: String,
    unit: &'static str,
    has_blocks: bool,
    estimated: bool,
    /// The sampling mean, for the intervals.
    mean: f64,
    /// Why the view's figures are not known.
    unknown: Option<String>,
    /// Four numbers for each row: lane, node, value and blocks.
    pub rows: Vec<u64>,
    /// If there is a mean, two numbers for each row: the bytes that are certain, and the variance.
    spread: Vec<f64>,
    /// Four numbers for each [`Change`], in the order of time: bucket, row, sum and floor. Absent if the
    /// view has no history.
    changes: Option<Vec<i64>>,
    /// The view has only the blocks of threads that have exited, and that no thread ever frees.
    of_exited: bool,
}

pub struct Tables<'a, 'b> {
    model: &'a Model,
    process: &'a Process,
    assessment: &'b Assessment<'a>,
    pool: Option<u32>,
    tree: &'b mut StackTree<'a>,
    nodes: FxHashMap<(Layer, StackId, bool), u32>,
    pub buckets: Buckets,
    /// The process's threads, and then any others that a table refers to.
    pub lanes: Vec<ThreadId>,
    lane_of: FxHashMap<ThreadId, u64>,
}

impl<'a, 'b> Tables<'a, 'b> {
    pub fn new(
        model: &'a Model,
        process: &'a Process,
        assessment: &'b Assessment<'a>,
        pool: Option<u32>,
        tree: &'b mut StackTree<'a>,
    ) -> Self {
        let (buckets, lanes) = (Buckets::of(model, process), process.threads.clone());
        let lane_of = lanes.iter().copied().zip(0..).collect();
        Self {
            model,
            process,
            assessment,
            pool,
            tree,
            nodes: Default::default(),
            buckets,
            lanes,
            lane_of,
        }
    }

    fn lane(&mut self, thread: ThreadId) -> u64 {
        *self.lane_of.entry(thread).or_insert_with(|| {
            self.lanes.push(thread);
            self.lanes.len() as u64 - 1
        })
    }

    fn node(&mut self, view: View, row: &Row) -> u64 {
        let exclusions = &self.assessment.exclusions;
        let node = self.nodes.entry((
            row.layer,
            row.stack,
            view.shows_leaks() && exclusions.belongs_to_runtime(row),
        ));
        (*node.or_insert_with(|| self.tree.node(&exclusions.drawn_places(self.model, view, row))))
            .into()
    }

    pub fn of_blocks(&mut self, view: View) -> Table {
        let Self { model, process, assessment, pool, .. } = *self;
        let of_exited = matches!(view, View::Outlived | View::Stranded);
        let mut rows =
            Vec::from_iter(assessment.exclusions.unsuppressed(view, model, process, pool));
        let changes = (view.has_history() && model.snapshot.is_none())
            .then(|| self.changes(view, of_exited, &mut rows));
        let mean = view.mean(process, pool);
        let spread = rows.iter().filter(|_| mean > 0.0).map(|row| row.amount.seen_and_variance());
        Table {
            name: view.name().into(),
            title: view.heading().into(),
            unit: "bytes",
            has_blocks: true,
            estimated: mean > 0.0,
            mean,
            unknown: view.why_unknown(model, process, pool),
            spread: spread.flat_map(|(seen, variance)| [seen as f64, variance.round()]).collect(),
            rows: rows
                .iter()
                .flat_map(|row| {
                    [
                        self.lane(row.thread),
                        self.node(view, row),
                        row.amount.bytes,
                        row.amount.blocks,
                    ]
                })
                .collect(),
            changes,
            of_exited,
        }
    }

    /// Adds an empty row for each site that has nothing at the end, since it may have had in a range.
    fn changes(&self, view: View, of_exited: bool, rows: &mut Vec<Row>) -> Vec<i64> {
        let Self { model, process, assessment, pool, .. } = *self;
        let numbers = rows.iter().map(|row| (row.layer, (row.thread, row.stack))).zip(0..);
        let mut numbers = FxHashMap::<_, usize>::from_iter(numbers);
        let mut changes = BTreeMap::<_, Change>::new();
        for layer in view.layers(process, pool) {
            let totals = process.layer_totals(layer);
            let steps =
                totals.history.iter().map(|it| (self.buckets.index(it.time), it.owner, it.bytes));
            let freed_later = totals.sites.iter().filter(|_| of_exited).map(|(&owner, site)| {
                (
                    self.buckets.after_the_end(),
                    owner,
                    0i64.saturating_sub_unsigned((site.live() - site.left_behind()).bytes),
                )
            });
            for (bucket, (thread, stack), bytes) in steps.chain(freed_later).filter(|it| it.2 != 0)
            {
                let row = Row { thread, stack, amount: Default::default(), layer };
                if assessment.exclusions.suppression(&row).is_some()
                    || of_exited && !model.is_outlived(process, thread)
                {
                    continue;
                }
                let number = *numbers.entry((layer, (thread, stack))).or_insert_with(|| {
                    rows.push(row);
                    rows.len() - 1
                });
                changes.entry((bucket, number)).or_default().add(bytes);
            }
        }
        changes
            .into_iter()
            .flat_map(|((bucket, row), it)| [bucket as i64, row as i64, it.sum, it.floor])
            .collect()
    }

    pub fn of_events(&mut self, view: &EventView<'a>) -> Table {
        let lines = view.lines(self.model, self.process).into_iter();
        Table {
            name: view.name.clone(),
            title: view.title(),
            unit: view.unit(),
            has_blocks: false,
            estimated: view.is_estimated(),
            mean: 0.0,
            unknown: None,
            rows: lines
                .flat_map(|it| {
                    [self.lane(it.thread), self.tree.node(&it.places).into(), it.value, 0]
                })
                .collect(),
            spread: Vec::new(),
            changes: None,
            of_exited: false,
        }
    }

    /// Five numbers for each cross-thread free: bucket, allocating lane, node, freeing lane and bytes.
    pub fn crossings(&mut self) -> Vec<u64> {
        let (layer, mut sums) = (layer_of(self.pool), BTreeMap::<_, u64>::new());
        for it in &self.process.layer_totals(layer).cross_thread_frees {
            let (thread, stack) = it.owner;
            let node =
                self.node(View::CrossThread, &Row { thread, stack, amount: it.amount, layer });
            let key =
                [self.buckets.index(it.time) as u64, self.lane(thread), node, self.lane(it.to)];
            let sum = sums.entry(key).or_default();
            *sum = sum.saturating_add(it.amount.bytes);
        }
        sums.into_iter().flat_map(|(key, bytes)| key.into_iter().chain([bytes])).collect()
    }
}
