//! When the tracer or its gate cannot go on, the command does, and the report says what is missing.

use std::{fs, thread, time::Duration};

use nix::{libc, sys::signal::Signal};

use crate::harness::*;

/// Sends the tracer a signal at 50 moments, while its command forks, execs and loads libraries. The
/// rounds run side by side, because each command waits a second for its tracer.
fn at_random_moments(sent: Signal, line: &str, afterwards: fn(Running, TestDir)) {
    let round = |number: u64| {
        let dir = TestDir::of_nobody();
        dir.copy("calls-static");
        let mut tracer = Running::spawn(&mut dir.tracer(&format!("run -q {FILES} -- {line}")));
        tracer.expect("ready");
        thread::sleep(Duration::from_micros(number * 2_654_435_761 % 60_000));
        signal(tracer.pid(), sent);
        drop(tracer.child.stdin.take());
        tracer.expect("unharmed");
        afterwards(tracer, dir);
    };
    let rounds = if is_thorough() { 500 } else { 50 };
    thread::scope(|scope| {
        for first in 0..10 {
            scope.spawn(move || (first..rounds).step_by(10).for_each(round));
        }
    });
}

/// The system call in which the gate waits for its socket.
#[cfg(target_arch = "x86_64")]
const GATE_POLL: i64 = libc::SYS_poll;
#[cfg(target_arch = "aarch64")]
const GATE_POLL: i64 = libc::SYS_ppoll;

#[test]
fn command_ends_normally_whenever_the_tracer_is_killed() {
    at_random_moments(Signal::SIGKILL, "hazards needs_the_tracer 1", |_, _| {});
}

#[test]
fn command_ends_normally_whenever_the_tracer_is_stopped() {
    at_random_moments(Signal::SIGSTOP, "hazards needs_the_tracer", |mut tracer, dir| {
        signal(tracer.pid(), Signal::SIGCONT);
        tracer.finish();
        let report: serde_json::Value =
            serde_json::from_slice(&fs::read(dir.path("it.json")).unwrap()).unwrap();
        assert_eq!(report["processes"][0]["end"]["status"], 0);
    });
}

#[test]
fn report_says_that_the_command_went_on_without_a_stopped_tracer() {
    let dir = TestDir::of_nobody();
    let line = format!("run {FILES} --max-live 1G -- hazards needs_the_tracer");
    let mut tracer = Running::spawn(&mut dir.tracer(&line));
    tracer.expect("ready");
    signal(tracer.pid(), Signal::SIGSTOP);
    // The command forks every few milliseconds, and cannot get past that without giving up.
    thread::sleep(Duration::from_millis(300));
    drop(tracer.child.stdin.take());
    tracer.expect("unharmed");
    signal(tracer.pid(), Signal::SIGCONT);
    let status = tracer.child.wait().unwrap();
    let traced = dir.collect(std::process::Output { status, stdout: vec![], stderr: vec![] });
    assert_eq!((status.code(), &traced.json["trust"]["exact"]), (Some(4), &false.into()));
    let prose = traced.prose();
    assert!(prose.contains("did not respond") && !prose.contains("--buffer-size"), "{prose}");
}

#[test]
fn random_bytes_over_the_rings_are_reported_as_lost_events() {
    for seed in 0..if is_thorough() { 200 } else { 10 } {
        let line = format!("run {FILES} -- hazards scribbles {seed}");
        let dir = TestDir::new();
        let output = dir.wrapped("timeout -s KILL 100 prlimit --data=1500000000", &line).output();
        let traced = dir.collect(output.unwrap());
        assert_eq!(text(&traced.output.stdout), "scribbled\n", "{seed}");
        assert!(traced.output.status.success(), "{seed}: {:?}", traced.output);
        assert!(number(&traced.json["trust"]["lost_events"]) > 0, "{seed}: {:#}", traced.json);
        assert_eq!(traced.verdict(), "unknown", "{seed}");
        assert!(traced.prose().contains("overwritten"), "{seed}: {}", traced.prose());
    }
}

#[test]
fn seccomp_filter_that_spares_the_gate_costs_nothing() {
    let line = format!("hazards dies_at_call {}", libc::SYS_mount);
    assert_eq!(run_as_nobody("", &line).exact().view("live").of("leaks"), (21, 21 * 200));
}

#[test]
fn seccomp_filter_against_the_gate_harms_nothing_and_is_never_called_clean() {
    let calls = [libc::SYS_socket, libc::SYS_sendmsg, GATE_POLL, libc::SYS_gettid];
    let lines = calls.into_iter().flat_map(|call| {
        ["dies_at_call", "fails_at_call"].map(|scenario| format!("hazards {scenario} {call}"))
    });
    // The gate cannot be mapped into a static program without `memfd_create`.
    let static_child = format!("hazards-static dies_at_call {}", libc::SYS_memfd_create);
    for line in lines.chain(["processes confined 50".into(), static_child]) {
        let traced = TestDir::of_nobody().run_with("--max-live 1G", &line, |it| it);
        assert_eq!(traced.processes()[0]["end"]["status"], 0, "{line}");
        assert_eq!(traced.output.status.code(), Some(4), "{line}");
        let cause = if line.contains("fails") { "--engine probe" } else { "seccomp" };
        let has_cause = |it: &&serde_json::Value| it["caveats"].to_string().contains(cause);
        let affected = traced.processes().iter().find(has_cause).expect(&line);
        // Without its socket the gate misses only the children, and still proves the process's own leak.
        let is_traced = affected["caveats"].to_string().contains("run a program without the gate");
        let kind = if is_traced { "leak" } else { "unknown" };
        assert_eq!(affected["verdict"]["kind"], kind, "{line}");
    }
}

#[test]
fn child_that_cannot_reach_the_tracer_lets_no_limit_pass() {
    for budget in ["--max-leaked 0", "--max-live 1G", "--max-rss-growth 1G"] {
        let traced = TestDir::new().run_with(budget, "unshare --net --fork lost one", |it| it);
        assert_eq!(traced.output.status.code(), Some(4), "{budget}: {}", traced.prose());
    }
}

#[test]
fn threads_beyond_the_limit_end_the_trace_and_cause_no_leak() {
    let traced = run_as_nobody("--max-threads 3", "threads fan_out 2000");
    assert_eq!(amount(&traced.process()["outlived"]), (0, 0));
    assert_eq!(traced.verdict(), "unknown");
    assert!(traced.prose().contains("raise --max-threads"), "{}", traced.prose());
}
