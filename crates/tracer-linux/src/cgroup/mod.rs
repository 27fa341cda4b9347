//! Control groups of both versions: where they are mounted, who is in one, and which a task is in.

pub mod memory;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::procfs::{Mount, mounts};

/// A task's place in one hierarchy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Membership {
    /// Empty for version 2.
    pub controllers: String,
    /// From the root of our cgroup namespace, so it begins with `/..` for a group outside that.
    pub path: String,
}

pub fn of(task: u32) -> Vec<Membership> {
    let text = fs::read(format!("/proc/{task}/cgroup")).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let lines = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    lines
        .map(|(controllers, path)| Membership {
            controllers: controllers.into(),
            path: path.into(),
        })
        .collect()
}

/// The hierarchies that are mounted for us, with version 2 first and then the memory controller's.
pub struct Hierarchies(Vec<Mount>);

impl Hierarchies {
    pub fn mounted() -> Self {
        let mut mounts = mounts("self");
        mounts.retain(|mount| mount.kind.starts_with("cgroup"));
        mounts.sort_by_key(|it| {
            (it.kind != "cgroup2", !it.options.split(',').any(|it| it == "memory"))
        });
        Self(mounts)
    }

    /// The folder of a group that is given as such, or as `/proc/PID/cgroup` names it.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let under = self.0.iter().map(|mount| mount.point.join(relative));
        [path.to_owned()]
            .into_iter()
            .chain(under)
            .find(|folder| folder.join("cgroup.procs").exists())
    }

    /// Where a task's group is, if that is within our sight.
    pub fn folder(&self, group: &Membership) -> Option<PathBuf> {
        let first = group.controllers.split(',').next()?;
        self.0.iter().find_map(|mount| {
            let fits = match first {
                "" => mount.kind == "cgroup2",
                _ => mount.options.split(',').any(|option| option == first),
            };
            let below = Path::new(&group.path).strip_prefix(&mount.root).ok();
            below.filter(|below| fits && !below.starts_with("..")).map(|it| mount.point.join(it))
        })
    }
}

/// A group and all below it.
#[derive(Default)]
pub struct Subtree {
    pub pids: Vec<u32>,
    /// The numbers by which eBPF knows its groups. Only version 2 has any.
    pub ids: Vec<u64>,
}

impl Subtree {
    pub fn add(&mut self, folder: PathBuf) {
        let unified = folder.join("cgroup.controllers").exists();
        let groups = WalkDir::new(folder)
            .into_iter()
            .flatten()
            .filter(|it| it.depth() == 0 || it.file_type().is_dir());
        for folder in groups.map(|it| it.into_path()) {
            let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            // A process outside our pid namespace is listed as zero.
            self.pids.extend(
                listed.lines().filter_map(|pid| pid.parse::<u32>().ok()).filter(|&pid| pid != 0),
            );
            self.ids.extend(id(&folder).filter(|_| unified));
        }
    }
}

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
