//! Bad input produces a one-line error with the cause and the fix, and destroys no data.

use std::{fs, process::Command};

use crate::harness::*;

pub fn assert_refused(command: &mut Command, status: i32, parts: [&str; 2]) {
    let output = command.output().unwrap();
    let message = text(&output.stderr);
    assert_eq!((output.status.code(), message.lines().count()), (Some(status), 1), "{output:?}");
    assert!(
        output.stdout.is_empty() && parts.iter().all(|part| message.contains(part)),
        "{output:?}"
    );
}

#[test]
fn missing_privilege_names_sudo() {
    let (dir, target) = (TestDir::of_nobody(), Running::ready("stacks on_cue"));
    for (option, named) in [
        ("--engine probe", "--engine probe needs root"),
        ("--event cpu", "--event needs root"),
        ("--pool usdt:app:take:usdt:app:give", "USDT markers needs root"),
    ] {
        assert_refused(&mut dir.tracer(&format!("run {option} -- echo ran")), 125, [named, "sudo"]);
    }
    assert_refused(
        &mut dir.tracer(&format!("attach -p {}", target.pid())),
        1,
        ["another user", "sudo"],
    );
    assert_refused(
        &mut TestDir::new().wrapped("unshare --map-root-user", "run --engine probe -- echo ran"),
        125,
        ["user namespace", "sudo"],
    );
    let files = fs::read_dir(&dir).unwrap().map(|it| it.unwrap().path());
    assert_eq!(files.filter(|it| it.extension().is_some_and(|it| it == "trace")).count(), 0);
}

#[test]
fn missing_process_is_named() {
    assert_refused(
        &mut TestDir::new().tracer("attach -p 99999999"),
        1,
        ["99999999", "no such process"],
    );
}

#[test]
fn kernel_without_btf_is_named_and_nothing_is_lost() {
    let dir = TestDir::new();
    fs::write(dir.path("old.trace"), "kept").unwrap();
    let script = format!(
        "mount -t tmpfs none /sys/kernel/btf && exec {} run --engine probe --record old.trace -o new -- echo ran",
        binary().display()
    );
    assert_refused(
        command("unshare --mount sh -c").arg(script).current_dir(&dir),
        125,
        ["BTF", "CONFIG_DEBUG_INFO_BTF"],
    );
    assert_eq!(fs::read_to_string(dir.path("old.trace")).unwrap(), "kept");
    assert!(!dir.path("new").exists());
}

#[test]
fn kernel_without_uprobes_is_named() {
    let script = format!(
        "mount -t tmpfs none /sys/bus/event_source && exec {} run --no-record --testing perf-links -- echo ran",
        binary().display()
    );
    assert_refused(
        command("unshare --mount sh -c").arg(script),
        125,
        ["refused a uprobe", "CONFIG_UPROBE_EVENTS"],
    );
}

#[test]
fn command_that_cannot_run_gets_the_statuses_of_env() {
    let dir = TestDir::new();
    fs::write(dir.path("plain"), "").unwrap();
    assert_refused(&mut dir.tracer("run -- no-such-program"), 127, ["no-such-program", "PATH"]);
    assert_refused(&mut dir.tracer("run -- ./plain"), 126, ["./plain", "permission denied"]);
    let make = "printf '#!/no/such/interpreter\\n' > script && chmod +x script";
    assert!(command("sh -c").arg(make).current_dir(&dir).status().unwrap().success());
    assert_refused(&mut dir.tracer("run -- ./script"), 127, ["./script", "interpreter"]);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2, "no recording is left");
}

#[test]
fn unwritable_output_is_refused_before_the_command_runs() {
    let dir = TestDir::new();
    assert_refused(
        &mut dir.tracer("run -o missing/report -- echo ran"),
        125,
        ["missing/report", "-o"],
    );
    assert_refused(
        &mut dir.tracer("run --record . -- echo ran"),
        125,
        ["is a directory", "--record"],
    );
    assert_refused(
        &mut dir.tracer("run --record same -o ./same -- echo ran"),
        125,
        ["overwrite", "different"],
    );
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn file_that_is_no_recording_is_refused() {
    let traced = run("", "demo");
    let dir = &traced.dir;
    fs::write(dir.path("empty"), "").unwrap();
    for file in ["it.json", "empty"] {
        assert_refused(
            &mut dir.tracer(&format!("report {file}")),
            1,
            ["not a recording", "tracer run"],
        );
    }
    assert_refused(&mut dir.tracer("report absent"), 1, ["absent", "no such file"]);
    assert_refused(&mut dir.tracer("report it.trace -o it.trace"), 1, ["overwrite", "-o"]);
    assert!(traced.report("").contains("Verdict: outlived"));
}

#[test]
fn wrong_usage_has_status_two() {
    for line in [
        "run",
        "attach",
        "attach -p 0",
        "run --sample lots true",
        "attach -p 99999999 --duration soon",
        "report x --view y",
    ] {
        assert_eq!(TestDir::new().tracer(line).output().unwrap().status.code(), Some(2), "{line}");
    }
}
