//! Temporary cgroups for a test, on hosts with cgroup v1 or v2.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{Running, command, words};

pub struct Cgroup {
    pub path: PathBuf,
}

const ROOT: &str = "/sys/fs/cgroup";

impl Cgroup {
    fn under(parent: &Path) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let folder = parent.join(format!(
            "tracer-test-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Relaxed)
        ));
        fs::create_dir(&folder).unwrap();
        Self { path: folder }
    }

    /// Creates a cgroup in the v2 hierarchy.
    pub fn new() -> Self {
        let hybrid = Path::new(ROOT).join("unified");
        Self::under(if hybrid.exists() { &hybrid } else { Path::new(ROOT) })
    }

    pub fn child(&self) -> Self {
        Self::under(&self.path)
    }

    /// Creates a cgroup with a memory limit, in the hierarchy that has the memory controller.
    pub fn limited(bytes: u64) -> Self {
        let ours = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (group, limit) = match ours.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, path)) => {
                (Self::under(Path::new(&format!("{ROOT}/memory{path}"))), "memory.limit_in_bytes")
            }
            None => {
                fs::write(format!("{ROOT}/cgroup.subtree_control"), "+memory").unwrap();
                (Self::new(), "memory.max")
            }
        };
        fs::write(group.path.join(limit), bytes.to_string()).unwrap();
        // Where there is swap, the limit would only push memory out to it.
        let _ = fs::write(group.path.join("memory.swap.max"), "0");
        let _ = fs::write(group.path.join("memory.swappiness"), "0");
        group
    }

    pub fn command(&self, line: &str) -> Command {
        let mut shell = command("sh -c");
        shell.arg(r#"echo $$ > "$0/cgroup.procs" && exec "$@""#).arg(&self.path).args(words(line));
        shell
    }

    pub fn ready(&self, line: &str) -> Running {
        let mut running = Running::spawn(&mut self.command(line));
        running.expect("ready");
        running
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}
