//! Streams, signals, exit statuses and files.

use std::{fs, process::Stdio};

use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn run_leaves_the_streams_and_the_status_to_the_command() {
    let dir = TestDir::new();
    fs::write(dir.path("input"), "in\n").unwrap();
    let mut tracer = dir.tracer("run --no-record -- sh -c");
    let output = tracer
        .arg("cat; exit 7")
        .stdin(fs::File::open(dir.path("input")).unwrap())
        .output()
        .unwrap();
    assert_eq!((output.status.code(), text(&output.stdout).as_str()), (Some(7), "in\n"));
    assert!(text(&output.stderr).contains("Verdict: ") && !output.stderr.contains(&0x1b));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
pub fn run_passes_a_signal_on_and_reports() {
    for sent in [Signal::SIGINT, Signal::SIGTERM] {
        let dir = TestDir::new();
        let mut tracer = Running::spawn(
            &mut dir.tracer("run --no-record -o it.json -- processes leaks_steadily"),
        );
        tracer.expect("ready");
        signal(tracer.pid(), sent);
        let status = tracer.child.wait().unwrap();
        assert_eq!(status.code(), Some(128 + sent as i32));
        let traced =
            dir.collect(std::process::Output { status, stdout: Vec::new(), stderr: Vec::new() });
        assert_eq!(traced.process()["end"]["signal"], sent as i32);
    }
}

#[test]
pub fn job_control_stops_and_continues_a_command() {
    let script = "(while ! grep -qi 'stop' /proc/$$/status; do sleep 0.05; done; sleep 0.2; echo stopped; kill -CONT $$) & \
                  kill -STOP $$; echo continued; wait";
    let traced = TestDir::new().run_with("", "sh -c", |it| it.arg(script));
    assert_eq!(text(&traced.output.stdout), "stopped\ncontinued\n");
}

#[test]
fn every_end_of_an_attach_gives_a_full_report() {
    let target = Running::ready("processes leaks_steadily");
    let growing = |attached: Attached| {
        eventually("the target has grown", || {
            attached.report_so_far()["processes"][0]["live"]["blocks"].as_u64() > Some(0)
        });
        attached
    };
    let timed = attach("--duration 2s --max-overhead off", target.pid()).wait();
    assert_eq!(timed.verdict(), "heap-growth", "{:#}", timed.json);
    let [interrupted, terminated] =
        [Signal::SIGINT, Signal::SIGTERM].map(|it| growing(attach("", target.pid())).stop(it));
    let attached = growing(attach("", target.pid()));
    drop(target);
    for (traced, end) in [
        (timed, "detach"),
        (interrupted, "detach"),
        (terminated, "detach"),
        (attached.wait(), "signal"),
    ] {
        assert_eq!(
            (&traced.process()["end"]["kind"], &traced.json["window"]["complete"]),
            (&end.into(), &true.into())
        );
        assert!(traced.view("live").of("leaks_steadily").blocks > 0);
    }
}

#[test]
fn idle_process_is_not_called_clean() {
    let target = Running::ready("stacks on_cue");
    assert_eq!(attach("--duration 100ms", target.pid()).wait().verdict(), "unknown");
}

#[test]
fn several_pids_are_traced_together() {
    let mut targets = [(); 2].map(|()| Running::ready("stacks on_cue"));
    let attached = attach(&format!("-p {}", targets[1].pid()), targets[0].pid());
    targets.iter_mut().for_each(Running::finish);
    let traced = attached.wait().exact();
    let seen: Vec<_> = traced
        .processes()
        .iter()
        .map(|it| (number(&it["pid"]) as u32, amount(&it["live"])))
        .collect();
    assert_eq!(
        seen,
        targets.each_ref().map(|target| (target.pid(), Amount { blocks: 1, bytes: 123 }))
    );
}

#[test]
fn default_recording_never_replaces_a_file() {
    let dir = TestDir::new();
    let runs =
        [(); 3].map(|()| dir.tracer("run -- stacks deep 1").stderr(Stdio::null()).spawn().unwrap());
    assert!(runs.into_iter().all(|mut run| run.wait().unwrap().success()));
    let names: Vec<_> = fs::read_dir(&dir)
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap())
        .collect();
    assert!(
        names.len() == 3
            && names.iter().all(|it| it.starts_with("tracer-stacks-") && it.ends_with(".trace")),
        "{names:?}"
    );
}

#[test]
fn recording_on_standard_output_is_kept_apart_from_the_commands() {
    let dir = TestDir::new();
    let output = dir.tracer("run --record - -- demo").output().unwrap();
    assert!(text(&output.stderr).starts_with("served 3000 requests\n"));
    fs::write(dir.path("piped"), output.stdout).unwrap();
    let report =
        dir.tracer("report -").stdin(fs::File::open(dir.path("piped")).unwrap()).output().unwrap();
    assert!(text(&report.stdout).contains("Verdict: outlived"), "{report:?}");
}

#[test]
fn report_needs_no_root() {
    let (traced, dir) = (run("", "demo"), TestDir::of_nobody());
    std::os::unix::fs::chown(dir.copy(traced.dir.path("it.trace")), Some(NOBODY), None).unwrap();
    assert_eq!(output(&mut dir.tracer("report it.trace")), traced.report(""));
}

#[test]
fn verbose_shows_the_ebpf_programs_log() {
    assert!(
        text(&run("-v --engine probe", "threads dropped").output.stderr)
            .contains("ended after 100 allocations")
    );
}
