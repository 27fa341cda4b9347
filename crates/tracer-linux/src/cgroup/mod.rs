//! Cgroups v1 and v2: where they are mounted, which processes a group has, and which groups a task
//! is in.

pub mod memory;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use procfs_core::{FromRead, ProcessCGroups, process::MountInfo};
use walkdir::WalkDir;

use crate::procfs::mounts;

/// A task's place in one hierarchy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Membership {
    /// Separated by commas. Empty for cgroup v2.
    pub controllers: String,
    /// The path from the root of our cgroup namespace. It begins with `/..` for a group outside the
    /// namespace.
    pub path: String,
}

pub fn of(task: u32) -> Vec<Membership> {
    let text = fs::read(format!("/proc/{task}/cgroup")).unwrap_or_default();
    // procfs-core would reject the whole file for one path that is not UTF-8.
    let groups = ProcessCGroups::from_read(String::from_utf8_lossy(&text).as_bytes());
    let groups = groups.into_iter().flatten();
    groups
        .map(|group| Membership { controllers: group.controllers.join(","), path: group.pathname })
        .collect()
}

/// The hierarchies in our mount namespace: cgroup v2 first, then the memory controller's.
pub struct Hierarchies(Vec<MountInfo>);

impl Hierarchies {
    pub fn mounted() -> Self {
        let mut mounts = mounts("self");
        mounts.retain(|mount| mount.fs_type.starts_with("cgroup"));
        mounts.sort_by_key(|mount| {
            (mount.fs_type != "cgroup2", !mount.super_options.contains_key("memory"))
        });
        Self(mounts)
    }

    /// The folder of a group. `path` is either that folder or the group's name in
    /// `/proc/PID/cgroup`.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let under = self.0.iter().map(|mount| mount.mount_point.join(relative));
        [path.to_owned()]
            .into_iter()
            .chain(under)
            .find(|folder| folder.join("cgroup.procs").exists())
    }

    /// The folder of a task's group, if one of our mounts shows it.
    pub fn folder(&self, group: &Membership) -> Option<PathBuf> {
        let first = group.controllers.split(',').next()?;
        self.0.iter().find_map(|mount| {
            let fits = match first {
                "" => mount.fs_type == "cgroup2",
                _ => mount.super_options.contains_key(first),
            };
            let below = Path::new(&group.path).strip_prefix(&mount.root).ok();
            below
                .filter(|below| fits && !below.starts_with(".."))
                .map(|below| mount.mount_point.join(below))
        })
    }
}

/// The contents of a group and of all its descendants.
#[derive(Default)]
pub struct Subtree {
    pub pids: Vec<u32>,
    /// The cgroup ids that eBPF programs see. Only cgroup v2 has them.
    pub ids: Vec<u64>,
}

impl Subtree {
    pub fn add(&mut self, folder: PathBuf) {
        let unified = folder.join("cgroup.controllers").exists();
        let groups = WalkDir::new(folder)
            .into_iter()
            .flatten()
            .filter(|entry| entry.depth() == 0 || entry.file_type().is_dir());
        for folder in groups.map(|entry| entry.into_path()) {
            let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            // A process outside our pid namespace is listed as zero.
            self.pids.extend(
                listed.lines().filter_map(|pid| pid.parse::<u32>().ok()).filter(|&pid| pid != 0),
            );
            self.ids.extend(id(&folder).filter(|_| unified));
        }
    }
}

/// The cgroup id, which is the inode number of the group's folder.
pub fn id(folder: &Path) -> Option<u64> {
    folder.metadata().ok().map(|metadata| metadata.ino())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::procfs::parse_mount;

    #[test]
    fn group_is_found_under_the_mount_that_shows_it() {
        let lines = [
            r"31 25 0:27 /pod /sys/fs/c\040g/memory rw shared:9 - cgroup cgroup rw,memory",
            "32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        ];
        let mounted = Hierarchies(lines.map(|line| parse_mount(line).unwrap()).into());
        let folder = |controllers: &str, path: &str| {
            mounted.folder(&Membership { controllers: controllers.into(), path: path.into() })
        };
        assert_eq!(folder("memory", "/pod/app"), Some("/sys/fs/c g/memory/app".into()));
        assert_eq!(folder("", "/app"), Some("/sys/fs/cgroup/unified/app".into()));
        assert_eq!(
            [folder("memory", "/other"), folder("", "/../app"), folder("cpu", "/")],
            [None, None, None]
        );
    }
}
