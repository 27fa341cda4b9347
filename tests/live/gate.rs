//! The gate when `tracer run` starts the program, and when it is loaded with LD_PRELOAD.

use std::{fs, os::unix::fs::MetadataExt};

use nix::sys::signal::Signal;

use crate::{allocators::PRELOADS, bad_input::assert_refused, gate_attach::trace_step, harness::*};

/// Installs the gate, and returns its path.
pub fn install(dir: &TestDir) -> String {
    output(&mut dir.tracer("gate install lib")).trim().into()
}

fn engine(traced: &Traced) -> &str {
    traced.process()["engine"].as_str().unwrap()
}

#[test]
fn errno_alignment_and_usable_size_are_as_untraced() {
    let dir = TestDir::new();
    let gate = install(&dir);
    let preloaded = PRELOADS.map(|(preload, _)| (preload, "gate_target"));
    for (preload, program) in preloaded.into_iter().chain([("", "gate_target-musl")]) {
        let line = format!("{preload} {program} observable_behavior");
        let untraced = output(&mut command(&line));
        assert!(untraced.contains("errno 12") && untraced.contains("errno 777"), "{untraced}");
        let allocator = preload.split_once('=').unwrap_or_default().1;
        let dormant = format!("env LD_PRELOAD={gate}:{allocator} {program} observable_behavior");
        assert_eq!(output(&mut command(&dormant)), untraced);
    }
}

#[test]
fn new_handlers_and_exceptions_work_under_a_preloaded_gate() {
    let dir = TestDir::new();
    let line = format!("env LD_PRELOAD={} operators escapes", install(&dir));
    assert_eq!(output(&mut command(&line)), "caught\njumped\nswitched\n");
    assert_eq!(run("", &line).exact().view("live").of("after_escape"), (300, 300 * 77));
}

#[test]
fn gates_frames_are_not_shown_and_hide_no_caller() {
    let profile = |options: &str| {
        let traced = run(
            &format!("--sample 1G --event cpu --frequency 999 {options}"),
            &format!("event_load allocates {}", scaled(2_000_000)),
        );
        let stacks = traced.folded("--view cpu");
        assert_eq!(engine(&traced), "gate");
        let is_in_malloc =
            |stack: &String| stack.contains(";main;churn;") && stack.contains("malloc");
        assert!(stacks.keys().any(is_in_malloc), "{stacks:#?}");
        assert!(!stacks.keys().any(|stack| stack.contains("tracer-gate")), "{stacks:#?}");
        (stacks, traced.process()["stopped_seconds"].as_f64().unwrap())
    };
    profile("");
    // The kernel cannot copy a stack while it faults in the stack's newest page, so only samples in
    // user mode are sure to be complete.
    let (stacks, seconds_in_stub) = profile("--user-only");
    // The stub that maps the gate has no unwind entry.
    let truncated = stacks.iter().filter(|(stack, _)| stack.contains("[truncated]"));
    let micros: u64 = truncated.map(|(_, micros)| micros).sum();
    assert!(micros / 1001 <= (seconds_in_stub * 999.0).ceil() as u64, "{stacks:#?}");
}

#[test]
fn attach_uses_a_preloaded_gate_and_maps_no_other() {
    let dir = TestDir::new();
    let gate = install(&dir);
    for (allocator, program) in
        [("", "gate_target"), ("", "gate_target-musl"), ("libjemalloc.so.2", "gate_target")]
    {
        let line = format!("env LD_PRELOAD={gate}:{allocator} {program} indirect_calls 3");
        let mut target = Running::ready(&line);
        assert_restored(target.pid());
        // The first tracer is killed, so the second finds the gate still active.
        let killed = attach("", target.pid());
        target.step();
        drop(killed);
        for _ in 0..2 {
            let traced = trace_step("", &mut target, "gate");
            assert_eq!(traced.view("live").of("through_pointers"), (10, 700), "{line}");
            assert_restored(target.pid());
        }
        let maps = maps(target.pid());
        assert!(!maps.lines().any(|it| it.contains("r-xp") && it.contains("memfd:")), "{maps}");
        target.finish();
    }
}

#[test]
fn agent_finds_the_gate_of_a_process_that_starts_later() {
    let dir = TestDir::new();
    let (gate, ProgramCopy { path: program, name }) = (install(&dir), dir.unique_copy("processes"));
    let agent = agent(&format!("--name {name}"));
    let target = Running::ready(&format!("env LD_PRELOAD={gate} {program} leaks_steadily"));
    eventually("the target's blocks are seen", || has_blocks(&agent.json(), target.pid()));
    assert_eq!(by_pid(&agent.json(), target.pid())["engine"], "gate");
}

#[test]
fn install_replaces_the_library_without_touching_the_old_one() {
    let dir = TestDir::new();
    let gate = install(&dir);
    let mut target = Running::ready(&format!("env LD_PRELOAD={gate} gate_target small"));
    let file = || fs::metadata(&gate).unwrap();
    let old = file();
    assert_eq!(install(&dir), gate);
    assert!(file().ino() != old.ino() && file().mode() & 0o777 == 0o755);
    assert_eq!(engine(&attach("", target.pid()).stop(Signal::SIGINT)), "gate");
    target.finish();
    assert_refused(&mut dir.tracer("gate install a:b"), 1, ["LD_PRELOAD", "colon"]);
    assert_refused(
        &mut dir.tracer(&format!("gate install {gate}/below")),
        1,
        ["cannot write", "another folder"],
    );
}
