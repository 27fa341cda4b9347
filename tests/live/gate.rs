//! The gate under `run`, and preloaded.

use std::{fs, os::unix::fs::MetadataExt};

use nix::sys::signal::Signal;

use crate::{allocators::PRELOADS, bad_input::assert_refused, harm::is_unprobed, rig::*};

/// Installs the gate, and returns its path.
fn install(bench: &Bench) -> String {
    output(&mut bench.tracer("gate install lib")).trim().into()
}

fn engine(traced: &Traced) -> (&str, &str) {
    let word = |key| traced.process()[key].as_str().unwrap();
    (word("engine"), word("engine_reason"))
}

#[test]
fn auto_takes_the_gate_where_it_sees_every_call_and_says_why() {
    for (options, line, wanted, reason) in [
        ("", "calls forms", "gate", "costs the least"),
        ("--sample 64k", "calls-musl-static forms", "gate", "costs the least"),
        ("--sample all", "calls forms", "probe", "--sample all"),
        ("--engine probe", "calls forms", "probe", "--engine probe"),
        ("", "tiny_allocator construct", "probe", "tiny_allocator cannot be redirected"),
        ("", "prlimit --as=4000000000 calls forms", "probe", "ulimit"),
    ] {
        let traced = run(options, line);
        let (engine, why) = engine(&traced);
        assert!(engine == wanted && why.contains(reason), "{line} {options}: {engine}, {why}");
        let report = traced.report("").split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(report.contains(&format!("{engine} engine ({why})")), "{report}");
    }
    let insisted = run("--engine gate", "tiny_allocator construct");
    assert_eq!(insisted.verdict(), "unknown");
    assert!(insisted.report("").contains("--engine probe"), "{}", insisted.report(""));
}

/// A call that is let through must not be counted again by one that it makes.
#[test]
fn estimates_are_right_for_each_way_into_each_allocator() {
    let assert_near = |traced: &Traced, views: &[View; 2], function: &str, bytes: u64| {
        assert_eq!(engine(traced).0, "gate");
        for (view, truth) in views.iter().zip([bytes, bytes / 2]) {
            let seen = view.of(function).1;
            assert!(seen.abs_diff(truth) < truth / 5, "{function}: {seen} for {truth}: {view:#?}");
        }
    };
    let trace = |line: &str| {
        let traced = run("--sample 1k", line);
        (["allocated", "live"].map(|view| traced.view(view)), traced)
    };
    let preloaded = PRELOADS.map(|(preload, _)| format!("{preload} patient"));
    for program in preloaded.iter().map(|it| &it[..]).chain(["patient-musl", "patient-fixed"]) {
        let (views, traced) = trace(&format!("{program} often 16000"));
        for way in ["malloc", "calloc", "realloc", "growing", "memalign", "posix_memalign"] {
            assert_near(&traced, &views, &format!("by_{way}"), 16_000 * 128);
        }
    }
    for (preload, _) in PRELOADS {
        let (views, traced) = trace(&format!("{preload} operators often 12000"));
        for (form, units) in [("plain", 1), ("sized_array", 4), ("nothrow", 5), ("align", 7)] {
            assert_near(&traced, &views, &format!("shop::{form}()"), 12_000 * 2 * 64 * units);
        }
    }
}

#[test]
fn errno_alignment_and_usable_size_are_as_untraced() {
    let bench = Bench::new();
    let gate = install(&bench);
    let preloaded = PRELOADS.map(|(preload, _)| (preload, "patient"));
    for (preload, program) in preloaded.into_iter().chain([("", "patient-musl")]) {
        let line = format!("{preload} {program} manners");
        let untraced = output(&mut command(&line));
        assert!(untraced.contains("errno 12") && untraced.contains("errno 777"), "{untraced}");
        for sample in ["auto", "1G"] {
            let traced = run(&format!("--engine gate --sample {sample}"), &line);
            assert_eq!(
                (engine(&traced).0, text(&traced.output.stdout)),
                ("gate", untraced.clone())
            );
        }
        let allocator = preload.split_once('=').unwrap_or_default().1;
        let dormant = format!("env LD_PRELOAD={gate}:{allocator} {program} manners");
        assert_eq!(output(&mut command(&dormant)), untraced);
    }
}

