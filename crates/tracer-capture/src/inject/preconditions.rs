//! Checks that it is safe to stop a process and to make it map the gate.

use std::fs;

use anyhow::{Result, bail, ensure};
use tracer_linux::procfs;

/// Checks all preconditions for installing a gate in a running process. `task` is any of its live
/// threads.
pub fn check_preconditions(pid: u32, task: u32) -> Result<()> {
    check_can_stop(pid).and_then(|()| check_can_map(task, false))
}

/// Fails if a thread already has a ptracer, because a thread can have only one.
pub fn check_can_stop(pid: u32) -> Result<()> {
    let ptracer = |task| procfs::status(task, "TracerPid")?.parse().ok().filter(|&it| it != 0);
    if let Some(ptracer) = procfs::threads(pid).find_map(ptracer) {
        bail!("a debugger is attached to the process ({}, pid {ptracer})", procfs::name(ptracer));
    }
    Ok(())
}

/// Fails if the system calls that map the gate could kill the process.
///
/// A task that `is_descendant` of ours may run under the seccomp filters that it inherited from us,
/// because we make the same system calls ourselves.
pub fn check_seccomp(task: u32, is_descendant: bool) -> Result<()> {
    let filters = |task| procfs::status(task, "Seccomp_filters");
    let inherited =
        is_descendant && filters(task).is_some() && filters(task) == filters(std::process::id());
    ensure!(
        match procfs::status(task, "Seccomp").as_deref() {
            None | Some("0") => true,
            Some(mode) => mode == "2" && inherited,
        },
        "the process runs under seccomp, which could kill it for mapping the gate"
    );
    Ok(())
}

/// Fails if mapping the sampling gate could kill the process or use up its memory limit.
pub fn check_can_map(task: u32, is_descendant: bool) -> Result<()> {
    check_seccomp(task, is_descendant)?;
    let limits = fs::read_to_string(format!("/proc/{task}/limits"))?;
    for name in ["Max address space", "Max data size"] {
        let limit =
            limits.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        ensure!(
            limit.is_none_or(|limit| limit == "unlimited"),
            "the gate would count against the process's memory limit (ulimit -v or -d)"
        );
    }
    Ok(())
}
