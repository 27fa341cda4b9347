//! What `run`, `attach` and `top` share: setting a trace up, waiting on it, and ending it with a
//! report.

use std::{
    ffi::CString,
    io,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, SigmaskHow, Signal, raise},
    signalfd::{SignalFd, siginfo},
};
use tokio::{io::unix::AsyncFd, time::Interval};
use tracer_analysis::budget::Measure;
use tracer_capture::{FORWARDED_SIGNALS, Progress};
use tracer_format::model::Filter;
use tracer_linux::sys::{
    process::{InheritedState, User},
    signal::{is_ignored, watch_signals},
};
use tracer_report::{Format, Options};

use super::{
    args, backend, cause,
    destination::{Destination, is_out_of_space},
    report, say,
    status_line::StatusLine,
};
use crate::session::{Outcome, Session, Sink};

/// How long to wait before warning that a pool was not found. By then a program has loaded its
/// libraries, though it may open more later.
const POOL_WARNING_DELAY: Duration = Duration::from_secs(2);

pub struct LiveTrace {
    pub session: Session,
    /// The original signal mask, limits and streams, which are restored for a launched command.
    pub inheritance: InheritedState,
    pub status: StatusLine,
    signals: AsyncFd<SignalFd>,
    ticker: Interval,
    recording: Option<Destination>,
    output: Destination,
    pub options: Options,
    /// When to warn about a pool that has not been found.
    pool_warning_at: Option<Instant>,
    /// The recording cannot be written any more, so the trace should end.
    pub recording_failed: bool,
    /// The trace goes on to its report even then, and the exit status does not show it.
    pub outlasts_recording: bool,
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Raises the limit on open files, because every binary of every target is held open. Returns the
/// previous soft and hard limits.
pub fn raise_open_file_limit() -> Result<(u64, u64)> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok((soft, hard))
}

impl LiveTrace {
    /// Checks the options and opens the output files first, so that errors come before any attach.
    pub fn start(
        name: &str,
        capture: &args::Capture,
        inspection: &args::Inspection,
        output: &args::Output,
        mode: args::Mode,
    ) -> Result<Self> {
        let launching = mode.is_launch();
        let options = output.options()?;
        let mut settings = capture.settings(
            mode,
            options.budgets.iter().any(|budget| budget.measure != Measure::ResidentGrowth),
        )?;
        settings.capture.inspect =
            inspection.policy(options.needs_inspection(), settings.capture.sampling)?;
        let pools: Vec<_> =
            settings.capture.pools.iter().map(|pool| pool.take.name.to_string()).collect();
        if let Some(layer) = options.layer.as_ref().filter(|layer| !pools.contains(layer)) {
            anyhow::bail!(tracer_report::missing_layer(layer, &pools));
        }
        if let Some(view) = options.event_view_name.as_ref().filter(|view| !capture.provides(view))
        {
            anyhow::bail!(tracer_report::missing_view(view));
        }
        let needs_ebpf = capture.option_needing_ebpf().is_some();
        backend::check_privilege(mode, needs_ebpf)?;
        // A full disk must not keep a command from running.
        let unless_full = |error| match launching && is_out_of_space(&error) {
            true => {
                say(format!("warning: nothing is recorded: {error:#}"));
                Ok(())
            }
            false => Err(error),
        };
        let mut recording = Destination::recording(&capture.recording, name)
            .or_else(|it| unless_full(it).map(|()| None))?;
        let divert_stdout = recording.as_ref().is_some_and(Destination::is_stdout);
        let output = match launching || divert_stdout {
            true => Destination::report(output, io::stderr(), options.format)?,
            false => Destination::report(output, io::stdout(), options.format)?,
        };
        let same_file = recording.as_ref().is_some_and(|recording| recording.is_same_file(&output));
        ensure!(
            !same_file,
            "the report would overwrite the recording; give -o and --record different files"
        );

        let open_files = raise_open_file_limit()?;
        // Block the signals before any thread starts, so that every thread inherits the mask.
        let wanted = FORWARDED_SIGNALS.into_iter().filter(|&signal| match signal {
            libc::SIGHUP => !is_ignored(signal),
            libc::SIGUSR1 | libc::SIGUSR2 => launching,
            _ => true,
        });
        // SIGTSTP is handled so that the status line can be erased before the tracer stops.
        let wanted =
            wanted.chain([libc::SIGTSTP].into_iter().filter(|&signal| !is_ignored(signal)));
        let wanted = wanted.map(Signal::try_from).collect::<Result<SigSet, _>>()?;
        // With SIGXFSZ blocked, reaching the file size limit is a write error, like a full disk.
        // SIGCHLD is read by the thread that supervises the launched command.
        let blocked_signals =
            (wanted | Signal::SIGXFSZ | Signal::SIGCHLD).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let signals = watch_signals(&wanted)?;

        let backend = backend::prepare(mode, needs_ebpf, settings.capture.clone())?;
        let sink: Sink = match recording.as_mut().map(Destination::begin_recording) {
            Some(Ok(file)) => Box::new(file),
            failed => {
                recording = None;
                failed.transpose().map_or_else(unless_full, |_| Ok(()))?;
                Box::new(io::sink())
            }
        };
        Ok(Self {
            session: Session::start(backend, &settings, sink)?,
            inheritance: InheritedState {
                user: None,
                blocked_signals,
                open_files,
                divert_stdout,
                streams: [None; 3],
            },
            status: StatusLine::new(!capture.quiet, launching),
            signals,
            ticker: tokio::time::interval(Duration::from_millis(20)),
            recording,
            output,
            options,
            pool_warning_at: Some(Instant::now() + POOL_WARNING_DELAY),
            recording_failed: false,
            outlasts_recording: false,
        })
    }

