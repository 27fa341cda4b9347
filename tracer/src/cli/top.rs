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
use tracer_capture::capture::Progress;
use tracer_report::{Format, Options};

use super::{
    args::{self, Mode},
    attach,
    destination::Destination,
    run, say,
    trace::{Trace, block_on},
    user,
};
use crate::top::{Action, Input, Survey, Surveyor, Terminal, Top};

const REFRESH: Duration = Duration::from_secs(1);
const FIRST_LOOK: Duration = Duration::from_millis(200);
/// How long a command gets to end once we quit.
const GRACE: Duration = Duration::from_secs(2);

/// What other threads tell.
enum News {
    Survey(Box<(Surveyor, Survey)>),
    Message(String),
    Command(Progress),
}

pub fn top(arguments: args::Top) -> Result<u8> {
    let args::Top { target, command, log, identity, capture, output } = arguments;
    if let Some(program) = command.first()
        && let Err(error) = run::check_program(program)
    {
        return Ok(run::not_started(program, &error));
    }
    let aim = command.is_empty().then(|| target.aim(false)).transpose()?;
    let (name, words) =
        if command.is_empty() { (target.word(), Vec::new()) } else { run::prepare(&command)? };
    let user = if aim.is_none() { user::choose(identity.user.as_deref(), true)? } else { None };
    let terminal = Terminal::new()?;
    block_on(async {
        let mut trace = Trace::start(
            &name,
            &capture,
            &output,
            aim.as_ref().map_or(Mode::Launch, |it| it.mode()),
        )?;
        let (tell, news) = mpsc::channel();
        if let Some(aim) = aim {
            attach::begin(&mut trace, &target, aim)?;
        } else {
            let nowhere = File::options().read(true).write(true).open("/dev/null")?;
            let mut log = log.map(|path| Destination::named(&path, "--log")).transpose()?;
            log.iter_mut().try_for_each(|it| it.begin().map(|_| it.keep()))?;
            let sink = log.as_ref().map_or(nowhere.as_fd(), AsFd::as_fd).as_raw_fd();
            let errors = io::stderr().is_terminal().then_some(sink);
            trace.inheritance.streams = [Some(nowhere.as_raw_fd()), Some(sink), errors];
            let tell = tell.clone();
            trace.launch(words, user, move |it| drop(tell.send(News::Command(it))))?;
        }
        trace.status.hold();
        let mut watch = Watch {
            trace,
            terminal,
            top: Top::default(),
            name,
            tell,
            news,
            command: None,
            failure: None,
        };
        let watched = watch.run().await;
        watch.terminal.restore();
        watch.end_command();
        if let Some((program, error)) = command.first().zip(watch.failure) {
            return Ok(run::not_started(program, &error));
        }
        let finished = watch.trace.finish();
        watched.and(finished)
    })
}

struct Watch {
    trace: Trace,
    terminal: Terminal,
    top: Top,
    name: String,
    tell: Sender<News>,
    news: Receiver<News>,
    /// The command's pid, while it runs.
    command: Option<u32>,
    failure: Option<io::Error>,
}

impl Watch {
    async fn run(&mut self) -> Result<()> {
        // It travels to the scribe and back, so only one survey is ever under way.
        let (mut surveyor, mut due, mut stale) =
            (Some(Surveyor::default()), Instant::now() + FIRST_LOOK, true);
        while self.failure.is_none() && !self.trace.is_out_of_room {
            if std::mem::take(&mut stale) {
                self.terminal.draw(&self.top)?;
            }
            let mut action = match self.trace.wait().await?.map(|it| it.ssi_signo as i32) {
                None | Some(libc::SIGUSR1 | libc::SIGUSR2) => None,
                Some(libc::SIGTSTP) => Some(Action::Suspend),
                Some(_) => return Ok(()),
            };
            while action.is_none()
                && let Some(input) = self.terminal.input()
            {
                stale = true;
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
            let held = self.trace.status.take_held().into_iter().map(News::Message);
            for news in held.chain(self.news.try_iter()).collect::<Vec<_>>() {
                surveyor = surveyor.or(self.hear(news));
                stale = true;
            }
            stale |= action.is_some();
            if let Some(surveyor) = surveyor.take_if(|_| Instant::now() >= due) {
                due = Instant::now() + REFRESH;
                self.ask(surveyor);
            }
        }
        Ok(())
    }

    fn hear(&mut self, news: News) -> Option<Surveyor> {
        match news {
            News::Survey(answer) => {
                self.top.update(answer.1);
                return Some(answer.0);
            }
            News::Message(message) => self.top.message = message,
            News::Command(Progress::Started(pid)) => self.command = Some(pid),
            News::Command(Progress::NotStarted(error)) => {
                (self.command, self.failure) = (None, Some(error))
            }
            News::Command(Progress::Ended(_)) => self.command = None,
            News::Command(_) => {}
        }
        None
    }

    fn ask(&self, mut surveyor: Surveyor) {
        let (tell, Options { mut filter, suppressions, .. }) =
            (self.tell.clone(), self.trace.options.clone());
        self.trace.session.remote.ask(move |state| {
            // A filter's groups would not be the same ones from one survey to the next.
            let grouped = std::mem::take(&mut filter.group_threads);
            let survey = surveyor.survey(&filter.apply(&state.model), &suppressions, grouped);
            drop(tell.send(News::Survey(Box::new((surveyor, survey)))));
        });
    }

    /// Writes the page as it is now.
    fn save(&self) {
        let (tell, name) = (self.tell.clone(), self.name.clone());
        let options = Options { format: Format::Html, ..self.trace.options.clone() };
        self.trace.session.remote.ask(move |state| {
            let saved = Destination::fresh(&name, "html", "start top in a writable folder")
                .and_then(|file| {
                    let path = file.path.clone().unwrap_or_default();
                    file.write(|out| tracer_report::write(&state.model, &options, out))
                        .map(|()| path)
                });
            let message = saved.map_or_else(
                |error| format!("{error:#}"),
                |path| format!("saved {}", path.display()),
            );
            drop(tell.send(News::Message(message)));
        });
    }

    /// As Ctrl-C would have, unless it is a full disk that has ended the trace.
    fn end_command(&mut self) {
        self.news.try_iter().collect::<Vec<_>>().into_iter().for_each(|news| drop(self.hear(news)));
        let Some(pid) = self.command else { return };
        if self.trace.is_out_of_room {
            return say(format!("the command runs on as pid {pid}"));
        }
        let (_, deadline) =
            (kill(Pid::from_raw(pid as i32), Signal::SIGINT), Instant::now() + GRACE);
        while self.command.is_some() {
            match self.news.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(news) => drop(self.hear(news)),
                Err(_) => {
                    return say(format!(
                        "the command has not ended on SIGINT, and runs on as pid {pid}"
                    ));
                }
            }
        }
    }
}
