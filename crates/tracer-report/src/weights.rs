//! The one view that a format of weighted stacks shows, be it of blocks or of a perf event.

use tracer_analysis::{EventView, Exempt};
use tracer_format::{
    ids::ThreadId,
    model::{Model, Place, Process},
};

use super::Options;

pub struct Weights<'a> {
    model: &'a Model,
    options: &'a Options,
    lens: Option<EventView<'a>>,
    pool: Option<u32>,
}

impl<'a> Weights<'a> {
    pub fn new(model: &'a Model, options: &'a Options) -> Self {
        Self { model, options, lens: options.lens(model), pool: options.pool(model) }
    }

    pub fn is_of_blocks(&self) -> bool {
        self.lens.is_none()
    }

    pub fn is_estimated(&self) -> bool {
        let is_sampled = |process| self.options.view.mean(process, self.pool) > 0.0;
        self.is_of_blocks() && self.model.processes().any(is_sampled)
    }

    /// As it is typed after `--view`.
    pub fn view(&self) -> &str {
        self.lens.as_ref().map_or(self.options.view.name(), |lens| &lens.name)
    }

    pub fn unit(&self) -> &'static str {
        self.lens.as_ref().map_or(self.options.unit.name(), EventView::unit)
    }

    /// What each thread has from each stack, without what is suppressed.
    pub fn of(&self, process: &'a Process) -> Vec<(ThreadId, Vec<&'a Place>, u64)> {
        let Self { model, options, pool, .. } = *self;
        if let Some(lens) = &self.lens {
            let lines = lens.lines(model, process).into_iter();
            return lines.map(|it| (it.thread, it.places, it.value)).collect();
        }
        let exempt = Exempt::find(model, process.whole(), &options.suppressions);
        let rows = exempt.unsuppressed(options.view, model, process, pool);
        rows.map(|it| (it.thread, it.places(model), options.unit.of(it.amount))).collect()
    }
}
