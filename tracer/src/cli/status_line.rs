//! The status line of a live trace, which is shown only on a terminal.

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
    enabled: bool,
    /// A command writes to the same terminal, so the line gets the bottom row to itself.
    shared: bool,
    started: Instant,
    last_drawn: Instant,
    /// The height of the terminal, while the line is drawn.
    rows: Option<u16>,
    /// Messages that are buffered while `tracer top` owns the screen.
    buffered: Option<Vec<String>>,
}

impl StatusLine {
    pub fn new(enabled: bool, shared: bool) -> Self {
        let enabled = enabled && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb");
        Self {
            enabled,
            shared,
            started: Instant::now(),
            last_drawn: Instant::now(),
            rows: None,
            buffered: None,
        }
    }

    /// Prints a permanent message, which the status line does not overwrite.
    pub fn say(&mut self, message: &str) {
        self.erase();
        match &mut self.buffered {
            Some(buffered) => buffered.push(message.into()),
            None => say(message),
        }
    }

    /// Stops writing to the terminal. [`Self::take_buffered`] then returns the messages.
    pub fn start_buffering(&mut self) {
        (self.enabled, self.buffered) = (false, Some(Vec::new()));
    }

    pub fn is_buffering(&self) -> bool {
        self.buffered.is_some()
    }

    pub fn take_buffered(&mut self) -> Vec<String> {
        self.buffered.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn update(&mut self, status: &Status) {
        status.alerts.iter().for_each(|alert| self.say(alert));
        if !self.enabled || self.last_drawn.elapsed() < REFRESH {
            return;
        }
        self.last_drawn = Instant::now();
        let Some(Terminal { rows, columns, .. }) =
            terminal::current().filter(|terminal| terminal.plain && terminal.rows > 2)
        else {
            return self.erase();
        };
        let mut line = format!(
            "{} s | live {}{} | {}",
            self.started.elapsed().as_secs(),
            if status.sampled { "~" } else { "" },
            size(status.live),
            counted(status.allocations, "allocation"),
        );
        if status.overhead > 0.0 {
            line += &format!(" | probes cost {:.0}% of a core", status.overhead * 100.0);
        }
        if status.lost > 0 {
            line += &format!(" | {} lost", counted(status.lost, "event"));
        }
        line.truncate(usize::from(columns) - 1);
        if !self.shared {
            draw(&format!("\r{line}\x1b[K"));
        } else {
            // Ensure that there is a row below the cursor, then exclude the last row from
            // scrolling.
            let reserve_row = if self.rows == Some(rows) { "" } else { "\x1bD\x1bM" };
            draw(&format!(
                "{reserve_row}\x1b7\x1b[1;{}r\x1b[{rows};1H\x1b[7m{line}\x1b[m\x1b[K\x1b8",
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

/// Uses a single write, so that the command's output cannot land inside it.
fn draw(codes: &str) {
    let _ = io::stderr().write_all(codes.as_bytes());
}
