//! The folder of rolling recordings. Old recordings are deleted to keep within a size and an age
//! limit.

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

use super::kill_cause::{KillCause, KilledProcess};
use crate::session::Sink;

/// Only files with this prefix and suffix are ever listed, served or deleted.
const PREFIX: &str = "agent-";
const SUFFIX: &str = ".trace";
/// The size limit is divided among about this many recordings.
const RECORDINGS_PER_FOLDER: u64 = 8;

/// Read-only access to the recordings, for the HTTP routes.
#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
}

pub struct Entry {
    pub name: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Entry {
    /// The cause in the file name, if the recording was saved because a process was killed.
    pub fn kill_cause(&self) -> Option<KillCause> {
        KillCause::ALL.into_iter().find(|cause| self.name.contains(&format!("-{}-", cause.name())))
    }
}

fn is_recording_name(name: &str) -> bool {
    let stem =
        name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(SUFFIX)).unwrap_or_default();
    let (time, rest) = stem.split_once('Z').unwrap_or_default();
    time.len() == "20260105T101500123".len()
        && time.bytes().all(|byte| byte.is_ascii_digit() || byte == b'T')
        && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

impl Folder {
    /// Lists the recordings, oldest first.
    pub fn list(&self) -> Vec<Entry> {
        let entries =
            fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(|entry| {
                let name =
                    entry.file_name().into_string().ok().filter(|name| is_recording_name(name))?;
                let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
                Some(Entry { name, bytes: metadata.len(), modified: metadata.modified().ok()? })
            });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        entries
    }

    /// Opens a listed recording. Refuses links, and any file that is not a recording.
    pub fn open(&self, name: &str) -> Option<File> {
        let path = is_recording_name(name).then(|| self.path.join(name))?;
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)
            .ok()?;
        file.metadata().ok().filter(|metadata| metadata.is_file() && metadata.nlink() == 1)?;
        let mut head = [0; MAGIC.len()];
        (file.read_exact_at(&mut head, 0).is_ok() && head == MAGIC).then_some(file)
    }
}

/// The recording that is being written.
struct Current {
    name: String,
    file: File,
}

pub struct RecordingStore {
    folder: Folder,
    /// Holds the lock that keeps a second agent out.
    _lock: File,
    max_size: u64,
    max_age: Duration,
    current: Option<Current>,
    /// The size of the summary that the current recording starts with.
    summary_size: u64,
}

impl RecordingStore {
    pub fn open(path: &Path, max_size: u64, max_age: Duration) -> Result<Self> {
        let lock = files::make_folder(path, Access::Private)
            .map_err(|error| cannot_record(path, &error))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            anyhow::bail!(
                "another agent records in {}; give --dir a folder of its own",
                path.display()
            );
        }
        let store = Self {
            folder: Folder { path: path.into() },
            _lock: lock,
            max_size,
            max_age,
            current: None,
            summary_size: 0,
        };
        store.prune(None, false);
        Ok(store)
    }

    pub fn folder(&self) -> Folder {
        self.folder.clone()
    }

    pub fn start_recording(&mut self) -> Result<Sink> {
        let name =
            format!("{PREFIX}{}{SUFFIX}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%3fZ"));
        let failed = |error| cannot_record(&self.folder.path, &error);
        let file = files::create(&self.folder.path.join(&name)).map_err(failed)?;
        let sink = file.try_clone().map_err(failed)?;
        self.current = Some(Current { name, file });
        Ok(Box::new(sink))
    }

    fn current_size(&self) -> u64 {
        let metadata = self.current.as_ref().and_then(|current| current.file.metadata().ok());
        metadata.map_or(0, |metadata| metadata.len())
    }

    /// The size at which a recording rolls. It is at least twice the summary, because a recording
    /// that the summary alone filled would roll at once and only repeat that summary.
    fn roll_size(&self) -> u64 {
        (self.max_size / RECORDINGS_PER_FOLDER).max(2 * self.summary_size)
    }

    pub fn current_is_full(&self) -> bool {
        self.current_size() > self.roll_size()
    }

    pub fn take_current(&mut self) -> Option<String> {
        self.current.take().map(|current| current.name)
    }

    /// Call this after the recording named `closed` has ended. If it is complete and a process was
    /// killed, the cause and the pid are added to its name. Old recordings are then pruned.
    pub fn finish_recording(
        &mut self,
        mut closed: Option<String>,
        is_complete: bool,
        killed: Option<KilledProcess>,
        log: fn(&str),
    ) {
        if let (Some(name), Some(KilledProcess { cause, pid }), true) =
            (&mut closed, killed, is_complete)
        {
            let new_name =
                format!("{}-{}-{pid}{SUFFIX}", name.trim_end_matches(SUFFIX), cause.name());
            if fs::rename(self.folder.path.join(&name), self.folder.path.join(&new_name)).is_ok() {
                *name = new_name;
            }
            log(&format!(
                "the last state of pid {pid} is in {}",
                self.folder.path.join(name).display()
            ));
        }
        self.summary_size = self.current_size();
        let protected = closed.filter(|_| killed.is_some() || self.current.is_none());
        self.prune(protected, !is_complete);
    }

    /// Deletes recordings until there is space for the current one to fill and the next to start.
    /// The oldest are deleted first, and those saved for a kill last, in order of severity. If
    /// `disk_full` is set, one extra recording without a kill is deleted.
    fn prune(&self, protected: Option<String>, mut disk_full: bool) {
        let mut entries = self.folder.list();
        let reserved = self.roll_size().saturating_sub(self.summary_size)
            + self.summary_size.max(self.max_size / RECORDINGS_PER_FOLDER);
        let mut total = entries.iter().map(|entry| entry.bytes).sum::<u64>() + reserved;
        let current = self.current.as_ref().map(|current| &current.name);
        entries.retain(|entry| {
            Some(&entry.name) != current
                && (Some(&entry.name) != protected.as_ref() || entry.bytes == 0)
        });
        let is_expired = |entry: &Entry| {
            entry.bytes == 0 || entry.modified.elapsed().is_ok_and(|age| age > self.max_age)
        };
        entries.sort_by_key(|entry| (!is_expired(entry), entry.kill_cause()));
        for entry in entries {
            let should_delete = is_expired(&entry)
                || total > self.max_size
                || (entry.kill_cause().is_none() && std::mem::take(&mut disk_full));
            if should_delete && fs::remove_file(self.folder.path.join(&entry.name)).is_ok() {
                total -= entry.bytes;
            }
        }
    }
}

fn cannot_record(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot record in {}: {}; give --dir a writable folder with free space",
        path.display(),
        cause(error)
    )
}
