//! What `/proc` tells of a process.

mod maps;
mod memory;
mod mounts;
mod root;
mod sockets;

use std::{
    ffi::OsString,
    fs::{self, File},
    io::Read,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
    time::Duration,
};

use tracer_format::escape;

pub use self::{maps::*, memory::Memory, mounts::*, root::*, sockets::socket_owner};

pub const PAGE: u64 = 4096;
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

/// Whether it is this process, or one that it has started.
pub fn is_ours(pid: u32) -> bool {
    let us = std::process::id();
    pid == us || status(pid, "PPid").is_some_and(|parent| parent.parse() == Ok(us))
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

/// In bytes.
#[derive(Clone, Copy, Default)]
pub struct Resident {
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    /// The most of all three together since its `exec`.
    pub peak: u64,
}

pub fn resident(task: u32) -> Option<Resident> {
    let text = fs::read(format!("/proc/{task}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let [anonymous, file, shared, peak] =
        ["RssAnon:", "RssFile:", "RssShmem:", "VmHWM:"].map(|key| Some(figure(&text, key)? << 10));
    Some(Resident { anonymous: anonymous?, file: file?, shared: shared?, peak: peak? })
}

/// The bytes that a process has passed to `write` and its like.
pub fn written(pid: u32) -> Option<u64> {
    figure(&fs::read_to_string(format!("/proc/{pid}/io")).ok()?, "wchar:")
}

/// The number on the line that begins with this word.
pub fn figure(text: &str, key: &str) -> Option<u64> {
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
    stat(pid)?.get(19)?.parse().ok()
}

/// Whether a process could run now, and the CPU time that it has used.
pub fn activity(pid: u32) -> Option<(bool, Duration)> {
    const TICK: u64 = 10;
    let fields = stat(pid)?;
    let ticks = |at: usize| fields.get(at)?.parse::<u64>().ok();
    Some((fields.first()? == "R", Duration::from_millis((ticks(11)? + ticks(12)?) * TICK)))
}

/// The fields that follow its name.
fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    Some(str::from_utf8(after_name).ok()?.split_whitespace().map(String::from).collect())
}

/// From the oldest to the newest.
pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    numbered(format!("/proc/{pid}/task"))
}

fn numbered(folder: String) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}
