//! Opens files and folders for writing without following links that another user has planted.
//!
//! A path is resolved one component at a time, each relative to the open folder before it, so a
//! component cannot be swapped after it has been checked.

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

/// The kernel's own limit on symbolic links in one path.
const MAX_LINKS: u32 = 40;

/// Who may read a new file or folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only the user. Under sudo, that is the user who ran sudo.
    Private,
    /// Everybody. The owner is our effective user, even under sudo.
    Public,
}

impl Access {
    fn mode(self, all: u32) -> Mode {
        Mode::from_bits_truncate(if self == Self::Private { all & 0o700 } else { all & 0o755 })
    }

    /// Errors are ignored: a file system without owners refuses the change, which does no harm.
    fn chown_to_sudo_user(self, new: &File) {
        let [user, group] = ["SUDO_UID", "SUDO_GID"].map(sudo_id);
        if self == Self::Private && user.is_some() {
            let _ = fchown(new, user.map(Uid::from_raw), group.map(Gid::from_raw));
        }
    }
}

fn is_trusted(file: &Metadata) -> bool {
    [Some(0), Some(geteuid().as_raw()), sudo_id("SUDO_UID")].contains(&Some(file.uid()))
}

/// A folder's owner is trusted with its entries, as in the kernel's `protected_symlinks` rule. That
/// trust does not apply when we are root, who can write where the owner cannot.
fn belongs_to_folder_owner(file: &Metadata, folder: &Metadata) -> bool {
    !geteuid().is_root() && file.uid() == folder.uid()
}

fn is_world_writable(folder: &Metadata) -> bool {
    folder.mode() & 0o002 != 0
}

/// A name in a folder.
struct Entry {
    folder: File,
    name: OsString,
    /// The entry is a magic link in `/proc`, which only the kernel can follow.
    is_magic: bool,
}

impl Entry {
    fn open(&self, flags: OFlag, mode: Mode) -> io::Result<File> {
        let no_follow = if self.is_magic { OFlag::empty() } else { OFlag::O_NOFOLLOW };
        let flags = flags | no_follow | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
        Ok(openat(&self.folder, &*self.name, flags, mode)?.into())
    }

    fn open_path(&self) -> io::Result<File> {
        self.open(OFlag::O_PATH, Mode::empty())
    }

    fn create(&self, access: Access) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        self.open(flags, access.mode(0o666)).inspect(|file| access.chown_to_sudo_user(file))
    }

    fn make_folder(&self, access: Access) -> io::Result<File> {
        match mkdirat(&self.folder, &*self.name, access.mode(0o777)) {
            Err(Errno::EEXIST) => self.open_path(),
            made => {
                made?;
                let folder = self.open(OFlag::O_DIRECTORY, Mode::empty())?;
                // Anyone who can write to the parent could have renamed another folder into this
                // place.
                let parent = self.folder.metadata()?;
                if is_trusted(&parent)
                    && (!is_world_writable(&parent) || parent.mode() & 0o1000 != 0)
                {
                    access.chown_to_sudo_user(&folder);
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
    names.extend(path.components().rev().map(|name| name.as_os_str().to_owned()));
}

/// Resolves a path to its last entry, which need not exist. `create_missing` creates the folders on
/// the way.
fn walk(path: &Path, create_missing: Option<Access>) -> io::Result<Entry> {
    let here = openat(AT_FDCWD, ".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    let start = || openat(AT_FDCWD, "/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    let mut folder = File::from(if path.is_absolute() { start() } else { here }?);
    let (mut names, mut links) = (Vec::new(), 0);
    // Below `/proc/PID/root`, a link owned by root may have been made by a container's root.
    let mut past_magic_link = false;
    push_names(path, &mut names);
    loop {
        let mut entry = Entry { folder, name: names.pop().ok_or(Errno::ENOENT)?, is_magic: false };
        let mut found = match (entry.open_path(), create_missing) {
            (Err(_), _) if names.is_empty() => return Ok(entry),
            (Err(error), Some(access)) if error.kind() == io::ErrorKind::NotFound => {
                entry.make_folder(access)?
            }
            (found, _) => found?,
        };
        let link = found.metadata()?;
        if link.is_symlink() && fstatfs(&found)?.filesystem_type() == PROC_SUPER_MAGIC {
            (entry.is_magic, past_magic_link) = (true, true);
            found = entry.open_path()?;
        } else if link.is_symlink() {
            if past_magic_link
                || !(is_trusted(&link) || belongs_to_folder_owner(&link, &entry.folder.metadata()?))
            {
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

/// Creates a private file. Fails if the file exists.
pub fn create(path: &Path) -> io::Result<File> {
    walk(path, None)?.create(Access::Private)
}

/// Returns the file and whether it is new. An existing file keeps its owner, mode and contents.
pub fn open_or_create(path: &Path, access: Access) -> io::Result<(File, bool)> {
    let entry = walk(path, None)?;
    match entry.create(access) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        created => return created.map(|file| (file, true)),
    }
    let (folder, old) = (entry.folder.metadata()?, entry.open_path()?.metadata()?);
    if is_world_writable(&folder) && !is_trusted(&old) && !belongs_to_folder_owner(&old, &folder) {
        return Err(entry.refusal(format!("a file of another user (uid {})", old.uid())));
    }
    // With a umask of 002, a user's folders are writable by a group that holds only that user.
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

/// Opens a folder, first creating it and its parents if they are missing.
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
            .map(|name| open_or_create(&path(name), Access::Private).unwrap_err().raw_os_error());
        assert_eq!(errors, [libc::ELOOP, libc::ENOTDIR, libc::ENOENT, libc::EISDIR].map(Some));
    }
}
