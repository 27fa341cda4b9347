//! Injects the gate into a running process, and removes it again.

use std::fs;

use nix::sys::{ptrace, signal::Signal};

use crate::{allocators::PRELOADS, bad_input::assert_refused, harm::is_unprobed, harness::*};

const GATE: &str = "--engine gate --buffer-size 4M";

fn maps(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}

fn status(pid: u32, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim().into()
}

fn open_files(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

fn assert_unharmed(mut target: Running) {
    target.finish();
    target.expect("unharmed");
}

#[test]
fn saved_pointers_and_later_libraries_are_seen_on_each_allocator() {
    for (preload, allocator) in PRELOADS {
        let mut target = Running::ready(&format!("{preload} gate_target indirect_calls 2"));
        for _ in 0..2 {
            let attached = attach(GATE, target.pid());
            assert!(!is_unprobed(target.pid()));
            target.resume();
            target.expect("ready");
            let traced = attached.stop(Signal::SIGINT).exact();
            let live = traced.view("live");
            assert_eq!(
                [live.of("through_pointers"), live.of("plugin_a")],
                [(10, 700), (1, 11)],
                "{allocator}"
            );
            assert!(
                is_unprobed(target.pid())
                    && traced.process()["stopped_seconds"].as_f64() > Some(0.0)
            );
        }
        target.finish();
    }
}

#[test]
fn thread_used_for_remote_calls_resumes_whatever_it_was_doing() {
    let programs = (0..5).map(|work| format!("gate_target small {work}"));
    for line in
        programs.chain(["gate_target-musl small 3".into(), "gate_target-fixed small 1".into()])
    {
        let target = Running::ready(&line);
        let files = open_files(target.pid());
        let attached = attach(GATE, target.pid());
        eventually("blocks are seen", || has_blocks(&attached.report_so_far(), target.pid()));
        assert_eq!(attached.stop(Signal::SIGINT).process()["engine"], "gate");
        assert!(open_files(target.pid()) <= files + 1, "it may have made its epoll since");
        assert_unharmed(target);
    }
}

#[test]
fn repeated_attaches_to_busy_threads_restore_the_code_and_leak_nothing() {
    let target = Running::ready("gate_target busy_threads");
    let (pid, mut first) = (target.pid(), None);
    for _ in 0..if is_thorough() { 500 } else { scaled(5).max(2) } {
        let traced = attach(GATE, pid).stop(Signal::SIGINT);
        assert_eq!(traced.process()["caveats"], serde_json::json!([]));
        assert!(is_unprobed(pid));
        let now = (maps(pid).matches("memfd:").count(), open_files(pid));
        assert_eq!(*first.get_or_insert(now), now);
    }
    assert_unharmed(target);
}

#[test]
fn redis_serves_through_cycles() {
    let redis = Redis::start();
    let mut load = Running::spawn(
        &mut redis.client("redis-benchmark -q -l -c 4 -n 1000000000 -r 1000 -t set"),
    );
    for _ in 0..if is_thorough() { 500 } else { 3 } {
        let traced = attach(GATE, redis.server.pid()).stop(Signal::SIGINT);
        assert_eq!(traced.process()["engine"], "gate");
    }
    assert!(load.child.try_wait().unwrap().is_none());
    assert!(redis.ask("redis-cli info stats").contains("total_error_replies:0"));
}

/// An strace command that kills the tracer when one of its threads makes `call` for the `nth` time.
fn strace_kill(call: &str, nth: u32) -> String {
    format!("strace -f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={nth}")
}

/// Returns whether the tracer was killed before it was done.
fn kill_while(detaching: bool, call: &str, nth: u32, pid: u32) -> bool {
    if !detaching {
        let line = format!("attach -p {pid} {GATE} --no-record --duration 1ms -o it.json");
        return !TestDir::new()
            .wrapped(&strace_kill(call, nth), &line)
            .output()
            .unwrap()
            .status
            .success();
    }
    let mut tracer = attach(GATE, pid).tracer;
    let line = format!("{} -p {}", strace_kill(call, nth), tracer.pid());
    let mut strace = Running::logging(&mut command(&line));
    strace.expect("attached");
    signal(tracer.pid(), Signal::SIGINT);
    tracer.child.wait().unwrap().code().is_none()
}

#[test]
fn target_survives_the_tracers_death_at_any_step() {
    let stride = if is_thorough() { 1 } else { 7 };
    for (detaching, call) in
        [false, true].into_iter().flat_map(|it| [(it, "ptrace"), (it, "pwrite64")])
    {
        let mut steps = (1..).step_by(stride).take_while(|&nth| {
            let target = Running::ready(&format!("gate_target small {}", nth % 4));
            let files = open_files(target.pid());
            let killed = kill_while(detaching, call, nth, target.pid());
            // The next tracer must cope with whatever the killed one left in the target.
            let traced = attach(GATE, target.pid()).stop(Signal::SIGINT);
            assert_eq!(
                (&traced.process()["engine"], open_files(target.pid())),
                (&"gate".into(), files)
            );
            assert_unharmed(target);
            killed
        });
        assert!(steps.next().is_some(), "{call} was never reached");
        steps.for_each(drop);
    }
}

#[test]
fn signal_that_arrives_during_remote_calls_interrupts_the_wait() {
    let mut target = Running::ready("gate_target awaits_signal");
    let (pid, dir) = (target.pid(), TestDir::new());
    let slowed = "strace -f -o /dev/null -e trace=ptrace -e inject=ptrace:delay_enter=30ms";
    let line = format!("attach -p {pid} {GATE} --no-record --duration 1ms -o it.json");
    let mut tracer = Running::logging(&mut dir.wrapped(slowed, &line));
    eventually("the tracer has taken over the thread", || status(pid, "SigBlk:").starts_with('f'));
    signal(pid, Signal::SIGUSR1);
    tracer.expect("tracing ");
    eventually("the wait has ended", || {
        fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap().starts_with("0 0x0 ")
    });
    target.expect("woken");
}

#[test]
fn process_that_keeps_calling_exec_is_not_held_up() {
    let target = Running::ready("gate_target execs");
    for _ in 0..if is_thorough() { 200 } else { 4 } {
        let line =
            format!("attach -p {} {GATE} --no-record --duration 100ms -o it.json", target.pid());
        // The attach may fail with status 1 if an `exec` interrupts it, but must not hang or crash.
        let status = TestDir::new().wrapped("timeout -s KILL 60", &line).output().unwrap().status;
        assert!(matches!(status.code(), Some(0 | 1)), "{status}");
    }
    assert_unharmed(target);
}

#[test]
fn code_that_a_killed_tracer_left_is_used_or_restored_but_never_probed() {
    let mut target = Running::ready("gate_target indirect_calls 2");
    let pid = target.pid();
    drop(attach(GATE, pid));
    let line = format!("attach -p {pid} --no-record --engine probe");
    assert_refused(&mut TestDir::new().tracer(&line), 1, ["leads to a gate", "--engine gate"]);
    for (options, restored) in [("", false), ("--engine gate --sample all", true)] {
        let attached = attach(options, pid);
        target.resume();
        target.expect("ready");
        let traced = attached.stop(Signal::SIGINT).exact();
        assert_eq!(traced.view("live").of("through_pointers"), (10, 700));
        assert_eq!(is_unprobed(pid), restored);
    }
}

#[test]
fn forked_child_is_traced_and_restored_too() {
    let mut target = Running::ready("gate_target forks");
    let attached = attach(GATE, target.pid());
    target.resume();
    let child = target.expect("child ")[6..].trim().parse().unwrap();
    target.expect("ready");
    eventually("the child is traced", || {
        by_pid(&attached.report_so_far(), child)["engine"] == "gate"
    });
    target.resume();
    target.expect("ready");
    assert_eq!(attached.stop(Signal::SIGINT).view("live").of("in_child"), (7, 1400));
    assert!(is_unprobed(target.pid()) && is_unprobed(child));
    target.finish();
}

#[test]
fn process_stopped_by_job_control_stays_stopped() {
    let target = Running::ready("gate_target small 2");
    let is_stopped = || status(target.pid(), "State:").starts_with('T');
    signal(target.pid(), Signal::SIGSTOP);
    eventually("the target is stopped", is_stopped);
    let attached = attach(GATE, target.pid());
    eventually("the target is stopped while traced", is_stopped);
    attached.stop(Signal::SIGINT);
    eventually("the target is stopped after", is_stopped);
    signal(target.pid(), Signal::SIGCONT);
    assert_unharmed(target);
}

#[test]
fn what_cannot_be_done_safely_is_refused_before_any_change() {
    let refused = |pid, cause| {
        let before = maps(pid);
        let line = format!("attach -p {pid} --no-record {GATE}");
        assert_refused(&mut TestDir::new().tracer(&line), 1, [cause, "--engine probe"]);
        assert_eq!(maps(pid), before);
    };
    let mut confined = Running::ready("gate_target confined");
    refused(confined.pid(), "seccomp");
    assert!(is_unprobed(confined.pid()));
    confined.finish();

    refused(Running::ready("tiny_allocator waits").pid(), "cannot be redirected");

    let target = Running::ready("gate_target indirect_calls 1");
    let other = attach("--engine probe", target.pid());
    refused(target.pid(), "another tool");
    other.stop(Signal::SIGINT);
    let other = attach(GATE, target.pid());
    refused(target.pid(), "another tracer");
    other.stop(Signal::SIGINT);

    let debugged = Running::ready("gate_target indirect_calls 1");
    ptrace::seize(nix::unistd::Pid::from_raw(debugged.pid() as i32), ptrace::Options::empty())
        .unwrap();
    refused(debugged.pid(), "debugger");
    assert!(is_unprobed(debugged.pid()));
}

#[test]
fn doctor_says_whether_a_process_has_a_gate_or_may_be_given_one() {
    let says = |target: &Running, words| {
        let lines = output(&mut TestDir::new().tracer(&format!("doctor --pid {}", target.pid())));
        assert!(
            lines.lines().any(|it| it[6..].starts_with("gate") && it.contains(words)),
            "{lines}"
        );
    };
    let target = Running::ready("gate_target small 0");
    says(&target, "has none");
    attach(GATE, target.pid()).stop(Signal::SIGINT);
    says(&target, "has one");
    says(&Running::ready("gate_target confined"), "seccomp");
}

#[test]
fn refusal_of_one_process_restores_the_others() {
    let (target, confined) =
        (Running::ready("gate_target small 0"), Running::ready("gate_target confined"));
    let line = format!("attach -p {},{} --no-record {GATE}", target.pid(), confined.pid());
    assert_refused(&mut TestDir::new().tracer(&line), 1, ["seccomp", "--engine probe"]);
    assert!(maps(target.pid()).contains("tracer-gate") && is_unprobed(target.pid()));
    assert_unharmed(target);
}
