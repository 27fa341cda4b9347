//! What makes it unsafe to stop a process, or to have it map the gate.

use std::fs;

use anyhow::{Result, bail, ensure};
use tracer_linux::procfs;

/// Those to putting a gate into a running process, of which `task` is a live thread.
pub fn to_putting_in(pid: u32, task: u32) -> Result<()> {
    to_stopping(pid).and_then(|()| to_mapping(task, false))
}

pub fn to_stopping(pid: u32) -> Result<()> {
    let ptracer = |task| procfs::status(task, "TracerPid")?.parse().ok().filter(|&it| it != 0);
    if let Some(ptracer) = procfs::threads(pid).find_map(ptracer) {
        bail!("a debugger is attached to it ({}, pid {ptracer})", procfs::name(ptracer));
    }
    Ok(())
}

/// A task that `descends` from us may have the filters that we have: we make the same system calls.
pub fn to_mapping(task: u32, descends: bool) -> Result<()> {
    let filters = |task| procfs::status(task, "Seccomp_filters");
    let inherited =
        descends && filters(task).is_some() && filters(task) == filters(std::process::id());
    ensure!(
        match procfs::status(task, "Seccomp").as_deref() {
            None | Some("0") => true,
            Some(mode) => mode == "2" && inherited,
        },
        "it runs under seccomp, which could kill it for mapping the gate"
    );
    let limits = fs::read_to_string(format!("/proc/{task}/limits"))?;
    for name in ["Max address space", "Max data size"] {
        let limit =
            limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        ensure!(
            limit.is_none_or(|limit| limit == "unlimited"),
            "the gate would count against its limit on memory (ulimit -v or -d)"
        );
    }
    Ok(())
}
