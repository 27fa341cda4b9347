//! What the OOM killer goes by: a cgroup's memory and its limit.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
use tracer_format::recording::Group;

use super::{Hierarchies, Membership, Subtree};
use crate::procfs::{figure, open_regular};

const MAX_FILE: u64 = 64 << 10;
/// Version 1 has a huge number for no limit.
const NO_LIMIT: u64 = 1 << 62;
/// Less shared memory than this is never asked about, so it does not matter who else is there.
const MIN_SHARED: u64 = 4 << 20;

/// The one that the memory controller goes by.
pub fn membership(task: u32) -> Option<Membership> {
    let mut groups = super::of(task);
    groups.retain(|it| {
        it.controllers.is_empty() || it.controllers.split(',').any(|it| it == "memory")
    });
    groups.into_iter().max_by_key(|it| !it.controllers.is_empty())
}

/// Whether it is a real group, and has the memory controller.
fn is_group(folder: &Path) -> bool {
    let kind = statfs(&folder.join("memory.stat")).map(|it| it.filesystem_type());
    matches!(kind, Ok(CGROUP_SUPER_MAGIC | CGROUP2_SUPER_MAGIC))
}

/// A sidecar has no sight of its target's group, but the target has it mounted.
fn through_target(task: u32) -> Option<PathBuf> {
    let folders = ["", "/memory"]
        .map(|below| PathBuf::from(format!("/proc/{task}/root/sys/fs/cgroup{below}")));
    folders.into_iter().find(|folder| is_group(folder))
}

fn text(folder: &Path, name: &str) -> Option<String> {
    std::io::read_to_string(open_regular(&folder.join(name)).ok()?.take(MAX_FILE)).ok()
}

fn number(folder: &Path, names: &[&str]) -> Option<u64> {
    names.iter().find_map(|name| text(folder, name))?.trim().parse().ok()
}

fn limit(folder: &Path) -> Option<u64> {
    number(folder, &["memory.max", "memory.limit_in_bytes"]).filter(|&limit| limit < NO_LIMIT)
}

/// `is_ours` says which processes do not count as company.
pub fn read(
    mounted: &Hierarchies,
    task: u32,
    group: &Membership,
    is_ours: &dyn Fn(u32) -> bool,
) -> Option<Group> {
    let in_sight = mounted.folder(group);
    let own = in_sight.clone().or_else(|| through_target(task))?;
    let above = own.ancestors().take_while(|folder| folder.join("cgroup.procs").exists());
    let folder = above.filter(|it| is_group(it)).min_by_key(|it| limit(it).unwrap_or(NO_LIMIT))?;
    let (usage, stat) = (
        number(folder, &["memory.current", "memory.usage_in_bytes"])?,
        text(folder, "memory.stat")?,
    );
    // Version 1 has the figures that include the groups below under other names.
    let either = |old, new| figure(&stat, old).or_else(|| figure(&stat, new)).unwrap_or(0);
    let (anonymous, cache, shared) = (
        either("total_rss", "anon"),
        either("total_cache", "file"),
        either("total_shmem", "shmem"),
    );
    let kernel =
        figure(&stat, "kernel").map(|it| it.saturating_add(figure(&stat, "sock").unwrap_or(0)));
    let kernel = kernel.or_else(|| number(folder, &["memory.kmem.usage_in_bytes"])).unwrap_or(0);
    let alone = shared >= MIN_SHARED && in_sight.is_some() && {
        let mut members = Subtree::default();
        members.add(folder.into());
        members.pids.into_iter().all(is_ours)
    };
    let (id, file) = (super::id(folder)?, cache.saturating_sub(shared));
    Some(Group { id, usage, limit: limit(folder), anonymous, file, shared, kernel, alone })
}
