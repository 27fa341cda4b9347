//! `tracer snapshot`.

use std::{
    io::{self, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::sys::signal::{SigSet, Signal};
use tracer_analysis::View;
use tracer_capture::snapshot_record;
use tracer_format::{
    ids::ProcessId,
    model::Model,
    recording::{
        Container, End, Memory, NotInspected, Origin, Process, Record, Sampling, Snapshot, Start,
        Writer,
    },
};
use tracer_heap::{Cancelled, Control, Progress, Request};
use tracer_linux::{container::Containers, procfs};

use super::{args, cause, destination::Destination, report, say, target::Selection};

/// The progress bar appears only if the snapshot takes longer than this.
const PROGRESS_DELAY: Duration = Duration::from_millis(400);
/// What a shell reports for a command that Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

pub fn snapshot(arguments: args::Snapshot) -> Result<u8> {
    let args::Snapshot { target, core, recording, quiet, output } = arguments;
    let options = output.options()?;
    let view = options.view;
    ensure!(
        options.event_view_name.is_none() && (view == View::Live || view.needs_inspection()),
        "a snapshot has the views live, leaked, reachable and retained; `tracer attach` has the others"
    );
    ensure!(options.layer.is_none(), "a snapshot has no pools; leave --layer out");
    let pids = if core.is_some() { Vec::new() } else { processes(&target)? };
    let core_name = core.as_ref().and_then(|path| Some(path.file_name()?.to_string_lossy().into()));
    let name = core_name.unwrap_or_else(|| target.short_name());
    if let Some(core) = core.as_ref().and_then(|path| path.canonicalize().ok()) {
        let mut written = recording.record.iter().chain(&output.output);
        let is_core = written.any(|path| path.canonicalize().is_ok_and(|path| path == core));
        ensure!(!is_core, "that would overwrite the core; give -o and --record other files");
    }
    let recording = Destination::recording(&recording, &name)?;
    let output = match recording.as_ref().is_some_and(Destination::is_stdout) {
        true => Destination::report(&output, io::stderr(), options.format)?,
        false => Destination::report(&output, io::stdout(), options.format)?,
    };
    ensure!(
        !recording.as_ref().is_some_and(|recording| recording.is_same_file(&output)),
        "the report would overwrite the recording; give -o and --record different files"
    );

    let start = Start {
        tracer_version: env!("CARGO_PKG_VERSION").into(),
        unix_seconds: jiff::Timestamp::now().as_second(),
        sampling: Sampling::All,
        depth: 0,
    };
    let inspected = with_progress(quiet, |control| match &core {
        Some(path) => of_core(path, control),
        None => of_processes(&pids, control),
    });
    let mut records = match inspected {
        Err(error) if error.is::<Cancelled>() => {
            say("interrupted; no snapshot was taken");
            return Ok(INTERRUPTED);
        }
        other => other?,
    };
    records.insert(0, Snapshot { of_core_file: core.is_some() }.into());
    records.push(End { time: 0 }.into());
    let saved = recording.map(|recording| save(recording, &start, &records)).transpose();
    let mut model = Model::new(start);
    records.into_iter().try_for_each(|record| model.apply(record))?;
    let status = report::write(&model, &options, output)?;
    if let Some(path) = saved?.flatten() {
        say(format!("recorded in {path}; `tracer report` shows other views of it"));
    }
    Ok(status)
}

fn processes(target: &args::Target) -> Result<Vec<u32>> {
    match target.selection(false)? {
        Selection::Pids(pids) => Ok(pids),
        Selection::Search(mut search) => match search.all(&|_| false) {
            none if none.is_empty() => bail!(
                "there are no processes {search}{}; check that with ps",
                target.spelling_hint()
            ),
            pids => Ok(pids),
        },
    }
}

/// Runs `work` with a progress bar. A signal cancels it, so that no thread is left stopped.
fn with_progress<T>(quiet: bool, work: impl FnOnce(&Control) -> Result<T>) -> Result<T> {
    let signals = Signal::SIGINT | Signal::SIGTERM;
    (signals | Signal::SIGXFSZ).thread_block()?;
    let cancel = Arc::new(AtomicBool::new(false));
    let cancelled = cancel.clone();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        cancelled.store(signals.wait().is_ok(), Relaxed);
        // A second signal ends the tracer at once, wherever it is.
        let _ = signals.thread_unblock();
        let _ = SigSet::from(Signal::SIGXFSZ).wait();
    })?;
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {wide_msg}")?;
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden()).with_style(style);
    let due = Instant::now() + PROGRESS_DELAY;
    let progress = |Progress { step, done, total }| {
        if !quiet && Instant::now() > due {
            if bar.is_hidden() {
                bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            bar.set_length(total.max(1));
            bar.set_position(done);
            bar.set_message(step);
        }
    };
    let result = work(&Control { progress: &progress, cancel: &cancel });
    bar.finish_and_clear();
    result
}

fn of_core(path: &Path, control: &Control) -> Result<Vec<Record>> {
    let found = tracer_heap::inspect_core(path, control)?;
    let (id, pid, name) = (ProcessId(1), found.process.pid, found.process.name.clone());
    let process = Process { id, time: 0, pid, name, origin: Origin::Attached };
    Ok(vec![process.into(), snapshot_record(id, found).into()])
}

/// Fails only if no process could be inspected.
fn of_processes(pids: &[u32], control: &Control) -> Result<Vec<Record>> {
    let (mut records, mut errors, mut containers) = (Vec::new(), Vec::new(), Containers::default());
    for (id, &pid) in (1..).map(ProcessId).zip(pids) {
        let (process, time, name) = (id, 0, procfs::name(pid));
        records.push(Process { id, time, pid, name, origin: Origin::Attached }.into());
        records.extend(containers.of(pid).map(|it| {
            Container { process, id: it.id, runtime: it.runtime.into(), name: it.name }.into()
        }));
        let usage = procfs::live_thread(pid, |_| false).and_then(procfs::usage);
        records.extend(usage.map(|procfs::Usage { resident, anonymous, data }| {
            Memory { process, time, resident, anonymous, data }.into()
        }));
        match tracer_heap::inspect_process(&Request { pid, ..Request::default() }, control) {
            Ok(found) => records.push(snapshot_record(id, found).into()),
            Err(error) if error.is::<Cancelled>() => return Err(error),
            Err(error) => {
                records.push(NotInspected { process, reason: format!("{error:#}") }.into());
                errors.push(error);
            }
        }
    }
    if errors.len() == pids.len() {
        return Err(errors.swap_remove(0)).with_context(|| format!("cannot inspect {}", pids[0]));
    }
    Ok(records)
}

/// Returns the path, if the recording went to a file.
fn save(mut recording: Destination, start: &Start, records: &[Record]) -> Result<Option<String>> {
    let file: Box<dyn Write> = Box::new(recording.begin_recording()?);
    let written = Writer::new(file).and_then(|mut writer| {
        writer.write(&start.clone().into())?;
        records.iter().try_for_each(|record| writer.write(record))?;
        writer.flush()
    });
    written.map_err(|error| {
        anyhow!("cannot write the recording: {}; give --record a place with room", cause(&error))
    })?;
    recording.keep();
    Ok(recording.path.as_ref().map(|path| path.display().to_string()))
}
