//! `tracer diff`.

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use tracer_analysis::budget::Outcome;
use tracer_format::model::TimeRange;
use tracer_report::{Format, diff::Diff};

use super::{args, destination::Destination, read_recording, report::exit_status, say};

pub fn diff(arguments: args::Diff) -> Result<u8> {
    let options = arguments.output.options()?;
    if !Diff::FORMATS.contains(&options.format) {
        let name_of = |wanted| {
            Format::NAMED.into_iter().find_map(|(name, format)| (format == wanted).then_some(name))
        };
        let names: Vec<_> = Diff::FORMATS.into_iter().filter_map(name_of).collect();
        bail!("a diff cannot be written in this format; choose one of {}", names.join(", "));
    }
    ensure!(
        options.event_view_name.is_none(),
        "a diff compares memory; give --view a memory view such as live, peak or allocated"
    );
    let output = Destination::report(&arguments.output, io::stdout(), options.format)?;
    let read = |path| read_recording::read(path, TimeRange::default(), &arguments.symbols, &output);
    let models = [read(&arguments.before)?, read(&arguments.after)?];
    // A filter may match in only one recording, so fail only if both are refused.
    if let [Some(_), Some(mismatch)] = models.each_ref().map(|model| options.mismatch(model)) {
        bail!(mismatch);
    }
    if let Some(layer) = &options.layer {
        ensure!(
            models.iter().all(|model| model.pools.contains(layer)),
            "only one recording has the pool {layer}; record both with its --pool"
        );
    }
    let [before, after] = models.each_ref().map(|model| options.filter.apply(model));
    let unmatched = options.filter.unmatched_pattern(&models[1]);
    let filter_outcome = if unmatched.is_some() && !options.budgets.is_empty() {
        Outcome::Undecided
    } else {
        Outcome::Met
    };
    let diff = Diff::new(
        [&before, &after],
        &options,
        arguments.max_growth.map(|bytes| bytes as u64),
        unmatched,
    );
    let report_is_visible = options.format == Format::Text && output.path.is_none();
    output.write(|out| diff.write(out))?;
    if !report_is_visible {
        diff.doubts().iter().for_each(|doubt| say(format!("warning: {doubt}")));
        diff.verdict().into_iter().for_each(say);
    }
    // Budgets other than --max-growth apply to the second recording.
    let (outcome, text) = options.outcome(&models[1]);
    let _ = io::stderr().write_all(text.as_bytes());
    Ok(exit_status(diff.outcome().max(outcome).max(filter_outcome)))
}
