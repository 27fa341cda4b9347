//! Access to a process's files.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use nix::{
    fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, open, openat2},
    sys::{
        memfd::{MFdFlags, memfd_create},
        stat::Mode,
    },
};

use super::{Mapping, mappings, status};

/// The way to a process's files, and the code that it has mapped.
pub fn look_at(task: u32) -> anyhow::Result<(Arc<Root>, Vec<Mapping>)> {
    let read = Root::of(task).and_then(|root| Ok((Arc::new(root), mappings(task)?)));
    read.context("its files cannot be read; run as root, or add CAP_SYS_PTRACE")
}

/// A path by which the kernel and libraries can reach an open file, even a deleted one.
pub fn path_of(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// A mount namespace, and the device and inode of a folder in it.
pub type Realm = [u64; 3];

fn realm(task: &str) -> Option<Realm> {
    let [mounts, root] = ["ns/mnt", "root"].map(|it| fs::metadata(format!("/proc/{task}/{it}")));
    let (mounts, root) = mounts.ok().zip(root.ok())?;
    Some([mounts.ino(), root.dev(), root.ino()])
}

/// The one that its new files belong to.
fn user(task: u32) -> Option<u32> {
    status(task, "Uid")?.split_whitespace().last()?.parse().ok()
}

/// A process's root folder, which stays reachable after the process has gone.
pub struct Root {
    folder: OwnedFd,
    task: u32,
    /// Where it is in ours, if it is in our mount namespace. Under `chroot`, the kernel gives the paths
    /// of its files from our root.
    place: Option<PathBuf>,
    /// Tells it from other roots. `None` if it is ours.
    pub realm: Option<Realm>,
    user: Option<u32>,
    /// Its pid as it sees it itself.
    pub inner_pid: u32,
}

const LOCATE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

impl Root {
    pub fn of(task: u32) -> io::Result<Self> {
        let folder = open(format!("/proc/{task}/root").as_str(), LOCATE, Mode::empty())?;
        let pids = status(task, "NStgid").unwrap_or_default();
        let inner_pid = pids.split_whitespace().last().and_then(|pid| pid.parse().ok());
        let (theirs, ours) = (realm(&task.to_string()).unwrap_or_default(), realm("self"));
        let shares_mounts = ours.is_some_and(|ours| ours[0] == theirs[0]);
        Ok(Self {
            place: shares_mounts.then(|| fs::read_link(path_of(&folder))).transpose()?,
            realm: Some(theirs).filter(|&theirs| Some(theirs) != ours),
            user: user(task),
            inner_pid: inner_pid.unwrap_or(task),
            folder,
            task,
        })
    }

    /// The path of a mapping, from this root.
    pub fn within(&self, path: &Path) -> PathBuf {
        let inner = self.place.as_ref().and_then(|place| path.strip_prefix(place).ok());
        Path::new("/").join(inner.unwrap_or(path))
    }

    /// Opens a regular file. No link in the path leads out of the root.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, OFlag::empty())
    }

    /// The same for a file that the process has written itself, in a folder where anybody could have.
    pub fn open_own(&self, path: &Path) -> io::Result<File> {
        let file = self.open_with(path, OFlag::O_NOFOLLOW)?;
        let (about, owners) = (file.metadata()?, [Some(0), self.user, user(self.task)]);
        let is_own = about.nlink() == 1 && owners.contains(&Some(about.uid()));
        is_own.then_some(file).ok_or(io::ErrorKind::PermissionDenied.into())
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let how = OpenHow::new().flags(LOCATE | flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        regular(openat2(&self.folder, path, how)?)
    }

    /// Opens the very file that is or was mapped: through the process, which also reaches a deleted
    /// one, or else by its path.
    pub fn open_mapped(&self, mapping: &Mapping) -> io::Result<File> {
        if mapping.file.inode == 0 {
            return own_vdso();
        }
        let same = |file: File| match file.metadata()?.ino() == mapping.file.inode {
            true => Ok(file),
            false => Err(io::Error::other("it has been replaced")),
        };
        let Range { start, end } = mapping.range;
        let through =
            || open_regular(Path::new(&format!("/proc/{}/map_files/{start:x}-{end:x}", self.task)));
        let from_ours = |error| match self.place {
            Some(_) => open_regular(&mapping.path).and_then(same),
            None => Err(error),
        };
        let by_path = |_| self.open(&mapping.path).and_then(same).or_else(from_ours);
        through().and_then(same).or_else(by_path).or_else(|error| {
            // Overlayfs can show another inode number in `stat` than in the mapping.
            let file = through()?;
            if mappings(self.task)?.contains(mapping) { Ok(file) } else { Err(error) }
        })
    }
}

/// A copy of our own, which is the same as any other 64-bit process's.
fn own_vdso() -> io::Result<File> {
    let ours = mappings(std::process::id())?.into_iter().find(|mapping| mapping.file.inode == 0);
    let range = ours.ok_or(io::ErrorKind::Unsupported)?.range;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut bytes, range.start)?;
    in_memory(&bytes)
}

/// A file that is nowhere on disk.
pub fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("tracer", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(bytes, 0).map(|()| file)
}

/// Opens a file of our own root, unless it is a device or a FIFO, where opening alone can act or block.
pub fn open_regular(path: &Path) -> io::Result<File> {
    regular(open(path, LOCATE, Mode::empty())?)
}

/// The same, unless any part of the path is a link.
pub fn open_without_links(path: &Path) -> io::Result<File> {
    let how = OpenHow::new().flags(LOCATE).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    regular(openat2(AT_FDCWD, path, how)?)
}

fn regular(located: OwnedFd) -> io::Result<File> {
    let located = File::from(located);
    if !located.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "it is not a regular file"));
    }
    // A lease on it would hold up an open that waits.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path_of(&located))
}

/// Opens a file in memory that a process has just made, to write it. Another of its threads may have
/// put any file under that descriptor meanwhile.
pub fn open_new_memory(task: u32, descriptor: i64) -> io::Result<File> {
    let path = format!("/proc/{task}/fd/{descriptor}");
    let located = File::from(open(path.as_str(), LOCATE, Mode::empty())?);
    let (theirs, ours) = (located.metadata()?, in_memory(&[])?.metadata()?);
    if !theirs.is_file() || (theirs.dev(), theirs.nlink(), theirs.len()) != (ours.dev(), 0, 0) {
        return Err(io::Error::other("another file has taken its place"));
    }
    File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path_of(&located))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_empty_file_in_memory_is_opened_for_writing() {
        let files =
            [in_memory(&[]), in_memory(b"taken"), tempfile::tempfile(), File::open("/dev/null")];
        let opened = files.map(|it| {
            let file = it.unwrap();
            open_new_memory(std::process::id(), file.as_raw_fd().into()).is_ok()
        });
        assert_eq!(opened, [true, false, false, false]);
    }
}
