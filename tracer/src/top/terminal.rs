//! The terminal in full-screen mode. It is restored however we end.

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
use tracer_linux::sys::terminal::Heir;

use super::{Top, screen};

/// Leaves the second screen and shows the cursor.
const FAREWELL: &[u8] = b"\x1b[?1049l\x1b[?25h";

pub enum Input {
    Key(KeyEvent),
    Resized,
    Closed,
}

pub struct Terminal {
    /// While it is in full-screen mode.
    screen: Option<DefaultTerminal>,
    stdin: io::Stdin,
    events: Option<Receiver<Event>>,
    heir: Heir,
    coloured: bool,
}

impl Terminal {
    /// To be called before any probe is placed, which the heir would keep alive.
    pub fn new() -> Result<Self> {
        ensure!(
            io::stdout().is_terminal()
                && io::stdin().is_terminal()
                && std::env::var_os("TERM").is_none_or(|it| it != "dumb"),
            "top needs a terminal; use `tracer attach` or `tracer run` for a report"
        );
        let coloured = std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        Ok(Self {
            screen: None,
            stdin: io::stdin(),
            events: None,
            heir: Heir::fork(FAREWELL)?,
            coloured,
        })
    }

    /// Takes the screen if it does not have it.
    pub fn draw(&mut self, top: &Top) -> io::Result<()> {
        let screen = match &mut self.screen {
            Some(screen) => screen,
            none => {
                self.heir.arm(true);
                none.insert(ratatui::try_init()?)
            }
        };
        screen.draw(|frame| screen::draw(top, frame, self.coloured)).map(drop)
    }

    /// Keys are read on a thread of their own, since the library never returns from a terminal that
    /// has hung up. It has the caller's signal mask.
    pub fn input(&mut self) -> Option<Input> {
        let mut stdin = [PollFd::new(self.stdin.as_fd(), PollFlags::empty())];
        if poll(&mut stdin, PollTimeout::ZERO).is_ok_and(|hung_up| hung_up > 0) {
            return Some(Input::Closed);
        }
        let events = self.events.get_or_insert_with(|| {
            let (tell, events) = mpsc::channel();
            let read = move || while event::read().is_ok_and(|event| tell.send(event).is_ok()) {};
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
            // Dropping it would print if the terminal has gone, and panic for that.
            std::mem::forget(screen);
            let _ = (ratatui::try_restore(), execute!(io::stdout(), Show));
            self.heir.arm(false);
        }
    }

    /// As Ctrl-Z would, which a terminal in raw mode leaves to us.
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
