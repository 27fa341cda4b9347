//! Where the memory went, at the default sampling.

use std::fs::File;

use nix::sys::signal::Signal;

use crate::rig::*;

const MIB: i64 = 1 << 20;

#[test]
pub fn steady_leak_among_churn_is_heap_growth_with_its_rate_and_ages() {
    let traced = run("", "growth leak_in_churn").expect("heap-growth", "remember_request");
    let (process, stack) = (traced.process(), &traced.process()["stacks"][0]);
    let (seconds, rate) =
        (process["seconds"].as_f64().unwrap(), number(&stack["bytes_per_second"]) as f64);
    assert!((0.5..2.0).contains(&(rate * seconds / 20e6)), "{stack:#}");
    let [youngest, median, oldest] =
        ["youngest", "median", "oldest"].map(|it| stack["age"][it].as_f64().unwrap() / seconds);
    assert!(youngest < 0.2 && (0.2..0.8).contains(&median) && oldest > 0.7, "{stack:#}");
    assert_estimate(&process["live"], 20_000_000);
    let (heap, live) = (traced.heap_growth(), traced.growth("live_heap"));
    assert!((19 * MIB..21 * MIB).contains(&heap) && live * 2 > heap, "{live} of {heap}");
}

#[test]
fn cache_that_fills_and_stays_level_is_no_growth() {
    let traced = run("", "growth cache_fills").expect("no-growth", "");
    let [rate, error] = ["bytes_per_second", "bytes_per_second_error"]
        .map(|key| traced.process()["stacks"][0][key].as_f64().unwrap());
    assert!(
        rate.abs() < 2.0 * error && error * traced.process()["seconds"].as_f64().unwrap() < 6e7,
        "{rate}, {error}"
    );
}

#[test]
pub fn cache_that_turns_over_after_attach_is_no_growth() {
    let mut target = Running::ready("growth cache_turns_over");
    let attached = attach("--max-overhead off", target.pid());
    target.go();
    target.expect("ready");
    let traced = attached.stop(Signal::SIGINT).expect("no-growth", "");
    assert_estimate(&traced.process()["live"], 50_000_000);
    assert!(traced.growth("total") < MIB);
}

#[test]
pub fn scattered_frees_are_retention_and_trimming_helps() {
    let kept = run("", "growth scattered_frees").expect("allocator-retention", "add_entry");
    assert!(kept.process()["verdict"]["next"].as_str().unwrap().contains("malloc_trim"));
    let trimmed = run("", "growth scattered_frees 1").expect("no-growth", "");
    assert!(kept.heap_growth() > 90 * MIB && trimmed.heap_growth() < 9 * MIB);
    // It was resident for a moment only, and the kernel's own mark has it.
    assert!(number(&trimmed.process()["rss"]["peak"]) > 100_000_000);
}

#[test]
fn emptied_arenas_are_retention_and_the_setting_that_is_named_helps() {
    let with = |variables: &[(&str, &str)]| {
        Bench::new().run_with("", "growth arenas", |it| it.envs(variables.iter().copied()))
    };
    let modes = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap();
    assert!(!modes.contains("[never]"), "this machine has transparent huge pages off");
    for pages in [
        ("GLIBC_TUNABLES", ""),
        ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=2097152"),
    ] {
        let many = with(&[pages]).expect("allocator-retention", "fill_and_empty");
        let next = many.process()["verdict"]["next"].as_str().unwrap();
        assert!(
            next.contains("MALLOC_ARENA_MAX")
                && (pages.1.is_empty() || next.contains("huge pages")),
            "{next}"
        );
        let [one, many] =
            [with(&[pages, ("MALLOC_ARENA_MAX", "1")]), many].map(|it| it.heap_growth());
        assert!(one < many / 3, "{one} against {many}");
    }
}

