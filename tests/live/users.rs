//! Under sudo, commands run as the calling user and files belong to that user. No other user can
//! redirect what root writes. Without sudo, a user attaches to their own processes only.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink},
    process::Command,
};

use nix::sys::signal::Signal;

use crate::{bad_input::assert_refused, harness::*};

/// The uid of `nobody`. [`OTHER_USER`] is a uid that no system has.
const CALLER: u32 = 65534;
const OTHER_USER: u32 = 54321;

/// A test folder that is world-writable and sticky, like `/tmp`.
fn shared() -> TestDir {
    let dir = TestDir::new();
    fs::set_permissions(&dir, Permissions::from_mode(0o1777)).unwrap();
    dir
}

fn under_sudo(dir: &TestDir, line: &str) -> Command {
    let mut tracer = dir.tracer(line);
    tracer.envs(["SUDO_UID", "SUDO_GID"].map(|key| (key, CALLER.to_string()))).env("HOME", "/root");
    tracer
}

#[test]
fn command_runs_as_the_caller_unless_told_otherwise() {
    let script =
        "echo $(id -u) $(id -G) $USER $HOME $(grep CapPrm /proc/self/status | grep -c '[1-9]')";
    for (option, expected) in [
        ("", "65534 65534 nobody /nonexistent 0"),
        ("--user daemon", "1 1 daemon /usr/sbin 0"),
        ("--user 54321:7", "54321 7 0"),
    ] {
        let dir = shared();
        let line = format!("run --no-record -o it.json {option} -- sh -c");
        assert_eq!(output(under_sudo(&dir, &line).arg(script)).trim(), expected);
    }
    let dir = shared();
    assert_eq!(output(&mut under_sudo(&dir, "run -o it.json --user root -- id -u")), "0\n");
    let mut unknown = under_sudo(&dir, "run --user no-such-user -- id");
    assert_refused(&mut unknown, 125, ["no-such-user", "--user"]);
    let private = dir.unique_copy("demo").path;
    fs::set_permissions(&private, Permissions::from_mode(0o700)).unwrap();
    let mut forbidden = under_sudo(&dir, &format!("run -- {private}"));
    assert_refused(&mut forbidden, 126, ["permission denied", "--user root"]);
}

#[test]
fn callers_command_is_traced_whole_on_both_engines() {
    for engine in ["probe", "gate"] {
        let dir = shared();
        let program = dir.unique_copy("stacks").path;
        let line = format!("run {FILES} --engine {engine} --event cpu -- {program} deep 1");
        let output = under_sudo(&dir, &line).output().unwrap();
        let traced = dir.collect(output).exact();
        assert_eq!(traced.view("live").of("main;deep;leaf"), (1, 123));
        assert_eq!(traced.process()["engine"], engine);
    }
}

#[test]
fn new_files_are_the_callers_and_private_and_old_ones_stay_as_they_are() {
    let dir = shared();
    fs::write(dir.path("old.html"), "").unwrap();
    fs::set_permissions(dir.path("old.html"), Permissions::from_mode(0o644)).unwrap();
    output(&mut under_sudo(&dir, &format!("run {FILES} -- true")));
    output(&mut under_sudo(&dir, "report it.trace -o old.html"));
    output(&mut under_sudo(&dir, "gate install lib"));
    let target = Running::ready("stacks on_cue");
    let line = format!("agent -p {} --listen 127.0.0.1:0 --dir kept/here", target.pid());
    Running::logging(&mut under_sudo(&dir, &line)).expect("tracing ");
    let about = |name| dir.path(name).metadata().map(|it| (it.uid(), it.mode() & 0o777)).unwrap();
    assert_eq!(
        ["it.trace", "it.json", "kept/here", "old.html", "lib/libtracer_gate.so"].map(about),
        [(CALLER, 0o600), (CALLER, 0o600), (CALLER, 0o700), (0, 0o644), (0, 0o755)]
    );
}

