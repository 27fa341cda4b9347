//! Turns the options that name a target into processes, or into a search for them.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracer_capture::capture::Search;
use tracer_format::{ids::SHORT_CONTAINER_ID, spelling, units::count};
use tracer_linux::{
    cgroup::Hierarchies,
    container::{Container, Containers},
    procfs,
};

use super::{args::Target, say};

/// The most processes that the `tracing` line names.
const MAX_NAMED: usize = 5;

pub enum Aim {
    Pids(Vec<u32>),
    Search(Search),
}

impl Aim {
    pub fn mode(&self) -> super::args::Mode {
        if let Self::Pids(_) = self { super::args::Mode::Attach } else { super::args::Mode::Search }
    }
}

/// The process that `pid` is, or is a thread of.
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
    /// With `patient`, a cgroup or container that is not there yet is waited for.
    pub fn aim(&self, patient: bool) -> Result<Aim> {
        let absent = |error: anyhow::Error, more: &str| match patient {
            true => {
                say(format!("warning: {error}; it is traced when it appears{more}"));
                Ok(())
            }
            false => Err(error),
        };
        Ok(Aim::Search(if self.all {
            Search::everything()
        } else if !self.name.is_empty() {
            // Where there is no such name, a path stands for its program.
            let is_name = |it: &str| procfs::processes().any(|pid| procfs::name(pid) == it);
            let name = |it: &String| match it.rsplit_once('/') {
                Some((_, program)) if !program.is_empty() && !is_name(it) => program.into(),
                _ => it.clone(),
            };
            Search::by_name(self.name.iter().map(name).collect())
        } else if !self.cgroup.is_empty() {
            let mounted = Hierarchies::mounted();
            for path in self.cgroup.iter().filter(|path| mounted.find(path).is_none()) {
                absent(no_cgroup(path), "")?;
            }
            Search::by_cgroup(self.cgroup.clone())
        } else if !self.container.is_empty() {
            let running = running_containers();
            let wanted =
                self.container.iter().map(|typed| find_container(typed, &running, &absent));
            Search::by_container(wanted.collect::<Result<_>>()?)
        } else {
            let mut pids = Vec::new();
            for &pid in &self.pid {
                let process =
                    find_process(pid).with_context(|| format!("cannot attach to {pid}"))?;
                pids.extend((!pids.contains(&process)).then_some(process));
            }
            return Ok(Aim::Pids(pids));
        }))
    }

    /// One word for it, as in a file's name.
    pub fn word(&self) -> String {
        let cgroup =
            self.cgroup.first().and_then(|path| Some(path.file_name()?.to_string_lossy().into()));
        let container =
            self.container.first().map(|it| it.chars().take(2 * SHORT_CONTAINER_ID).collect());
        let pid = self.pid.first().map(|&pid| procfs::name(procfs::process_of(pid).unwrap_or(pid)));
        pid.or(self.name.first().cloned()).or(cgroup).or(container).unwrap_or("all".into())
    }

    /// Whether more processes can come when all that are traced have ended.
    pub fn can_return(&self) -> bool {
        let mounted = Hierarchies::mounted();
        self.all || !self.name.is_empty() || self.cgroup.iter().any(|it| mounted.find(it).is_some())
    }

    /// What follows `tracing `. `wanted` is a search's words.
    pub fn announce(&self, pids: &[u32], wanted: Option<&str>) -> String {
        let names = pids.iter().map(|&pid| format!("{} (pid {pid})", procfs::name(pid)));
        let Some(wanted) = wanted else { return names.collect::<Vec<_>>().join(", ") };
        let now = match pids.len() {
            0 => format!("none yet{}", self.hint()),
            1..=MAX_NAMED => names.collect::<Vec<_>>().join(", "),
            many => format!("{} so far", count(many as u64)),
        };
        format!("processes {wanted}: {now}")
    }

    fn hint(&self) -> String {
        let others = || {
            procfs::processes()
                .filter(|&pid| pid != std::process::id() && procfs::usage(pid).is_some())
        };
        let near = self
            .name
            .first()
            .and_then(|it| spelling::nearest(it, others().map(procfs::name), 1).pop());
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
    all.map(|it| (it.id.clone(), it)).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// The name or the whole id to search by.
fn find_container(
    typed: &str,
    running: &[Container],
    absent: &dyn Fn(anyhow::Error, &str) -> Result<()>,
) -> Result<String> {
    // Kubernetes shows an id as `containerd://ID`.
    let typed = typed.rsplit("://").next().unwrap_or(typed);
    if running.iter().any(|it| it.is_named(typed)) {
        return Ok(typed.into());
    }
    let digits = typed.to_ascii_lowercase();
    let short = |it: &Container| it.id[..SHORT_CONTAINER_ID].to_owned();
    match &running.iter().filter(|it| it.id.starts_with(&digits)).collect::<Vec<_>>()[..] {
        [only] if !digits.is_empty() => return Ok(only.id.clone()),
        [] => {}
        several => {
            let ids: Vec<_> = several.iter().map(|it| short(it)).collect();
            bail!(
                "{typed} begins the ids of several containers ({}); give more of it",
                ids.join(", ")
            );
        }
    }
    let known = running.iter().flat_map(|it| [it.name.clone(), short(it)]);
    let fix = match spelling::nearest(typed, known, 1).pop() {
        Some(near) => format!("did you mean {near}?"),
        None if running.is_empty() => "none runs in the tracer's pid namespace".into(),
        None => "give an id from `docker ps`, `podman ps` or `crictl ps`".into(),
    };
    let is_short_id =
        digits.len() < SHORT_CONTAINER_ID && digits.bytes().all(|it| it.is_ascii_hexdigit());
    let later = if is_short_id {
        format!(
            "; an id that is waited for needs {SHORT_CONTAINER_ID} digits, so this is taken as a name"
        )
    } else {
        String::new()
    };
    absent(anyhow!("no running container is {typed} ({fix})"), &later)?;
    Ok(typed.into())
}
