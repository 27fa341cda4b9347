//! Turns the options that name a target into processes, or into a search for them.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracer_capture::Search;
use tracer_format::{ids::SHORT_CONTAINER_ID, spelling, units::count};
use tracer_linux::{
    cgroup::Hierarchies,
    container::{Container, Containers},
    procfs,
};

use super::{
    args::{Capture, Target},
    say,
};

/// The `tracing ...` line lists at most this many processes by name.
const MAX_NAMED: usize = 5;

pub enum Selection {
    Pids(Vec<u32>),
    Search(Search),
}

impl Selection {
    pub fn mode(&self) -> super::args::Mode {
        if let Self::Pids(_) = self { super::args::Mode::Attach } else { super::args::Mode::Search }
    }
}

/// Returns the process id for `pid`, which may be the id of any of its threads.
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

impl Target {
    /// With `wait_if_absent`, a cgroup or container that does not exist yet is only a warning.
    pub fn selection(&self, wait_if_absent: bool) -> Result<Selection> {
        let on_absent = |error: anyhow::Error, more: &str| match wait_if_absent {
            true => {
                say(format!("warning: {error}; it is traced when it appears{more}"));
                Ok(())
            }
            false => Err(error),
        };
        Ok(Selection::Search(if self.all {
            tracer_capture::backend::ebpf::check_privilege()?;
            Search::everything()
        } else if !self.name.is_empty() {
            // A path means its file name, unless a process has the whole path as its name.
            let is_name = |text: &str| procfs::processes().any(|pid| procfs::name(pid) == text);
            let name = |given: &String| match given.rsplit_once('/') {
                Some((_, program)) if !program.is_empty() && !is_name(given) => program.into(),
                _ => given.clone(),
            };
            Search::by_name(self.name.iter().map(name).collect())
        } else if !self.cgroup.is_empty() {
            let mounted = Hierarchies::mounted();
            for path in self.cgroup.iter().filter(|path| mounted.find(path).is_none()) {
                on_absent(no_cgroup(path), "")?;
            }
            Search::by_cgroup(self.cgroup.clone())
        } else if !self.container.is_empty() {
            let running = running_containers();
            let wanted =
                self.container.iter().map(|typed| find_container(typed, &running, &on_absent));
            Search::by_container(wanted.collect::<Result<_>>()?)
        } else {
            let mut pids = Vec::new();
            for &pid in &self.pid {
                let process =
                    find_process(pid).with_context(|| format!("cannot attach to {pid}"))?;
                pids.extend((!pids.contains(&process)).then_some(process));
            }
            return Ok(Selection::Pids(pids));
        }))
    }

    /// Warns, at most once, if the trace slows processes that the user has not named.
    pub fn warn_of_cost_to_others(&self, capture: &Capture) {
        if self.all {
            say("warning: --all traces every process that it can see, so each of them pays for it");
        } else {
            capture.warn_of_cost_to_others();
        }
    }

    /// A one-word name for the target, used in file names and as the default service name.
    pub fn short_name(&self) -> String {
        let cgroup =
            self.cgroup.first().and_then(|path| Some(path.file_name()?.to_string_lossy().into()));
        let container =
            self.container.first().map(|id| id.chars().take(2 * SHORT_CONTAINER_ID).collect());
        let pid = self.pid.first().map(|&pid| procfs::name(procfs::process_of(pid).unwrap_or(pid)));
        pid.or(self.name.first().cloned()).or(cgroup).or(container).unwrap_or("all".into())
    }

    /// Whether new processes can still match after all traced processes have ended.
    pub fn can_match_again(&self) -> bool {
        let mounted = Hierarchies::mounted();
        self.all
            || !self.name.is_empty()
            || self.cgroup.iter().any(|path| mounted.find(path).is_some())
    }

    /// The text that follows `tracing ` in the opening message. `wanted` describes the search, if
    /// any.
    pub fn describe(&self, pids: &[u32], wanted: Option<&str>) -> String {
        let names = pids.iter().map(|&pid| format!("{} (pid {pid})", procfs::name(pid)));
        let Some(wanted) = wanted else { return names.collect::<Vec<_>>().join(", ") };
        let now = match pids.len() {
            0 => format!("none yet{}", self.spelling_hint()),
            1..=MAX_NAMED => names.collect::<Vec<_>>().join(", "),
            many => format!("{} so far", count(many as u64)),
        };
        format!("processes {wanted}: {now}")
    }

    pub fn spelling_hint(&self) -> String {
        let others = || {
            procfs::processes()
                .filter(|&pid| pid != std::process::id() && procfs::usage(pid).is_some())
        };
        let near = self
            .name
            .first()
            .and_then(|name| spelling::nearest(name, others().map(procfs::name), 1).pop());
        near.filter(|near| !self.name.contains(near))
            .map(|name| format!(", though one is named {name}"))
            .unwrap_or_default()
    }
}

fn no_cgroup(path: &Path) -> anyhow::Error {
    anyhow!(
        "there is no cgroup {}; give a folder under /sys/fs/cgroup, or a path from /proc/PID/cgroup",
        path.display()
    )
}

fn running_containers() -> Vec<Container> {
    let mut containers = Containers::default();
    let all = procfs::processes().filter_map(|pid| containers.of(pid));
    all.map(|container| (container.id.clone(), container))
        .collect::<BTreeMap<_, _>>()
        .into_values()
        .collect()
}

/// Returns the name or the full id to search by.
fn find_container(
    typed: &str,
    running: &[Container],
    on_absent: &dyn Fn(anyhow::Error, &str) -> Result<()>,
) -> Result<String> {
    // Kubernetes shows an id as `containerd://ID`.
    let typed = typed.rsplit("://").next().unwrap_or(typed);
    if running.iter().any(|container| container.is_named(typed)) {
        return Ok(typed.into());
    }
    let digits = typed.to_ascii_lowercase();
    let short = |container: &Container| container.id[..SHORT_CONTAINER_ID].to_owned();
    match &running.iter().filter(|container| container.id.starts_with(&digits)).collect::<Vec<_>>()
        [..]
    {
        [only] if !digits.is_empty() => return Ok(only.id.clone()),
        [] => {}
        several => {
            let ids: Vec<_> = several.iter().map(|container| short(container)).collect();
            bail!(
                "{typed} matches the ids of several containers ({}); give more of the id",
                ids.join(", ")
            );
        }
    }
    let known = running.iter().flat_map(|container| [container.name.clone(), short(container)]);
    let fix = match spelling::nearest(typed, known, 1).pop() {
        Some(near) => format!("did you mean {near}?"),
        None if running.is_empty() => "none runs in the tracer's pid namespace".into(),
        None => "give an id from `docker ps`, `podman ps` or `crictl ps`".into(),
    };
    let is_short_id =
        digits.len() < SHORT_CONTAINER_ID && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    let later = if is_short_id {
        format!(
            "; an id that is waited for needs {SHORT_CONTAINER_ID} digits, so this is taken as a name"
        )
    } else {
        String::new()
    };
    on_absent(anyhow!("no running container is {typed} ({fix})"), &later)?;
    Ok(typed.into())
}
