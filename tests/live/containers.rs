//! Traces real containers under podman and runc, from the host and from a sidecar that runs
//! tracer's image.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

/// The same privileges as the manifests in `deploy/` grant.
const PRIVILEGES: &str = "--cap-drop all --cap-add SYS_ADMIN,SYS_PTRACE,DAC_OVERRIDE --read-only --security-opt no-new-privileges";

fn podman(line: &str) -> Command {
    command(&format!("podman --runtime runc --cgroup-manager cgroupfs {line}"))
}

fn run_in(options: &str) -> Command {
    podman(&format!(
        "run --network none --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 {options}"
    ))
}

/// A container with a leaking musl program that runs as an unprivileged user. Dropping it also
/// removes its images and sidecars.
struct Pod {
    dir: TestDir,
    name: String,
    id: String,
}

impl Pod {
    fn start() -> Self {
        Self::prepared(|_| String::new())
    }

    /// `prepare` runs after the images are built, and returns more options for the container.
    fn prepared(prepare: impl FnOnce(&Self) -> String) -> Self {
        let dir = TestDir::new();
        let name =
            format!("tracer-test{}", dir.as_ref().file_name().unwrap().display()).to_lowercase();
        let place = |from: &Path, to: &str| {
            fs::create_dir_all(dir.path(to).parent().unwrap()).unwrap();
            fs::copy(from, dir.path(to)).unwrap();
        };
        // The host has another program at this path.
        place(&programs().join("service-musl"), "app/usr/bin/env");
        place(Path::new("/lib/ld-musl-x86_64.so.1"), "app/lib/ld-musl-x86_64.so.1");
        fs::write(dir.path("app/Containerfile"), "FROM scratch\nCOPY . /\n").unwrap();
        let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        place(&binary(), "tracer/target/x86_64-unknown-linux-gnu/release/tracer");
        place(&workspace.join("deploy/Containerfile"), "tracer/Containerfile");
        place(&workspace.join(".dockerignore"), "tracer/.dockerignore");
        let mut pod = Self { dir, name, id: String::new() };
        for image in ["app", "tracer"] {
            output(
                podman(&format!("build --quiet --no-cache --tag {}-{image} ./{image}", pod.name))
                    .current_dir(&pod.dir),
            );
        }
        let line = format!(
            "--detach {1} --name {0} --user 1000 {0}-app /usr/bin/env leaks 16",
            pod.name,
            prepare(&pod)
        );
        pod.id = output(&mut run_in(&line)).trim().into();
        pod
    }

    fn pid(&self) -> u32 {
        output(&mut podman(&format!("inspect --format {{{{.State.Pid}}}} {}", self.id)))
            .trim()
            .parse()
            .unwrap()
    }

    fn sidecar(&self, options: &str, arguments: &str) -> Command {
        let name = &self.name;
        run_in(&format!("--pid container:{name} {PRIVILEGES} {options} {name}-tracer {arguments}"))
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let name = &self.name;
        drop(podman(&format!("rm --force --depend --time 0 {name}")).output());
        drop(podman(&format!("rmi --force {name}-app {name}-tracer")).output());
    }
}

#[track_caller]
fn assert_leak(process: &Value, pod: &Pod, pid: u32) {
    assert_eq!([&process["pid"], &process["threads"][0]["tid"]], [pid, pid], "{process:#}");
    assert_eq!([&process["allocators"][0], &process["verdict"]["kind"]], ["musl", "heap-growth"]);
    assert_eq!(
        [&process["container"]["id"], &process["container"]["runtime"]],
        [&*pod.id, "podman"]
    );
    let stack = process["findings"][0]["stack"].as_array().unwrap();
    assert_eq!(stack[stack.len() - 3..], ["main", "leaks", "leak_session"]);
}

