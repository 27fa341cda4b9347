//! Paced input for filters, and paced requests for servers.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    os::fd::AsFd,
    process::ChildStdin,
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::process::TIMEOUT;

const PAUSE: Duration = Duration::from_millis(10);
const POSTGRES_LOGIN: &[u8] = b"\0\0\0\x17\0\x03\0\0user\0postgres\0\0";
/// A pipe that polls as writable takes this much without blocking.
const PIPE_BUF: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    /// Standard input. The program exits when it is closed.
    Input,
    Connection,
    /// A new connection for each batch.
    Connections,
    /// One connection, which logs in first.
    Postgres,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub channel: Channel,
    per_batch: u64,
    item: fn(u64) -> String,
}

/// For a program that paces itself.
pub const IDLE: Load = input(0, |_| String::new());

pub const fn input(per_batch: u64, item: fn(u64) -> String) -> Load {
    Load { channel: Channel::Input, per_batch, item }
}

pub const fn requests(channel: Channel, per_batch: u64, item: fn(u64) -> String) -> Load {
    Load { channel, per_batch, item }
}

/// Where the batches go.
pub enum Sink {
    Input(ChildStdin),
    Connection(TcpStream),
    Port(u16),
}

fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Sends a message, and returns the first byte of what has arrived by the time of a reply.
fn exchange(stream: &mut TcpStream, message: &[u8]) -> Result<u8> {
    let mut reply = [0; 1 << 16];
    stream.write_all(message)?;
    ensure!(stream.read(&mut reply)? > 0, "the server closed the connection");
    Ok(reply[0])
}

impl Sink {
    /// Fails if the server is not ready yet.
    pub fn connect(channel: Channel, port: u16) -> Result<Self> {
        let mut stream = connect(port)?;
        if channel == Channel::Postgres {
            ensure!(exchange(&mut stream, POSTGRES_LOGIN)? == b'R', "postgres refused the login");
        }
        Ok(if channel == Channel::Connections {
            Self::Port(port)
        } else {
            Self::Connection(stream)
        })
    }

    fn send(&mut self, batch: &[u8]) -> Result<()> {
        match self {
            Self::Input(pipe) => {
                for chunk in batch.chunks(PIPE_BUF) {
                    let mut wanted = [PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)];
                    let ready = poll(&mut wanted, PollTimeout::try_from(TIMEOUT)?)?;
                    ensure!(ready > 0, "the program stopped reading its input");
                    pipe.write_all(chunk)?;
                }
            }
            Self::Connection(stream) => drop(exchange(stream, batch)?),
            Self::Port(port) => {
                let mut stream = connect(*port)?;
                stream.write_all(batch)?;
                stream.shutdown(Shutdown::Write)?;
                ensure!(io::copy(&mut stream, &mut io::sink())? > 0, "the server did not reply");
            }
        }
        Ok(())
    }
}

impl Load {
    /// Sends batches until it is told to stop, and then closes the sink.
    pub fn drive(self, mut sink: Sink, stop: &AtomicBool) -> Result<()> {
        let mut items = (0..).map(self.item);
        while !stop.load(Ordering::Relaxed) {
            let batch: String = items.by_ref().take(self.per_batch as usize).collect();
            sink.send(batch.as_bytes())?;
            sleep(PAUSE);
        }
        Ok(())
    }
}
