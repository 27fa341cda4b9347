//! The status line, on a terminal only.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use tracer_format::units::{counted, size};
use tracer_linux::sys::terminal::{self, Terminal};

use super::say;
use crate::session::Status;

const REFRESH: Duration = Duration::from_millis(500);

pub struct StatusLine {
    wanted: bool,
    /// A command writes to the same terminal, so the line gets the bottom row to itself.
    shared: bool,
    started: Instant,
    drawn: Instant,
    /// The height of the terminal, while the line is on it.
    rows: Option<u16>,
    /// What is to be said, while another part of the program has the screen.
    held: Option<Vec<String>>,
}

impl StatusLine {
    pub fn new(wanted: bool, shared: bool) -> Self {
        let wanted = wanted && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb");
        Self {
            wanted,
            shared,
            started: Instant::now(),
            drawn: Instant::now(),
            rows: None,
            held: None,
        }
    }

    /// Says something that stays.
    pub fn say(&mut self, message: &str) {
        self.erase();
        match &mut self.held {
            Some(held) => held.push(message.into()),
            None => say(message),
        }
    }

    /// From now on it writes nothing, and [`Self::take_held`] gives its messages.
    pub fn hold(&mut self) {
        (self.wanted, self.held) = (false, Some(Vec::new()));
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    pub fn take_held(&mut self) -> Vec<String> {
        self.held.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn update(&mut self, status: &Status) {
        status.alerts.iter().for_each(|alert| self.say(alert));
        if !self.wanted || self.drawn.elapsed() < REFRESH {
            return;
        }
        self.drawn = Instant::now();
        let Some(Terminal { rows, columns, .. }) =
            terminal::current().filter(|it| it.plain && it.rows > 2)
        else {
            return self.erase();
        };
        let mut line = format!(
            "{} s | live {}{} | {} | probes cost {:.0}% of a core",
            self.started.elapsed().as_secs(),
            if status.sampled { "~" } else { "" },
            size(status.live),
            counted(status.allocations, "allocation"),
            status.overhead * 100.0
        );
        if status.lost > 0 {
            line += &format!(" | {} lost", counted(status.lost, "event"));
        }
        line.truncate(usize::from(columns) - 1);
        if !self.shared {
            draw(&format!("\r{line}\x1b[K"));
        } else {
            // Make sure of a row below the cursor, then keep scrolling to the rows above the last.
            let claim = if self.rows == Some(rows) { "" } else { "\x1bD\x1bM" };
            draw(&format!(
                "{claim}\x1b7\x1b[1;{}r\x1b[{rows};1H\x1b[7m{line}\x1b[m\x1b[K\x1b8",
                rows - 1
            ));
        }
        self.rows = Some(rows);
    }

    pub fn end_line(&mut self) {
        self.erase();
        if terminal::current().is_some() {
            draw("\n");
        }
    }

    pub fn erase(&mut self) {
        match self.rows.take() {
            Some(rows) if self.shared => draw(&format!("\x1b7\x1b[r\x1b[{rows};1H\x1b[K\x1b8")),
            Some(_) => draw("\r\x1b[K"),
            None => {}
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.erase();
    }
}

/// In one write, so that the command's output cannot land inside it.
fn draw(codes: &str) {
    let _ = io::stderr().write_all(codes.as_bytes());
}
