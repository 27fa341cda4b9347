//! A cgroup's memory use and limit, which the OOM killer acts on.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
use tracer_format::recording::CgroupMemory;

use super::{Hierarchies, Membership, Subtree};
use crate::procfs::{keyed_number, open_regular};

const MAX_FILE: u64 = 64 << 10;
/// Cgroup v1 reports "no limit" as a huge number.
const NO_LIMIT: u64 = 1 << 62;
/// Shared or kernel memory below this size is never attributed, so the group's members need not be
/// listed.
const MIN_ATTRIBUTED: u64 = 4 << 20;

/// The task's group in the hierarchy that has the memory controller.
pub fn membership(task: u32) -> Option<Membership> {
    let mut groups = super::of(task);
    groups.retain(|group| {
        group.controllers.is_empty() || group.controllers.split(',').any(|name| name == "memory")
    });
    groups.into_iter().max_by_key(|group| !group.controllers.is_empty())
}

/// Whether the folder is on a cgroup file system and has the memory controller.
fn is_group(folder: &Path) -> bool {
    let kind = statfs(&folder.join("memory.stat")).map(|stats| stats.filesystem_type());
    matches!(kind, Ok(CGROUP_SUPER_MAGIC | CGROUP2_SUPER_MAGIC))
}

/// Finds the group through the target's own mounts. A sidecar container cannot see it in its own.
fn through_target(task: u32) -> Option<PathBuf> {
    let folders = ["", "/memory"]
        .map(|below| PathBuf::from(format!("/proc/{task}/root/sys/fs/cgroup{below}")));
    folders.into_iter().find(|folder| is_group(folder))
}

fn read_file(folder: &Path, name: &str) -> Option<String> {
    std::io::read_to_string(open_regular(&folder.join(name)).ok()?.take(MAX_FILE)).ok()
}

fn read_number(folder: &Path, names: &[&str]) -> Option<u64> {
    names.iter().find_map(|name| read_file(folder, name))?.trim().parse().ok()
}

fn limit(folder: &Path) -> Option<u64> {
    read_number(folder, &["memory.max", "memory.limit_in_bytes"]).filter(|&limit| limit < NO_LIMIT)
}

/// How often the OOM killer has struck in a task's group since this was made.
pub struct OomCounter {
    folder: PathBuf,
    before: u64,
}

impl OomCounter {
    pub fn of(mounted: &Hierarchies, task: u32) -> Option<Self> {
        let own = mounted.folder(&membership(task)?)?;
        // A group without the memory controller is counted in the nearest ancestor that has it.
        let folder = own.ancestors().find(|folder| is_group(folder))?.to_owned();
        Some(Self { before: oom_kills(&folder)?, folder })
    }

    pub fn has_risen(&self) -> bool {
        oom_kills(&self.folder).is_some_and(|now| now > self.before)
    }
}

fn oom_kills(folder: &Path) -> Option<u64> {
    let text = ["memory.events", "memory.oom_control"]
        .into_iter()
        .find_map(|name| read_file(folder, name))?;
    keyed_number(&text, "oom_kill")
}

#[derive(Clone, Copy)]
pub struct GroupReading {
    pub memory: CgroupMemory,
    /// The part of `memory.kernel` that is TCP and UDP buffers. Only cgroup v2 counts them.
    pub sockets: u64,
}

/// Reads the group with the lowest limit among the task's group and its ancestors. The target
/// counts as alone in that group if `is_ours` accepts every member.
pub fn read(
    mounted: &Hierarchies,
    task: u32,
    group: &Membership,
    is_ours: &dyn Fn(u32) -> bool,
) -> Option<GroupReading> {
    let visible = mounted.folder(group);
    let own = visible.clone().or_else(|| through_target(task))?;
    let above = own.ancestors().take_while(|folder| folder.join("cgroup.procs").exists());
    let folder = above
        .filter(|folder| is_group(folder))
        .min_by_key(|folder| limit(folder).unwrap_or(NO_LIMIT))?;
    let (usage, stat) = (
        read_number(folder, &["memory.current", "memory.usage_in_bytes"])?,
        read_file(folder, "memory.stat")?,
    );
    // In cgroup v1, the figures that include descendant groups have a `total_` prefix.
    let either =
        |old, new| keyed_number(&stat, old).or_else(|| keyed_number(&stat, new)).unwrap_or(0);
    let (anonymous, cache, shared) = (
        either("total_rss", "anon"),
        either("total_cache", "file"),
        either("total_shmem", "shmem"),
    );
    let sockets = keyed_number(&stat, "sock").unwrap_or(0);
    let kernel = keyed_number(&stat, "kernel").map(|bytes| bytes.saturating_add(sockets));
    let kernel =
        kernel.or_else(|| read_number(folder, &["memory.kmem.usage_in_bytes"])).unwrap_or(0);
    let alone = shared.max(kernel) >= MIN_ATTRIBUTED && visible.is_some() && {
        let mut members = Subtree::default();
        members.add(folder.into());
        members.pids.into_iter().all(is_ours)
    };
    let (id, file) = (super::id(folder)?, cache.saturating_sub(shared));
    let limit = limit(folder);
    let memory = CgroupMemory { id, usage, limit, anonymous, file, shared, kernel, alone };
    Some(GroupReading { memory, sockets })
}
