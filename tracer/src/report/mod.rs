//! The output formats, one to a file. All of them read the same model through the same views.

mod folded;
mod json;
mod text;

use std::io::{self, Write};

use crate::{
    analysis::{Direction, Lens, Unit, View},
    model::Model,
    recording::Sampling,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Folded,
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
}

impl Options {
    /// The view of a perf event to show. Where the heap was not traced, the default is the first.
    fn lens<'a>(&self, model: &'a Model) -> Option<Lens<'a>> {
        match &self.lens {
            Some(name) => Lens::find(model, name),
            None => Lens::all(model)
                .into_iter()
                .next()
                .filter(|_| self.overview && model.start.sampling == Sampling::Off),
        }
    }

    /// Why the model cannot give the view that was asked for.
    pub fn refusal(&self, model: &Model) -> Option<String> {
        self.lens.as_deref().filter(|_| self.lens(model).is_none()).map(missing_view)
    }
}

pub fn missing_view(name: &str) -> String {
    let events =
        if name == "wall" { "cpu --event off-cpu" } else { name.trim_start_matches("event:") };
    format!("the trace has no {name} view; take one with --event {events}")
}

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    match options.format {
        Format::Text => text::write(model, options, out),
        Format::Json => json::write(model, options, out),
        Format::Folded => folded::write(model, options, out),
    }
}

pub use text::warnings;