    /// Starts a command, and traces it and its descendants.
    pub fn launch(
        &self,
        words: Vec<CString>,
        user: Option<User>,
        tell: impl Fn(Progress) + Send + 'static,
    ) -> Result<()> {
        self.session.capture.launch(
            words,
            InheritedState { user, ..self.inheritance.clone() },
            tell,
        )
    }

    /// Waits for a signal or for the next tick, at which it updates the status line.
    pub async fn wait(&mut self) -> Result<Option<siginfo>> {
        tokio::select! {
            ready = self.signals.readable() => {
                let mut ready = ready?;
                let signal = ready.get_inner().read_signal()?;
                match signal {
                    None => ready.clear_ready(),
                    Some(info) if info.ssi_signo as i32 == libc::SIGTSTP => {
                        if self.status.is_buffering() {
                            return Ok(signal);
                        }
                        self.status.erase();
                        let stop = SigSet::from(Signal::SIGTSTP);
                        stop.thread_unblock().and_then(|()| raise(Signal::SIGTSTP)).and_then(|()| stop.thread_block())?;
                        return Ok(None);
                    }
                    // The terminal has echoed the key.
                    Some(info) if info.ssi_code == libc::SI_KERNEL => self.status.end_line(),
                    Some(_) => {}
                }
                Ok(signal)
            }
            _ = self.ticker.tick() => {
                let status = self.session.board.take();
                self.recording_failed = status.recording_stopped;
                self.status.update(&status);
                if self.pool_warning_at.take_if(|due| *due < Instant::now()).is_some()
                    && let Some(missing) = self.session.capture.missing_pool()
                {
                    self.status.say(&format!("warning: so far, {missing}"));
                }
                Ok(None)
            }
        }
    }

    /// Ends the trace and writes the report. Returns the exit status that the budgets give.
    pub fn finish(self) -> Result<u8> {
        let Self {
            session, status, mut recording, output, mut options, outlasts_recording, ..
        } = self;
        drop(status);
        session.capture.inspect_running();
        let missing_pool = session.capture.missing_pool();
        let board = session.board.clone();
        let outcome = session.finish();
        if let Ok(Outcome { model, .. }) = &outcome
            && let Some(wanted) =
                model.scope.as_ref().filter(|_| model.processes().next().is_none())
        {
            anyhow::bail!(match model.missed() {
                0 => format!(
                    "there were no processes {wanted}; check that with ps, or trace for longer"
                ),
                missed => format!(
                    "the {missed} processes {wanted} all ended too soon to be traced; use `tracer run`"
                ),
            });
        }
        recording.iter_mut().for_each(Destination::keep);
        let outcome = outcome?;
        // Other messages on standard error would corrupt a machine-readable report written there.
        let report_owns_stderr = options.format != Format::Text
            && output.path.is_none()
            && output.is_same_file(io::stderr());
        board.take().alerts.into_iter().filter(|_| !report_owns_stderr).for_each(say);
        // If a filter matches nothing, report without it, so that a typo does not lose the trace.
        let filter_error = options.filter.unmatched_pattern(&outcome.model);
        if filter_error.is_some() {
            options.filter = Filter::default();
        }
        let reported = report::write(&outcome.model, &options, output);
        let path = recording.as_ref().and_then(|recording| recording.path.as_ref());
        if let Some(path) = path.filter(|_| outcome.recorded.is_ok() && !report_owns_stderr) {
            say(format!("recorded in {}; `tracer report` shows other views of it", path.display()));
        }
        let status = reported?;
        if let Some(error) = outcome.recorded.as_ref().err().filter(|_| !outlasts_recording) {
            anyhow::bail!(
                "the trace ended early, since the recording could not be written: {}; give \
                 --record a place with room",
                cause(error)
            );
        }
        missing_pool.or(filter_error).map_or(Ok(status), |missing| Err(anyhow!(missing)))
    }
}
