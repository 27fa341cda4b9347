//! Bad input gets one line with the cause and the fix, and loses nothing.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use crate::rig::*;

/// A copy of the tracer that the user `nobody` runs.
pub fn unprivileged(bench: &Bench, line: &str) -> Command {
    assert!(command("cp").arg(binary()).arg(bench.path("tracer")).status().unwrap().success());
    fs::set_permissions(&bench.0, fs::Permissions::from_mode(0o777)).unwrap();
    let mut tracer = Command::new(bench.path("tracer"));
    tracer.args(line.split(' ')).current_dir(&bench.0).uid(65534);
    tracer
}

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
    let (bench, target) = (Bench::new(), Running::ready("stacks on_cue"));
    assert_refused(&mut unprivileged(&bench, "run -- echo ran"), 125, ["CAP_SYS_ADMIN", "sudo"]);
    assert_refused(
        &mut unprivileged(&bench, &format!("attach -p {}", target.pid())),
        1,
        ["CAP_SYS_ADMIN", "sudo"],
    );
    assert_refused(
        &mut bench.wrapped("unshare --map-root-user", "run -- echo ran"),
        125,
        ["user namespace", "sudo"],
    );
    assert_eq!(unprivileged(&bench, "doctor").output().unwrap().status.code(), Some(1));
    assert_eq!(fs::read_dir(&bench.0).unwrap().count(), 1, "only the copy of the tracer");
}

#[test]
fn missing_process_is_named() {
    assert_refused(
        &mut Bench::new().tracer("attach -p 99999999"),
        1,
        ["99999999", "no such process"],
    );
}

#[test]
fn kernel_without_btf_is_named_and_nothing_is_lost() {
    let bench = Bench::new();
    fs::write(bench.path("old.trace"), "kept").unwrap();
    let script = format!(
        "mount -t tmpfs none /sys/kernel/btf && exec {} run --record old.trace -o new -- echo ran",
        binary().display()
    );
    assert_refused(
        command("unshare --mount sh -c").arg(script).current_dir(&bench.0),
        125,
        ["BTF", "CONFIG_DEBUG_INFO_BTF"],
    );
    assert_eq!(fs::read_to_string(bench.path("old.trace")).unwrap(), "kept");
    assert!(!bench.path("new").exists());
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
    let bench = Bench::new();
    fs::write(bench.path("plain"), "").unwrap();
    assert_refused(&mut bench.tracer("run -- no-such-program"), 127, ["no-such-program", "PATH"]);
    assert_refused(&mut bench.tracer("run -- ./plain"), 126, ["./plain", "permission denied"]);
    let make = "printf '#!/no/such/interpreter\\n' > script && chmod +x script";
    assert!(command("sh -c").arg(make).current_dir(&bench.0).status().unwrap().success());
    assert_refused(&mut bench.tracer("run -- ./script"), 127, ["./script", "interpreter"]);
    assert_eq!(fs::read_dir(&bench.0).unwrap().count(), 2, "no recording is left");
}

#[test]
fn unwritable_output_is_refused_before_the_command_runs() {
    let bench = Bench::new();
    assert_refused(
        &mut bench.tracer("run -o missing/report -- echo ran"),
        125,
        ["missing/report", "-o"],
    );
    assert_refused(
        &mut bench.tracer("run --record . -- echo ran"),
        125,
        ["is a directory", "--record"],
    );
    assert_refused(
        &mut bench.tracer("run --record same -o ./same -- echo ran"),
        125,
        ["overwrite", "different"],
    );
    assert_eq!(fs::read_dir(&bench.0).unwrap().count(), 0);
}

#[test]
fn file_that_is_no_recording_is_refused() {
    let traced = run("", "demo");
    let bench = &traced.bench;
    fs::write(bench.path("empty"), "").unwrap();
    for file in ["it.json", "empty"] {
        assert_refused(
            &mut bench.tracer(&format!("report {file}")),
            1,
            ["not a recording", "tracer run"],
        );
    }
    assert_refused(&mut bench.tracer("report absent"), 1, ["absent", "no such file"]);
    assert_refused(&mut bench.tracer("report it.trace -o it.trace"), 1, ["overwrite", "-o"]);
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
        assert_eq!(Bench::new().tracer(line).output().unwrap().status.code(), Some(2), "{line}");
    }
}
