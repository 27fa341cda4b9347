//! The options that say what to report and where.

use std::path::PathBuf;

use anyhow::anyhow;
use clap::{
    Args,
    builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser},
};
use tracer_analysis::{
    Direction, Unit, View,
    budget::{Budget, Measure},
    suppress::{self, Suppression},
};
use tracer_format::{model::Filter, units};
use tracer_linux::files;
use tracer_report::{Format, Options, parse_view};

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct Output {
    /// The format of the report [default: from the output's extension, else text]
    #[arg(long, value_parser = one_of(&Format::NAMED))]
    format: Option<Format>,
    /// Where the report goes [default: standard error for run, else standard output]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// live (the default), allocated, freed, peak, temporary, outlived, handed-off, cross-thread,
    /// stranded, mapped, released, leaked, reachable, retained, cpu, off-cpu, wall, faults or event:NAME
    #[arg(long, value_parser = parse_view)]
    view: Option<String>,
    /// The direction of an event's call tree
    #[arg(long, default_value = "top-down", value_parser = one_of(&[("top-down", Direction::TopDown), ("bottom-up", Direction::BottomUp)]))]
    tree: Direction,
    /// What to weigh stacks by
    #[arg(long, default_value = "bytes", value_parser = one_of(&[("bytes", Unit::Bytes), ("blocks", Unit::Blocks)]))]
    unit: Unit,
    /// Show each thread's stacks separately
    #[arg(long)]
    per_thread: bool,
    /// How many stacks to list in text and JSON
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    /// Show the blocks of this pool, named by its ALLOC, in place of the heap's
    #[arg(long, value_name = "POOL")]
    layer: Option<String>,
    /// Show only this process: a pid, a name, or a name prefix followed by *; may be repeated
    #[arg(long, value_name = "WHICH", value_parser = NonEmptyStringValueParser::new())]
    process: Vec<String>,
    /// Show only this thread: a tid, a name, or a name prefix followed by *; may be repeated
    #[arg(long, value_name = "WHICH", value_parser = NonEmptyStringValueParser::new())]
    thread: Vec<String>,
    /// Show only the stacks that include a function with this text in its name; may be repeated
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    function: Vec<String>,
    /// Show threads as one if their names differ only in a number at the end
    #[arg(long)]
    group_threads: bool,
    /// Do not blame the stacks that this file's leak:PATTERN lines match; may be repeated
    #[arg(long, value_name = "FILE")]
    suppress: Vec<PathBuf>,
    /// Exit with 3 if more than this of a heap is proved lost, or with 4 if a heap could not be inspected
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, help_heading = "Budgets")]
    max_leaked: Option<f64>,
    /// Exit with 3 if a process ends with more live heap than this, or with 4 if the trace is inconclusive
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, help_heading = "Budgets")]
    max_live: Option<f64>,
    /// Like --max-live, for blocks that have outlived their threads
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, help_heading = "Budgets")]
    max_outlived: Option<f64>,
    /// Like --max-live, for blocks that are stranded in pools
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, help_heading = "Budgets")]
    max_stranded: Option<f64>,
    /// Like --max-live, for the growth of resident memory from the start to its peak
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, help_heading = "Budgets")]
    max_rss_growth: Option<f64>,
}

/// File extensions that imply a format, in addition to the format's own name.
const EXTENSIONS: [(&str, Format); 4] = [
    ("speedscope.json", Format::Speedscope),
    ("pb.gz", Format::Pprof),
    ("pprof.gz", Format::Pprof),
    ("htm", Format::Html),
];

impl Output {
    pub fn options(&self) -> anyhow::Result<Options> {
        let name = self
            .output
            .as_ref()
            .map(|path| path.to_string_lossy().to_lowercase())
            .unwrap_or_default();
        let implied = EXTENSIONS
            .into_iter()
            .chain(Format::NAMED)
            .find(|(extension, _)| name.ends_with(&format!(".{extension}")));
        let format = self.format.or(implied.map(|(_, format)| format)).unwrap_or(Format::Text);
        let Self { tree, unit, per_thread, top, .. } = *self;
        let (layer, suppressions, budgets) =
            (self.layer.clone(), self.suppressions()?, self.budgets());
        Ok(Options {
            tree,
            unit,
            per_thread,
            top,
            layer,
            suppressions,
            budgets,
            filter: Filter {
                processes: self.process.clone(),
                threads: self.thread.clone(),
                functions: self.function.clone(),
                group_threads: self.group_threads,
            },
            source_line: crate::source_lines::read,
            ..Options::new(format, self.view.as_deref())
        })
    }

    fn budgets(&self) -> Vec<Budget> {
        let limits = [
            (Measure::Blocks(View::Leaked), self.max_leaked),
            (Measure::Blocks(View::Live), self.max_live),
            (Measure::Blocks(View::Outlived), self.max_outlived),
            (Measure::Blocks(View::Stranded), self.max_stranded),
            (Measure::ResidentGrowth, self.max_rss_growth),
        ];
        limits
            .into_iter()
            .filter_map(|(measure, limit)| Some(Budget { measure, limit: limit? as u64 }))
            .collect()
    }

    fn suppressions(&self) -> anyhow::Result<Vec<Suppression>> {
        let mut all = Vec::new();
        for path in &self.suppress {
            let file = path.display().to_string();
            let text = files::read_text(path).map_err(|error| {
                anyhow!(
                    "cannot read {file}: {}; give --suppress a file of leak:PATTERN lines",
                    files::cause(&error)
                )
            })?;
            all.extend(suppress::parse(&file, &text).map_err(anyhow::Error::msg)?);
        }
        Ok(all)
    }
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &[(&'static str, T)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let choices = choices.to_vec();
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).try_map(move |given| {
        choices
            .iter()
            .find_map(|&(name, value)| (name == given).then_some(value))
            .ok_or("no such value")
    })
}
