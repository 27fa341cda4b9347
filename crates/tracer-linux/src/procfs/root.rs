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

/// Opens a process's root folder and lists the code that the process has mapped.
pub fn root_and_mappings(task: u32) -> anyhow::Result<(Arc<Root>, Vec<Mapping>)> {
    let read = Root::of(task).and_then(|root| Ok((Arc::new(root), mappings(task)?)));
    read.context("its files cannot be read, as when it belongs to another user; use sudo, or add CAP_SYS_PTRACE")
}

/// A path by which the kernel and libraries can reach an open file, even a deleted one.
pub fn path_of(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Identifies a root folder within a mount namespace.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RootId {
    mount_namespace: u64,
    device: u64,
    inode: u64,
}

impl RootId {
    /// `task` is a thread id or `self`.
    fn of(task: &str) -> Option<Self> {
        let metadata = |name| fs::metadata(format!("/proc/{task}/{name}")).ok();
        let (namespace, root) = (metadata("ns/mnt")?, metadata("root")?);
        Some(Self { mount_namespace: namespace.ino(), device: root.dev(), inode: root.ino() })
    }
}

/// The user who owns the files that the task creates.
fn fs_uid(task: u32) -> Option<u32> {
    status(task, "Uid")?.split_whitespace().last()?.parse().ok()
}

/// A process's root folder, which stays reachable after the process has gone.
pub struct Root {
    folder: OwnedFd,
    task: u32,
    /// The folder's path from our own root, if the process shares our mount namespace. For a
    /// process under `chroot`, the kernel reports paths from our root.
    host_path: Option<PathBuf>,
    /// `None` if this is our own root.
    pub(crate) id: Option<RootId>,
    fs_uid: Option<u32>,
    /// The pid of the process in its own pid namespace.
    pub inner_pid: u32,
}

const PATH_ONLY: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

impl Root {
    pub fn of(task: u32) -> io::Result<Self> {
        let folder = open(format!("/proc/{task}/root").as_str(), PATH_ONLY, Mode::empty())?;
        let pids = status(task, "NStgid").unwrap_or_default();
        let inner_pid = pids.split_whitespace().last().and_then(|pid| pid.parse().ok());
        let (theirs, ours) =
            (RootId::of(&task.to_string()).unwrap_or_default(), RootId::of("self"));
        let shares_mounts = ours.is_some_and(|ours| ours.mount_namespace == theirs.mount_namespace);
        Ok(Self {
            host_path: shares_mounts.then(|| fs::read_link(path_of(&folder))).transpose()?,
            id: Some(theirs).filter(|&theirs| Some(theirs) != ours),
            fs_uid: fs_uid(task),
            inner_pid: inner_pid.unwrap_or(task),
            folder,
            task,
        })
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { folder: self.folder.try_clone()?, host_path: self.host_path.clone(), ..*self })
    }

    /// Turns the path of a mapping into a path from this root.
    pub(crate) fn within(&self, path: &Path) -> PathBuf {
        let inner = self.host_path.as_ref().and_then(|root| path.strip_prefix(root).ok());
        Path::new("/").join(inner.unwrap_or(path))
    }

    /// Opens a regular file. Symbolic links are resolved inside this root.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, OFlag::empty())
    }

    /// Like [`Self::open`], for a file that the process should have written in a world-writable
    /// folder. Links and the files of other users, except root, are refused.
    pub fn open_own(&self, path: &Path) -> io::Result<File> {
        let file = self.open_with(path, OFlag::O_NOFOLLOW)?;
        let (metadata, owners) = (file.metadata()?, [Some(0), self.fs_uid, fs_uid(self.task)]);
        let is_own = metadata.nlink() == 1 && owners.contains(&Some(metadata.uid()));
        is_own.then_some(file).ok_or(io::ErrorKind::PermissionDenied.into())
    }

    /// The jitdump file, which a JIT compiler maps as code so that profilers find it.
    pub fn open_jitdump(&self) -> Option<File> {
        let name = format!("jit-{}.dump", self.inner_pid);
        let mapping = mappings(self.task).ok()?.into_iter().find(|it| it.path.ends_with(&name))?;
        self.open_mapped(&mapping).ok()
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let how = OpenHow::new().flags(PATH_ONLY | flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        reopen_regular(openat2(&self.folder, path, how)?)
    }

    /// Opens the same inode that is or was mapped. `map_files` is tried first, because it also
    /// reaches a deleted file, and then the path.
    pub fn open_mapped(&self, mapping: &Mapping) -> io::Result<File> {
        if mapping.file.inode == 0 {
            return own_vdso();
        }
        let check_inode = |file: File| match file.metadata()?.ino() == mapping.file.inode {
            true => Ok(file),
            false => Err(io::Error::other("it has been replaced")),
        };
        let Range { start, end } = mapping.range;
        let through_proc =
            || open_regular(Path::new(&format!("/proc/{}/map_files/{start:x}-{end:x}", self.task)));
        let from_ours = |error| match self.host_path {
            Some(_) => open_regular(&mapping.path).and_then(check_inode),
            None => Err(error),
        };
        let by_path = |_| self.open(&mapping.path).and_then(check_inode).or_else(from_ours);
        through_proc().and_then(check_inode).or_else(by_path).or_else(|error| {
            // Overlayfs can show another inode number in `stat` than in the mapping.
            let file = through_proc()?;
            if mappings(self.task)?.contains(mapping) { Ok(file) } else { Err(error) }
        })
    }
}

