//! `tracer diff`.

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use tracer_analysis::budget::Outcome;
use tracer_format::model::Cut;
use tracer_report::{Format, diff::Diff};

use super::{args, destination::Destination, reading, report::status, say};

pub fn diff(arguments: args::Diff) -> Result<u8> {
    let options = arguments.output.options()?;
    ensure!(
        Diff::FORMATS.contains(&options.format),
        "a diff comes as text, json, svg or folded; choose one of those"
    );
    ensure!(
        options.lens.is_none(),
        "a diff compares memory; give --view one such as live, peak or allocated"
    );
    let output = Destination::report(&arguments.output, io::stdout(), options.format)?;
    let read = |path| reading::read(path, Cut::default(), &arguments.symbols, &output);
    let models = [read(&arguments.before)?, read(&arguments.after)?];
    // A function or a thread may well be in only one of them.
    if let [Some(_), Some(refusal)] = models.each_ref().map(|it| options.refusal(it)) {
        bail!(refusal);
    }
    if let Some(layer) = &options.layer {
        ensure!(
            models.iter().all(|it| it.pools.contains(layer)),
            "only one recording has the pool {layer}; record both with its --pool"
        );
    }
    let [before, after] = models.each_ref().map(|it| options.filter.apply(it));
    let unmatched = options.filter.complaint(&models[1]);
    let least = if unmatched.is_some() && !options.budgets.is_empty() {
        Outcome::Undecided
    } else {
        Outcome::Met
    };
    let diff =
        Diff::new([&before, &after], &options, arguments.max_growth.map(|it| it as u64), unmatched);
    let in_sight = options.format == Format::Text && output.path.is_none();
    output.write(|out| diff.write(out))?;
    if !in_sight {
        diff.doubts().iter().for_each(|doubt| say(format!("warning: {doubt}")));
        diff.verdict().into_iter().for_each(say);
    }
    // The other budgets hold for the second recording.
    let (outcome, text) = options.outcome(&models[1]);
    let _ = io::stderr().write_all(text.as_bytes());
    Ok(status(diff.ruling.map_or(Outcome::Met, |it| it.1).max(outcome).max(least)))
}
