//! What only the aarch64 guests have: a performance monitoring unit, tags in pointers, and its cores.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

fn sample(events: &str) -> Traced {
    let dir = TestDir::new();
    let line = format!("run {FILES} --sample off {events} -- event_load split 60");
    // The emulator runs its CPUs in turns, and an idle one counts cycles too.
    let output = dir.wrapped("taskset 1", &line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    dir.collect(output)
}

#[track_caller]
fn assert_split(traced: &Traced, event: &str) {
    let stacks = traced.folded(&format!("--view event:{event}"));
    let total = sum_under(&stacks, "split_in_thread");
    assert!(total > 0, "{stacks:#?}");
    for (function, share) in [("sixty", 60), ("thirty", 30), ("ten", 10)] {
        let seen = sum_under(&stacks, &format!("split_in_thread;{function}")) * 100 / total;
        assert!(seen.abs_diff(share) <= 5, "{function} has {seen}% of {event}: {stacks:#?}");
    }
}

#[test]
#[ignore = "needs the performance monitoring unit of an aarch64 guest"]
fn cycles_land_in_the_functions_that_spend_them() {
    assert_split(&sample("--event cycles --period 5000000"), "cycles");
}

#[test]
#[ignore = "needs an aarch64 guest that counts instructions"]
fn instructions_are_sampled_alone_and_counted_in_a_group() {
    assert_split(&sample("--event instructions --period 1000000"), "instructions");
    let traced = sample("--event {cycles,instructions} --period 5000000");
    ["cycles", "instructions"].into_iter().for_each(|event| assert_split(&traced, event));
}

#[test]
#[ignore = "needs aarch64"]
fn tagged_pointers_are_matched_and_followed_on_both_engines() {
    for engine in [Engine::Gate, Engine::Probes] {
        engine.run(|| {
            let traced = run_exact("tagged_pointers");
            assert_eq!(traced.view("live").total(), (30, 30 * 48));
            let leaked = traced.view("leaked");
            assert_eq!(
                [leaked.of("lose"), leaked.total()],
                [(10, 480); 2],
                "{}",
                traced.report("")
            );
        });
    }
}

fn start_leaking(dir: &TestDir) -> Running {
    let script = format!("ulimit -c unlimited; exec {}/heap_types idle 8000", programs().display());
    let target = Running::ready_from(dir.command("sh -c").arg(script));
    eventually("the target waits", || status(target.pid(), "State").starts_with('S'));
    target
}

#[track_caller]
fn assert_planted_leaks(dir: &TestDir, source: &str) {
    let json = output(&mut dir.tracer(&format!("snapshot {source} --no-record --format json")));
    let json: Value = serde_json::from_str(&json).unwrap();
    let types = json["processes"][0]["types"].as_array().unwrap();
    let leaked =
        |name| number(&types.iter().find(|it| it["name"] == name).unwrap()["leaked"]["blocks"]);
    assert_eq!(["shop::Receipt", "shop::Note", "shop::Account"].map(leaked), [1000, 1000, 0]);
}

/// It needs the release build. An emulated, unoptimized one cannot prove every leak of a live process.
#[test]
#[ignore = "for the aarch64 guests"]
fn snapshot_finds_the_planted_leaks_in_a_process() {
    let dir = TestDir::new();
    let target = start_leaking(&dir);
    assert_planted_leaks(&dir, &format!("-p {}", target.pid()));
}

/// The guest has no debugger, so the kernel writes the core.
#[test]
#[ignore = "needs a guest, whose kernel writes a core into the process's folder"]
fn snapshot_finds_the_planted_leaks_in_a_core() {
    let dir = TestDir::new();
    let mut target = start_leaking(&dir);
    signal(target.pid(), Signal::SIGABRT);
    target.child.wait().unwrap();
    assert_planted_leaks(&dir, "--core core");
}
