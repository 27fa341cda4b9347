//! `tracer attach`.

use std::{io::Write, time::Instant};

use anyhow::{Context, Result, ensure};

use super::{
    args,
    trace::{Trace, block_on},
};
use crate::procfs;

/// The process that `pid` is, or is a thread of.
pub fn find_process(pid: u32) -> Result<u32> {
    let process = procfs::process_of(pid)
        .context("there is no such process; find its pid with ps or pgrep")?;
    ensure!(
        process != std::process::id(),
        "that is the tracer itself; give the pid of another process"
    );
    let alive = procfs::live_thread(process, |_| false).is_some();
    ensure!(alive, "it has exited or is a kernel thread; give the pid of a running program");
    Ok(process)
}

pub fn attach(arguments: args::Attach) -> Result<u8> {
    let mut pids = Vec::new();
    for &pid in &arguments.pid {
        let process = find_process(pid).with_context(|| format!("cannot attach to {pid}"))?;
        if !pids.contains(&process) {
            pids.push(process);
        }
    }
    block_on(async {
        let mut trace =
            Trace::start(&procfs::name(pids[0]), &arguments.capture, &arguments.output, false)?;
        trace.session.capture.attach(&pids)?;
        let names: Vec<_> =
            pids.iter().map(|&pid| format!("{} (pid {pid})", procfs::name(pid))).collect();
        let _ = writeln!(
            std::io::stderr(),
            "tracing {}; Ctrl-C ends it with a report",
            names.join(", ")
        );
        let deadline = arguments.duration.map(|duration| Instant::now() + duration);
        while deadline.is_none_or(|deadline| Instant::now() < deadline)
            && pids.iter().any(|&pid| trace.session.capture.is_running(pid))
            && trace.wait().await?.is_none()
        {}
        trace.finish().map(|()| 0)
    })
}
