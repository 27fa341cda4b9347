//! The folder of rolling recordings, kept under a size and an age.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow};

use crate::{
    files::{self, cause},
    recording::MAGIC,
    session::{Death, Sink},
};

/// Only files that are named so are ever listed, served or deleted.
const PREFIX: &str = "agent-";
const SUFFIX: &str = ".trace";
/// One recording takes about this part of the room.
const PARTS: u64 = 8;

#[derive(Clone)]
pub struct Folder(PathBuf);

pub struct Entry {
    pub name: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Entry {
    /// `oom` or `killed`, for a recording that ends with a kill.
    pub fn cause(&self) -> Option<&'static str> {
        ["oom", "killed"].into_iter().find(|cause| self.name.contains(&format!("-{cause}-")))
    }
}

fn is_ours(name: &str) -> bool {
    let stem =
        name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(SUFFIX)).unwrap_or_default();
    let (time, rest) = stem.split_once('Z').unwrap_or_default();
    time.len() == "20260105T101500123".len()
        && time.bytes().all(|byte| byte.is_ascii_digit() || byte == b'T')
        && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

impl Folder {
    /// The oldest first.
    pub fn list(&self) -> Vec<Entry> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok().filter(|name| is_ours(name))?;
            let metadata = entry.metadata().ok().filter(|it| it.is_file())?;
            Some(Entry { name, bytes: metadata.len(), modified: metadata.modified().ok()? })
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        entries
    }

    /// One of the listed recordings. A link or another kind of file in its place is refused.
    pub fn open(&self, name: &str) -> Option<File> {
        let path = is_ours(name).then(|| self.0.join(name))?;
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)
            .ok()?;
        file.metadata().ok().filter(|it| it.is_file() && it.nlink() == 1)?;
        let mut head = [0; MAGIC.len()];
        (file.read_exact_at(&mut head, 0).is_ok() && head == MAGIC).then_some(file)
    }
}

pub struct Shelf {
    folder: Folder,
    /// Holds the lock that keeps a second agent out.
    _lock: File,
    room: u64,
    max_age: Duration,
    current: Option<(String, File)>,
    /// The size of the current recording's summary.
    opening: u64,
}

impl Shelf {
    pub fn open(path: &Path, room: u64, max_age: Duration) -> Result<Self> {
        let lock = fs::create_dir_all(path)
            .and_then(|()| File::open(path))
            .map_err(|error| unusable(path, &error))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            anyhow::bail!(
                "another agent records in {}; give --dir a folder of its own",
                path.display()
            );
        }
        let shelf = Self {
            folder: Folder(path.into()),
            _lock: lock,
            room,
            max_age,
            current: None,
            opening: 0,
        };
        shelf.prune(false);
        Ok(shelf)
    }

    pub fn folder(&self) -> Folder {
        self.folder.clone()
    }

    pub fn begin(&mut self) -> Result<Sink> {
        let name =
            format!("{PREFIX}{}{SUFFIX}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%3fZ"));
        let made = files::create(&self.folder.0.join(&name), 0o600)
            .and_then(|it| Ok((it.try_clone()?, it)));
        let (ours, sink) = made.map_err(|error| unusable(&self.folder.0, &error))?;
        self.current = Some((name, ours));
        Ok(Box::new(sink))
    }

    fn current_size(&self) -> u64 {
        self.current.as_ref().and_then(|it| it.1.metadata().ok()).map_or(0, |it| it.len())
    }

    /// Where a summary alone fills a recording, rolling at once would only repeat it.
    fn share(&self) -> u64 {
        (self.room / PARTS).max(2 * self.opening)
    }

    pub fn is_full(&self) -> bool {
        self.current_size() > self.share()
    }

    pub fn take_current(&mut self) -> Option<String> {
        self.current.take().map(|it| it.0)
    }

    /// To be called when the recording `closed` is complete. `kill` goes into its name.
    pub fn put_away(&mut self, closed: Option<String>, kill: Option<&Death>, log: fn(&str)) {
        if let (Some(name), Some(kill)) = (closed, kill) {
            let cause = if kill.out_of_memory { "oom" } else { "killed" };
            let marked = format!("{}-{cause}-{}{SUFFIX}", name.trim_end_matches(SUFFIX), kill.pid);
            let [from, to] = [name, marked].map(|name| self.folder.0.join(name));
            let path = if fs::rename(&from, &to).is_ok() { to } else { from };
            log(&format!("the last state of pid {} is in {}", kill.pid, path.display()));
        }
        self.opening = self.current_size();
        self.prune(true);
    }

    /// Leaves room for the current recording to fill and for the next to begin. Those of kills go last.
    fn prune(&self, keep_newest: bool) {
        let mut entries = self.folder.list();
let mut taken = entries.iter().map(|it| it.bytes).sum::<u64>() + 2 * self.share();
match &self.current {
    Some((current, _)) => entries.retain(|entry| entry.name != *current),
    None => drop(entries.pop_if(|_| keep_newest)),
}
        let is_old = |entry: &Entry| entry.modified.elapsed().is_ok_and(|age| age > self.max_age);
        entries.sort_by_key(|entry| (!is_old(entry), entry.cause().is_some()));
        for entry in entries {
            if (taken > self.room || is_old(&entry))
                && fs::remove_file(self.folder.0.join(&entry.name)).is_ok()
            {
                taken -= entry.bytes;
            }
        }
    }
}

fn unusable(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot record in {}: {}; give --dir a writable folder with room",
        path.display(),
        cause(error)
    )
}
