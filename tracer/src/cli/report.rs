//! `tracer report`, and the report writing that the other commands share.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use tracer_analysis::budget::Outcome;
use tracer_format::{
    ids::Nanos,
    model::{Model, TimeRange},
    units::duration,
};
use tracer_report::{Format, Options};

use super::{args, destination::Destination, read_recording, say};

pub fn report(arguments: args::Report) -> Result<u8> {
    let options = arguments.output.options()?;
    let output = Destination::report(&arguments.output, io::stdout(), options.format)?;
    let [since, until] =
        [arguments.since, arguments.until].map(|time| Some(time?.as_nanos() as Nanos));
    ensure!(
        until.is_none() || since < until,
        "--since is not before --until; both count from the start of the recording"
    );
    let range = TimeRange::new(since.unwrap_or(0), until);
    let model = read_recording::read(&arguments.recording, range, &arguments.symbols, &output)?;
    check_cut(&model, [since, until])?;
    write(&model, &options, output)
}

fn check_cut(model: &Model, times: [Option<Nanos>; 2]) -> Result<()> {
    ensure!(
        model.since == 0 || model.since < model.now,
        "the recording ends at {}; give --since an earlier time",
        duration(model.now)
    );
    let summary_end = model.summary_end.as_ref().map_or(0, |roll| roll.time);
    ensure!(
        times.into_iter().flatten().all(|time| time == 0 || time >= summary_end),
        "the recording has only a summary of the time up to {}; give a later time, or an earlier file",
        duration(summary_end)
    );
    Ok(())
}

/// Returns the exit status that the budgets give.
pub fn write(model: &Model, options: &Options, output: Destination) -> Result<u8> {
    if let Some(mismatch) = options.mismatch(model) {
        anyhow::bail!(mismatch);
    }
    // If the report goes to standard error, other messages there would break a program's parsing.
    let may_use_stderr = output.path.is_some() || !output.is_same_file(io::stderr());
    if !matches!(options.format, Format::Text | Format::Json | Format::Html) && may_use_stderr {
        tracer_report::warnings(model)
            .into_iter()
            .for_each(|warning| say(format!("warning: {warning}")));
    }
    let report_is_visible = options.format == Format::Text && output.path.is_none();
    output.write(|out| tracer_report::write(model, options, out))?;
    let (outcome, text) = options.outcome(model);
    if may_use_stderr && !report_is_visible {
        let _ = io::stderr().write_all(text.as_bytes());
    }
    Ok(exit_status(outcome))
}

pub fn exit_status(outcome: Outcome) -> u8 {
    match outcome {
        Outcome::Met => 0,
        Outcome::Exceeded => 3,
        Outcome::Undecided => 4,
    }
}
