//! Opens files and folders to write, without being led astray by what another user has put there.
//!
//! A path is walked one name at a time, each from the folder before it, so nothing that has been
//! checked can be swapped afterwards.

use std::{
    ffi::OsString,
    fs::{File, Metadata},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag, openat, readlinkat},
    sys::{
        stat::{Mode, mkdirat},
        statfs::{PROC_SUPER_MAGIC, fstatfs},
    },
    unistd::{Gid, Uid, fchown, geteuid},
};

use super::sudo_id;

/// As in the kernel.
const MAX_LINKS: u32 = 40;

/// Whom a new file or folder is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The user alone, who under sudo is the one that called it.
    Private,
    /// All may read it, and it stays ours.
    Public,
}

impl Access {
    fn mode(self, all: u32) -> Mode {
        Mode::from_bits_truncate(if self == Self::Private { all & 0o700 } else { all & 0o755 })
    }

    /// A file system that keeps no owners refuses, and the file is no worse for that.
    fn hand_over(self, new: &File) {
        let [user, group] = ["SUDO_UID", "SUDO_GID"].map(sudo_id);
        if self == Self::Private && user.is_some() {
            let _ = fchown(new, user.map(Uid::from_raw), group.map(Gid::from_raw));
        }
    }
}

fn is_trusted(file: &Metadata) -> bool {
    [Some(0), Some(geteuid().as_raw()), sudo_id("SUDO_UID")].contains(&Some(file.uid()))
}

/// The owner of a folder may arrange it, as the kernel holds too. But root has powers that they lack.
fn is_at_home(file: &Metadata, folder: &Metadata) -> bool {
    !geteuid().is_root() && file.uid() == folder.uid()
}

fn is_shared(folder: &Metadata) -> bool {
    folder.mode() & 0o002 != 0
}

/// A name in a folder.
struct Entry {
    folder: File,
    name: OsString,
    /// It is a link in `/proc`, which only the kernel can follow.
    is_magic: bool,
}

impl Entry {
    fn open(&self, flags: OFlag, mode: Mode) -> io::Result<File> {
        let stay = if self.is_magic { OFlag::empty() } else { OFlag::O_NOFOLLOW };
        let flags = flags | stay | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
        Ok(openat(&self.folder, &*self.name, flags, mode)?.into())
    }

    fn locate(&self) -> io::Result<File> {
        self.open(OFlag::O_PATH, Mode::empty())
    }

    fn create(&self, access: Access) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        self.open(flags, access.mode(0o666)).inspect(|file| access.hand_over(file))
    }

    fn make_folder(&self, access: Access) -> io::Result<File> {
        match mkdirat(&self.folder, &*self.name, access.mode(0o777)) {
            Err(Errno::EEXIST) => self.locate(),
            made => {
                made?;
                let folder = self.open(OFlag::O_DIRECTORY, Mode::empty())?;
                // Whoever may write beside it could have renamed another into its place.
                let around = self.folder.metadata()?;
                if is_trusted(&around) && (!is_shared(&around) || around.mode() & 0o1000 != 0) {
                    access.hand_over(&folder);
                }
                Ok(folder)
            }
        }
    }

    fn refusal(&self, what: String) -> io::Error {
        io::Error::other(format!("{} is {what}", self.name.display()))
    }
}

/// Puts the names of a path on a stack, the first on top.
fn push_names(path: &Path, names: &mut Vec<OsString>) {
    let bytes = path.as_os_str().as_bytes();
    names.extend((bytes.ends_with(b"/") || bytes.ends_with(b"/.")).then(|| ".".into()));
    names.extend(path.components().rev().map(|it| it.as_os_str().to_owned()));
}

