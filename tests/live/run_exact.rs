//! `tracer run` is exact for any user, whatever the program, and says so when it is not.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use serde_json::Value;

use crate::{allocators::PRELOADS, harness::*};

#[test]
fn demo_is_exact_without_root() {
    let traced = run_as_nobody("", "demo").exact();
    assert_eq!(amount(&traced.process()["outlived"]), (300, 300 * 4096));
    let allocated = traced.view("allocated");
    assert_eq!(
        [allocated.of("open_session"), allocated.of("read_request")],
        [(3000, 3000 * 4096), (3000, 3000 * 208)]
    );
    let (prose, blocks) = (traced.prose(), amount(&traced.process()["allocated"]).blocks);
    assert!(prose.contains("Verdict: outlived") && !prose.contains('~'), "{prose}");
    assert!(
        prose
            .contains(&format!("All 6,{:03} allocations from glibc were recorded.", blocks - 6000)),
        "{prose}"
    );
    assert_eq!(traced.process()["caveats"], serde_json::json!([]));
}

/// The blocks and the bytes of each stack in each view. A pid is replaced by its place in the order of
/// starts.
fn stacks(traced: &Traced) -> BTreeMap<String, u64> {
    let mut all = BTreeMap::new();
    for view in ["allocated", "live"] {
        for unit in ["blocks", "bytes"] {
            for (stack, value) in traced.folded(&format!("--view {view} --unit {unit}")) {
                let (label, frames) = stack.split_once(';').unwrap();
                let is_it = |it: &Value| label.ends_with(&format!(" ({})", it["pid"]));
                let place = traced.processes().iter().position(is_it).unwrap();
                let name = label.split(" (").next().unwrap();
                // dash allocates in its `vfork` children, where only the gate sees it.
                if name != "sh" {
                    all.insert(format!("{view} {unit} {name} {place};{frames}"), value);
                }
            }
        }
    }
    all
}

#[test]
fn demo_is_exact_and_equal_on_both_engines() {
    let [gated, probed] = ["gate", "probe"].map(|engine| {
        let traced =
            run(&format!("--engine {engine} --sample all --buffer-size 64M"), "demo").exact();
        assert_eq!(traced.process()["engine"], engine);
        assert_eq!(amount(&traced.process()["outlived"]), (300, 300 * 4096));
        assert_eq!(traced.view("allocated").of("open_session"), (3000, 3000 * 4096));
        ["allocated", "live", "outlived"].map(|view| traced.folded(&format!("--view {view}")))
    });
    assert_eq!(gated, probed);
}

/// Runs the commands from one script, as `nobody`, under each engine. Both runs have the same paths and
/// the same environment, since programs allocate copies of those.
fn assert_equals_probes(lines: impl IntoIterator<Item = impl AsRef<str>>) {
    let dir = TestDir::of_nobody();
    let script_line = |line: &str| {
        let command = dir.command(line);
        let words = [command.get_program()].into_iter().chain(command.get_args());
        words.map(|word| format!("{} ", word.display())).collect::<String>()
    };
    let script: Vec<_> = lines.into_iter().map(|line| script_line(line.as_ref())).collect();
    fs::write(dir.path("script"), script.join("\n")).unwrap();
    let shell = "env -i PATH=/usr/bin:/bin sh -e script";
    let gated = dir.run("", shell).exact();
    assert!(gated.processes().iter().all(|it| it["engine"] == "gate"));
    let ours = stacks(&gated);

    let options = "--engine probe --sample all --buffer-size 128M";
    let mut probing = command(&format!("{} run {FILES} {options} -- {shell}", binary().display()));
    probing.envs(["SUDO_UID", "SUDO_GID"].map(|key| (key, NOBODY.to_string())));
    let probing = probing.current_dir(&gated.dir).output().unwrap();
    assert!(probing.status.success(), "{probing:?}");
    let probed = gated.dir.collect(probing).exact();
    assert!(probed.processes().iter().all(|it| it["engine"] == "probe"));
    let theirs = stacks(&probed);

    let pairs = ours.keys().chain(theirs.keys()).map(|key| (key, [ours.get(key), theirs.get(key)]));
    let different: BTreeMap<_, _> = pairs.filter(|(_, [one, other])| one != other).collect();
    assert!(ours.len() > 4 * script.len() && different.is_empty(), "{different:#?}");
}

#[test]
fn each_allocators_stacks_equal_those_of_probes() {
    let built_in = "calls-static calls-musl calls-musl-static calls-je_ calls-_rjem_".split(' ');
    assert_equals_probes(
        (built_in.map(|program| format!("{program} forms")))
            .chain(PRELOADS.map(|(preload, _)| format!("{preload} calls forms 1")))
            .chain(PRELOADS.map(|(preload, _)| format!("{preload} operators forms"))),
    );
}

#[test]
fn each_programs_stacks_equal_those_of_probes() {
    assert_equals_probes([
        "demo",
        "calls resizing",
        "operators escapes",
        "operators-static container",
        "rust_app",
        "rust_app-jemalloc",
        "tiny_allocator use 100",
        "tiny_allocator construct",
        "threads handover 2000",
        "threads main_exits",
        "processes forks",
        "processes execs_from_thread",
        "stacks deep 100",
        "stacks signalled 0",
        "stacks distinct 1000",
        "stacks plugins 10",
        "stacks late_allocator 9",
        "sizes mixed 5000",
        "scale live_blocks 5000",
        "pools slabs",
        "pool_class exhausts 100",
        "growth never_closes 3",
        "event_load allocates 100",
        "gate_target repeated_calls 100",
        "hazards switches_fibers 10",
        "processes daemonizes",
    ]);
}

