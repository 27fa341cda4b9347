//! The output formats, one to a file. All of them read the same model through the same views.

mod folded;
mod json;
mod text;

use std::io::{self, Write};

use crate::{
    analysis::{Unit, View},
    model::Model,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Folded,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub format: Format,
    pub view: View,
    pub unit: Unit,
    pub per_thread: bool,
    /// How many stacks the text and JSON formats list for a process.
    pub top: usize,
}

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    match options.format {
        Format::Text => text::write(model, options, out),
        Format::Json => json::write(model, options, out),
        Format::Folded => folded::write(model, options, out),
    }
}

pub use text::warnings;
