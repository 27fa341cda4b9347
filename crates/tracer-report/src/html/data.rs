//! The data that is embedded in the page. `data.js` declares the same types. Times are in milliseconds.

use std::borrow::Cow;

use serde::Serialize;
use tracer_analysis::{Assessment, EventView, View, layer_of};
use tracer_format::{
    ids::{Nanos, SECOND, ThreadId},
    model::{Inspection, Model, Process, thread_group_name},
    names,
    recording::Origin,
};

use super::{
    buckets::{Buckets, milliseconds},
    stack_tree::{Frame, StackTree},
    tables::{Table, Tables},
};
use crate::{Options, text, weights::Weights};

const MAX_POINTS: usize = 2000;
const MAX_TYPES: usize = 100;
const MAX_FINDING_FRAMES: usize = 6;

#[derive(Serialize)]
pub struct Page<'a> {
    started: i64,
    since: u64,
    until: u64,
    /// The time up to which the recording holds only a summary.
    summarized: u64,
    is_snapshot: bool,
    groups_threads: bool,
    notes: Vec<String>,
    unit: &'static str,
    stacks: StackTree<'a>,
    processes: Vec<ProcessData<'a>>,
}

#[derive(Serialize)]
struct ProcessData<'a> {
    id: u32,
    label: String,
    heading: String,
    trust: Vec<String>,
    findings: Vec<Finding>,
    /// The name of the view to show first.
    view: String,
    /// What a figure of zero means, as in "left nothing".
    nothing: &'static str,
    resident: Vec<(u64, u64)>,
    /// Empty if the heap was not traced.
    heap: Vec<(u64, u64)>,
    heap_label: String,
    /// When the heap's trace ended, if the process ran on.
    heap_ended: Option<u64>,
    threads: Vec<Lane>,
    buckets: Buckets,
    views: Vec<Table>,
    crossings: Vec<u64>,
    inspection: Option<Contents<'a>>,
}

/// What an inspection found in a heap.
#[derive(Serialize)]
struct Contents<'a> {
    /// The bytes and the blocks.
    leaked: [u64; 2],
    reachable: [u64; 2],
    /// Why no leak can be proved.
    doubt: Option<String>,
    types: Vec<HeapPart<'a>>,
    more_types: usize,
    /// A parent comes before its children.
    holders: Vec<HeapPart<'a>>,
}

#[derive(Serialize)]
struct HeapPart<'a> {
    name: Cow<'a, str>,
    full_name: &'a str,
    blocks: u64,
    bytes: u64,
    leaked: u64,
    parent: Option<usize>,
}

#[derive(Serialize)]
struct Finding {
    kind: &'static str,
    alarm: bool,
    summary: String,
    next: String,
    /// From the program's innermost frame outwards, each with its line of source code.
    frames: Vec<(Frame, Option<String>)>,
}

#[derive(Serialize)]
struct Lane {
    id: u32,
    label: String,
    group: String,
    from: u64,
    to: u64,
    exited: bool,
    /// False for a thread that the filter left out, and for the blocks whose thread is not known.
    is_shown: bool,
}

impl<'a> Page<'a> {
    /// The model's threads are not grouped. The page groups them, so that it can follow each one's blocks
    /// through a range.
    pub fn of(model: &'a Model, options: &Options) -> Self {
        let (mut stacks, weights) = (StackTree::new(), Weights::new(model, options));
        let asked = (!weights.shows_blocks() || !options.overview).then(|| weights.view());
        let assessed = options.assess(model);
        let shared = Shared {
            model,
            options,
            asked,
            event_views: EventView::all(model),
            several: assessed.len() > 1,
        };
        let processes =
            assessed.iter().map(|(process, it)| shared.process(process, it, &mut stacks)).collect();
        let suppressed = (!options.suppressions.is_empty())
            .then(|| "The stacks and threads below are without what is suppressed.".into());
        Self {
            started: model.start.unix_seconds,
            since: model.since / (SECOND / 1000),
            until: milliseconds(model.now),
            summarized: model.summary_end.as_ref().map_or(0, |it| milliseconds(it.time)),
            is_snapshot: model.snapshot.is_some(),
            groups_threads: options.filter.group_threads,
            notes: text::filter_note(options).into_iter().chain(suppressed).collect(),
            unit: options.unit.name(),
            stacks,
            processes,
        }
    }
}

/// What is the same for every process on the page.
struct Shared<'a, 'b> {
    model: &'a Model,
    options: &'b Options,
    /// The view that was asked for. Otherwise a process opens with that of its verdict.
    asked: Option<&'b str>,
    event_views: Vec<EventView<'a>>,
    several: bool,
}

