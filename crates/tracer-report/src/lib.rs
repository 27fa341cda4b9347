//! The output formats, one to a file. All of them read the same model through the same views.

pub mod diff;
mod folded;
mod html;
mod json;
pub mod pprof;
mod speedscope;
mod svg;
#[cfg(test)]
mod tests;
mod text;
mod weights;

use std::io::{self, Write};

use tracer_analysis::{
    Assessed, Direction, EventView, Unit, View,
    budget::{Budget, BudgetResult, Outcome},
    suppress::Suppression,
};
use tracer_format::{
    model::{Filter, Model, Place},
    recording::Sampling,
};

pub use self::text::warnings;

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
    /// The view of a perf event that was asked for, in place of `view`.
    pub lens: Option<String>,
    /// No view was asked for, so each thing that was sampled may have its say.
    pub overview: bool,
    pub tree: Direction,
    pub format: Format,
    pub view: View,
    pub unit: Unit,
    pub per_thread: bool,
    /// How many stacks the text and JSON formats list for a process.
    pub top: usize,
    /// The pool whose blocks the views are of, by its name.
    pub layer: Option<String>,
    pub suppressions: Vec<Suppression>,
    pub budgets: Vec<Budget>,
    pub filter: Filter,
    /// Finds the line of source that a frame names, for the formats that quote it.
    pub source_line: fn(&Model, &Place) -> Option<String>,
}

impl Options {
    /// `view` is as it is typed after `--view`.
    pub fn new(format: Format, view: Option<&str>) -> Self {
        let heap = View::ALL.into_iter().find(|it| view == Some(it.name()));
        Self {
            format,
            lens: view.filter(|_| heap.is_none()).map(String::from),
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

    /// The view of a perf event to show. Where the heap was not traced, the default is the first.
    fn lens<'a>(&self, model: &'a Model) -> Option<EventView<'a>> {
        match &self.lens {
            Some(name) => EventView::find(model, name),
            None => EventView::all(model)
                .into_iter()
                .next()
                .filter(|_| self.overview && model.start.sampling == Sampling::Off),
        }
    }

    /// Why the model cannot give the view that was asked for.
    pub fn refusal(&self, model: &Model) -> Option<String> {
        let view = self.lens.as_deref().filter(|_| self.lens(model).is_none()).map(missing_view);
        let layer = self.layer.as_ref().filter(|_| self.pool(model).is_none());
        view.or(layer.map(|name| missing_layer(name, &model.pools)))
            .or_else(|| self.filter.complaint(model))
    }

    fn pool(&self, model: &Model) -> Option<u32> {
        let layer = self.layer.as_ref()?;
        model.pools.iter().position(|name| name == layer).map(|at| at as u32)
    }

    fn assess<'a>(&self, model: &'a Model) -> Vec<Assessed<'a>> {
        tracer_analysis::rank_processes(model, self.view, &self.suppressions)
    }

    fn rulings<'a>(&self, model: &'a Model, assessed: &[Assessed<'a>]) -> Vec<BudgetResult<'a>> {
        self.budgets
            .iter()
            .flat_map(|budget| budget.rule(model, assessed, self.pool(model)))
            .collect()
    }

    /// The worst outcome of the budgets, and the text on them and on the suppressions.
    pub fn outcome(&self, model: &Model) -> (Outcome, String) {
        if self.budgets.is_empty() && self.suppressions.is_empty() {
            return (Outcome::Met, String::new());
        }
        let model = &*self.filter.apply(model);
        let (assessed, mut text) = (self.assess(model), Vec::new());
        let rulings = self.rulings(model, &assessed);
        let _ = text::limits::write(model, self, &assessed, &rulings, &mut text);
        (
            rulings.iter().map(|it| it.outcome).max().unwrap_or(Outcome::Met),
            String::from_utf8_lossy(&text).into(),
        )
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

pub fn missing_layer(name: &str, pools: &[String]) -> String {
    match pools {
        [] => format!("the trace has no pool {name}; take one with --pool {name}:FREE"),
        _ => format!("the trace has no pool {name}; give --layer one of {}", pools.join(", ")),
    }
}

pub fn missing_view(name: &str) -> String {
    let events =
        if name == "wall" { "cpu --event off-cpu" } else { name.trim_start_matches("event:") };
    format!("the trace has no {name} view; take one with --event {events}")
}

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let model = &*options.filter.apply(model);
    match options.format {
        Format::Text => text::write(model, options, out),
        Format::Json => json::write(model, options, out),
        Format::Folded => folded::write(model, options, out),
        Format::Html => html::write(model, options, out),
        Format::Svg => svg::write(model, options, out),
        Format::Pprof => pprof::write(model, options, out),
        Format::Speedscope => speedscope::write(model, options, out),
    }
}
