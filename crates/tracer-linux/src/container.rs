//! Finds a process's container from its cgroup, and the container's name, without asking a daemon.

use std::{io::Read, path::Path};

use rustc_hash::FxHashMap;
use serde_json::Value;
use tracer_format::{escape, ids::SHORT_CONTAINER_ID};

use crate::{
    cgroup,
    procfs::{self, Root, open_regular},
};

/// The cache of names is cleared when it reaches this size.
const MAX_CACHED_NAMES: usize = 1024;
const MAX_STATE_FILE: u64 = 16 << 20;
const MAX_HOST_NAME: u64 = 253;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    /// 64 hexadecimal digits.
    pub id: String,
    /// Empty if unknown.
    pub runtime: &'static str,
    /// Empty if unknown.
    pub name: String,
}

impl Container {
    /// Whether `wanted` is the container's name or a prefix of its id. A prefix shorter than
    /// [`SHORT_CONTAINER_ID`] is refused, because it could also match a container that starts
    /// later.
    pub fn matches(&self, wanted: &str) -> bool {
        self.is_named(wanted) || (wanted.len() >= SHORT_CONTAINER_ID && self.id.starts_with(wanted))
    }

    /// A container in a pod matches both `POD/CONTAINER` and `CONTAINER`.
    pub fn is_named(&self, name: &str) -> bool {
        !name.is_empty() && (self.name == name || self.name.rsplit('/').next() == Some(name))
    }
}

#[derive(Default)]
pub struct Containers {
    names: FxHashMap<String, String>,
}

impl Containers {
    /// The container of a task. If containers are nested, this is the innermost.
    pub fn of(&mut self, task: u32) -> Option<Container> {
        let (id, runtime) = cgroup::of(task).iter().find_map(|group| identify(&group.path))?;
        if self.names.len() >= MAX_CACHED_NAMES {
            self.names.clear();
        }
        let name = self.names.get(&id).cloned().or_else(|| name(task, &id));
        self.names.extend(name.clone().map(|name| (id.clone(), name)));
        Some(Container { id, runtime, name: name.unwrap_or_default() })
    }
}

/// Extracts the container id and the runtime from a cgroup path. Runtimes name the group `ID`,
/// `PREFIX-ID` or `PREFIX-ID.scope`, and containerd also uses colons. The group of conmon, the
/// container's monitor, has the id too and is skipped.
fn identify(path: &str) -> Option<(String, &'static str)> {
    const RUNTIMES: [(&str, &str); 5] = [
        ("libpod", "podman"),
        ("crio", "cri-o"),
        ("containerd", "containerd"),
        ("docker", "docker"),
        ("kubepods", "cri"),
    ];
    path.rsplit('/').filter(|group| !group.contains("conmon-")).find_map(|group| {
        let id = group.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
        let mentioned = |text: &str| {
            RUNTIMES.iter().find_map(|&(marker, runtime)| text.contains(marker).then_some(runtime))
        };
        let runtime = mentioned(group).or_else(|| mentioned(path)).unwrap_or_default();
        (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| (id.into(), runtime))
    })
}

fn name(task: u32, id: &str) -> Option<String> {
    let name = in_kubernetes(task).or_else(|| in_docker(id)).or_else(|| in_podman(id));
    name.map(escape::text)
}

/// Returns `POD/CONTAINER`. The kubelet mounts a file from a folder named after the container, and
/// a pod's host name is the pod's name.
fn in_kubernetes(task: u32) -> Option<String> {
    let container = procfs::mounts(&task.to_string()).into_iter().find_map(|mount| {
        let parts: Vec<_> = mount.root.split('/').collect();
        let [.., "pods", _, "containers", name, _] = parts[..] else { return None };
        Some(name.to_owned())
    })?;
    let mut pod = String::new();
    let file = Root::of(task).and_then(|root| root.open(Path::new("/etc/hostname")));
    Some(match file.and_then(|file| file.take(MAX_HOST_NAME).read_to_string(&mut pod)) {
        Ok(1..) => format!("{}/{container}", pod.trim()),
        _ => container,
    })
}

/// Reads a container engine's state file, if it is at its default path in our mount namespace.
fn state(path: &str) -> Option<Value> {
    let file = open_regular(Path::new(path)).ok()?.take(MAX_STATE_FILE);
    serde_json::from_reader(std::io::BufReader::new(file)).ok()
}

fn in_docker(id: &str) -> Option<String> {
    let state = state(&format!("/var/lib/docker/containers/{id}/config.v2.json"))?;
    Some(state["Name"].as_str()?.trim_start_matches('/').into())
}

fn in_podman(id: &str) -> Option<String> {
    let lists = ["overlay", "vfs", "btrfs"].into_iter().flat_map(|driver| {
        ["containers", "volatile-containers"]
            .map(|list| format!("/var/lib/containers/storage/{driver}-containers/{list}.json"))
    });
    lists.filter_map(|path| state(&path)).find_map(|list| {
        let entry = list.as_array()?.iter().find(|entry| entry["id"] == id)?;
        Some(entry["names"][0].as_str()?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::identify;

    #[test]
    fn id_is_found_in_each_runtimes_group_but_not_in_its_monitors() {
        let id = "0123456789abcdef".repeat(4);
        for (path, runtime) in [
            ("/docker/ID", Some("docker")),
            ("/system.slice/docker-ID.scope", Some("docker")),
            ("/../docker-ID.scope", Some("docker")),
            ("/machine.slice/libpod-ID.scope/container", Some("podman")),
            ("/libpod_parent/libpod-ID", Some("podman")),
            ("/kubepods/burstable/pod12-34/ID", Some("cri")),
            ("/kubepods.slice/kubepods-pod1.slice/cri-containerd-ID.scope", Some("containerd")),
            ("/system.slice/kubepods-pod1.slice:cri-containerd:ID", Some("containerd")),
            ("/kubepods.slice/crio-ID.scope", Some("cri-o")),
            ("/default/ID", Some("")),
            ("/machine.slice/libpod-conmon-ID.scope", None),
            ("/system.slice/docker.service", None),
        ] {
            assert_eq!(
                identify(&path.replace("ID", &id)),
                runtime.map(|runtime| (id.clone(), runtime)),
                "{path}"
            );
        }
    }
}
