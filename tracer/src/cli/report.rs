//! `tracer report`, and the writing of a report for every command.

use std::{
    fs::File,
    io::{self, BufReader, Write},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Result, anyhow, ensure};

use super::{args, cause, destination::Destination, say};
use crate::{
    analysis::budget::Outcome,
    ids::Nanos,
    model::{Cut, Model},
    recording::Ending,
    report::{self, Format, Options},
    units::duration,
};

pub fn report(arguments: args::Report) -> Result<u8> {
    let (path, options) = (&arguments.recording, arguments.output.options()?);
    let unreadable = |error: anyhow::Error| match error.downcast_ref() {
        Some(error) if error_is_the_files(error) => {
            anyhow!(
                "cannot read {}: {}; give a recording that you may read",
                path.display(),
                cause(error)
            )
        }
        _ => error.context(format!("cannot read {}", path.display())),
    };
    let source = match path == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    let source = source.map_err(|error| unreadable(error.into()))?;
    let output = match &arguments.output.output {
        Some(path) => Destination::named(path, "-o")?,
        None => Destination::stream(io::stdout())?,
    };
    ensure!(
        !output.is(&source),
        "the report would overwrite its own recording; give -o another file"
    );
    let [since, until] = [arguments.since, arguments.until].map(|it| Some(it?.as_nanos() as Nanos));
    ensure!(
        until.is_none() || since < until,
        "--since is not before --until; both count from the start of the recording"
    );
    let cut = Cut::new(since.unwrap_or(0), until);
    let (model, ending) = Model::read(BufReader::new(source), cut).map_err(unreadable)?;
    check_cut(&model, [since, until])?;
    ensure!(
        model.complete || model.processes().next().is_some(),
        "cannot read {}: it ends before its first process; record it again",
        path.display()
    );
    if !model.complete {
        let flaw = if ending == Ending::Damaged { "damaged" } else { "cut short" };
        say(format!(
            "warning: {} is {flaw}; this covers it up to its last whole chunk",
            path.display()
        ));
    }
    write(&model, &options, output)
}

fn check_cut(model: &Model, times: [Option<Nanos>; 2]) -> Result<()> {
    ensure!(
        model.since == 0 || model.since < model.now,
        "the recording ends at {}; give --since an earlier time",
        duration(model.now)
    );
    let summed = model.rolled.as_ref().map_or(0, |it| it.time);
    ensure!(
        times.into_iter().flatten().all(|time| time == 0 || time >= summed),
        "the recording has only a summary of the time up to {}; give a later time, or an earlier file",
        duration(summed)
    );
    Ok(())
}

/// As opposed to one of decompression, which also comes as an I/O error.
fn error_is_the_files(error: &io::Error) -> bool {
    error.raw_os_error().is_some()
}

/// Returns the exit status that the budgets give.
pub fn write(model: &Model, options: &Options, output: Destination) -> Result<u8> {
    if let Some(refusal) = options.refusal(model) {
        anyhow::bail!(refusal);
    }
    // Nothing else may end up in a report for a program to read.
    let may_speak = output.path.is_some() || !output.is(io::stderr());
    if options.format == Format::Folded && may_speak {
        report::warnings(model).into_iter().for_each(|warning| say(format!("warning: {warning}")));
    }
    let in_sight = options.format == Format::Text && output.path.is_none();
    output.write(|out| report::write(model, options, out))?;
    let (outcome, text) = options.outcome(model);
    if may_speak && !in_sight {
        let _ = io::stderr().write_all(text.as_bytes());
    }
    Ok(match outcome {
        Outcome::Met => 0,
        Outcome::Exceeded => 3,
        Outcome::Undecided => 4,
    })
}
