//! The words that a process has given to the kernel to get back later. They are often pointers.

use std::{
    fs::{self, File},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
};

use rustc_hash::FxHashMap;

use super::{numeric_entries, path_of};
use crate::sys::pipe;

/// The descriptors of a process behind which the kernel holds such words.
pub struct KernelPointers {
    task: u32,
    epolls: Vec<u32>,
    /// The reading end of each pipe whose writing end the process has too.
    own_pipes: Vec<u32>,
    /// The words of requests that are under way cannot be read.
    pub has_io_uring: bool,
}

impl KernelPointers {
    pub fn of(task: u32) -> Self {
        let mut found =
            Self { task, epolls: Vec::new(), own_pipes: Vec::new(), has_io_uring: false };
        let mut pipes: FxHashMap<String, [Option<u32>; 2]> = FxHashMap::default();
        for descriptor in numeric_entries(format!("/proc/{task}/fd")) {
            let link = format!("/proc/{task}/fd/{descriptor}");
            match fs::read_link(&link).unwrap_or_default().to_str().unwrap_or_default() {
                "anon_inode:[eventpoll]" => found.epolls.push(descriptor),
                "anon_inode:[io_uring]" => found.has_io_uring = true,
                name if name.starts_with("pipe:") => {
                    // The permissions of the link are the mode in which the file was opened.
                    let writes = fs::symlink_metadata(&link).is_ok_and(|it| it.mode() & 0o200 != 0);
                    pipes.entry(name.into()).or_default()[usize::from(writes)] = Some(descriptor);
                }
                _ => {}
            }
        }
        found.own_pipes.extend(pipes.into_values().filter_map(|[read, write]| write.and(read)));
        found
    }

    /// The data of `epoll` registrations and of POSIX timers.
    pub fn registered(&self) -> Vec<u64> {
        let mut words = Vec::new();
        let mut collect = |file: String, key: &str| {
            let text =
                fs::read_to_string(format!("/proc/{}/{file}", self.task)).unwrap_or_default();
            let values = text.split(key).skip(1).filter_map(|rest| rest.split_whitespace().next());
            // A timer's value follows its signal and a slash.
            let values = values.filter_map(|value| value.rsplit('/').next());
            words.extend(values.filter_map(|value| u64::from_str_radix(value, 16).ok()));
        };
        self.epolls.iter().for_each(|epoll| collect(format!("fdinfo/{epoll}"), "data:"));
        collect("timers".into(), "signal:");
        words
    }

    /// The bytes that wait in each pipe from the process to itself. They stay in the pipe.
    pub fn in_pipes(&self) -> impl Iterator<Item = Vec<u8>> {
        self.own_pipes.iter().filter_map(|descriptor| {
            // The descriptor may name another file by now, and opening a device has side effects.
            let open = |path, flags| File::options().read(true).custom_flags(flags).open(path).ok();
            let located =
                open(format!("/proc/{}/fd/{descriptor}", self.task).into(), libc::O_PATH)?;
            let name = fs::read_link(path_of(&located)).ok()?;
            let is_unnamed_pipe =
                located.metadata().ok()?.file_type().is_fifo() && name.is_relative();
            pipe::peek(&is_unnamed_pipe.then(|| open(path_of(&located), libc::O_NONBLOCK))??).ok()
        })
    }
}
