//! The size of the terminal, and its state after our death.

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
    /// It is in line mode, so no full-screen program is using it.
    pub plain: bool,
}

/// The one on standard error. `None` if it is no terminal, or if we are in its background.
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

/// A child that puts the terminal on standard output back as it is now, if we die while it is armed.
pub struct Heir(File);

impl Heir {
    pub fn fork(farewell: &'static [u8]) -> io::Result<Self> {
        const FD: i32 = libc::STDOUT_FILENO;
        let (orders, pipe) = pipe2(OFlag::O_CLOEXEC)?;
        // SAFETY: all zeros is a valid `termios`. The child makes plain system calls and never returns.
        unsafe {
            let mut modes: libc::termios = std::mem::zeroed();
            check(libc::tcgetattr(FD, &mut modes))?;
            if check(libc::fork())? != 0 {
                return Ok(Self(pipe.into()));
            }
            // Outside the session, no signal of the terminal's reaches it, and no job control stops it.
            libc::setsid();
            libc::close(pipe.as_raw_fd());
            let mut armed = 0u8;
            while libc::read(orders.as_raw_fd(), (&raw mut armed).cast(), 1) == 1 {}
            let mut now = modes;
            if armed != 0 && libc::tcgetattr(FD, &mut now) == 0 {
                libc::write(FD, farewell.as_ptr().cast(), farewell.len());
                // A shell may have set modes of its own by now, and those keep signals on.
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
