//! The verdict for each kind of growth, at the default sampling unless a test says otherwise.

use std::fs::File;

use nix::sys::signal::Signal;

use crate::harness::*;

const MIB: i64 = 1 << 20;

#[test]
pub fn steady_leak_among_churn_is_heap_growth_with_its_rate_and_ages() {
    let traced = run("--sample auto", "growth leak_in_churn")
        .assert_finding("heap-growth", "remember_request");
    let (process, stack) = (traced.process(), &traced.process()["stacks"][0]);
    let (seconds, rate) =
        (process["seconds"].as_f64().unwrap(), number(&stack["bytes_per_second"]) as f64);
    assert!((0.5..2.0).contains(&(rate * seconds / 20e6)), "{stack:#}");
    let [youngest, median, oldest] =
        ["youngest", "median", "oldest"].map(|it| stack["age"][it].as_f64().unwrap() / seconds);
    assert!(youngest < 0.2 && (0.2..0.8).contains(&median) && oldest > 0.7, "{stack:#}");
    assert_estimate(&process["live"], 20_000_000);
    assert_within(5, traced.heap_growth() as u64, 20_200_000);
    // The estimate's standard error is about 6%.
    assert_within(25, traced.live_growth(), 20_000_000);
}

#[test]
fn steady_leak_among_churn_is_exact_by_default() {
    let traced =
        run("", "growth leak_in_churn").exact().assert_finding("heap-growth", "remember_request");
    assert_eq!(traced.view("live").of("remember_request").bytes, 20_000_000);
    assert_within(5, traced.heap_growth() as u64, 20_200_000);
}

#[test]
fn leak_comes_before_the_free_memory_that_it_fills() {
    let traced =
        run("", "growth leak_into_holes").assert_finding("heap-growth", "remember_request");
    assert_eq!(traced.process()["findings"][1]["kind"], "allocator-retention");
}

#[test]
fn line_that_leaks_through_thousands_of_stacks_is_one_finding() {
    let traced = run("", "growth leak_by_many_stacks").assert_finding("heap-growth", "parse_list");
    let findings = traced.process()["findings"].as_array().unwrap();
    assert_eq!((findings.len(), number(&findings[0]["bytes"])), (1, 3_000_000));
}

#[test]
fn one_block_that_keeps_filling_is_growth() {
    run("", "growth fills_one_block").assert_finding("heap-growth", "reserve_log");
}

#[test]
fn verdict_names_the_caller_of_a_wrapper() {
    let traced = run("", "growth leak_through_wrapper").assert_verdict("leak");
    let summary = traced.process()["verdict"]["summary"].as_str().unwrap();
    assert!(summary.contains("all from lose_reply"), "{summary}");
}

#[test]
fn sampled_peak_is_not_the_largest_sampling_error() {
    let traced = run("--sample auto", "growth holds_one_block");
    let peak = &traced.process()["peak"];
    assert_eq!([number(&peak["bytes_low"]), number(&peak["bytes"])], [4096; 2], "{peak}");
}

#[test]
fn cache_that_fills_and_stays_level_is_no_growth() {
    run("", "growth cache_fills").assert_verdict("no-growth");
    let traced = run("--sample auto", "growth cache_fills").assert_verdict("no-growth");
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
    target.resume();
    target.expect("ready");
    let traced = attached.stop(Signal::SIGINT).assert_verdict("no-growth");
    assert_estimate(&traced.process()["live"], 50_000_000);
    assert!(traced.growth("total") < MIB);
}

#[test]
pub fn scattered_frees_are_retention_and_trimming_helps() {
    let kept = run("", "growth scattered_frees").assert_finding("allocator-retention", "add_entry");
    assert!(kept.process()["verdict"]["next"].as_str().unwrap().contains("malloc_trim"));
    let trimmed = run("", "growth scattered_frees 1").assert_verdict("no-growth");
    assert!(kept.heap_growth() > 90 * MIB && trimmed.heap_growth() < 9 * MIB);
    // The peak was too brief to be polled, so it must come from the kernel's high-water mark.
    assert!(number(&trimmed.process()["rss"]["peak"]) > 100_000_000);
}

