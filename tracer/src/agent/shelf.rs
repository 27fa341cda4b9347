//! The folder of rolling recordings, kept under a size and an age.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow};
use tracer_format::recording::MAGIC;
use tracer_linux::files::{self, Access, cause};

use super::kill::Kill;
use crate::session::Sink;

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
    /// For a recording that ends with one.
    pub fn kill(&self) -> Option<Kill> {
        Kill::ALL.into_iter().find(|kill| self.name.contains(&format!("-{}-", kill.word())))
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
        let lock =
            files::make_folder(path, Access::Private).map_err(|error| unusable(path, &error))?;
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
        shelf.prune(None, false);
        Ok(shelf)
    }

    pub fn folder(&self) -> Folder {
        self.folder.clone()
    }

    pub fn begin(&mut self) -> Result<Sink> {
        let name =
            format!("{PREFIX}{}{SUFFIX}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%3fZ"));
        let made =
            files::create(&self.folder.0.join(&name)).and_then(|it| Ok((it.try_clone()?, it)));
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

    /// To be called when the recording `closed` has ended, `whole` or not. A kill and its pid go
    /// into the name of a whole one.
    pub fn put_away(
        &mut self,
        mut closed: Option<String>,
        whole: bool,
        kill: Option<(Kill, u32)>,
        log: fn(&str),
    ) {
        if let (Some(name), Some((kill, pid)), true) = (&mut closed, kill, whole) {
            let marked = format!("{}-{}-{pid}{SUFFIX}", name.trim_end_matches(SUFFIX), kill.word());
            if fs::rename(self.folder.0.join(&name), self.folder.0.join(&marked)).is_ok() {
                *name = marked;
            }
            log(&format!(
                "the last state of pid {pid} is in {}",
                self.folder.0.join(name).display()
            ));
        }
        self.opening = self.current_size();
        let spared = closed.filter(|_| kill.is_some() || self.current.is_none());
        self.prune(spared, !whole);
    }

    /// Leaves room for the current recording to fill and for the next to begin. The oldest go first,
    /// and the graver a kill, the later. Where the disk is `short`, one more without a kill goes.
    fn prune(&self, spared: Option<String>, mut short: bool) {
        let mut entries = self.folder.list();
        let to_come =
            self.share().saturating_sub(self.opening) + self.opening.max(self.room / PARTS);
        let mut taken = entries.iter().map(|it| it.bytes).sum::<u64>() + to_come;
        let current = self.current.as_ref().map(|it| &it.0);
        entries.retain(|it| {
            Some(&it.name) != current && (Some(&it.name) != spared.as_ref() || it.bytes == 0)
        });
        let is_spent =
            |it: &Entry| it.bytes == 0 || it.modified.elapsed().is_ok_and(|age| age > self.max_age);
        entries.sort_by_key(|entry| (!is_spent(entry), entry.kill()));
        for entry in entries {
            let goes = is_spent(&entry)
                || taken > self.room
                || (entry.kill().is_none() && std::mem::take(&mut short));
            if goes && fs::remove_file(self.folder.0.join(&entry.name)).is_ok() {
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
