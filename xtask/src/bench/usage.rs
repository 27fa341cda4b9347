//! Measures a tool's time and memory, including the memory of tracer's symbolizer process.

use std::{
    fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub seconds: f64,
    /// The sum of both processes' peaks. The symbolizer's peak leaves out file-backed pages.
    pub megabytes: f64,
}

/// A field of `/proc/PID/status` in megabytes, or zero if the process has exited.
pub fn megabytes(pid: u32, key: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    let kibibytes = line.and_then(|it| it.trim_end_matches("kB").trim().parse::<f64>().ok());
    kibibytes.unwrap_or(0.0) * 1024.0 / 1e6
}

/// The anonymous memory that a tracer's symbolizer process has now.
pub fn symbolizer_megabytes(tracer: u32) -> f64 {
    let tasks = fs::read_dir(format!("/proc/{tracer}/task")).into_iter().flatten().flatten();
    let children: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    let is_symbolizer = |pid: &u32| {
        fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"tracer-symbols\n")
    };
    let pids = children.split_whitespace().filter_map(|pid| pid.parse().ok());
    pids.filter(is_symbolizer).map(|pid| megabytes(pid, "RssAnon:")).sum()
}

/// The CPU time of all children that have been waited for, with their descendants.
pub fn children_cpu_seconds() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

pub fn watch(command: &mut Command) -> Result<Usage> {
    let started = Instant::now();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let (mut own, mut symbolizer) = (0f64, 0f64);
    loop {
        own = own.max(megabytes(child.id(), "VmHWM:"));
        symbolizer = symbolizer.max(symbolizer_megabytes(child.id()));
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{command:?} failed");
            return Ok(Usage {
                seconds: started.elapsed().as_secs_f64(),
                megabytes: own + symbolizer,
            });
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
