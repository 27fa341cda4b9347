//! Checks that the gate cannot harm a running process.

use anyhow::{Context, Result, bail, ensure};
use tracer_common::{arch::nr, seccomp::first_forbidden};
use tracer_linux::{
    cgroup::{Hierarchies, memory},
    procfs,
    sys::kcmp,
};

use crate::{
    backend::{SeccompFilter, shm::code::Code},
    process_table::Process,
};

/// Returns the distinct seccomp filters of a process's threads.
pub type ReadFilters<'a> = &'a mut dyn FnMut(u32) -> Result<Vec<SeccompFilter>>;

/// The address space that a process must have to spare. The gate takes 2 MiB, and 40 KiB a thread.
const SPARE_BYTES: u64 = 32 << 20;
/// The memory that it must have to spare in its cgroup, and under `ulimit -l` if it locks all of it.
const SPARE_RESIDENT_BYTES: u64 = 4 << 20;

/// Whether the process is a `vfork` child, in which any change would be one of its parent.
pub fn shares_memory(pid: u32) -> bool {
    procfs::parent(pid).is_some_and(|parent| kcmp::share_memory(pid, parent))
}

pub fn check(process: Process, code: &Code, read_filters: ReadFilters) -> Result<()> {
    if let Some(obstacle) = code.files.iter().find_map(|file| file.hooks.obstacle.as_ref()) {
        bail!("{obstacle}");
    }
    // The threads of such a program may have no thread pointer.
    ensure!(
        code.files.iter().any(|file| file.hooks.is_libc || file.binary.is_loader()),
        "it is static and has no C library that tracer recognizes"
    );
    check_seccomp(process.pid, read_filters)?;
    check_cgroup(process.live_thread)?;
    check_limits(process.live_thread)
}

fn check_cgroup(tid: u32) -> Result<()> {
    let group = memory::membership(tid)
        .and_then(|group| memory::read(&Hierarchies::mounted(), tid, &group, &|_| false))
        .map(|it| it.memory);
    let room =
        group.and_then(|it| Some(it.limit?.saturating_sub(it.usage.saturating_sub(it.file))));
    ensure!(
        room.is_none_or(|room| room >= SPARE_RESIDENT_BYTES),
        "its cgroup is near its memory limit, against which the gate would count"
    );
    Ok(())
}

fn check_seccomp(pid: u32, read_filters: ReadFilters) -> Result<()> {
    let is_filtered = |tid| procfs::status(tid, "Seccomp").is_some_and(|mode| mode != "0");
    if !procfs::threads(pid).any(is_filtered) {
        return Ok(());
    }
    let filters =
        read_filters(pid).context("it runs under a seccomp filter that cannot be read")?;
    for filter in filters {
        if let Some(number) = first_forbidden(filter.len(), |index| filter[index], nr::OF_ATTACHED)
        {
            bail!("its seccomp filter forbids system call {number}, which the gate makes");
        }
    }
    Ok(())
}

fn check_limits(tid: u32) -> Result<()> {
    let Some(limits) = procfs::memory_limits(tid) else { return Ok(()) };
    let used = |key| {
        procfs::status(tid, key)?.strip_suffix(" kB")?.parse::<u64>().ok().map(|kib| kib << 10)
    };
    let has_room = |limit: Option<u64>, key, spare| {
        limit.zip(used(key)).is_none_or(|(limit, used)| used + spare <= limit)
    };
    ensure!(
        has_room(limits.address_space, "VmSize", SPARE_BYTES)
            && has_room(limits.data, "VmData", SPARE_BYTES),
        "it is near its memory limit (ulimit -v or -d), against which the gate would count"
    );
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let locks_most =
        used("VmLck").zip(used("VmData")).is_some_and(|(locked, data)| locked > data / 2);
    ensure!(
        !locks_most
            || procfs::status_bits(tid, "CapEff") & CAP_IPC_LOCK != 0
            || has_room(limits.locked, "VmLck", SPARE_RESIDENT_BYTES),
        "it is near its limit of locked memory (ulimit -l), against which the gate would count"
    );
    Ok(())
}
