//! The terminal on standard error.

pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    /// It is in line mode, so no full-screen program is using it.
    pub plain: bool,
}

/// `None` if it is no terminal, or if we are in its background.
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
