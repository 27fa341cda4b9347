//! `tracer report`, and the writing of a report for every command.

use std::{
    fs::File,
    io::{self, BufReader},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Result, anyhow, ensure};

use super::{args, cause, destination::Destination, say};
use crate::{
    model::Model,
    recording::Ending,
    report::{self, Format, Options},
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
    let (model, ending) = Model::read(BufReader::new(source)).map_err(unreadable)?;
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
    write(&model, &options, output)?;
    Ok(0)
}

/// As opposed to one of decompression, which also comes as an I/O error.
fn error_is_the_files(error: &io::Error) -> bool {
    error.raw_os_error().is_some()
}

pub fn write(model: &Model, options: &Options, output: Destination) -> Result<()> {
    if let Some(refusal) = options.refusal(model) {
        anyhow::bail!(refusal);
    }
    // Warnings must not end up among the stacks.
    if options.format == Format::Folded && (output.path.is_some() || !output.is(io::stderr())) {
        report::warnings(model).into_iter().for_each(|warning| say(format!("warning: {warning}")));
    }
    output.write(|out| report::write(model, options, out))
}