#[test]
pub fn leaked_mappings_are_told_from_the_allocators_piece_by_piece() {
    let traced = run("", "growth leaks_mappings").expect("mapped-growth", "map_buffer");
    let mapped = traced.view("mapped");
    assert_eq!(
        [mapped.of("map_buffer"), mapped.of("grow_table")],
        [(200, 50 << 20), (1, 101 << 16)]
    );
    assert!(
        mapped.of("use_scratch") == (0, 0) && mapped.of("[allocator]").1 < 1 << 20,
        "{mapped:#?}"
    );
    assert_eq!(mapped.total(), amount(&traced.process()["mapped"]));
    assert_eq!(traced.view("released").of("use_scratch"), (200, 150 << 20));
    assert!((56 * MIB..58 * MIB).contains(&traced.growth("anonymous")));
    let heap = run("", "threads dropped").view("mapped");
    assert!(heap.of("[allocator]").1 >= 64 << 20 && heap.of("[thread stacks]").0 == 1, "{heap:#?}");
}

#[test]
fn first_few_arenas_of_a_runtime_are_no_leak() {
    run("", "growth maps_arenas").expect("no-growth", "");
}

#[test]
fn mappings_without_a_stack_are_the_heaps_only_if_it_needs_them() {
    let mut target = Running::ready("service-musl leaks_on_cue 64");
    let attached = attach("--duration 1.5s", target.pid());
    target.go();
    let traced = attached.wait().expect("heap-growth", "leak_session");
    assert!(traced.growth("live_heap") * 2 > traced.growth("total"));
    run("", "growth-musl leaks_mappings").expect("mapped-growth", "");
}

#[test]
fn unjoined_threads_are_thread_stacks_with_their_number() {
    let traced = run("", "growth never_joins").expect("thread-stacks", "start_handler");
    assert!(traced.process()["verdict"]["summary"].as_str().unwrap().contains(" 100 threads"));
    assert_eq!(traced.view("mapped").of("[thread stacks]").0, 100);
}

#[test]
fn bounded_results_of_exited_threads_are_listed_and_no_alarm() {
    let traced = run("", env!("CARGO_BIN_EXE_tokio_service")).expect("no-growth", "");
    assert!(amount(&traced.process()["outlived"]).1 >= 60 << 15);
    assert!(
        traced.process()["verdict"]["summary"]
            .as_str()
            .unwrap()
            .contains("from threads that have exited")
    );
}

#[test]
fn tmpfs_that_fills_is_outside_the_process_and_the_time_left_is_given() {
    let (group, bench) = (Cgroup::limited(512 << 20), Bench::new());
    let file = File::from(
        nix::sys::memfd::memfd_create("test", nix::sys::memfd::MFdFlags::MFD_CLOEXEC).unwrap(),
    );
    let target = group.command("growth fills_tmpfs");
    let mut tracer = bench.tracer(&format!("run {FILES} -- sh"));
    let output = tracer.args(target.get_args()).stdin(file).output().unwrap();
    let traced = bench.collect(output).expect("outside-process", "");
    let (cgroup, seconds) =
        (&traced.process()["cgroup"], traced.process()["seconds"].as_f64().unwrap());
    assert_eq!(number(&cgroup["limit"]), 512 << 20);
    assert!((49 << 20..51 << 20).contains(&number(&cgroup["shared"])), "{cgroup:#}");
    // It took `seconds` for a tenth of the room.
    assert!(
        (4.0..20.0).contains(&(cgroup["seconds_left"].as_f64().unwrap() / seconds)),
        "{cgroup:#}"
    );
}

