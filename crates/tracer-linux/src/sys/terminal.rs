//! The terminal's size and mode, and restoring the terminal if tracer is killed.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsRawFd,
};

use nix::{fcntl::OFlag, unistd::pipe2};

use super::check;

pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    /// The terminal is in canonical mode, so no full-screen program is using it.
    pub plain: bool,
}

/// The terminal on standard error. `None` if there is none, or if we are a background job.
pub fn current() -> Option<Terminal> {
    const FD: i32 = libc::STDERR_FILENO;
    // SAFETY: all zeros is valid for both structures, and the calls only write to them.
    unsafe {
        let (mut size, mut modes): (libc::winsize, libc::termios) = std::mem::zeroed();
        let known = libc::tcgetattr(FD, &mut modes) == 0
            && libc::ioctl(FD, libc::TIOCGWINSZ, &mut size) == 0;
        let foreground = libc::tcgetpgrp(FD);
        (known && (foreground == -1 || foreground == libc::getpgrp())).then_some(Terminal {
            rows: if size.ws_row == 0 { 24 } else { size.ws_row },
            columns: if size.ws_col == 0 { 80 } else { size.ws_col },
            plain: modes.c_lflag & libc::ICANON != 0,
        })
    }
}

/// A child process that restores the terminal on standard output to its present state, if we die
/// while the child is armed.
pub struct TerminalRestorer(File);

impl TerminalRestorer {
    pub fn fork(reset_sequence: &'static [u8]) -> io::Result<Self> {
        const FD: i32 = libc::STDOUT_FILENO;
        let (reader, pipe) = pipe2(OFlag::O_CLOEXEC)?;
        // SAFETY: all zeros is a valid `termios`. The child makes plain system calls and never
        // returns.
        unsafe {
            let mut modes: libc::termios = std::mem::zeroed();
            check(libc::tcgetattr(FD, &mut modes))?;
            if check(libc::fork())? != 0 {
                return Ok(Self(pipe.into()));
            }
            // In a session of its own, the child gets no terminal signals and is not stopped by job
            // control.
            libc::setsid();
            libc::close(pipe.as_raw_fd());
            let mut armed = 0u8;
            while libc::read(reader.as_raw_fd(), (&raw mut armed).cast(), 1) == 1 {}
            let mut now = modes;
            if armed != 0 && libc::tcgetattr(FD, &mut now) == 0 {
                libc::write(FD, reset_sequence.as_ptr().cast(), reset_sequence.len());
                // A shell may have set its own modes by now. Those have `ISIG` on, unlike raw mode.
                if now.c_lflag & libc::ISIG == 0 {
                    libc::tcsetattr(FD, libc::TCSANOW, &modes);
                }
            }
            libc::_exit(0)
        }
    }

    pub fn arm(&mut self, armed: bool) {
        let _ = self.0.write_all(&[armed.into()]);
    }
}
