//! Looks into a pipe.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::AsRawFd,
};

use nix::fcntl::{FcntlArg, fcntl};

use super::check;

/// A copy of the bytes that wait in a pipe. An empty pipe gives `WouldBlock`.
pub fn peek(pipe: &File) -> io::Result<Vec<u8>> {
    let (mut reader, writer) = io::pipe()?;
    let capacity = fcntl(pipe, FcntlArg::F_GETPIPE_SZ)?;
    let _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(capacity));
    let (from, to) = (pipe.as_raw_fd(), writer.as_raw_fd());
    // SAFETY: the call takes numbers.
    let len =
        check(unsafe { libc::tee(from, to, capacity as usize, libc::SPLICE_F_NONBLOCK) } as i64)?;
    let mut bytes = vec![0; len as usize];
    reader.read_exact(&mut bytes).map(|()| bytes)
}
