//! What `run` and `attach` share: setting a trace up, waiting on it, and ending it with a report.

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
use tracer_capture::capture::{Engine, PASSED_ON, Progress};
use tracer_format::model::Filter;
use tracer_linux::sys::{
    process::{Inheritance, User},
    signal::{is_ignored, watch_signals},
};
use tracer_report::{Format, Options};

use super::{args, cause, destination::Destination, report, say, status::StatusLine};
use crate::session::{Outcome, Session, Sink};

/// By then a program has loaded its libraries, though it may yet open more.
const POOLS_DUE: Duration = Duration::from_secs(2);

pub struct Trace {
    pub session: Session,
    /// What a command that we start must be given back.
    pub inheritance: Inheritance,
    pub status: StatusLine,
    signals: AsyncFd<SignalFd>,
    beat: Interval,
    recording: Option<Destination>,
    output: Destination,
    pub options: Options,
    /// When to say so if a pool has not been found.
    pools_due: Option<Instant>,
    /// The recording cannot be written any more, so the trace should end.
    pub is_out_of_room: bool,
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Every binary of every target is held open. Returns the limits as they were.
pub fn allow_many_files() -> Result<(u64, u64)> {
    let limits = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, limits.1, limits.1)?;
    Ok(limits)
}

impl Trace {
    /// Fails before anything is attached if it is going to.
    pub fn start(
        name: &str,
        capture: &args::Capture,
        output: &args::Output,
        mode: args::Mode,
    ) -> Result<Self> {
        let launching = mode == args::Mode::Launch;
        let options = output.options()?;
        let settings = capture.settings(
            mode,
            options.budgets.iter().any(|it| it.measure != Measure::ResidentGrowth),
        )?;
        let pools: Vec<_> =
            settings.capture.pools.iter().map(|it| it.take.name.to_string()).collect();
        if let Some(layer) = options.layer.as_ref().filter(|it| !pools.contains(it)) {
            anyhow::bail!(tracer_report::missing_layer(layer, &pools));
        }
        if let Some(view) = options.lens.as_ref().filter(|view| !capture.provides(view)) {
            anyhow::bail!(tracer_report::missing_view(view));
        }
        tracer_capture::capture::check_privilege()?;
        let mut recording = Destination::recording(capture, name)?;
        let divert_stdout = recording.as_ref().is_some_and(Destination::is_stdout);
        let output = match launching || divert_stdout {
            true => Destination::report(output, io::stderr(), options.format)?,
            false => Destination::report(output, io::stdout(), options.format)?,
        };
        let clash = recording.as_ref().is_some_and(|recording| recording.is(&output));
        ensure!(
            !clash,
            "the report would overwrite the recording; give -o and --record different files"
        );

        let open_files = allow_many_files()?;
        // Blocked before any thread starts, so that all inherit it.
        let wanted = PASSED_ON.into_iter().filter(|&signal| match signal {
            libc::SIGHUP => !is_ignored(signal),
            libc::SIGUSR1 | libc::SIGUSR2 => launching,
            _ => true,
        });
        // The status line has to be off the terminal before we stop.
        let wanted =
            wanted.chain([libc::SIGTSTP].into_iter().filter(|&signal| !is_ignored(signal)));
        let wanted = wanted.map(Signal::try_from).collect::<Result<SigSet, _>>()?;
        // A limit on the size of files is then an error like a full disk. SIGCHLD is the supervisor's.
        let blocked_signals =
            (wanted | Signal::SIGXFSZ | Signal::SIGCHLD).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let signals = watch_signals(&wanted)?;

        let engine = Engine::load(settings.capture.clone())?;
        let sink: Sink = match &mut recording {
            Some(recording) => Box::new(recording.begin_recording()?),
            None => Box::new(io::sink()),
        };
        Ok(Self {
            session: Session::start(engine, &settings, sink)?,
            inheritance: Inheritance {
                user: None,
                blocked_signals,
                open_files,
                divert_stdout,
                streams: [None; 3],
            },
            status: StatusLine::new(!capture.quiet, launching),
            signals,
            beat: tokio::time::interval(Duration::from_millis(20)),
            recording,
            output,
            options,
            pools_due: Some(Instant::now() + POOLS_DUE),
            is_out_of_room: false,
        })
    }

    /// Starts a command, and traces it and all that it starts.
    pub fn launch(
        &self,
        words: Vec<CString>,
        user: Option<User>,
        tell: impl Fn(Progress) + Send + 'static,
    ) -> Result<()> {
        self.session.capture.launch(words, Inheritance { user, ..self.inheritance.clone() }, tell)
    }

    /// Waits for a signal, but only for a moment, and keeps the status line current.
    pub async fn wait(&mut self) -> Result<Option<siginfo>> {
        tokio::select! {
            ready = self.signals.readable() => {
                let mut ready = ready?;
                let signal = ready.get_inner().read_signal()?;
                match signal {
                    None => ready.clear_ready(),
                    Some(info) if info.ssi_signo as i32 == libc::SIGTSTP => {
                        if self.status.is_held() {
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
            _ = self.beat.tick() => {
                let status = self.session.board.take();
                self.is_out_of_room = status.recording_stopped;
                self.status.update(&status);
                if self.pools_due.take_if(|due| *due < Instant::now()).is_some()
                    && let Some(missing) = self.session.capture.missing_pool()
                {
                    self.status.say(&format!("warning: so far, {missing}"));
                }
                Ok(None)
            }
        }
    }

    /// Ends the window and writes the report. Returns the exit status that the budgets give.
    pub fn finish(self) -> Result<u8> {
        let Self { session, status, mut recording, output, mut options, .. } = self;
        drop(status);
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
        // Anything more on that stream would spoil a report for a program to read.
        let crowded =
            options.format != Format::Text && output.path.is_none() && output.is(io::stderr());
        board.take().alerts.into_iter().filter(|_| !crowded).for_each(say);
        // A mistyped filter must not cost the trace.
        let mistyped = options.filter.complaint(&outcome.model);
        if mistyped.is_some() {
            options.filter = Filter::default();
        }
        let reported = report::write(&outcome.model, &options, output);
        let path = recording.as_ref().and_then(|recording| recording.path.as_ref());
        if let Some(path) = path.filter(|_| outcome.recorded.is_ok() && !crowded) {
            say(format!("recorded in {}; `tracer report` shows other views of it", path.display()));
        }
        let status = reported?;
        outcome.recorded.as_ref().map_err(|error| {
            anyhow!(
                "the trace ended early, since the recording could not be written: {}; give \
                 --record a place with room",
                cause(error)
            )
        })?;
        missing_pool.or(mistyped).map_or(Ok(status), |missing| Err(anyhow!(missing)))
    }
}
