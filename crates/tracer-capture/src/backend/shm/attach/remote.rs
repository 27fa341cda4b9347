//! The tracer's side of a request page.

use std::{
    fs::File,
    io,
    mem::offset_of,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tracer_common::{
    arch::{OWN_MAPPING_FLAGS, nr},
    shm::{
        request_page::{RequestPage, request},
        socket::Setup,
    },
};
use tracer_linux::procfs::{self, Memory};

use crate::backend::shm::spare_code::padded_name;

const POLL_INTERVAL: Duration = Duration::from_micros(20);
/// How long the serving thread may go without a CPU, or stay stopped.
const TIMEOUT: Duration = Duration::from_secs(1);

/// A failure after which another thread of the process may succeed.
#[derive(Debug)]
pub struct Transient(pub &'static str);

impl std::fmt::Display for Transient {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.0)
    }
}

impl std::error::Error for Transient {}

#[derive(PartialEq, Eq)]
pub enum State {
    Unmapped,
    Unclaimed,
    Served,
    /// The thread that served it has left.
    Done,
}

#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub memory: &'a Memory,
    pub request_page: u64,
    /// Any live thread of the process.
    pub tid: u32,
}

impl Remote<'_> {
    fn read(&self) -> Option<RequestPage> {
        self.memory
            .get::<RequestPage>(self.request_page)
            .ok()
            .filter(|it| it.own_address == self.request_page)
    }

    fn set(&self, offset: usize, value: impl bytemuck::Pod) -> io::Result<u64> {
        let address = self.request_page + offset as u64;
        self.memory.set(address, value).map(|()| address)
    }

    pub fn state(&self) -> State {
        match self.read() {
            None => State::Unmapped,
            Some(request_page) if request_page.is_claimed == 0 => State::Unclaimed,
            Some(request_page) if request_page.is_done == 0 => State::Served,
            Some(_) => State::Done,
        }
    }

    /// Lets another thread claim the request page, which no thread may be serving.
    pub fn reopen(&self) -> io::Result<()> {
        self.set(offset_of!(RequestPage, request), 0u64)?;
        self.set(offset_of!(RequestPage, is_claimed), 0u8).map(drop)
    }

    /// Waits until the thread has carried out the last request, and returns its result.
    fn wait(&self) -> Result<i64> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let request_page = self.read().context("it has exited")?;
            match request_page.request {
                _ if request_page.is_done != 0 || Instant::now() > deadline => {
                    bail!(Transient("its threads did not wait for the tracer"))
                }
                0 => {
                    return Ok(self
                        .memory
                        .get(self.request_page + offset_of!(RequestPage, result) as u64)?);
                }
                _ => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn ask(&self, request: u8, target: u64, arguments: [u64; 6]) -> Result<i64> {
        self.wait()?;
        self.set(offset_of!(RequestPage, target), target)?;
        self.set(offset_of!(RequestPage, arguments), arguments)?;
        self.set(offset_of!(RequestPage, request), request)?;
        self.wait()
    }

    fn syscall(&self, request: u8, number: u32, arguments: [u64; 6]) -> Result<i64> {
        match self.ask(request, number.into(), arguments)? {
            error if error == -i64::from(libc::EEXIST) => {
                bail!(Transient("its mappings keep changing"))
            }
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32).into()),
            result => Ok(result),
        }
    }

    /// Has the process make a memfd. Its descriptor there lasts until the next one, or the thread leaves.
    pub fn memfd(&self, name: &str) -> Result<(i64, File)> {
        let name = self.set(offset_of!(RequestPage, name), padded_name(name))?;
        let flags = u64::from(libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
        let fd = self.syscall(request::OPEN, nr::MEMFD_CREATE, [name, flags, 0, 0, 0, 0]);
        let fd = fd.context("it cannot make a file in memory")?;
        Ok((
            fd,
            procfs::open_new_memfd(self.tid, fd).context("its file in memory cannot be opened")?,
        ))
    }

    /// Has the process map a file privately, or anonymous memory, where nothing is mapped yet.
    pub fn map(&self, pages: std::ops::Range<u64>, protection: i32, fd: Option<i64>) -> Result<()> {
        let anonymous = if fd.is_none() { libc::MAP_ANONYMOUS } else { 0 };
        let flags =
            (libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE | anonymous) as u64 | OWN_MAPPING_FLAGS;
        let (len, fd) = (pages.end - pages.start, fd.unwrap_or(-1) as u64);
        let mapped = self.syscall(
            request::SYSCALL,
            nr::MMAP,
            [pages.start, len, protection as u64, flags, fd, 0],
        );
        mapped.map(drop).context("it cannot map the gate")
    }

    /// Has the process start its gate by the function at `entry`, with the process file `fd`.
    pub fn start_gate(&self, entry: u64, fd: i64, setup: Setup, stack_top: u64) -> Result<()> {
        let setup = self.set(offset_of!(RequestPage, setup), setup)?;
        match self.ask(request::CALL, entry, [fd as u64, setup, stack_top, 0, 0, 0])? {
            0 => Ok(()),
            _ => bail!("it cannot map the memory that it is to share with the tracer"),
        }
    }

    /// Lets the serving thread and those that wait for it go on.
    pub fn dismiss(&self) {
        if self.state() == State::Served && self.wait().is_ok() {
            drop(self.set(offset_of!(RequestPage, request), request::LEAVE));
        }
    }
}
