//! Starts the [reader](super::reader), and holds it to its limits on memory and time.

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
use tracer_linux::{binary::Elf, files::cause, procfs, sys::sandbox};

use super::reader::{self, Answer, Question};

/// The reader may take this much memory, and so many times what its files take on disk.
const MIN_MEMORY: u64 = 512 << 20;
const MEMORY_PER_BYTE: u64 = 16;
const MAX_MEMORY: u64 = 16 << 30;
/// The time for slow answers is so much at first, and comes back at a tenth of the clock's rate. Each
/// gets the least, and a second more for so many bytes of its files.
const FIRST_TIME: Duration = Duration::from_secs(20);
const MIN_TIME: Duration = Duration::from_secs(1);
const BYTES_A_SECOND: u64 = 10 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// After so many readers have died, no more are started.
const MAX_DEATHS: u32 = 64;

fn on_disk(files: &[&Elf]) -> u64 {
    files.iter().map(|it| it.bytes_on_disk().min(MAX_MEMORY)).sum()
}

struct Reader {
    child: Child,
    socket: UnixStream,
    files: FxHashSet<u64>,
    memory: u64,
}

impl Reader {
    fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(LOOK_EVERY))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(reader::NAME).env_remove("RUST_BACKTRACE").process_group(0).current_dir("/");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self {
            child: command.spawn()?,
            socket,
            files: FxHashSet::default(),
            memory: MIN_MEMORY,
        })
    }

    fn ask(
        &mut self,
        files: &[&Elf],
        question: &Question,
        time: &mut Duration,
    ) -> io::Result<Vec<Answer>> {
        if self.files.insert(question.file) {
            self.memory = (self.memory + on_disk(files) * MEMORY_PER_BYTE).min(MAX_MEMORY);
            sandbox::limit_memory(self.child.id(), self.memory)?;
        }
        let files: Vec<_> = files.iter().map(|it| it.file.as_raw_fd()).collect();
        sandbox::lend(&self.socket, &files)?;
        reader::send(&self.socket, question)?;
        reader::receive(Waiting { reader: self, left: time, used: None })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // One that hangs on a file system may take any time to go.
        let deadline = Instant::now() + MIN_TIME;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Reads an answer while there is time `left`. Waiting for a CPU takes none of it.
struct Waiting<'a> {
    reader: &'a Reader,
    left: &'a mut Duration,
    /// The reader's CPU time at the last look.
    used: Option<Duration>,
}

impl Read for Waiting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (&self.reader.socket).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            let spent = match procfs::activity(self.reader.child.id()) {
                Some((true, used)) => used.saturating_sub(self.used.replace(used).unwrap_or(used)),
                _ => LOOK_EVERY,
            };
            *self.left = self.left.saturating_sub(spent);
            if self.left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

pub struct Warden {
    reader: Option<Reader>,
    /// What is left of the time for slow answers, and when that was worked out.
    time: (Duration, Instant),
    deaths: u32,
}

impl Default for Warden {
    fn default() -> Self {
        Self { reader: None, time: (FIRST_TIME, Instant::now()), deaths: 0 }
    }
}

impl Warden {
    /// `files` are the one that is asked about, and its supplement if it has one. An error is a
    /// clause on why the file cannot be read.
    pub fn ask(&mut self, files: &[&Elf], question: &Question) -> Result<Vec<Answer>, String> {
        if self.deaths >= MAX_DEATHS {
            return Err("too many files before it were broken".into());
        }
        let is_fresh = self.reader.is_none();
        let reader = self.reader.take().map_or_else(Reader::start, Ok).map_err(|error| {
            self.deaths += 1;
            format!("no process can be started to read it ({})", cause(&error))
        });
        let mut reader = reader?;
        let saved = (self.time.0 + self.time.1.elapsed() / 10).min(FIRST_TIME);
        let given = saved.max(MIN_TIME + Duration::from_secs(on_disk(files) / BYTES_A_SECOND));
        let mut time = given;
        let answers = reader.ask(files, question, &mut time);
        self.time = (saved.saturating_sub(given - time), Instant::now());
        match answers {
            Ok(answers) if answers.len() == question.addresses.len() => {
                self.reader = Some(reader);
                return Ok(answers);
            }
            _ => drop(reader),
        }
        self.deaths += 1;
        match time.is_zero() {
            true => Err("reading it takes too long".into()),
            // It may have died of the files before this one.
            false if !is_fresh => self.ask(files, question),
            false => Err("it is broken, or takes too much memory".into()),
        }
    }
}
