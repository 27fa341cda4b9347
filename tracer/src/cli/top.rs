//! `tracer top`.

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::fd::{AsFd, AsRawFd},
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tracer_capture::Progress;
use tracer_linux::files::find_program;
use tracer_report::{Format, Options};

use super::{
    args, attach,
    destination::Destination,
    launch::{self, Child},
    live_trace::{LiveTrace, block_on},
    say, user,
};
use crate::top::{Action, Input, Snapshot, Snapshotter, Terminal, Top};

const REFRESH: Duration = Duration::from_secs(1);
const FIRST_REFRESH: Duration = Duration::from_millis(200);
/// How long a command gets to exit after the user quits.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// A message from another thread to the main loop.
enum Update {
    Snapshot { snapshot: Box<Snapshot>, snapshotter: Box<Snapshotter> },
    Message(String),
    Command(Progress),
}

pub fn top(arguments: args::Top) -> Result<u8> {
    let args::Top { target, command, log, identity, capture, inspection, output } = arguments;
    let path = match command.first().map(|program| find_program(program)).transpose() {
        Ok(path) => path.unwrap_or_default(),
        Err(error) => return Ok(launch::not_started(&command[0], &error)),
    };
    let selection = command.is_empty().then(|| target.selection(false)).transpose()?;
    let name = command
        .first()
        .map_or_else(|| target.short_name(), |program| launch::program_name(program));
    let argv = launch::argv(&command)?;
    let user =
        if selection.is_none() { user::choose(identity.user.as_deref(), true)? } else { None };
    let terminal = Terminal::new()?;
    let mode = match &selection {
        Some(selection) => selection.mode(),
        None => launch::mode(&capture, &path, user.as_ref())?,
    };
    block_on(async {
        let mut trace = LiveTrace::start(&name, &capture, &inspection, &output, mode)?;
        let (sender, updates) = mpsc::channel();
        target.warn_of_cost_to_others(&capture);
        if let Some(selection) = selection {
            attach::start_tracing(&mut trace, &target, selection)?;
        } else {
            let dev_null = File::options().read(true).write(true).open("/dev/null")?;
            let mut log = log.map(|path| Destination::named(&path, "--log")).transpose()?;
            log.iter_mut().try_for_each(|log| log.begin().map(|_| log.keep()))?;
            let sink = log.as_ref().map_or(dev_null.as_fd(), AsFd::as_fd).as_raw_fd();
            let errors = io::stderr().is_terminal().then_some(sink);
            trace.inheritance.streams = [Some(dev_null.as_raw_fd()), Some(sink), errors];
            let sender = sender.clone();
            trace
                .launch(argv, user, move |progress| drop(sender.send(Update::Command(progress))))?;
        }
        trace.status.start_buffering();
        let mut main_loop = MainLoop {
            trace,
            terminal,
            top: Top::default(),
            name,
            sender,
            updates,
            child: Child::default(),
        };
        let result = main_loop.run().await;
        main_loop.terminal.restore();
        main_loop.end_command();
        if let Some((program, error)) = command.first().zip(main_loop.child.exec_error) {
            return Ok(launch::not_started(program, &error));
        }
        let finished = main_loop.trace.finish();
        result.and(finished)
    })
}

struct MainLoop {
    trace: LiveTrace,
    terminal: Terminal,
    top: Top,
    name: String,
    sender: Sender<Update>,
    updates: Receiver<Update>,
    child: Child,
}