#[test]
fn new_handlers_and_exceptions_work_under_a_preloaded_gate() {
    let bench = Bench::new();
    let line = format!("env LD_PRELOAD={} operators escapes", install(&bench));
    assert_eq!(output(&mut command(&line)), "caught\njumped\nswitched\n");
    assert_eq!(run("", &line).exact().view("live").of("after_escape"), (300, 300 * 77));
}

#[test]
fn gates_frames_are_not_shown_and_hide_no_caller() {
    let profile = |options: &str| {
        let traced = run(
            &format!("--sample 1G --event cpu --frequency 999 {options}"),
            &format!("spend allocates {}", scaled(2_000_000)),
        );
        let stacks = traced.folded("--view cpu");
        assert_eq!(engine(&traced).0, "gate");
        assert!(stacks.keys().any(|stack| stack.contains("churn;malloc")), "{stacks:#?}");
        assert!(!stacks.keys().any(|stack| stack.contains("tracer-gate")), "{stacks:#?}");
        stacks
    };
    profile("");
    // The kernel cannot copy a stack while it faults in the stack's newest page, so only samples in
    // user mode are sure to be complete.
    let stacks = profile("--user-only");
    assert!(!stacks.keys().any(|stack| stack.contains("[truncated]")), "{stacks:#?}");
}

#[test]
fn attach_wakes_a_preloaded_gate_without_changing_code() {
    let bench = Bench::new();
    let gate = install(&bench);
    for program in ["patient", "patient-musl"] {
        let mut target =
            Running::ready(&format!("env LD_PRELOAD={gate} {program} by_other_ways 3"));
        // The second tracer finds the gate as a killed one has left it.
        for killed in [true, false, false] {
            let attached = attach("", target.pid());
            target.go();
            target.expect("ready");
            assert!(is_unprobed(target.pid()));
            if !killed {
                let traced = attached.stop(Signal::SIGINT).exact();
                assert_eq!(engine(&traced), ("gate", "the process has a gate"));
                assert_eq!(traced.process()["stopped_seconds"], 0.0);
                assert_eq!(traced.view("live").of("through_pointers"), (10, 700));
            }
        }
        target.finish();
    }
}

#[test]
fn preloaded_gate_that_would_miss_calls_is_passed_over() {
    let bench = Bench::new();
    let line =
        format!("env LD_PRELOAD={}:libjemalloc.so.2 patient by_other_ways 2", install(&bench));
    let mut target = Running::ready(&line);
    for (options, wanted, reason) in
        [("", "probe", "not every call"), ("--engine gate", "gate", "given")]
    {
        let attached = attach(options, target.pid());
        target.go();
        target.expect("ready");
        let traced = attached.stop(Signal::SIGINT).exact();
        assert!(
            engine(&traced).0 == wanted && engine(&traced).1.contains(reason),
            "{:?}",
            engine(&traced)
        );
        assert_eq!(traced.view("live").of("through_pointers"), (10, 700));
    }
}

#[test]
fn agent_finds_the_gate_of_a_process_that_starts_later() {
    let bench = Bench::new();
    let (gate, (program, name)) = (install(&bench), bench.own_copy("processes"));
    let agent = agent(&format!("--name {name}"));
    let target = Running::ready(&format!("env LD_PRELOAD={gate} {program} leaks_steadily"));
    eventually("its blocks are seen", || has_blocks(&agent.json(), target.pid()));
    assert_eq!(by_pid(&agent.json(), target.pid())["engine"], "gate");
}

#[test]
fn install_replaces_the_library_without_touching_the_old_one() {
    let bench = Bench::new();
    let gate = install(&bench);
    let mut target = Running::ready(&format!("env LD_PRELOAD={gate} patient small 0"));
    let file = || fs::metadata(&gate).unwrap();
    let old = file();
    assert_eq!(install(&bench), gate);
    assert!(file().ino() != old.ino() && file().mode() & 0o777 == 0o755);
    assert_eq!(engine(&attach("", target.pid()).stop(Signal::SIGINT)).0, "gate");
    target.finish();
    assert_refused(&mut bench.tracer("gate install a:b"), 1, ["LD_PRELOAD", "colon"]);
    assert_refused(
        &mut bench.tracer(&format!("gate install {gate}/below")),
        1,
        ["cannot write", "another folder"],
    );
}
