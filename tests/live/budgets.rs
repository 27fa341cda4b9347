//! Limits for CI, and suppressions.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::*;

/// Runs the tracer, and returns its exit status and standard error.
fn check_budget(dir: &TestDir, line: &str) -> (i32, String) {
    let output = dir.tracer(line).output().unwrap();
    (output.status.code().unwrap(), text(&output.stderr).replace("\n  ", " "))
}

#[track_caller]
fn assert_budget(dir: &TestDir, line: &str, status: i32, words: &str) {
    let (given, said) = check_budget(dir, line);
    assert!(given == status && said.contains(words), "{line}: {given}: {said}");
}

#[test]
fn budget_is_met_at_its_limit_and_exceeded_beyond_with_the_stack() {
    let dir = TestDir::new();
    assert_budget(
        &dir,
        &format!("run {FILES} --max-outlived 99999 -- threads dropped"),
        3,
        "make_blocks",
    );
    let report: serde_json::Value =
        serde_json::from_slice(&fs::read(dir.path("it.json")).unwrap()).unwrap();
    assert_eq!(
        [&report["window"]["sample"], &report["budgets"][0]["outcome"]],
        ["all", "exceeded"]
    );
    assert_budget(
        &dir,
        "report it.trace -o text --max-outlived 100000 --max-live 100000",
        0,
        "met",
    );
    assert_budget(
        &dir,
        "report it.trace -o text --max-live 0 --max-stranded 0",
        3,
        "no pool was traced",
    );
    assert_budget(
        &dir,
        "run --no-record --max-live 0 -- threads one_thread 1",
        0,
        "Budget --max-live 0 B: met",
    );
    assert_budget(
        &dir,
        "run --no-record --max-live 0 -- threads end_while_held 1",
        137,
        "exceeded",
    );
    assert_budget(
        &dir,
        "run --no-record --pool pool_get:pool_put --max-stranded 1k -- pools slabs",
        3,
        "release_slabs",
    );
}

#[test]
fn trace_that_cannot_decide_never_passes() {
    let (dir, target) = (TestDir::new(), Running::ready("service leaks 1"));
    for (line, words) in [
        ("run --max-live 1G -- stacks-static-stripped inlined", "its allocator cannot be found"),
        ("run --max-live 1G --sample off -- threads dropped", "--sample off"),
        ("run --max-live 100000 --sample 50k -- threads dropped", "use --sample all"),
        ("run --max-stranded 1G -- threads dropped", "add --pool"),
        (
            "run --max-stranded 1G --pool pool_get:jump_get -- pools handover 100",
            "check the names and arguments",
        ),
        (
            "run --max-live 1G --engine probe --buffer-size 8k -- threads one_thread 2000",
            "events were lost",
        ),
    ] {
        assert_budget(&dir, &line.replace("run ", "run --no-record --seed 1 "), 4, words);
    }
    assert_budget(
        &dir,
        &format!("attach -p {} {FILES} --duration 1.5s --max-live 1G", target.pid()),
        0,
        "met",
    );
    let whole = fs::read(dir.path("it.trace")).unwrap();
    fs::write(dir.path("it.trace"), &whole[..whole.len() - 1]).unwrap();
    for budget in ["--max-live 1G", "--max-live 0", "--max-rss-growth 1G"] {
        assert_budget(&dir, &format!("report it.trace -o text {budget}"), 4, "cut short");
    }
}

#[test]
fn peak_that_no_reading_may_have_seen_never_passes() {
    let mut target = Running::ready("growth spikes_twice");
    let attached = attach("", target.pid());
    target.resume();
    target.expect("ready");
    let dir = attached.stop(Signal::SIGINT).dir;
    assert_budget(&dir, "report it.trace -o text --max-rss-growth 20M", 0, "met");
    for line in [
        "report it.trace -o text --max-rss-growth 7M",
        "run --no-record --max-rss-growth 7M -- growth grows_and_execs",
    ] {
        let (status, said) = check_budget(&dir, line);
        // The budget is exceeded (3) if a reading happened to see the peak, and undecided (4) if not.
        assert!(matches!(status, 3 | 4), "{line}: {status}: {said}");
    }
}

#[test]
fn unclosed_files_and_a_named_pools_blocks_count() {
    let dir = TestDir::new();
    assert_budget(
        &dir,
        "run --no-record --max-live 64K -- growth never_closes 30",
        3,
        "never_closes",
    );
    let pool = "run --no-record --pool jump_get:pool_put --layer jump_get --max-live";
    assert_budget(&dir, &format!("{pool} 499 -- pools ways"), 3, "500 B live in the pool jump_get");
    assert_budget(&dir, &format!("{pool} 500 -- pools ways"), 0, "met");
}

#[test]
fn runtime_with_its_own_heap_is_held_to_its_resident_memory() {
    let dir = TestDir::new();
    assert_budget(&dir, "run --no-record --max-rss-growth 300M -- growth own_heap 4", 0, "met");
    let lagging =
        dir.run_with("--max-rss-growth 300M --event faults", "growth own_heap 12", |it| it);
    assert!(
        lagging.output.status.code() == Some(3) && text(&lagging.output.stderr).contains("work"),
        "{:?}",
        lagging.output
    );
    let faults = lagging.view("faults");
    assert!(faults.of("work;render").bytes * 10 > faults.total().bytes * 9, "{faults:#?}");
}

#[test]
fn suppressed_stacks_are_not_blamed_and_each_line_says_what_it_matched() {
    let dir = TestDir::new();
    fs::write(
        dir.path("known"),
        "\u{feff}# kept on purpose\r\nleak:^make_bl*s$\r\n\r\nleak:libnothing.so\r\n",
    )
    .unwrap();
    let traced = dir.run_with("--suppress known --max-live 0", "threads dropped", |it| it);
    assert_eq!((traced.output.status.code(), traced.verdict()), (Some(0), "no-growth"));
    assert_eq!(
        [amount(&traced.process()["suppressed"]), amount(&traced.json["suppressions"][0]["live"])],
        [(100, 100_000); 2]
    );
    assert!(traced.process()["verdict"]["summary"].as_str().unwrap().contains("is suppressed"));
    let said = text(&traced.output.stderr);
    assert!(
        said.contains("(known:2): 97.7 KiB live in 100 blocks")
            && said.contains("(known:4): nothing"),
        "{said}"
    );
    assert_eq!(traced.view("live --suppress known").of("make_blocks"), (0, 0));
    for (pattern, status) in
        [("threads.c", 0), ("programs/threads$", 0), ("make_and_leave", 0), ("^blocks", 3)]
    {
        fs::write(traced.dir.path("known"), format!("leak:{pattern}")).unwrap();
        assert_budget(
            &traced.dir,
            "report it.trace -o text --suppress known --max-live 0",
            status,
            "Suppressed by",
        );
    }
    fs::write(traced.dir.path("known"), "leak:a\nmake_blocks").unwrap();
    assert_budget(
        &traced.dir,
        "report it.trace --suppress known",
        1,
        "known, line 2: expected leak:PATTERN",
    );
}