#[test]
fn since_and_until_cut_a_recording() {
    let traced = run("--sample all", "growth leak_in_churn");
    assert_eq!(traced.growth("live_heap"), 20_000_000);
    let half = format!("{:.0}ms", traced.json["window"]["seconds"].as_f64().unwrap() * 500.0);
    let [before, after] = ["until", "since"].map(|it| {
        serde_json::from_str::<serde_json::Value>(
            &traced.report(&format!("--format json --{it} {half}")),
        )
        .unwrap()
    });
    let [before, after] = [&before["processes"][0], &after["processes"][0]];
    assert_eq!(
        [&before["end"]["kind"], &after["end"]["kind"], &after["verdict"]["kind"]],
        ["detach", "exit", "heap-growth"]
    );
    assert_eq!(amount(&before["allocated"]).0 + amount(&after["allocated"]).0, 266_000);
    let parts = ["until", "since"]
        .map(|it| traced.view(&format!("live --{it} {half}")).of("remember_request").0);
    assert!(parts[0] + parts[1] == 10_000 && parts[0].min(parts[1]) > 1000, "{parts:?}");
    let late = traced.bench.tracer("report it.trace --since 1h").output().unwrap();
    assert!(text(&late.stderr).contains("give --since an earlier time"), "{late:?}");
}

#[test]
fn growth_that_is_freed_on_the_way_out_is_pointed_to() {
    let traced = run("", "growth grows_and_tidies_up").expect("no-growth", "");
    let next = traced.process()["verdict"]["next"].as_str().unwrap();
    let option = next[next.find("--until").unwrap()..].trim_end_matches('.');
    let report = traced.report(option);
    assert!(report.contains("Verdict: heap-growth") && report.contains("add_entry"), "{report}");
}

#[test]
fn redis_that_fills_is_explained_from_its_start_and_after_attach() {
    let fill = "redis-benchmark -q -c 4 -P 32 -n 180000 -r 1000000000 -d 1000 -t set";
    let redis = Redis::under(&format!("{} run {FILES} --", binary().display()));
    redis.ask(fill);
    let from_start = redis.shut_down();
    let redis = Redis::start();
    let attached = attach("--max-overhead off", redis.server.pid());
    redis.ask(fill);
    for traced in [from_start, attached.stop(Signal::SIGINT)] {
        let traced = traced.expect("heap-growth", "");
        let (heap, live) = (traced.heap_growth(), traced.growth("live_heap"));
        assert!(heap > 180_000_000 && live * 2 > heap, "{live} of {heap}");
    }
}

#[test]
fn redis_that_overwrites_a_fixed_set_of_keys_is_no_alarm() {
    let overwrite = "redis-benchmark -q -c 4 -P 32 -n 400000 -r 20000 -d 1000 -t set";
    let redis = Redis::under(&format!("{} run {FILES} --", binary().display()));
    redis.ask(overwrite);
    redis.shut_down().expect("no-growth", "");
    let redis = Redis::start();
    redis.ask(overwrite);
    let attached = attach("--max-overhead off", redis.server.pid());
    redis.ask(overwrite);
    attached.stop(Signal::SIGINT).expect("no-growth", "");
}

#[test]
fn sqlite_and_python_are_no_alarm() {
    let script = File::open(programs().join("workload.sql")).unwrap();
    Bench::new().run_with("", "sqlite3 :memory:", |it| it.stdin(script)).expect("no-growth", "");
    let work = "import json\nfor _ in range(10): json.loads(json.dumps({str(n): [n] * 9 for n in range(5000)}))";
    for script in
        ["pass", "import argparse, decimal, json", work, "kept = [str(n) for n in range(300000)]"]
    {
        for pools in ["malloc", "pymalloc"] {
            let traced = Bench::new().run_with("", "/usr/bin/python3 -c", |it| {
                it.arg(script).env("PYTHONMALLOC", pools)
            });
            // By chance, two of its few samples can be of blocks that it keeps.
            if traced.process()["verdict"]["next"] != "Run it with --sample all." {
                traced.expect("no-growth", "");
            }
        }
    }
}

#[test]
fn threads_that_pass_blocks_around_are_no_growth_when_sampled_too() {
    for scenario in [
        "one_thread 3000",
        "handover 50000",
        "partial_handover 50000",
        "short_lived_pairs 1000",
        "fan_out 60000",
        "eight_threads 1000",
        "many_threads 100",
    ] {
        run("", &format!("threads {scenario}")).expect("no-growth", "");
    }
}
