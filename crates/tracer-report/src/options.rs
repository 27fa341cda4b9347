//! The options that select a report's format and contents.

use tracer_analysis::{
    Assessed, Direction, EventView, Unit, View,
    budget::{Budget, BudgetResult, Measure},
    suppress::Suppression,
};
use tracer_format::{
    model::{Filter, Model, Place},
    recording::Sampling,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Folded,
    Svg,
    Html,
    Pprof,
    Speedscope,
}

impl Format {
    pub const NAMED: [(&str, Self); 7] = [
        ("text", Self::Text),
        ("json", Self::Json),
        ("folded", Self::Folded),
        ("svg", Self::Svg),
        ("html", Self::Html),
        ("pprof", Self::Pprof),
        ("speedscope", Self::Speedscope),
    ];
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The name of the perf event view that was requested. It takes the place of `view`.
    pub event_view_name: Option<String>,
    /// No view was requested, so the report may cover everything that was sampled.
    pub overview: bool,
    pub tree: Direction,
    pub format: Format,
    pub view: View,
    pub unit: Unit,
    pub per_thread: bool,
    /// How many stacks the text and JSON formats list for a process.
    pub top: usize,
    /// The name of the pool to report on in place of the heap.
    pub layer: Option<String>,
    pub suppressions: Vec<Suppression>,
    pub budgets: Vec<Budget>,
    pub filter: Filter,
    /// Looks up a frame's line of source code, for the formats that quote source.
    pub source_line: fn(&Model, &Place) -> Option<String>,
}

impl Options {
    /// The default options. `view` is the argument of `--view`.
    pub fn new(format: Format, view: Option<&str>) -> Self {
        let heap = View::ALL.into_iter().find(|it| view == Some(it.name()));
        Self {
            format,
            event_view_name: view.filter(|_| heap.is_none()).map(String::from),
            overview: view.is_none(),
            tree: Direction::TopDown,
            view: heap.unwrap_or(View::Live),
            unit: Unit::Bytes,
            per_thread: false,
            top: 5,
            layer: None,
            suppressions: Vec::new(),
            budgets: Vec::new(),
            filter: Filter::default(),
            source_line: |_, _| None,
        }
    }

    /// The perf event view to show. If the heap was not traced, the default is the first event.
    pub(crate) fn event_view<'a>(&self, model: &'a Model) -> Option<EventView<'a>> {
        match &self.event_view_name {
            Some(name) => EventView::find(model, name),
            None => EventView::all(model)
                .into_iter()
                .next()
                .filter(|_| self.overview && model.start.sampling == Sampling::Off),
        }
    }

    /// An error message if the model lacks the requested view or pool, or if a filter matches
    /// nothing.
    pub fn mismatch(&self, model: &Model) -> Option<String> {
        let view = self
            .event_view_name
            .as_deref()
            .filter(|_| self.event_view(model).is_none())
            .map(missing_view);
        let layer = self.layer.as_ref().filter(|_| self.pool(model).is_none());
        let uninspected = model
            .processes()
            .last()
            .filter(|_| !model.has_inspections && self.view.needs_inspection());
        let view = view.or(uninspected.map(|process| {
            let (view, reason) =
                (self.view.name(), tracer_analysis::why_not_inspected(model, process));
            format!("the trace has no {view} view, since the heap was not inspected: {reason}")
        }));
        view.or(layer.map(|name| missing_layer(name, &model.pools)))
            .or_else(|| self.filter.unmatched_pattern(model))
    }

    /// Whether the view or a budget depends on an inspection of the heap.
    pub fn needs_inspection(&self) -> bool {
        let limits_leaks = |budget: &Budget| budget.measure == Measure::Blocks(View::Leaked);
        self.view.needs_inspection() || self.budgets.iter().any(limits_leaks)
    }

    pub(crate) fn pool(&self, model: &Model) -> Option<u32> {
        let layer = self.layer.as_ref()?;
        model.pools.iter().position(|name| name == layer).map(|at| at as u32)
    }

    pub(crate) fn assess<'a>(&self, model: &'a Model) -> Vec<Assessed<'a>> {
        tracer_analysis::rank_processes(model, self.view, &self.suppressions)
    }

    pub(crate) fn budget_results<'a>(
        &self,
        model: &'a Model,
        assessed: &[Assessed<'a>],
    ) -> Vec<BudgetResult<'a>> {
        self.budgets
            .iter()
            .flat_map(|budget| budget.check(model, assessed, self.pool(model)))
            .collect()
    }
}

/// Checks the name of a view.
pub fn parse_view(text: &str) -> Result<String, String> {
    let names = View::ALL.map(View::name).into_iter().chain(["cpu", "off-cpu", "wall", "faults"]);
    if text.starts_with("event:") || names.clone().any(|name| name == text) {
        return Ok(text.to_owned());
    }
    Err(format!("expected {} or event:NAME", names.collect::<Vec<_>>().join(", ")))
}

/// The error message for a `--layer` that names no traced pool.
pub fn missing_layer(name: &str, pools: &[String]) -> String {
    match pools {
        [] => format!("the trace has no pool {name}; take one with --pool {name}:FREE"),
        _ => format!("the trace has no pool {name}; give --layer one of {}", pools.join(", ")),
    }
}

/// The error message for a `--view` whose perf event was not sampled.
pub fn missing_view(name: &str) -> String {
    let events =
        if name == "wall" { "cpu --event off-cpu" } else { name.trim_start_matches("event:") };
    format!("the trace has no {name} view; take one with --event {events}")
}