#[test]
fn host_finds_a_container_by_id_or_name_and_reads_its_own_files() {
    let pod = Pod::start();
    let pid = pod.pid();
    let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
    assert!(mounts.lines().any(|it| it.contains(" / / ") && it.contains("- overlay")), "{mounts}");
    let traced = attach_to(&format!("--container {} --duration 2s", &pod.id[..8])).wait();
    assert_eq!(traced.processes().len(), 1);
    assert_leak(traced.process(), &pod, pid);
    assert!(traced.report("").contains(&format!("env (pid {pid}, container {})", pod.name)));

    let attached = attach_to(&format!("--container {}", pod.name));
    output(&mut podman(&format!("exec --detach {} /usr/bin/env serves", pod.id)));
    let is_traced = |it: &Value| it["pid"] != pid && it["allocators"][0] == "musl";
    eventually("a later process is traced", || {
        attached.report_so_far()["processes"]
            .as_array()
            .is_some_and(|all| all.iter().any(is_traced))
    });
    signal(pid, Signal::SIGKILL);
    assert_eq!(by_pid(&attached.wait().json, pid)["end"]["signal"], 9);
}

#[test]
fn sidecar_agent_names_the_leak_with_two_capabilities() {
    let pod = Pod::start();
    fs::create_dir(pod.dir.path("kept")).unwrap();
    let options = format!(
        "--rm --volume {}:/recordings --env TRACER_DIR=/recordings",
        pod.dir.path("kept").display()
    );
    let mut sidecar = Running::logging(&mut pod.sidecar(&options, "agent --name env"));
    sidecar.expect("tracing processes named env: env (pid 1)");
    let report = || {
        let recording = fs::read_dir(pod.dir.path("kept")).unwrap().next().unwrap().unwrap().path();
        serde_json::from_slice::<Value>(
            &pod.dir.tracer("report --format json").arg(recording).output().unwrap().stdout,
        )
    };
    eventually("the container grows", || {
        report().is_ok_and(|it| it["processes"][0]["live"]["blocks"].as_u64() > Some(100))
    });
    signal(sidecar.pid(), Signal::SIGTERM);
    sidecar.finish();
    assert_leak(&report().unwrap()["processes"][0], &pod, 1);
}

/// Mirrors the `kubectl debug` recipe and the privileges of the DaemonSet.
#[test]
fn recording_comes_out_of_a_debug_container_or_one_with_the_hosts_pids() {
    let pod = Pod::start();
    let idle = output(&mut pod.sidecar("--detach --interactive", "report -"));
    let in_pod = podman(&format!("exec {idle} /tracer attach --pid 1 --duration 2s --record -"));
    let line = format!(
        "--rm --pid host {PRIVILEGES} {}-tracer attach --container {} --duration 2s --record -",
        pod.name, pod.id
    );
    for (mut tracer, pid) in [(in_pod, 1), (run_in(&line), pod.pid())] {
        output(tracer.stdout(fs::File::create(pod.dir.path("it.trace")).unwrap()));
        let report: Value =
            serde_json::from_str(&output(&mut pod.dir.tracer("report it.trace --format json")))
                .unwrap();
        assert_leak(&report["processes"][0], &pod, pid);
    }
}

#[test]
fn sidecar_uses_the_gate_that_an_init_container_installed() {
    let pod = Pod::prepared(|pod| {
        let volume = format!("--volume {}:/gate", pod.dir.path("gate").display());
        output(command("mkdir -m 777").arg(pod.dir.path("gate")));
        let init = format!(
            "--rm --user 65534 --cap-drop all --read-only {volume} {}-tracer gate install /gate",
            pod.name
        );
        format!("{volume}:ro --env LD_PRELOAD={}", output(&mut run_in(&init)).trim())
    });
    let line = "attach --pid 1 --duration 1s --no-record --format json";
    let report: Value = serde_json::from_str(&output(&mut pod.sidecar("--rm", line))).unwrap();
    assert_eq!(report["processes"][0]["engine"], "gate", "{report:#}");
    assert!(has_blocks(&report, 1));
    assert!(!maps(pod.pid()).contains("memfd:tracer-gate"));
}
