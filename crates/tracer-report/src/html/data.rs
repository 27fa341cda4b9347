//! The data that is embedded in the page. `data.js` declares the same types. Tables are flat lists
//! of numbers.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tracer_analysis::{Assessment, EventView, Row, View, layer_of};
use tracer_format::{
    ids::{Nanos, SECOND, StackId, ThreadId},
    model::{Model, Place, Process, thread_group_name},
    recording::Layer,
};

use crate::{Options, text, weights::Weights};

/// Times are rounded up into this many buckets, or into fewer if the result has too many rows.
const MAX_TIME_BUCKETS: u64 = 400;
const MAX_CHANGES: usize = 400_000;
const MAX_POINTS: usize = 2000;
const MAX_TYPES: usize = 25;
const MAX_FINDING_FRAMES: usize = 6;

#[derive(Serialize)]
pub struct Page<'a> {
    version: &'static str,
    started: i64,
    since: f64,
    until: f64,
    /// The time up to which the recording holds only a summary.
    summarized: f64,
    is_snapshot: bool,
    notes: Vec<String>,
    unit: &'static str,
    names: Vec<&'a str>,
    /// Two numbers for each node: its index minus its parent's index, and the index of its name.
    /// Node zero is the root.
    nodes: Vec<u32>,
    processes: Vec<ProcessData>,
}

#[derive(Serialize)]
struct ProcessData {
    label: String,
    heading: String,
    trust: Vec<String>,
    findings: Vec<Finding>,
    /// The name of the view to show first.
    view: String,
    resident: Vec<(f64, u64)>,
    heap: Vec<(f64, u64)>,
    threads: Vec<Lane>,
    views: Vec<Table>,
    /// Five numbers for each cross-thread free: milliseconds, allocating thread, node, freeing
    /// thread and bytes.
    crossings: Vec<u64>,
    /// Empty unless the heap was inspected.
    types: Vec<TypeRow>,
}

#[derive(Serialize)]
struct TypeRow {
    name: String,
    blocks: u64,
    bytes: u64,
    leaked: u64,
}

#[derive(Serialize)]
struct Finding {
    kind: &'static str,
    alarm: bool,
    summary: String,
    next: String,
    /// From the program's innermost frame outwards.
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Frame {
    name: String,
    /// The file and line, or else the module.
    place: String,
    /// The line of source code.
    source: Option<String>,
}

#[derive(Serialize)]
struct Lane {
    label: String,
    group: String,
    from: f64,
    to: f64,
    exited: bool,
    /// False for the entry of the blocks whose thread is not known.
    is_thread: bool,
}

#[derive(Serialize)]
struct Table {
    name: String,
    meaning: String,
    unit: &'static str,
    has_blocks: bool,
    estimated: bool,
    /// Four numbers for each row: thread, node, value and blocks.
    rows: Vec<u64>,
    /// Three numbers for each change: milliseconds, row and bytes. Absent if the view has no
    /// history.
    changes: Option<Vec<i64>>,
}

fn seconds(time: Nanos) -> f64 {
    (time / 1000) as f64 / 1e6
}

/// The stacks of all processes, by function.
struct Tree<'a> {
    model: &'a Model,
    names: Vec<&'a str>,
    numbers: FxHashMap<&'a str, u32>,
    nodes: Vec<u32>,
    children: FxHashMap<(u32, u32), u32>,
    known: FxHashMap<(Layer, StackId), u32>,
}