/// The entry that a path leads to, which may not exist. With `making`, missing folders are made.
fn walk(path: &Path, making: Option<Access>) -> io::Result<Entry> {
    let here = openat(AT_FDCWD, ".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    let start = || openat(AT_FDCWD, "/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    let mut folder = File::from(if path.is_absolute() { start() } else { here }?);
    let (mut names, mut links) = (Vec::new(), 0);
    // Behind `/proc/PID/root`, root may be a container's.
    let mut abroad = false;
    push_names(path, &mut names);
    loop {
        let mut entry = Entry { folder, name: names.pop().ok_or(Errno::ENOENT)?, is_magic: false };
        let mut found = match (entry.locate(), making) {
            (Err(_), _) if names.is_empty() => return Ok(entry),
            (Err(error), Some(access)) if error.kind() == io::ErrorKind::NotFound => {
                entry.make_folder(access)?
            }
            (found, _) => found?,
        };
        let link = found.metadata()?;
        if link.is_symlink() && fstatfs(&found)?.filesystem_type() == PROC_SUPER_MAGIC {
            (entry.is_magic, abroad) = (true, true);
            found = entry.locate()?;
        } else if link.is_symlink() {
            if abroad || !(is_trusted(&link) || is_at_home(&link, &entry.folder.metadata()?)) {
                let what = format!("a symbolic link that another user made (uid {})", link.uid());
                return Err(entry.refusal(what));
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::ELOOP.into());
            }
            push_names(readlinkat(&found, "")?.as_ref(), &mut names);
            folder = entry.folder;
            continue;
        }
        if names.is_empty() {
            return Ok(entry);
        }
        folder = found;
    }
}

/// A new private file.
pub fn create(path: &Path) -> io::Result<File> {
    walk(path, None)?.create(Access::Private)
}

/// The file, and whether it is new. One that exists keeps its owner, its mode and its contents.
pub fn open_or_create(path: &Path, access: Access) -> io::Result<(File, bool)> {
    let entry = walk(path, None)?;
    match entry.create(access) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        created => return created.map(|file| (file, true)),
    }
    let (folder, old) = (entry.folder.metadata()?, entry.locate()?.metadata()?);
    if is_shared(&folder) && !is_trusted(&old) && !is_at_home(&old, &folder) {
        return Err(entry.refusal(format!("a file of another user (uid {})", old.uid())));
    }
    // With a umask of 002, a user's own folders are open to a group of one.
    let others = if geteuid().is_root() { 0o022 } else { 0o002 };
    if old.is_file() && old.nlink() > 1 && (folder.mode() & others != 0 || !is_trusted(&folder)) {
        return Err(entry.refusal("a hard link that another user may have made".into()));
    }
    let file = entry.open(OFlag::O_WRONLY, Mode::empty())?;
    match super::is_same(&file.metadata()?, &old) {
        true => Ok((file, false)),
        false => Err(entry.refusal("being replaced by another process".into())),
    }
}

/// Opens a folder, after making it and those that lead to it where they are missing.
pub fn make_folder(path: &Path, access: Access) -> io::Result<File> {
    walk(&path.join("."), Some(access))?.open(OFlag::O_DIRECTORY, Mode::empty())
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn own_links_are_followed_as_the_kernel_would() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().join(name);
        make_folder(&path("a/b"), Access::Private).unwrap();
        symlink("a/b", path("relative")).unwrap();
        symlink(path("relative/../file"), path("absolute")).unwrap();
        symlink("endless", path("endless")).unwrap();
        for (is_new, text) in [(true, "one"), (false, "two")] {
            let (mut file, new) = open_or_create(&path("absolute"), Access::Private).unwrap();
            file.write_all(text.as_bytes()).unwrap();
            assert_eq!((new, &*fs::read_to_string(path("a/file")).unwrap()), (is_new, text));
        }
        let modes = ["a", "a/file"].map(|name| path(name).metadata().unwrap().mode() & 0o777);
        assert_eq!(modes, [0o700, 0o600]);
        let errors = ["endless", "a/file/", "missing/", "a"]
            .map(|it| open_or_create(&path(it), Access::Private).unwrap_err().raw_os_error());
        assert_eq!(errors, [libc::ELOOP, libc::ENOTDIR, libc::ENOENT, libc::EISDIR].map(Some));
    }
}
