//! The options that say what to report and where.

use std::path::PathBuf;

use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};

use crate::{
    analysis::{Direction, Unit},
    report::{Format, Options, parse_view},
};

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct Output {
    /// [default: from the output's extension, else text]
    #[arg(long, value_parser = one_of(&FORMATS))]
    format: Option<Format>,
    /// Where the report goes [default: standard error for run, else standard output]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// live (the default), allocated, freed, peak, temporary, outlived, handed-off, cross-thread,
    /// cpu, off-cpu, wall, faults or event:NAME
    #[arg(long, value_parser = parse_view)]
    view: Option<String>,
    /// Which way the call tree of an event runs
    #[arg(long, default_value = "top-down", value_parser = one_of(&[("top-down", Direction::TopDown), ("bottom-up", Direction::BottomUp)]))]
    tree: Direction,
    /// What to weigh stacks by
    #[arg(long, default_value = "bytes", value_parser = one_of(&[("bytes", Unit::Bytes), ("blocks", Unit::Blocks)]))]
    unit: Unit,
    /// Keep each thread's stacks apart
    #[arg(long)]
    per_thread: bool,
    /// How many stacks to list in text and JSON
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
}

const FORMATS: [(&str, Format); 3] =
    [("text", Format::Text), ("json", Format::Json), ("folded", Format::Folded)];

impl Output {
    pub fn options(&self) -> anyhow::Result<Options> {
        let extension = self.output.as_ref().and_then(|path| path.extension()).unwrap_or_default();
        let implied = FORMATS.into_iter().find(|format| extension.eq_ignore_ascii_case(format.0));
        let graphic = ["svg", "html"]
            .into_iter()
            .find(|it| self.format.is_none() && extension.eq_ignore_ascii_case(it));
        if let Some(format) = graphic {
            anyhow::bail!(
                "there is no {format} format; write --format folded and give that to a flame graph tool"
            );
        }
        let format = self.format.or(implied.map(|format| format.1)).unwrap_or(Format::Text);
        let Self { tree, unit, per_thread, top, .. } = *self;
        Ok(Options { tree, unit, per_thread, top, ..Options::new(format, self.view.as_deref()) })
    }
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &[(&'static str, T)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let choices = choices.to_vec();
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(move |name| {
        choices.iter().find(|it| it.0 == name).map(|it| it.1).ok_or("no such value")
    })
}