impl<'a> Shared<'a, '_> {
    fn process(
        &self,
        process: &'a Process,
        assessment: &Assessment<'a>,
        stacks: &mut StackTree<'a>,
    ) -> ProcessData<'a> {
        let (model, pool) = (self.model, self.options.pool(self.model));
        let mut tables = Tables::new(model, process, assessment, pool, stacks);
        let mut views = Vec::from(View::ALL.map(|it| tables.of_blocks(it)));
        views.extend(self.event_views.iter().map(|it| tables.of_events(it)));
        let view = self.asked.unwrap_or(assessment.verdict().view.unwrap_or(View::Live).name());
        views.retain(|it| !it.rows.is_empty() || it.name == view || it.name == View::Live.name());
        let crossings = tables.crossings();
        let lanes =
            tables.lanes.iter().map(|&id| model.thread(id)).enumerate().map(|(index, it)| Lane {
                id: it.id.0,
                label: it.label(),
                group: thread_group_name(&it.name).into(),
                from: milliseconds(it.started),
                to: milliseconds(it.exit.unwrap_or(model.end_of(process))),
                exited: it.exited(),
                is_shown: index < process.threads.len() && it.id != ThreadId::UNKNOWN,
            });
        let levels = process.layer_totals(layer_of(pool)).levels();
        let is_traced = View::Live.why_unknown(model, process, pool).is_none();
        let heap = [(process.started, 0)].into_iter().chain(levels).filter(|_| is_traced);
        ProcessData {
            id: process.id.0,
            label: process.label(),
            heading: text::heading(model, process),
            trust: text::trust::sentences(model, process, self.several),
            findings: assessment.findings.iter().map(|it| self.finding(it)).collect(),
            view: view.into(),
            nothing: self.nothing(process),
            resident: downsample(process.memory.iter().map(|it| (it.time, it.resident)).collect()),
            heap: downsample(heap.collect()),
            heap_label: self.heap_label(process),
            heap_ended: process.heap_ended.map(milliseconds),
            threads: lanes.collect(),
            buckets: tables.buckets,
            views,
            crossings,
            inspection: process
                .unfiltered()
                .inspection
                .as_ref()
                .filter(|_| pool.is_none())
                .map(contents),
        }
    }

    fn nothing(&self, process: &Process) -> &'static str {
        let Self { model, options, .. } = *self;
        if !options.filter.functions.is_empty() || !options.suppressions.is_empty() {
            "nothing that matches"
        } else if View::Live.mean(process, options.pool(model)) > 0.0 {
            "no sampled block"
        } else if process.origin == Origin::Attached || !tracer_analysis::is_exact(model, process) {
            "no traced block"
        } else {
            "nothing"
        }
    }

    fn heap_label(&self, process: &Process) -> String {
        let pool = self.options.pool(self.model).map(|pool| &self.model.pools[pool as usize]);
        let filter = &self.options.filter;
        let matching = if filter.threads.is_empty() && filter.functions.is_empty() {
            ""
        } else {
            " that matches"
        };
        let new = if process.origin == Origin::Attached { " (new blocks)" } else { "" };
        format!(
            "{}{matching}{new}",
            pool.map_or("Live heap".into(), |it| format!("Taken from the pool {it}"))
        )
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
        let frames = frames
            .take(MAX_FINDING_FRAMES)
            .map(|(_, place)| (Frame::of(place), (self.options.source_line)(self.model, place)));
        Finding {
            kind: kind.name(),
            alarm: kind.is_alarm(),
            summary: summary.into(),
            next: next.into(),
            frames: frames.collect(),
        }
    }
}

fn contents(inspection: &Inspection) -> Contents<'_> {
    let part = |name, amount: tracer_format::amount::Amount, leaked, parent| HeapPart {
        name: names::of_type(name),
        full_name: name,
        blocks: amount.blocks,
        bytes: amount.bytes,
        leaked,
        parent,
    };
    let (types, holders) = (inspection.types.iter().enumerate(), inspection.holders.iter());
    let types = types.filter(|(rank, it)| *rank < MAX_TYPES || !it.leaked.is_empty());
    let types = Vec::from_iter(types.map(|(_, it)| part(&it.name, it.all, it.leaked.bytes, None)));
    let summary = &inspection.summary;
    Contents {
        leaked: [summary.leaked.bytes, summary.leaked.blocks],
        reachable: [summary.reachable.bytes, summary.reachable.blocks],
        doubt: summary.doubt_about_leaks().map(|it| it.to_string()),
        more_types: inspection.types.len() - types.len(),
        types,
        holders: holders.map(|it| part(&it.name, it.retained, 0, it.parent)).collect(),
    }
}

/// Downsamples a series to the highest point of each chunk, plus the first and the last point.
fn downsample(points: Vec<(Nanos, u64)>) -> Vec<(u64, u64)> {
    let runs = points.chunks(points.len().div_ceil(MAX_POINTS).max(1));
    let highest = runs.filter_map(|run| run.iter().max_by_key(|&&(_, bytes)| bytes));
    let mut kept = Vec::from_iter(points.first().into_iter().chain(highest).chain(points.last()));
    kept.dedup();
    kept.into_iter().map(|&(time, bytes)| (milliseconds(time), bytes)).collect()
}
