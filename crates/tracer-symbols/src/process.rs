//! Starts the symbolizer process, enforces its memory and time limits, and restarts it after a
//! crash.

use std::{
    io::{self, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use tracer_linux::{
    binary::Elf,
    files::cause,
    procfs::{self, Activity},
    sys::sandbox,
};

use crate::{
    child,
    protocol::{self, Query},
};

/// The memory limit is this base plus a multiple of the disk space of the files passed so far.
const MIN_MEMORY: u64 = 512 << 20;
const MEMORY_PER_BYTE: u64 = 16;
const MAX_MEMORY: u64 = 16 << 30;
/// Slow requests share a time budget, which starts full and refills at a tenth of real time.
const MAX_TIME_BUDGET: Duration = Duration::from_secs(20);
/// Even with an empty budget, a request gets this long, plus the time to read its files at
/// [`BYTES_PER_SECOND`].
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
const BYTES_PER_SECOND: u64 = 10 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this many crashes, the process is not started again.
const MAX_CRASHES: u32 = 64;

fn bytes_on_disk(files: &[&Elf]) -> u64 {
    files.iter().map(|elf| elf.bytes_on_disk().min(MAX_MEMORY)).sum()
}

/// One running symbolizer process. Dropping this kills the process.
struct Connection {
    child: Child,
    socket: UnixStream,
    /// The files that the memory limit already accounts for.
    files: FxHashSet<u64>,
    memory: u64,
}

impl Connection {
    fn start() -> io::Result<Self> {
        if !child::can_serve() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(child::NAME).env_remove("RUST_BACKTRACE").process_group(0).current_dir("/");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self {
            child: command.spawn()?,
            socket,
            files: FxHashSet::default(),
            memory: MIN_MEMORY,
        })
    }

    fn request<T: DeserializeOwned>(
        &mut self,
        files: &[&Elf],
        file: u64,
        query: &Query,
        time_left: &mut Duration,
    ) -> io::Result<T> {
        if self.files.insert(file) {
            self.memory = (self.memory + bytes_on_disk(files) * MEMORY_PER_BYTE).min(MAX_MEMORY);
            sandbox::limit_memory(self.child.id(), self.memory)?;
        }
        let files: Vec<_> = files.iter().map(|elf| elf.file.as_raw_fd()).collect();
        sandbox::send_files(&self.socket, &files)?;
        protocol::send(&self.socket, query)?;
        protocol::receive(TimedReader { connection: self, left: time_left, cpu_time: None })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // A process that is blocked on a file system can take arbitrarily long to exit.
        let deadline = Instant::now() + MIN_TIMEOUT;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Reads a response until the time `left` runs out. Time that the symbolizer process spends waiting
/// for a CPU does not count.
struct TimedReader<'a> {
    connection: &'a Connection,
    left: &'a mut Duration,
    /// The symbolizer process's CPU time at the last poll.
    cpu_time: Option<Duration>,
}

impl Read for TimedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (&self.connection.socket).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            let spent = match procfs::activity(self.connection.child.id()) {
                Some(Activity { is_runnable: true, cpu_time }) => {
                    cpu_time.saturating_sub(self.cpu_time.replace(cpu_time).unwrap_or(cpu_time))
                }
                _ => POLL_INTERVAL,
            };
            *self.left = self.left.saturating_sub(spent);
            if self.left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

/// A handle to the sandboxed symbolizer process, which is started on first use.
pub struct SymbolizerProcess {
    connection: Option<Connection>,
    /// What was left of the time budget at `budget_updated`.
    time_budget: Duration,
    budget_updated: Instant,
    crashes: u32,
}

impl Default for SymbolizerProcess {
    fn default() -> Self {
        Self {
            connection: None,
            time_budget: MAX_TIME_BUDGET,
            budget_updated: Instant::now(),
            crashes: 0,
        }
    }
}

impl SymbolizerProcess {
    /// `files` are the file to symbolize and its supplementary file, if any. An error is a clause
    /// that says why the file cannot be read. `file` identifies it across requests.
    pub fn request<T: DeserializeOwned>(
        &mut self,
        files: &[&Elf],
        file: u64,
        query: &Query,
        is_valid: impl Fn(&T) -> bool,
    ) -> Result<T, String> {
        if self.crashes >= MAX_CRASHES {
            return Err("too many files before it were broken".into());
        }
        let is_fresh = self.connection.is_none();
        let connection =
            self.connection.take().map_or_else(Connection::start, Ok).map_err(|error| {
                self.crashes += 1;
                format!("no process can be started to read it ({})", cause(&error))
            });
        let mut connection = connection?;
        let budget = (self.time_budget + self.budget_updated.elapsed() / 10).min(MAX_TIME_BUDGET);
        let timeout =
            budget.max(MIN_TIMEOUT + Duration::from_secs(bytes_on_disk(files) / BYTES_PER_SECOND));
        let mut time_left = timeout;
        let answer = connection.request(files, file, query, &mut time_left);
        self.time_budget = budget.saturating_sub(timeout - time_left);
        self.budget_updated = Instant::now();
        match answer {
            Ok(answer) if is_valid(&answer) => {
                self.connection = Some(connection);
                return Ok(answer);
            }
            _ => drop(connection),
        }
        self.crashes += 1;
        match time_left.is_zero() {
            true => Err("reading it takes too long".into()),
            // Earlier files may have caused the crash, so try once more in a new process.
            false if !is_fresh => self.request(files, file, query, is_valid),
            false => Err("it is broken, or takes too much memory".into()),
        }
    }
}
