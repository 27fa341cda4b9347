//! Reads a recording for `report` and `diff`, with a progress bar if that takes long.

use std::{
    fs::File,
    io::{self, BufReader},
    os::fd::AsFd,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::sys::{
    resource::{Resource, getrlimit},
    sysinfo::sysinfo,
};
use tracer_format::{
    escape,
    model::{Cut, Model},
    recording::Ending,
};
use tracer_linux::cgroup::{self, Hierarchies};
use tracer_symbols::Later;

use super::{args, cause, destination::Destination, say};

/// Work that is done sooner shows no bar.
const PATIENCE: Duration = Duration::from_millis(400);

/// `output` is where the report will go.
pub fn read(path: &Path, cut: Cut, symbols: &args::Symbols, output: &Destination) -> Result<Model> {
    let unreadable = |error: anyhow::Error| match error.downcast_ref::<io::Error>() {
        // As opposed to an error of decompression.
        Some(error) if error.raw_os_error().is_some() => {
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
    ensure!(
        !output.is(&source),
        "the report would overwrite its own recording; give -o another file"
    );
    for folder in &symbols.debug_dir {
        let advice = "give --debug-dir a folder of debug files";
        folder.metadata().map_err(|error| {
            anyhow!("cannot read {}: {}; {advice}", folder.display(), cause(&error))
        })?;
    }

    let len = source.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    let template =
        if len.is_some() { "{bar:24} {percent:>3}% {wide_msg}" } else { "{bytes} {wide_msg}" };
    let bar = ProgressBar::with_draw_target(len, ProgressDrawTarget::hidden());
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    let reading = format!("reading {}", path.display());
    let tell = |doing: String| {
        if bar.is_hidden() {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.set_message(escape::text(doing));
    };
    let (mut later, mut due) = (Later::new(&symbols.debug_dir, &tell), Instant::now() + PATIENCE);
    let read = Model::read(BufReader::new(bar.wrap_read(source)), cut, room(), &mut |record| {
        later.amend(record);
        if Instant::now() > due {
            due = Instant::now() + PATIENCE;
            tell(reading.clone());
        }
    });
    bar.finish_and_clear();
    let (model, ending) = read.map_err(unreadable)?;

    later.warnings().for_each(|warning| say(format!("warning: {warning}")));
    if !symbols.debug_dir.is_empty() && later.named == 0 && model.stacks.unresolved_frames > 0 {
        say(
            "warning: no file in --debug-dir names any frame; it must have the build id of the traced binary",
        );
    }
    if !model.complete {
        let flaw = if ending == Ending::Damaged { "damaged" } else { "cut short" };
        say(format!(
            "warning: {} is {flaw}; this covers it up to its last whole chunk",
            path.display()
        ));
    }
    Ok(model)
}

/// Half of the memory that the machine has, or that we or our cgroup are allowed.
fn room() -> usize {
    let limits = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA].map(getrlimit);
    let limits = limits.into_iter().flatten().map(|limit| limit.0);
    let us = std::process::id();
    let group = cgroup::memory::membership(us)
        .and_then(|it| cgroup::memory::read(&Hierarchies::mounted(), us, &it, &|_| false)?.limit);
    (limits.chain(group).chain(sysinfo().map(|it| it.ram_total())).min().unwrap_or(u64::MAX) / 2)
        as usize
}