#[test]
fn report_names_the_engine_and_why_it_was_taken() {
    for (options, line, wanted, reason) in [
        ("", "calls forms", "gate", "costs the least"),
        ("--sample 64k", "calls-musl-static forms", "gate", "costs the least"),
        ("--sample all", "calls forms", "gate", "costs the least"),
        ("--engine gate", "calls forms", "gate", "--engine gate"),
        ("--engine probe", "calls forms", "probe", "--engine probe"),
        ("", "tiny_allocator construct", "gate", "costs the least"),
        ("", "prlimit --as=40000000 calls-static resizing", "gate", "costs the least"),
    ] {
        let traced = run(options, line);
        let [engine, why] =
            ["engine", "engine_reason"].map(|key| traced.process()[key].as_str().unwrap());
        assert!(engine == wanted && why.contains(reason), "{line} {options}: {engine}, {why}");
        let name = if engine == "gate" { "the gate" } else { "probes" };
        assert!(
            traced.prose().contains(&format!("traced with {name}, because {why}.")),
            "{}",
            traced.prose()
        );
    }
}

#[test]
fn static_program_and_own_malloc_are_traced_behind_a_cleared_environment() {
    for (line, function, live) in [
        ("calls-static forms", "by_malloc", (1, 101)),
        ("calls-musl-static forms", "by_malloc", (1, 101)),
        ("calls-musl forms", "by_malloc", (1, 101)),
        ("tiny_allocator use 100", "use", (50, 1200)),
    ] {
        let traced = run_as_nobody("", &format!("env -i {line}")).exact();
        assert_eq!(traced.view("live").of(function), live, "{line}");
    }
}

/// The program is only a copy of one that leaks, and its owner is a uid that no system has.
#[test]
fn set_user_id_program_keeps_its_privilege_and_is_never_called_clean() {
    for wrapper in ["", "env", "timeout 100"] {
        let dir = TestDir::of_nobody();
        let program = dir.copy("hazards");
        std::os::unix::fs::chown(&program, Some(54321), None).unwrap();
        fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
        let line = format!("{wrapper} hazards runs_as 54321");
        let traced = dir.run_with("--max-live 1G", &line, |it| it);
        assert_eq!(traced.process()["end"]["status"], 0, "{:?}", traced.output);
        assert_eq!((traced.output.status.code(), traced.verdict()), (Some(4), "unknown"));
        assert_eq!(traced.json["trust"]["exact"], false);
        assert_ne!(traced.process()["engine"], "probe");
        let prose = traced.prose();
        let headline = prose.split("Verdict: ").nth(1).unwrap();
        assert!(headline.starts_with("unknown") && prose.contains("set-user-id"), "{prose}");
    }
}

#[test]
fn run_is_exact_up_to_its_limit_and_says_that_it_thinned_beyond() {
    let traced = run_as_nobody("--max-tracked 20000", "scale live_blocks 20000").exact();
    assert_eq!(amount(&traced.process()["live"]), (20_000, 320_000));

    let traced = run_as_nobody("--max-tracked 20000 --seed 1", "scale live_blocks 200000");
    let (process, prose) = (traced.process(), traced.prose());
    assert_eq!([&traced.json["trust"]["exact"], &process["exact"]], [false, false]);
    assert_estimate(&process["live"], 3_200_000);
    let folded = traced.dir.tracer("report it.trace --format folded").output().unwrap();
    for said in [&prose, &process["caveats"].to_string(), &text(&folded.stderr)] {
        assert!(said.contains("more live blocks than --max-tracked"), "{said}");
    }
    assert!(
        !prose.contains("were recorded.") && !prose.contains("--sample all is exact"),
        "{prose}"
    );
}

#[test]
fn doctor_says_that_run_works_without_root() {
    let lines = output(&mut TestDir::of_nobody().tracer("doctor"));
    assert!(lines.starts_with("ok    run ") && !lines.contains("FAIL"), "{lines}");
    assert!(lines.contains("--event") && lines.contains("sudo"), "{lines}");
}

/// An allocator function that is not sampled may call another one, which must not count the block
/// again.
#[test]
fn estimates_are_right_for_each_way_into_each_allocator() {
    let assert_near = |traced: &Traced, views: &[View; 2], function: &str, bytes: u64| {
        assert_eq!(traced.process()["engine"], "gate");
        for (view, truth) in views.iter().zip([bytes, bytes / 2]) {
            let seen = view.of(function).bytes;
            assert!(seen.abs_diff(truth) < truth / 5, "{function}: {seen} for {truth}: {view:#?}");
        }
    };
    let trace = |line: &str| {
        let traced = run("--sample 1k", line);
        (["allocated", "live"].map(|view| traced.view(view)), traced)
    };
    let preloaded = PRELOADS.map(|(preload, _)| format!("{preload} gate_target"));
    for program in
        preloaded.iter().map(|it| &it[..]).chain(["gate_target-musl", "gate_target-fixed"])
    {
        let (views, traced) = trace(&format!("{program} repeated_calls 16000"));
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