impl<'a> Tree<'a> {
    fn node(&mut self, places: &[&'a Place]) -> u32 {
        places.iter().fold(0, |parent, place| {
            let name = *self.numbers.entry(&place.name).or_insert_with(|| {
                self.names.push(&place.name);
                self.names.len() as u32 - 1
            });
            *self.children.entry((parent, name)).or_insert_with(|| {
                let node = self.nodes.len() as u32 / 2;
                self.nodes.extend([node - parent, name]);
                node
            })
        })
    }

    fn row_node(&mut self, row: &Row) -> u64 {
        let known = self.known.get(&(row.layer, row.stack)).copied();
        let node = known.unwrap_or_else(|| self.node(&row.places(self.model)));
        self.known.insert((row.layer, row.stack), node);
        node.into()
    }
}

impl<'a> Page<'a> {
    pub fn of(model: &'a Model, options: &Options) -> Self {
        let (numbers, children, known) = Default::default();
        let mut tree =
            Tree { model, names: vec!["all"], numbers, nodes: vec![0, 0], children, known };
        let (weights, event_views) = (Weights::new(model, options), EventView::all(model));
        let asked = (!weights.shows_blocks() || !options.overview).then(|| weights.view());
        let assessed = options.assess(model);
        let several = assessed.len() > 1;
        let processes =
            assessed.into_iter().map(|(process, assessment)| {
                let threads = process.threads.iter().copied().zip(0..).collect();
                ProcessDataBuilder { model, process, options, several, threads, tree: &mut tree }
                    .build(&assessment, &event_views, asked)
            });
        let processes = processes.collect();
        let suppressed = (!options.suppressions.is_empty())
            .then(|| "The stacks and threads below are without what is suppressed.".into());
        Self {
            version: env!("CARGO_PKG_VERSION"),
            started: model.start.unix_seconds,
            since: seconds(model.since),
            until: seconds(model.now.checked_next_multiple_of(SECOND / 1000).unwrap_or(model.now)),
            summarized: model.summary_end.as_ref().map_or(0.0, |it| seconds(it.time)),
            is_snapshot: model.snapshot.is_some(),
            notes: text::filter_note(options).into_iter().chain(suppressed).collect(),
            unit: options.unit.name(),
            names: tree.names,
            nodes: tree.nodes,
            processes,
        }
    }
}

struct ProcessDataBuilder<'a, 'b> {
    model: &'a Model,
    process: &'a Process,
    options: &'b Options,
    /// The page has other processes too.
    several: bool,
    /// Each thread's index in the list of lanes.
    threads: FxHashMap<ThreadId, u64>,
    tree: &'b mut Tree<'a>,
}

impl<'a> ProcessDataBuilder<'a, '_> {
    /// The process opens with the view that was `asked` for, or else with the view that shows the
    /// verdict's stacks.
    fn build(
        mut self,
        assessment: &Assessment,
        event_views: &[EventView<'a>],
        asked: Option<&str>,
    ) -> ProcessData {
        let Self { model, process, options, .. } = self;
        let mut ids = process.threads.clone();
        if process.inspection.is_some() {
            self.threads.insert(ThreadId::UNKNOWN, ids.len() as u64);
            ids.push(ThreadId::UNKNOWN);
        }
        let mut views: Vec<_> =
            View::ALL.into_iter().map(|it| self.block_table(it, assessment)).collect();
        views.extend(event_views.iter().map(|it| self.event_table(it)));
        let view = asked.unwrap_or(assessment.verdict().view.unwrap_or(View::Live).name());
        views.retain(|it| !it.rows.is_empty() || it.name == view);
        // A filter may have left out the threads that did the freeing.
        let crossings = self.crossings(&mut ids);
        let lanes = ids.into_iter().map(|id| model.thread(id)).map(|it| Lane {
            label: it.label(),
            group: thread_group_name(&it.name).into(),
            from: seconds(it.started),
            to: seconds(it.exit.unwrap_or(model.end_of(process))),
            exited: it.exited(),
            is_thread: it.id != ThreadId::UNKNOWN,
        });
        let heap = process.layer_totals(layer_of(options.pool(model)));
        let types = process.inspection.iter().flat_map(|it| it.types.iter().take(MAX_TYPES));
        let types = types.map(|it| TypeRow {
            name: it.name.clone(),
            blocks: it.all.blocks,
            bytes: it.all.bytes,
            leaked: it.leaked.bytes,
        });
        ProcessData {
            label: process.label(),
            heading: text::heading(model, process),
            trust: text::trust::clauses(model, process, self.several),
            findings: assessment.findings.iter().map(|it| self.finding(it)).collect(),
            view: view.into(),
            resident: downsample(process.memory.iter().map(|it| (it.time, it.resident)).collect()),
            heap: downsample(heap.levels().collect()),
            threads: lanes.collect(),
            views,
            crossings,
            types: types.collect(),
        }
    }

    fn finding(&self, finding: &tracer_analysis::Finding) -> Finding {
        let tracer_analysis::Finding { kind, summary, next, stack, .. } = finding;
        let frames = stack
            .iter()
            .take(tracer_analysis::innermost_program_frame(stack) + 1)
            .rev()
            .enumerate();
        let frames = frames
            .filter(|(at, it)| *at == 0 || !tracer_analysis::in_runtime(it) && it.name != "_start");
        let frames = frames.take(MAX_FINDING_FRAMES).map(|(_, place)| {
            let file = place.file_name();
            let at = if place.line == 0 {
                place.module.clone()
            } else {
                format!("{file}:{}", place.line)
            };
            let source = (self.options.source_line)(self.model, place);
            Frame { name: place.name.clone(), place: at, source }
        });
        Finding {
            kind: kind.name(),
            alarm: kind.is_alarm(),
            summary: summary.into(),
            next: next.into(),
            frames: frames.collect(),
        }
    }

    fn block_table(&mut self, view: View, assessment: &Assessment) -> Table {
        let Self { model, process, .. } = *self;
        let (pool, mut rows, mut numbers) =
            (self.options.pool(model), Vec::new(), FxHashMap::default());
        for row in assessment.exclusions.unsuppressed(view, model, process, pool) {
            numbers.insert((row.layer, (row.thread, row.stack)), rows.len() as i64 / 4);
            rows.extend([
                self.threads[&row.thread],
                self.tree.row_node(&row),
                row.amount.bytes,
                row.amount.blocks,
            ]);
        }
        let changes = (view.has_history() && model.snapshot.is_none()).then(|| {
            let mut steps = Vec::new();
            for layer in view.layers(process, pool) {
                for step in &process.layer_totals(layer).history {
                    let (thread, stack) = step.owner;
                    let row = Row { thread, stack, amount: Default::default(), layer };
                    let of_exited = matches!(view, View::Outlived | View::Stranded);
                    if assessment.exclusions.suppression(&row).is_some()
                        || of_exited && !model.is_outlived(process, thread)
                    {
                        continue;
                    }
                    // A stack with nothing live at the end still needs a row, because it may have
                    // grown within a selected time range.
                    let number = *numbers.entry((layer, step.owner)).or_insert_with(|| {
                        rows.extend([self.threads[&thread], self.tree.row_node(&row), 0, 0]);
                        rows.len() as i64 / 4 - 1
                    });
                    steps.push((step.time, number, step.bytes));
                }
            }
            self.coarsen(&steps)
                .into_iter()
                .flat_map(|((time, row), bytes)| [time as i64, row, bytes])
                .collect()
        });
        let (name, meaning, estimated) =
            (view.name().into(), view.heading().into(), view.mean(process, pool) > 0.0);
        Table { name, meaning, unit: "bytes", has_blocks: true, estimated, rows, changes }
    }

    fn event_table(&mut self, event_view: &EventView<'a>) -> Table {
        let rows = event_view.lines(self.model, self.process).into_iter().flat_map(|it| {
            [self.threads[&it.thread], self.tree.node(&it.places).into(), it.value, 0]
        });
        let (name, meaning) = (event_view.name.clone(), format!("Samples of {}", event_view.name));
        Table {
            name,
            meaning,
            unit: event_view.unit(),
            has_blocks: false,
            estimated: false,
            rows: rows.collect(),
            changes: None,
        }
    }

    fn crossings(&mut self, lanes: &mut Vec<ThreadId>) -> Vec<u64> {
        let layer = layer_of(self.options.pool(self.model));
        let steps = self.process.layer_totals(layer).cross_thread_frees.iter().map(|it| {
            let (thread, stack) = it.owner;
            let [from, to] = [thread, it.to].map(|id| {
                *self.threads.entry(id).or_insert_with(|| {
                    lanes.push(id);
                    lanes.len() as u64 - 1
                })
            });
            let node = self.tree.row_node(&Row { thread, stack, amount: it.amount, layer });
            (it.time, [from, node, to], 0i64.saturating_add_unsigned(it.amount.bytes))
        });
        let steps: Vec<_> = steps.collect();
        let sums = self.coarsen(&steps).into_iter();
        sums.flat_map(|((time, [from, node, to]), bytes)| [time, from, node, to, bytes as u64])
            .collect()
    }

    /// Sums steps by their key and their rounded time in milliseconds.
    fn coarsen<K: Ord + Copy>(&self, steps: &[(Nanos, K, i64)]) -> BTreeMap<(u64, K), i64> {
        let end = self.model.now.div_ceil(SECOND / 1000);
        let window = end.saturating_sub(self.model.since / (SECOND / 1000));
        let mut width = (window / MAX_TIME_BUCKETS).max(1);
        loop {
            let mut sums = BTreeMap::new();
            for &(time, key, bytes) in steps {
                let bucket = time.div_ceil(SECOND / 1000).next_multiple_of(width).min(end);
                let sum: &mut i64 = sums.entry((bucket, key)).or_default();
                *sum = sum.saturating_add(bytes);
            }
            if sums.len() <= MAX_CHANGES || width > window / 16 {
                return sums;
            }
            width *= 4;
        }
    }
}

/// Downsamples a series to the highest point of each chunk, plus the last point.
fn downsample(points: Vec<(Nanos, u64)>) -> Vec<(f64, u64)> {
    let runs = points.chunks(points.len().div_ceil(MAX_POINTS).max(1));
    let mut kept: Vec<_> = runs
        .filter_map(|run| run.iter().max_by_key(|&&(_, bytes)| bytes))
        .chain(points.last())
        .collect();
    kept.dedup();
    kept.into_iter().map(|&(time, bytes)| (seconds(time), bytes)).collect()
}
