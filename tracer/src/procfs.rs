//! What `/proc` tells of a process, and access to its files.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            ffi::OsStringExt,
            fs::{FileExt, MetadataExt},
        },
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

use crate::inert;

pub const PAGE: u64 = 4096;
/// The library that the kernel maps into every process.
const VDSO: &str = "[vdso]";

/// Part of a file that is mapped as code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    pub file: FileKey,
    /// As the target sees it.
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileKey {
    pub major: u32,
    pub minor: u32,
    pub inode: u64,
}

/// `task` is any live thread of the process: a main thread that has exited shows no memory.
pub fn mappings(task: u32) -> io::Result<Vec<Mapping>> {
    let text = fs::read(format!("/proc/{task}/maps"))?;
    Ok(text.split(|&byte| byte == b'\n').filter_map(parse_mapping).collect())
}

fn parse_mapping(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let (range, permissions, offset, device, inode) =
        (field()?, field()?, field()?, field()?, field()?);
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let is_code =
        |inode| (inode != 0 || line.ends_with(VDSO.as_bytes())) && permissions.contains('x');
    let inode = inode.parse().ok().filter(|&inode| is_code(inode))?;
    let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
    let path = fields.next()?.trim_ascii_start();
    Some(Mapping {
        range: hex(start)?..hex(end)?,
        offset: hex(offset)?,
        file: FileKey { major: hex(major)? as u32, minor: hex(minor)? as u32, inode },
        path: undeleted(path),
    })
}

/// The value of one line of `/proc/TASK/status`.
pub fn status(task: u32, key: &str) -> Option<String> {
    let text = fs::read(format!("/proc/{task}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// A line of `status` that holds a set of signals or capabilities.
pub fn status_bits(task: u32, key: &str) -> u64 {
    status(task, key).and_then(|bits| u64::from_str_radix(&bits, 16).ok()).unwrap_or(0)
}

pub fn process_of(task: u32) -> Option<u32> {
    status(task, "Tgid")?.parse().ok()
}

pub fn name(pid: u32) -> String {
    thread_name(pid, pid)
}

pub fn thread_name(pid: u32, tid: u32) -> String {
    inert::bytes(&raw_name(pid, tid))
}

pub fn raw_name(pid: u32, tid: u32) -> Vec<u8> {
    let mut name = fs::read(format!("/proc/{pid}/task/{tid}/comm")).unwrap_or_default();
    name.pop_if(|last| *last == b'\n');
    name
}

/// The path of the executable, even if that has been deleted or replaced.
pub fn program(task: u32) -> Option<PathBuf> {
    let path = fs::read_link(format!("/proc/{task}/exe")).ok()?.into_os_string().into_vec();
    Some(undeleted(&path))
}

fn undeleted(path: &[u8]) -> PathBuf {
    OsString::from_vec(path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec()).into()
}

/// In bytes.
pub struct Usage {
    pub resident: u64,
    pub anonymous: u64,
    pub data: u64,
}

/// `None` for a thread that has exited, and for a kernel thread.
pub fn usage(task: u32) -> Option<Usage> {
    let text = fs::read_to_string(format!("/proc/{task}/statm")).ok()?;
    let pages: Vec<u64> = text.split(' ').map_while(|field| field.parse().ok()).collect();
    let &[(1..), resident, shared, _, _, data, ..] = &pages[..] else { return None };
    Some(Usage {
        resident: resident * PAGE,
        anonymous: resident.saturating_sub(shared) * PAGE,
        data: data * PAGE,
    })
}

/// The oldest thread of the process that is alive and not `excluded`.
pub fn live_thread(pid: u32, excluded: impl Fn(u32) -> bool) -> Option<u32> {
    threads(pid).find(|&task| !excluded(task) && usage(task).is_some())
}

/// Whether nothing of a process runs any more, not even its exit.
pub fn has_ended(pid: u32) -> bool {
    let is_dead = |task| status(task, "State").is_none_or(|state| state.starts_with(['Z', 'X']));
    threads(pid).all(is_dead)
}

/// Every process that we can see, kernel threads too.
pub fn processes() -> impl Iterator<Item = u32> {
    numbered("/proc".into())
}

/// The arguments, each ended by a NUL, as far as they are still in its memory.
pub fn command_line(task: u32) -> Vec<u8> {
    let mut line = Vec::new();
    let _ =
        File::open(format!("/proc/{task}/cmdline")).map(|it| it.take(PAGE).read_to_end(&mut line));
    line
}

/// In clock ticks since boot.
pub fn start_time(pid: u32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(19)?.parse().ok()
}

/// From the oldest to the newest.
pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    numbered(format!("/proc/{pid}/task"))
}

fn numbered(folder: String) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapping_keeps_spaces_and_drops_the_deleted_mark() {
        let line = b"7f00-8f00 r-xp 00026000 fe:01 1234      /opt/my app/lib\xff.so (deleted)";
        let expected = Mapping {
            range: 0x7f00..0x8f00,
            offset: 0x26000,
            file: FileKey { major: 0xfe, minor: 1, inode: 1234 },
            path: OsString::from_vec(b"/opt/my app/lib\xff.so".to_vec()).into(),
        };
        assert_eq!(parse_mapping(line), Some(expected));
        assert_eq!(parse_mapping(b"7f00-8f00 rw-p 00000000 fe:01 1234 /data"), None);
        assert_eq!(parse_mapping(b"7f00-8f00 r-xp 00000000 00:00 0    [uprobes]"), None);
    }
}
