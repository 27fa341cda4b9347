//! Reads the state of processes from `/proc`.

mod kernel_pointers;
mod lifetime;
mod maps;
mod memory;
mod mounts;
mod pagemap;
mod root;
mod sockets;
mod waits;

use std::{
    ffi::OsString,
    fs::{self, File},
    io::Read,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
    time::Duration,
};

use procfs_core::{
    FromRead,
    process::{Io, Stat, StatM},
};
use tracer_format::escape;

#[cfg(test)]
pub(crate) use self::mounts::parse_mount;
pub use self::{
    kernel_pointers::KernelPointers,
    lifetime::{MemoryLimits, auxiliary_value, inner_pid, last_pid, memory_limits, stack_start},
    maps::{FileKey, Mapping, MapsEntry, lines, mappings},
    memory::Memory,
    pagemap::{Page, Pagemap},
    root::{
        Root, in_memory, open_new_memfd, open_regular, open_without_links, path_of,
        root_and_mappings,
    },
    sockets::socket_owner,
    waits::{Interruption, Switches, Wait, newer_wait, switches, user_ticks, wait_of},
};
pub(crate) use self::{maps::GATE_PREFIX, mounts::mounts, root::RootId};
use crate::arch::page_size;

const MAX_COMMAND_LINE: u64 = 4096;
/// The unit of times in `/proc`, which is `USER_HZ`.
const MILLIS_PER_TICK: u64 = 10;

/// The value of one line of `/proc/TASK/status`.
///
/// procfs-core's `Status` is not used because it rejects the whole file when the thread's name is
/// not UTF-8. Any thread can set such a name, and the kernel can make one by cutting at 15 bytes.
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

pub fn parent(pid: u32) -> Option<u32> {
    Some(stat(pid)?.ppid as u32)
}

/// The thread of `pid` that has the id `inner` in the process's own pid namespace.
pub fn thread_by_inner_id(pid: u32, inner: u32) -> Option<u32> {
    let has_id = |tid: &u32| {
        let ids = status(*tid, "NSpid").unwrap_or_default();
        ids.split_whitespace().last().is_some_and(|id| id.parse() == Ok(inner))
    };
    let is_ours =
        inner == pid || fs::exists(format!("/proc/{pid}/task/{inner}")).is_ok_and(|it| it);
    if is_ours { Some(inner) } else { threads(pid).find(has_id) }
}

/// Whether `pid` is this process or one of its children.
pub fn is_ours(pid: u32) -> bool {
    let own_pid = std::process::id();
    pid == own_pid || status(pid, "PPid").is_some_and(|parent| parent.parse() == Ok(own_pid))
}

pub fn name(pid: u32) -> String {
    thread_name(pid, pid)
}

pub fn thread_name(pid: u32, tid: u32) -> String {
    escape::bytes(&raw_name(pid, tid))
}

pub fn raw_name(pid: u32, tid: u32) -> Vec<u8> {
    let mut name = fs::read(format!("/proc/{pid}/task/{tid}/comm")).unwrap_or_default();
    name.pop_if(|last| *last == b'\n');
    name
}

/// The path of the executable, even if that has been deleted or replaced.
pub fn program(task: u32) -> Option<PathBuf> {
    let path = fs::read_link(format!("/proc/{task}/exe")).ok()?.into_os_string().into_vec();
    Some(strip_deleted_suffix(&path))
}

fn strip_deleted_suffix(path: &[u8]) -> PathBuf {
    OsString::from_vec(path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec()).into()
}

/// Memory use from `statm`, in bytes.
pub struct Usage {
    pub resident: u64,
    pub anonymous: u64,
    pub data: u64,
}

/// `None` for a thread that has exited, and for a kernel thread.
pub fn usage(task: u32) -> Option<Usage> {
    let pages = StatM::from_file(format!("/proc/{task}/statm")).ok()?;
    (pages.size > 0).then(|| Usage {
        resident: pages.resident * page_size(),
        anonymous: pages.resident.saturating_sub(pages.shared) * page_size(),
        data: pages.data * page_size(),
    })
}

/// Resident memory from `status`, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Resident {
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    /// The peak of the three together since the last `exec`.
    pub peak: u64,
}

/// The memory that tracing has added to a process, in bytes.
#[derive(Clone, Copy, Default)]
pub struct AddedMemory {
    /// The most that can be resident of the files that the process shares with the tracer.
    pub shared: u64,
    pub anonymous: u64,
    /// Private writable address space, touched or not.
    pub data: u64,
}

