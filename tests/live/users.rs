//! Under sudo, commands and files are the caller's, and nobody else decides where root writes.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink},
    process::Command,
};

use crate::{bad_input::assert_refused, rig::*};

/// `nobody`, and a user that no system has.
const CALLER: u32 = 65534;
const STRANGER: u32 = 54321;

/// In a folder like `/tmp`.
fn shared() -> Bench {
    let bench = Bench::new();
    fs::set_permissions(&bench.0, Permissions::from_mode(0o1777)).unwrap();
    bench
}

fn under_sudo(bench: &Bench, line: &str) -> Command {
    let mut tracer = bench.tracer(line);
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
        let bench = shared();
        let line = format!("run --no-record -o it.json {option} -- sh -c");
        assert_eq!(output(under_sudo(&bench, &line).arg(script)).trim(), expected);
    }
    let bench = shared();
    assert_eq!(output(&mut under_sudo(&bench, "run -o it.json --user root -- id -u")), "0\n");
    let mut unknown = under_sudo(&bench, "run --user no-such-user -- id");
    assert_refused(&mut unknown, 125, ["no-such-user", "--user"]);
    let (private, _) = bench.own_copy("demo");
    fs::set_permissions(&private, Permissions::from_mode(0o700)).unwrap();
    let mut forbidden = under_sudo(&bench, &format!("run -- {private}"));
    assert_refused(&mut forbidden, 126, ["permission denied", "--user root"]);
}

#[test]
fn callers_command_is_traced_whole_on_both_engines() {
    for engine in ["probe", "gate"] {
        let bench = shared();
        let (program, _) = bench.own_copy("stacks");
        let line = format!("run {FILES} --engine {engine} --event cpu -- {program} deep 1");
        let output = under_sudo(&bench, &line).output().unwrap();
        let traced = bench.collect(output).exact();
        assert_eq!(traced.view("live").of("main;deep;leaf"), (1, 123));
        assert_eq!(traced.process()["engine"], engine);
    }
}

#[test]
fn new_files_are_the_callers_and_private_and_old_ones_stay_as_they_are() {
    let bench = shared();
    fs::write(bench.path("old.html"), "").unwrap();
    fs::set_permissions(bench.path("old.html"), Permissions::from_mode(0o644)).unwrap();
    output(&mut under_sudo(&bench, &format!("run {FILES} -- true")));
    output(&mut under_sudo(&bench, "report it.trace -o old.html"));
    output(&mut under_sudo(&bench, "gate install lib"));
    let target = Running::ready("stacks on_cue");
    let line = format!("agent -p {} --listen 127.0.0.1:0 --dir kept/here", target.pid());
    Running::logging(&mut under_sudo(&bench, &line)).expect("tracing ");
    let about = |name| bench.path(name).metadata().map(|it| (it.uid(), it.mode() & 0o777)).unwrap();
    assert_eq!(
        ["it.trace", "it.json", "kept/here", "old.html", "lib/libtracer_gate.so"].map(about),
        [(CALLER, 0o600), (CALLER, 0o600), (CALLER, 0o700), (0, 0o644), (0, 0o755)]
    );
}

#[test]
fn nothing_is_written_through_what_another_user_has_planted() {
    let (bench, target) = (shared(), Running::ready("stacks on_cue"));
    fs::create_dir(bench.path("precious")).unwrap();
    fs::write(bench.path("precious/file"), "kept").unwrap();
    for (link, to, owner) in [
        ("link", "precious/file", STRANGER),
        ("tracer.1", "precious/file", STRANGER),
        ("dangling", "precious/new", STRANGER),
        ("folder", "precious", STRANGER),
        ("ours", "link", 0),
        ("callers", "fine.json", CALLER),
    ] {
        symlink(to, bench.path(link)).unwrap();
        lchown(bench.path(link), Some(owner), None).unwrap();
    }
    fs::hard_link(bench.path("precious/file"), bench.path("hard")).unwrap();
    assert!(command("mkfifo").arg(bench.path("fifo")).status().unwrap().success());
    chown(bench.path("fifo"), Some(STRANGER), None).unwrap();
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
        assert_refused(&mut under_sudo(&bench, line), status, [cause, "another user"]);
    }
    assert_eq!(fs::read_dir(bench.path("precious")).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(bench.path("precious/file")).unwrap(), "kept");
    output(&mut under_sudo(&bench, "run --no-record -o callers -- true"));
    assert!(fs::read_to_string(bench.path("fine.json")).unwrap().contains("Verdict"));
}
