//! Decides which processes match the targets that the user has named.

use std::{fmt, path::PathBuf};

use rustc_hash::FxHashSet;
use tracer_format::{escape, ids::SHORT_CONTAINER_ID};
use tracer_linux::{
    cgroup::{self, Hierarchies, Subtree},
    container::Containers,
    procfs,
};

use super::restart_follower::RestartFollower;
use crate::event::UntracedExec;

/// The kernel keeps this much of a name.
const NAME_LENGTH: usize = 15;
/// How many cgroups of containers are remembered before the set is cleared.
const MAX_GROUPS: usize = 4096;

pub struct Search {
    wanted: Wanted,
    /// The descendants that a match has already are traced too.
    pub(super) takes_descendants: bool,
    containers: Containers,
    /// The version 2 groups that wanted processes were in. They tell whether a process that has
    /// already exited was wanted.
    groups: FxHashSet<u64>,
}

enum Wanted {
    All,
    Names(Vec<String>),
    Cgroups(Vec<PathBuf>),
    /// Ids, their beginnings, or names.
    Containers(Vec<String>),
    Restarts(Vec<RestartFollower>),
}

impl Search {
    fn new(wanted: Wanted) -> Self {
        Self {
            wanted,
            takes_descendants: false,
            containers: Containers::default(),
            groups: FxHashSet::default(),
        }
    }

    pub fn everything() -> Self {
        Self::new(Wanted::All)
    }

    pub fn by_name(names: Vec<String>) -> Self {
        Self::new(Wanted::Names(names))
    }

    pub fn by_cgroup(paths: Vec<PathBuf>) -> Self {
        Self::new(Wanted::Cgroups(paths))
    }

    pub fn by_container(ids_or_names: Vec<String>) -> Self {
        Self::new(Wanted::Containers(ids_or_names))
    }

    /// These processes and, when one ends, the next that has its command line, user and cgroup.
    pub fn following(pids: &[u32], takes_descendants: bool) -> Self {
        let followers = pids.iter().map(|&pid| RestartFollower::of(pid)).collect();
        Self { takes_descendants, ..Self::new(Wanted::Restarts(followers)) }
    }

    /// The wanted processes that run and are not `traced`.
    pub fn all(&mut self, traced: &dyn Fn(u32) -> bool) -> Vec<u32> {
        let mut pids = self.members().unwrap_or_else(|| procfs::processes().collect());

        pids.retain(|&pid| !traced(pid) && self.matches(pid));
        pids
    }

    /// The pids among `execs` that are wanted, or were wanted while they ran.
    pub(super) fn among(&mut self, execs: &[UntracedExec]) -> Vec<u32> {
        let members = self.members();
        let wanted = execs.iter().filter(|exec| {
            let by_name = |name: &String| is_cut_from(&exec.name, name);
            let gone = || procfs::live_thread(exec.pid, |_| false).is_none();
            match &self.wanted {
                Wanted::All => true,
                Wanted::Names(names) if !names.iter().any(by_name) && gone() => false,
                Wanted::Names(_) => self.matches(exec.pid) || gone(),
                _ if self.groups.contains(&exec.cgroup) => true,
                Wanted::Cgroups(_) => members.as_ref().is_some_and(|it| it.contains(&exec.pid)),
                Wanted::Containers(_) | Wanted::Restarts(_) => self.matches(exec.pid),
            }
        });
        wanted.map(|exec| exec.pid).collect()
    }

    /// `None` unless cgroups are wanted.
    fn members(&mut self) -> Option<Vec<u32>> {
        let Wanted::Cgroups(paths) = &self.wanted else { return None };
        let (mounted, mut subtree) = (Hierarchies::mounted(), Subtree::default());
        paths.iter().filter_map(|path| mounted.find(path)).for_each(|folder| subtree.add(folder));
        self.groups = subtree.ids.into_iter().collect();
        Some(subtree.pids)
    }

    /// If cgroups are wanted, this is called only for their members.
    fn matches(&mut self, pid: u32) -> bool {
        match &mut self.wanted {
            Wanted::All | Wanted::Cgroups(_) => true,
            Wanted::Names(names) => names.iter().any(|name| is_named(pid, name)),
            Wanted::Restarts(followers) => {
                followers.iter_mut().any(|follower| follower.accepts(pid))
            }
            Wanted::Containers(wanted) => {
                let Some(container) = self.containers.of(pid) else { return false };
                let is_wanted = wanted.iter().any(|it| container.matches(it));
                if is_wanted {
                    self.learn_group(pid, &container.id);
                }
                is_wanted
            }
        }
    }

    fn learn_group(&mut self, pid: u32, container: &str) {
        if self.groups.len() >= MAX_GROUPS {
            self.groups.clear();
        }
        let mut groups = cgroup::of(pid).into_iter();
        let own =
            groups.find(|group| group.controllers.is_empty() && group.path.contains(container));
        let folder = own.and_then(|group| Hierarchies::mounted().folder(&group));
        self.groups.extend(folder.and_then(|folder| cgroup::id(&folder)));
    }
}

fn is_cut_from(kept: &[u8], name: &str) -> bool {
    kept == &name.as_bytes()[..name.len().min(NAME_LENGTH)]
}

/// By the name that `ps` shows, or by the file name of its program.
fn is_named(pid: u32, name: &str) -> bool {
    let kept = procfs::raw_name(pid, pid);
    let program =
        || procfs::program(pid).is_some_and(|path| path.file_name() == Some(name.as_ref()));
    if kept == name.as_bytes() || program() {
        return true;
    }
    // The whole of a long name is in the arguments: the first, or a script's after its interpreter.
    is_cut_from(&kept, name) && {
        let line = procfs::command_line(pid);
        let mut words = line.split(|&byte| byte == 0).take(3);
        words.any(|word| word.rsplit(|&byte| byte == b'/').next() == Some(name.as_bytes()))
    }
}

/// Completes a sentence that ends with "processes".
impl fmt::Display for Search {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (how, which): (_, Vec<_>) = match &self.wanted {
            Wanted::All => return out.write_str("of any name"),
            Wanted::Names(names) => ("named", names.iter().map(escape::text).collect()),
            Wanted::Cgroups(paths) => ("in cgroup", paths.iter().map(escape::text).collect()),
            Wanted::Containers(all) => {
                let short = |it: &String| {
                    escape::text(if it.len() == 64 {
                        it.get(..SHORT_CONTAINER_ID).unwrap_or(it)
                    } else {
                        it
                    })
                };
                ("in container", all.iter().map(short).collect())
            }
            Wanted::Restarts(followers) => (
                "started as",
                followers.iter().map(|it| format!("{} ({})", it.name, it.pid)).collect(),
            ),
        };
        write!(out, "{how} {}", which.join(" or "))
    }
}
