//! Processes that are not traced pay nothing for their system calls, unless the tracer says so.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::*;

/// The tracepoints that a process has eBPF programs on.
fn tracepoints(pid: u32) -> Vec<String> {
    let files = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap();
    let text: String = files.filter_map(|it| fs::read_to_string(it.ok()?.path()).ok()).collect();
    text.lines().filter_map(|line| Some(line.strip_prefix("tp_name:")?.trim().into())).collect()
}

#[test]
fn attach_uses_no_system_call_tracepoint_and_warns_only_of_events_that_cost_others() {
    let target = Running::ready("service serves");
    for (options, warnings) in [("", 0), ("--event off-cpu --event faults", 1)] {
        let attached = attach(options, target.pid());
        let used = tracepoints(attached.tracer.pid());
        assert!(used.iter().any(|name| name == "sched_process_fork"), "{used:?}");
        assert!(!used.iter().any(|name| name.starts_with("sys_")), "{used:?}");
        let log = text(&attached.stop(Signal::SIGINT).output.stderr);
        assert_eq!(log.matches("are not traced").count(), warnings, "{log}");
    }
}

#[test]
fn result_of_each_mapping_call_is_known_without_a_system_call_tracepoint() {
    let traced = run("--engine probe", "mapping_calls everything");
    let mapped = traced.view("mapped");
    let callers = "anywhere aligned shared at_free_hint at_taken_hint fixed grown_in_place shrunk \
                   moved moved_to refused";
    for caller in callers.split(' ') {
        assert_eq!(mapped.of(caller), (100, 100 << 12), "{caller}: {mapped:#?}");
    }
    assert_eq!(traced.view("released").of("advised"), (100, 200 << 12));
}
