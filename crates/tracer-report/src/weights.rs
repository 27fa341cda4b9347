//! Selects the weighted stacks for the formats that show a single view, either of blocks or of a
//! perf event.

use tracer_analysis::{EventView, Exclusions};
use tracer_format::{
    ids::ThreadId,
    model::{Model, Place, Process},
};

use super::{Format, Options};

/// The value of one stack in one thread.
pub struct WeightedStack<'a> {
    pub thread: ThreadId,
    /// From the root to the leaf.
    pub places: Vec<&'a Place>,
    pub value: u64,
}

pub struct Weights<'a> {
    model: &'a Model,
    options: &'a Options,
    event_view: Option<EventView<'a>>,
    pool: Option<u32>,
}

impl<'a> Weights<'a> {
    pub fn new(model: &'a Model, options: &'a Options) -> Self {
        Self { model, options, event_view: options.event_view(model), pool: options.pool(model) }
    }

    pub fn shows_blocks(&self) -> bool {
        self.event_view.is_none()
    }

    pub fn is_estimated(&self) -> bool {
        let is_sampled = |process| self.options.view.mean(process, self.pool) > 0.0;
        self.event_view
            .as_ref()
            .map_or_else(|| self.model.processes().any(is_sampled), EventView::is_estimated)
    }

    pub fn title(&self) -> String {
        self.event_view.as_ref().map_or(self.options.view.heading().into(), EventView::title)
    }

    /// Whether no process has figures in the view, because they were not traced.
    pub fn is_unknown(&self) -> bool {
        let is_unknown = |it| self.options.view.why_unknown(self.model, it, self.pool).is_some();
        self.shows_blocks() && self.model.processes().all(is_unknown)
    }

    /// The view's name, as it is typed after `--view`.
    pub fn view(&self) -> &str {
        self.event_view.as_ref().map_or(self.options.view.name(), |event_view| &event_view.name)
    }

    pub fn unit(&self) -> &'static str {
        self.event_view.as_ref().map_or(self.options.unit.name(), EventView::unit)
    }

    /// The value of each thread and stack, without suppressed blocks.
    pub fn stacks(&self, process: &'a Process) -> Vec<WeightedStack<'a>> {
        let Self { model, options, pool, .. } = *self;
        if let Some(event_view) = &self.event_view {
            let lines = event_view.lines(model, process).into_iter();
            return lines
                .map(|line| WeightedStack {
                    thread: line.thread,
                    places: line.places,
                    value: line.value,
                })
                .collect();
        }
        let exclusions = Exclusions::find(model, process.unfiltered(), &options.suppressions);
        let rows = exclusions.unsuppressed(options.view, model, process, pool);
        rows.map(|row| WeightedStack {
            thread: row.thread,
            places: match options.format {
                Format::Svg => exclusions.drawn_places(model, options.view, &row),
                _ => row.places(model),
            },
            value: options.unit.of(row.amount),
        })
        .collect()
    }
}