/// A copy of our own vDSO, which is the same in every 64-bit process.
fn own_vdso() -> io::Result<File> {
    let ours = mappings(std::process::id())?.into_iter().find(|mapping| mapping.file.inode == 0);
    let range = ours.ok_or(io::ErrorKind::Unsupported)?.range;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut bytes, range.start)?;
    in_memory(&bytes)
}

/// Creates a memfd with these contents.
pub fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("tracer", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(bytes, 0).map(|()| file)
}

/// Opens a regular file in our own root. Devices and FIFOs are refused, because merely opening one
/// can block or have side effects.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen_regular(open(path, PATH_ONLY, Mode::empty())?)
}

/// Like [`open_regular`], but refuses a path with a symbolic link in any component.
pub fn open_without_links(path: &Path) -> io::Result<File> {
    let how = OpenHow::new().flags(PATH_ONLY).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    reopen_regular(openat2(AT_FDCWD, path, how)?)
}

fn reopen_regular(located: OwnedFd) -> io::Result<File> {
    let located = File::from(located);
    if !located.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "it is not a regular file"));
    }
    // Without `O_NONBLOCK`, a lease on the file would block the open.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path_of(&located))
}

/// Opens for writing a memfd that a process has just created. The file is checked, because another
/// thread of the process may have put any file under that descriptor since.
pub fn open_new_memfd(task: u32, descriptor: i64) -> io::Result<File> {
    let path = format!("/proc/{task}/fd/{descriptor}");
    let located = File::from(open(path.as_str(), PATH_ONLY, Mode::empty())?);
    let (theirs, ours) = (located.metadata()?, in_memory(&[])?.metadata()?);
    if !theirs.is_file() || (theirs.dev(), theirs.nlink(), theirs.len()) != (ours.dev(), 0, 0) {
        return Err(io::Error::other("another file has taken its place"));
    }
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path_of(&located))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_empty_file_in_memory_is_opened_for_writing() {
        let files =
            [in_memory(&[]), in_memory(b"taken"), tempfile::tempfile(), File::open("/dev/null")];
        let opened = files.map(|file| {
            let file = file.unwrap();
            open_new_memfd(std::process::id(), file.as_raw_fd().into()).is_ok()
        });
        assert_eq!(opened, [true, false, false, false]);
    }
}