impl Resident {
    /// The figures that the program would have on its own.
    pub fn without(self, added: AddedMemory) -> Self {
        let anonymous = self.anonymous.saturating_sub(added.anonymous);
        let rest = Self { anonymous, shared: self.shared.saturating_sub(added.shared), ..self };
        Self { peak: self.peak.saturating_sub(self.total() - rest.total()), ..rest }
    }

    pub fn total(self) -> u64 {
        self.anonymous + self.file + self.shared
    }
}

pub fn resident(task: u32) -> Option<Resident> {
    let text = fs::read(format!("/proc/{task}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let [anonymous, file, shared, peak] = ["RssAnon:", "RssFile:", "RssShmem:", "VmHWM:"]
        .map(|key| Some(keyed_number(&text, key)? << 10));
    Some(Resident { anonymous: anonymous?, file: file?, shared: shared?, peak: peak? })
}

/// The bytes that a process has got from `read` and has passed to `write`, or to similar calls.
pub fn read_and_written(pid: u32) -> Option<(u64, u64)> {
    Io::from_file(format!("/proc/{pid}/io")).ok().map(|io| (io.rchar, io.wchar))
}

/// The pages that a process has got without reading a disk, in bytes. A huge page counts as a small one.
pub fn faulted(pid: u32) -> Option<u64> {
    Some(stat(pid)?.minflt.saturating_mul(page_size()))
}

/// The resident bytes that were given up with `MADV_FREE`. While the kernel counts them, which takes
/// about 5 ms for each GiB, the process cannot change its mappings.
pub fn lazy_free(task: u32) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{task}/smaps_rollup")).ok()?;
    Some(keyed_number(&text, "LazyFree:")? << 10)
}

/// How many names the kernel remembers as missing, on the whole machine.
pub fn negative_dentries() -> Option<u64> {
    fs::read_to_string("/proc/sys/fs/dentry-state").ok()?.split_whitespace().nth(4)?.parse().ok()
}

/// The number that follows `key` on the line that begins with `key`.
pub(crate) fn keyed_number(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|&word| word == key).and(words.next()))?
        .parse()
        .ok()
}

/// The oldest thread of the process that is alive and not `excluded`.
pub fn live_thread(pid: u32, excluded: impl Fn(u32) -> bool) -> Option<u32> {
    threads(pid).find(|&task| !excluded(task) && usage(task).is_some())
}

/// Whether every thread of a process has finished exiting.
pub fn has_ended(pid: u32) -> bool {
    let is_dead = |task| status(task, "State").is_none_or(|state| state.starts_with(['Z', 'X']));
    threads(pid).all(is_dead)
}

/// Every process that we can see, kernel threads too.
pub fn processes() -> impl Iterator<Item = u32> {
    numeric_entries("/proc".into())
}

/// The start of the command line, with a NUL after each argument. A process can overwrite it.
pub fn command_line(task: u32) -> Vec<u8> {
    let mut line = Vec::new();
    let _ = File::open(format!("/proc/{task}/cmdline"))
        .map(|file| file.take(MAX_COMMAND_LINE).read_to_end(&mut line));
    line
}

/// When a process started, in clock ticks since boot.
pub fn start_time(pid: u32) -> Option<u64> {
    Some(stat(pid)?.starttime)
}

/// How a process that is not reaped yet has ended, as `wait` would report it.
pub fn exit_status(pid: u32) -> Option<i32> {
    stat(pid).filter(|stat| stat.state == 'Z')?.exit_code
}

pub struct Activity {
    /// The main thread is running or is waiting for a CPU.
    pub is_runnable: bool,
    pub cpu_time: Duration,
}

pub fn activity(pid: u32) -> Option<Activity> {
    let Stat { state, utime, stime, .. } = stat(pid)?;
    let cpu_time = Duration::from_millis((utime + stime) * MILLIS_PER_TICK);
    Some(Activity { is_runnable: state == 'R', cpu_time })
}

fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// The threads of a process, from the oldest to the newest.
pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    numeric_entries(format!("/proc/{pid}/task"))
}

fn numeric_entries(folder: String) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thread_with_an_awkward_name_is_read_like_any_other() {
        let check = || {
            nix::sys::prctl::set_name(c"a) (b:\n\xff").unwrap();
            let task = nix::unistd::gettid().as_raw() as u32;
            assert_eq!(process_of(task), Some(std::process::id()));
            assert!(start_time(task) >= start_time(std::process::id()).or(Some(u64::MAX)));
            assert!(activity(task).is_some());
            assert!(usage(task).unwrap().resident > 0 && resident(task).unwrap().peak > 0);
        };
        std::thread::spawn(check).join().unwrap();
    }
}