#[test]
fn emptied_arenas_are_retention_and_the_setting_that_is_named_helps() {
    let with = |variables: &[(&str, &str)]| {
        TestDir::new().run_with("", "growth arenas", |it| it.envs(variables.iter().copied()))
    };
    let modes = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap();
    assert!(!modes.contains("[never]"), "this machine has transparent huge pages off");
    for (tunables, advice) in [
        ("", "MALLOC_ARENA_MAX"),
        ("glibc.malloc.hugetlb=1:glibc.malloc.top_pad=2097152", "huge pages"),
    ] {
        let pages = ("GLIBC_TUNABLES", tunables);
        let many = with(&[pages]).assert_finding("allocator-retention", "fill_and_empty");
        let next = many.process()["verdict"]["next"].as_str().unwrap();
        assert!(next.contains("MALLOC_ARENA_MAX") && next.contains(advice), "{next}");
        let [one, many] =
            [with(&[pages, ("MALLOC_ARENA_MAX", "1")]), many].map(|it| it.heap_growth());
        assert!(one < many / 3, "{one} against {many}");
    }
}

#[test]
pub fn leaked_mappings_are_told_from_the_allocators_piece_by_piece() {
    let traced = run("", "growth leaks_mappings").assert_finding("mapped-growth", "map_buffer");
    let mapped = traced.view("mapped");
    assert_eq!(
        [mapped.of("map_buffer"), mapped.of("grow_table")],
        [(200, 50 << 20), (1, 101 << 16)]
    );
    assert!(
        mapped.of("use_scratch") == (0, 0) && mapped.of("[allocator]").bytes < 1 << 20,
        "{mapped:#?}"
    );
    assert_eq!(mapped.total(), amount(&traced.process()["mapped"]));
    assert_eq!(traced.view("released").of("use_scratch"), (200, 150 << 20));
    assert!((56 * MIB..58 * MIB).contains(&traced.growth("anonymous")));
    let heap = run("", "threads dropped").view("mapped");
    assert!(
        heap.of("[allocator]").bytes >= 64 << 20 && heap.of("[thread stacks]").blocks == 1,
        "{heap:#?}"
    );
}

#[test]
fn first_few_arenas_of_a_runtime_are_no_leak() {
    run("", "growth maps_arenas").assert_verdict("no-growth");
}

#[test]
fn mappings_without_a_stack_are_the_heaps_only_if_it_needs_them() {
    let mut target = Running::ready("service-musl leaks_on_cue 64");
    let attached = attach("--duration 1.5s", target.pid());
    target.resume();
    let traced = attached.wait().assert_finding("heap-growth", "leak_session");
    assert_within(20, traced.live_growth(), traced.growth("total") as u64);
    run("", "growth-musl leaks_mappings").assert_verdict("mapped-growth");
}

#[test]
fn unjoined_threads_are_thread_stacks_with_their_number() {
    let traced = run("", "growth never_joins").assert_finding("thread-stacks", "start_handler");
    assert!(traced.process()["verdict"]["summary"].as_str().unwrap().contains(" 100 threads"));
    assert_eq!(traced.view("mapped").of("[thread stacks]").blocks, 100);
}

#[test]
fn bounded_results_of_exited_threads_are_listed_and_no_alarm() {
    let traced = run("", env!("CARGO_BIN_EXE_tokio_service")).assert_verdict("no-growth");
    assert!(amount(&traced.process()["outlived"]).bytes >= 60 << 15);
    assert!(
        traced.process()["verdict"]["summary"]
            .as_str()
            .unwrap()
            .contains("from threads that have exited")
    );
}

#[test]
fn tmpfs_that_fills_is_outside_the_process_and_the_time_left_is_given() {
    let (group, dir) = (Cgroup::limited(512 << 20), TestDir::new());
    let file = File::from(
        nix::sys::memfd::memfd_create("test", nix::sys::memfd::MFdFlags::MFD_CLOEXEC).unwrap(),
    );
    let target = group.command("growth fills_tmpfs");
    let mut tracer = dir.tracer(&format!("run {FILES} -- sh"));
    let output = tracer.args(target.get_args()).stdin(file).output().unwrap();
    let traced = dir.collect(output).assert_verdict("outside-process");
    let (cgroup, seconds) =
        (&traced.process()["cgroup"], traced.process()["seconds"].as_f64().unwrap());
    assert_eq!(number(&cgroup["limit"]), 512 << 20);
    assert!((49 << 20..51 << 20).contains(&number(&cgroup["shared"])), "{cgroup:#}");
    // The program filled a tenth of the limit in `seconds`.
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
    assert_eq!(amount(&before["allocated"]).blocks + amount(&after["allocated"]).blocks, 266_000);
    let parts = ["until", "since"]
        .map(|it| traced.view(&format!("live --{it} {half}")).of("remember_request").blocks);
    assert!(parts[0] + parts[1] == 10_000 && parts[0].min(parts[1]) > 1000, "{parts:?}");
    let late = traced.dir.tracer("report it.trace --since 1h").output().unwrap();
    assert!(text(&late.stderr).contains("give --since an earlier time"), "{late:?}");
}

