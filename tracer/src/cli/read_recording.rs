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
    model::{Model, TimeRange},
    recording::Ending,
};
use tracer_linux::cgroup::{self, Hierarchies};
use tracer_symbols::OfflineSymbolizer;

use super::{args, cause, destination::Destination, say};

/// The progress bar appears only if reading takes longer than this.
const PROGRESS_DELAY: Duration = Duration::from_millis(400);

/// `output` is where the report will go.
pub fn read(
    path: &Path,
    range: TimeRange,
    symbols: &args::Symbols,
    output: &Destination,
) -> Result<Model> {
    let unreadable = |error: anyhow::Error| match error.downcast_ref::<io::Error>() {
        // Decompression errors are also `io::Error`s, but have no OS error code.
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
        !output.is_same_file(&source),
        "the report would overwrite its own recording; give -o another file"
    );
    for folder in &symbols.debug_dir {
        let advice = "give --debug-dir a folder of debug files";
        folder.metadata().map_err(|error| {
            anyhow!("cannot read {}: {}; {advice}", folder.display(), cause(&error))
        })?;
    }

    let len =
        source.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    let template =
        if len.is_some() { "{bar:24} {percent:>3}% {wide_msg}" } else { "{bytes} {wide_msg}" };
    let bar = ProgressBar::with_draw_target(len, ProgressDrawTarget::hidden());
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    let reading = format!("reading {}", path.display());
    let show_progress = |activity: String| {
        if bar.is_hidden() {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.set_message(escape::text(activity));
    };
    let (mut symbolizer, mut due) = (
        OfflineSymbolizer::new(&symbols.debug_dir, &show_progress),
        Instant::now() + PROGRESS_DELAY,
    );
    let read =
        Model::read(BufReader::new(bar.wrap_read(source)), range, memory_limit(), &mut |record| {
            symbolizer.amend(record);
            if Instant::now() > due {
                due = Instant::now() + PROGRESS_DELAY;
                show_progress(reading.clone());
            }
        });
    bar.finish_and_clear();
    let (model, ending) = read.map_err(unreadable)?;

    symbolizer.warnings().for_each(|warning| say(format!("warning: {warning}")));
    if !symbols.debug_dir.is_empty() && symbolizer.named == 0 && model.stacks.unresolved_frames > 0
    {
        say(
            "warning: no file in --debug-dir names any frame; it must have the build id of the traced binary",
        );
    }
    if !model.complete {
        let problem = if ending == Ending::Damaged { "damaged" } else { "cut short" };
        say(format!(
            "warning: {} is {problem}; the report covers it up to its last whole chunk",
            path.display()
        ));
    }
    Ok(model)
}

/// Half of the smallest of the machine's memory, this process's rlimits and its cgroup's limit.
fn memory_limit() -> usize {
    let limits = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA].map(getrlimit);
    let limits = limits.into_iter().flatten().map(|(soft, _)| soft);
    let pid = std::process::id();
    let group = cgroup::memory::membership(pid).and_then(|membership| {
        cgroup::memory::read(&Hierarchies::mounted(), pid, &membership, &|_| false)?.memory.limit
    });
    (limits.chain(group).chain(sysinfo().map(|info| info.ram_total())).min().unwrap_or(u64::MAX)
        / 2) as usize
}
