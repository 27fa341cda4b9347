//! The terminal in full-screen mode. It is restored on exit, even if the tracer is killed.

use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
    sync::mpsc::{self, Receiver, TryRecvError},
    thread,
};

use anyhow::{Result, ensure};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{Signal, raise},
};
use ratatui::{
    DefaultTerminal,
    crossterm::{
        cursor::Show,
        event::{self, Event, KeyEvent},
        execute,
    },
};
use tracer_linux::sys::terminal::TerminalRestorer;

use super::{Top, screen};

/// Leaves the alternate screen and shows the cursor.
const RESTORE_SEQUENCE: &[u8] = b"\x1b[?1049l\x1b[?25h";

pub enum Input {
    Key(KeyEvent),
    Resized,
    Closed,
}

pub struct Terminal {
    /// Present while the terminal is in full-screen mode.
    screen: Option<DefaultTerminal>,
    stdin: io::Stdin,
    events: Option<Receiver<Event>>,
    restorer: TerminalRestorer,
    coloured: bool,
}

impl Terminal {
    /// Call this before any probe is attached. It forks the process that restores the terminal,
    /// which would inherit the probes' descriptors and keep them attached.
    pub fn new() -> Result<Self> {
        ensure!(
            io::stdout().is_terminal()
                && io::stdin().is_terminal()
                && std::env::var_os("TERM").is_none_or(|value| value != "dumb"),
            "top needs a terminal; use `tracer attach` or `tracer run` for a report"
        );
        let coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(Self {
            screen: None,
            stdin: io::stdin(),
            events: None,
            restorer: TerminalRestorer::fork(RESTORE_SEQUENCE)?,
            coloured,
        })
    }

    /// Enters full-screen mode first, if necessary.
    pub fn draw(&mut self, top: &Top) -> io::Result<()> {
        let screen = match &mut self.screen {
            Some(screen) => screen,
            none => {
                self.restorer.arm(true);
                none.insert(ratatui::try_init()?)
            }
        };
        screen.draw(|frame| screen::draw(top, frame, self.coloured)).map(drop)
    }

    /// Keys are read on a thread of their own, because crossterm's read never returns once the
    /// terminal has hung up. That thread inherits the caller's signal mask.
    pub fn input(&mut self) -> Option<Input> {
        let mut stdin = [PollFd::new(self.stdin.as_fd(), PollFlags::empty())];
        if poll(&mut stdin, PollTimeout::ZERO).is_ok_and(|hung_up| hung_up > 0) {
            return Some(Input::Closed);
        }
        let events = self.events.get_or_insert_with(|| {
            let (sender, events) = mpsc::channel();
            let read = move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {};
            drop(thread::Builder::new().name("keys".into()).spawn(read));
            events
        });
        match events.try_recv() {
            Ok(Event::Key(key)) => Some(Input::Key(key)),
            Ok(_) => Some(Input::Resized),
            Err(error) => (error == TryRecvError::Disconnected).then_some(Input::Closed),
        }
    }

    pub fn restore(&mut self) {
        if let Some(screen) = self.screen.take() {
            // If the terminal has hung up, ratatui's destructor prints an error, and that panics.
            std::mem::forget(screen);
            let _ = (ratatui::try_restore(), execute!(io::stdout(), Show));
            self.restorer.arm(false);
        }
    }

    /// Stops the process, because a terminal in raw mode does not handle Ctrl-Z itself.
    pub fn suspend(&mut self) {
        self.restore();
        let _ = raise(Signal::SIGSTOP);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}