#[test]
fn growth_that_is_freed_on_the_way_out_is_growth() {
    let traced = run("", "growth grows_and_tidies_up").assert_finding("heap-growth", "add_entry");
    assert_within(2, number(&traced.process()["findings"][0]["bytes"]), 30_000_000);
    assert!(traced.prose().contains("freed only as the process ended"));
}

/// Fills a server that is traced from its start, and then one that is attached to. `check` gets each
/// trace, and the growth by the server's own account.
fn fill_redis(options: &str, check: impl Fn(&Traced, u64)) {
    let fill = |redis: &Redis| {
        let before = redis.used_memory();
        // A trend needs a second.
        for _ in 0..15 {
            std::thread::sleep(std::time::Duration::from_millis(70));
            redis.ask("redis-benchmark -q -c 4 -P 32 -n 12000 -r 1000000000 -d 1000 -t set");
        }
        redis.used_memory() - before
    };
    let redis = Redis::under(&format!("{} run {FILES} {options} --", binary().display()));
    let grown = fill(&redis);
    check(&redis.shut_down().assert_verdict("heap-growth"), grown);

    let redis = Redis::start();
    let attached = attach(&format!("--inspect never {options}"), redis.server.pid());
    let grown = fill(&redis);
    check(&attached.stop(Signal::SIGINT).assert_verdict("heap-growth"), grown);
}

#[test]
fn redis_that_fills_is_explained_from_its_start_and_after_attach() {
    fill_redis("--sample auto", |traced, grown| {
        assert_within(10, traced.heap_growth() as u64, grown);
        // Redis counts jemalloc's size classes, which are up to 5% more than the requested bytes.
        let live = &traced.process()["live"];
        let interval = widened_interval(live);
        assert!(
            *interval.start() <= grown && *interval.end() >= grown * 95 / 100,
            "{live} against {grown}"
        );
    });
}

#[test]
fn redis_that_fills_has_its_growth_in_the_live_heap_when_finely_sampled() {
    fill_redis("--sample 32k", |traced, grown| assert_within(10, traced.live_growth(), grown));
}

#[test]
fn redis_that_fills_has_its_growth_in_the_live_heap_at_the_default_sampling() {
    fill_redis("", |traced, grown| assert_within(10, traced.live_growth(), grown));
}

#[test]
fn redis_that_overwrites_a_fixed_set_of_keys_is_no_alarm() {
    let overwrite = "redis-benchmark -q -c 4 -P 32 -n 400000 -r 20000 -d 1000 -t set";
    let redis = Redis::under(&format!("{} run {FILES} --", binary().display()));
    redis.ask(overwrite);
    redis.shut_down().assert_verdict("no-growth");
    let redis = Redis::start();
    redis.ask(overwrite);
    let attached = attach("--max-overhead off", redis.server.pid());
    redis.ask(overwrite);
    attached.stop(Signal::SIGINT).assert_verdict("no-growth");
}

#[test]
fn sqlite_is_no_alarm() {
    let script = File::open(programs().join("workload.sql")).unwrap();
    TestDir::new()
        .run_with("", "sqlite3 :memory:", |it| it.stdin(script))
        .assert_verdict("no-growth");
}

fn assert_python_is_no_growth(options: &str) {
    let work = "import json\nfor _ in range(10): json.loads(json.dumps({str(n): [n] * 9 for n in range(5000)}))";
    for script in
        ["pass", "import argparse, decimal, json", work, "kept = [str(n) for n in range(300000)]"]
    {
        for allocator in ["malloc", "pymalloc"] {
            let traced = TestDir::new().run_with(options, "/usr/bin/python3 -c", |python| {
                python.arg(script).env("PYTHONMALLOC", allocator)
            });
            traced.assert_verdict("no-growth");
        }
    }
}

#[test]
fn python_is_no_alarm_when_finely_sampled() {
    assert_python_is_no_growth("--sample 4k");
}

#[test]
fn python_is_no_alarm_at_the_default_sampling() {
    assert_python_is_no_growth("");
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
        run("", &format!("threads {scenario}")).assert_verdict("no-growth");
    }
}
