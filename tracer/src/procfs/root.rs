//! Access to a process's files.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use nix::{
    fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2},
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

/// A process's root folder, which stays reachable after the process has gone.
pub struct Root {
    folder: OwnedFd,
    task: u32,
    /// It is in our mount namespace. If its root is still not ours, as under `chroot`, the kernel
    /// gives the paths of its files from ours.
    shares_mounts: bool,
    /// Its pid as it sees it itself.
    pub inner_pid: u32,
}

const LOCATE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

impl Root {
    pub fn of(task: u32) -> io::Result<Self> {
        let folder = open(format!("/proc/{task}/root").as_str(), LOCATE, Mode::empty())?;
        let pids = status(task, "NStgid").unwrap_or_default();
        let inner_pid = pids.split_whitespace().last().and_then(|pid| pid.parse().ok());
        let mounts = |task: &str| fs::read_link(format!("/proc/{task}/ns/mnt")).ok();
        let shares_mounts = mounts(&task.to_string()) == mounts("self");
        Ok(Self { folder, task, shares_mounts, inner_pid: inner_pid.unwrap_or(task) })
    }

    /// Opens a regular file. No link in the path leads out of the root.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let how = OpenHow::new().flags(LOCATE).resolve(ResolveFlag::RESOLVE_IN_ROOT);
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
        let from_ours = |error| match self.shares_mounts {
            true => open_regular(&mapping.path).and_then(same),
            false => Err(error),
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

fn regular(located: OwnedFd) -> io::Result<File> {
    let located = File::from(located);
    if !located.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "it is not a regular file"));
    }
    File::open(path_of(&located))
}
