//! What a tool takes: its time, and its memory together with that of its reader of debug data.

use std::{
    fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub seconds: f64,
    /// The sum of the two peaks, of which the reader's leaves out the pages of files.
    pub megabytes: f64,
}

/// A line of a process's status, in megabytes. Zero once it has ended.
pub fn megabytes(pid: u32, key: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    let kibibytes = line.and_then(|it| it.trim_end_matches("kB").trim().parse::<f64>().ok());
    kibibytes.unwrap_or(0.0) * 1024.0 / 1e6
}

/// The memory of its own that a tracer's reader has now.
pub fn reader_megabytes(tracer: u32) -> f64 {
    let tasks = fs::read_dir(format!("/proc/{tracer}/task")).into_iter().flatten().flatten();
    let is_scribe =
        |task: &fs::DirEntry| fs::read(task.path().join("comm")).is_ok_and(|it| it == b"scribe\n");
    let children = tasks
        .filter(is_scribe)
        .filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    children.filter_map(|it| it.trim().parse().ok()).map(|pid| megabytes(pid, "RssAnon:")).sum()
}

pub fn watch(command: &mut Command) -> Result<Usage> {
    let started = Instant::now();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let (mut own, mut reader) = (0f64, 0f64);
    loop {
        own = own.max(megabytes(child.id(), "VmHWM:"));
        reader = reader.max(reader_megabytes(child.id()));
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{command:?} failed");
            return Ok(Usage { seconds: started.elapsed().as_secs_f64(), megabytes: own + reader });
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