impl MainLoop {
    async fn run(&mut self) -> Result<()> {
        // The snapshotter moves to the recorder's thread and back, so only one snapshot is ever in
        // progress.
        let (mut snapshotter, mut due, mut needs_redraw) =
            (Some(Snapshotter::default()), Instant::now() + FIRST_REFRESH, true);
        while self.child.exec_error.is_none() && !self.trace.recording_failed {
            if std::mem::take(&mut needs_redraw) {
                self.terminal.draw(&self.top)?;
            }
            let mut action = match self.trace.wait().await?.map(|info| info.ssi_signo as i32) {
                None | Some(libc::SIGUSR1 | libc::SIGUSR2) => None,
                Some(libc::SIGTSTP) => Some(Action::Suspend),
                Some(_) => return Ok(()),
            };
            while action.is_none()
                && let Some(input) = self.terminal.input()
            {
                needs_redraw = true;
                action = match input {
                    Input::Key(key) => self.top.press(key),
                    Input::Resized => None,
                    Input::Closed => Some(Action::Quit),
                };
            }
            match action {
                Some(Action::Quit) => break,
                Some(Action::Save) => self.save(),
                Some(Action::Suspend) => self.terminal.suspend(),
                None => {}
            }
            let messages = self.trace.status.take_buffered().into_iter().map(Update::Message);
            for update in messages.chain(self.updates.try_iter()).collect::<Vec<_>>() {
                snapshotter = snapshotter.or(self.handle(update));
                needs_redraw = true;
            }
            needs_redraw |= action.is_some();
            if let Some(snapshotter) = snapshotter.take_if(|_| Instant::now() >= due) {
                due = Instant::now() + REFRESH;
                self.request_snapshot(snapshotter);
            }
        }
        Ok(())
    }

    /// Returns the snapshotter if the update has brought it back.
    fn handle(&mut self, update: Update) -> Option<Snapshotter> {
        match update {
            Update::Snapshot { snapshot, snapshotter } => {
                self.top.update(*snapshot);
                return Some(*snapshotter);
            }
            Update::Message(message) => self.top.message = message,
            // `top` forwards no signals, so it must not accumulate them.
            Update::Command(Progress::Signalled(_)) => {}
            Update::Command(progress) => self.child.update(progress),
        }
        None
    }

    fn request_snapshot(&self, mut snapshotter: Snapshotter) {
        let (sender, Options { mut filter, suppressions, .. }) =
            (self.sender.clone(), self.trace.options.clone());
        self.trace.session.recorder.ask(move |state| {
            // The snapshotter groups the threads, because the filter's groups are not stable from
            // one snapshot to the next.
            let grouped = std::mem::take(&mut filter.group_threads);
            let snapshot = snapshotter.take(&filter.apply(&state.model), &suppressions, grouped);
            let (snapshot, snapshotter) = (Box::new(snapshot), Box::new(snapshotter));
            drop(sender.send(Update::Snapshot { snapshot, snapshotter }));
        });
    }

    /// Saves an HTML report of the current state.
    fn save(&self) {
        let (sender, name) = (self.sender.clone(), self.name.clone());
        let options = Options { format: Format::Html, ..self.trace.options.clone() };
        self.trace.session.recorder.ask(move |state| {
            let saved =
                Destination::with_generated_name(&name, "html", "start top in a writable folder")
                    .and_then(|file| {
                        let path = file.path.clone().unwrap_or_default();
                        file.write(|out| tracer_report::write(&state.model, &options, out))
                            .map(|()| path)
                    });
            let message = saved.map_or_else(
                |error| format!("{error:#}"),
                |path| format!("saved {}", path.display()),
            );
            drop(sender.send(Update::Message(message)));
        });
    }

    /// Sends SIGINT to the command as Ctrl-C would, unless a full disk has ended the trace.
    fn end_command(&mut self) {
        self.updates
            .try_iter()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|update| drop(self.handle(update)));
        let Some(pid) = self.child.pid else { return };
        if self.trace.recording_failed {
            return say(format!("the command runs on as pid {pid}"));
        }
        let (_, deadline) =
            (kill(Pid::from_raw(pid as i32), Signal::SIGINT), Instant::now() + EXIT_GRACE);
        while self.child.pid.is_some() {
            match self.updates.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(update) => drop(self.handle(update)),
                Err(_) => {
                    return say(format!(
                        "the command has not ended on SIGINT, and runs on as pid {pid}"
                    ));
                }
            }
        }
    }
}