#[test]
fn nothing_is_written_through_what_another_user_has_planted() {
    let (dir, target) = (shared(), Running::ready("stacks on_cue"));
    fs::create_dir(dir.path("precious")).unwrap();
    fs::write(dir.path("precious/file"), "kept").unwrap();
    for (link, to, owner) in [
        ("link", "precious/file", OTHER_USER),
        ("tracer.1", "precious/file", OTHER_USER),
        ("dangling", "precious/new", OTHER_USER),
        ("folder", "precious", OTHER_USER),
        ("ours", "link", 0),
        ("callers", "fine.json", CALLER),
    ] {
        symlink(to, dir.path(link)).unwrap();
        lchown(dir.path(link), Some(owner), None).unwrap();
    }
    fs::hard_link(dir.path("precious/file"), dir.path("hard")).unwrap();
    assert!(command("mkfifo").arg(dir.path("fifo")).status().unwrap().success());
    chown(dir.path("fifo"), Some(OTHER_USER), None).unwrap();
    let agent = format!("agent -p {} --listen 127.0.0.1:0 --dir folder/new", target.pid());
    for (line, status, cause) in [
        ("run -o link -- true", 125, "link is a symbolic link"),
        ("run --record dangling -- true", 125, "dangling is a symbolic link"),
        ("run -o folder/file -- true", 125, "folder is a symbolic link"),
        ("run -o ours -- true", 125, "link is a symbolic link"),
        ("run -o hard -- true", 125, "hard is a hard link"),
        ("run -o fifo -- true", 125, "fifo is a file"),
        ("gate install folder", 1, "folder is a symbolic link"),
        ("man .", 1, "tracer.1 is a symbolic link"),
        (&agent, 1, "folder is a symbolic link"),
    ] {
        assert_refused(&mut under_sudo(&dir, line), status, [cause, "another user"]);
    }
    assert_eq!(fs::read_dir(dir.path("precious")).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(dir.path("precious/file")).unwrap(), "kept");
    output(&mut under_sudo(&dir, "run --no-record -o callers -- true"));
    assert!(fs::read_to_string(dir.path("fine.json")).unwrap().contains("Verdict"));
}

/// Starts a program as `nobody`, and attaches to it as that user.
fn attach_as_nobody(dir: TestDir, command: &mut Command) -> (Running, Attached) {
    let target = Running::ready_from(command);
    let attached = dir.attach(&format!("-p {}", target.pid()));
    (target, attached)
}

#[test]
fn user_attaches_to_their_own_process_and_follows_its_fork() {
    let dir = TestDir::of_nobody();
    let mut command = dir.command("gate_target forks");
    let (mut target, attached) = attach_as_nobody(dir, &mut command);
    target.resume();
    let child = target.expect("child ")[6..].trim().parse().unwrap();
    target.expect("ready");
    eventually("the child is traced", || {
        by_pid(&attached.report_so_far(), child)["engine"] == "gate"
    });
    target.step();
    let traced = attached.stop(Signal::SIGINT);
    assert_eq!(traced.view("live").of("in_child"), (7, 1400));
    assert_eq!(traced.processes().len(), 2);
    assert_restored(target.pid());
    assert_restored(child);
    target.finish();
}

#[test]
fn user_follows_an_exec_of_their_own_process() {
    let dir = TestDir::of_nobody();
    let program = dir.copy("attached");
    let script = format!("echo ready; read line; exec {} leaks_on_cue", program.display());
    let mut command = dir.command("sh -c");
    let (mut target, attached) = attach_as_nobody(dir, command.arg(script));
    target.step();
    eventually("the new program is traced", || {
        attached.report_so_far()["processes"][1]["engine"] == "gate"
    });
    target.step();
    assert_unharmed(target);
    let traced = attached.wait();
    assert_eq!(traced.processes()[0]["end"]["kind"], "exec");
    assert_eq!(traced.view("live").of("leaks"), (7, 1400));
}

#[test]
fn attach_that_needs_root_says_why() {
    let dir = TestDir::of_nobody();
    let own = |line| Running::ready_from(&mut dir.command(line));
    for (target, options, cause) in [
        (Running::ready("attached leaks_on_cue"), "", "another user"),
        (own("attached leaks_on_cue"), "--engine probe", "eBPF needs root"),
        (own("attached dies_at_memfd_create"), "", "seccomp"),
    ] {
        let line = format!("attach -p {} --duration 1s {options}", target.pid());
        assert_refused(&mut dir.tracer(&line), 1, [cause, "sudo"]);
        assert_restored(target.pid());
        assert_unharmed(target);
    }
}
