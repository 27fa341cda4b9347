//! The inspection at the end of `run` tells lost blocks from held ones, and `--max-leaked` fails a
//! build on the former. The commands run as the user nobody, and so does the tracer.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use serde_json::Value;

use crate::harness::*;

const NOBODY: u32 = 65534;

/// Copies the tracer and a test program into a folder that every user may enter and write.
pub fn open_folder(program: &str) -> TestDir {
    let dir = TestDir::new();
    fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
    output(command(&format!("cp {} {program} .", binary().display())).current_dir(&dir));
    dir
}

pub fn as_nobody(dir: &TestDir, line: &str) -> Command {
    let mut command = command(&format!("env {line}"));
    command.current_dir(dir).uid(NOBODY).gid(NOBODY);
    command
}

/// `line` begins with a test program. Its other words are taken as they are.
fn check_with(prefix: &str, options: &str, line: &str, status: i32) -> Traced {
    let mut words = line.split(' ');
    let program = words.next().unwrap();
    let dir = open_folder(program);
    let mut tracer = as_nobody(&dir, &format!("./tracer run {FILES} {options} -- {prefix}"));
    let output = tracer.arg(format!("./{program}")).args(words).output().unwrap();
    let traced = dir.collect(output);
    assert_eq!(
        traced.output.status.code(),
        Some(status),
        "{line}: {:?} {:#}",
        traced.output,
        traced.json
    );
    traced
}

fn check(line: &str, status: i32) -> Traced {
    check_with("", "--max-leaked 0", line, status)
}

fn leaks_by_test(traced: &Traced) -> Vec<(&str, u64)> {
    let findings = traced.process()["findings"].as_array().unwrap().iter();
    let leaks = findings.filter(|finding| finding["kind"] == "leak");
    leaks.map(|it| (it["test"].as_str().unwrap_or("none"), number(&it["leaked"]))).collect()
}

fn summary(process: &Value) -> &str {
    process["verdict"]["summary"].as_str().unwrap()
}

#[test]
fn gtest_suite_fails_for_the_tests_that_lose_and_not_for_the_one_that_keeps() {
    let traced = check("gtest_suite", 3);
    assert_eq!(leaks_by_test(&traced), [("Sockets.TimeOut", 700), ("Lexer.RejectsBadInput", 48)]);
    assert_eq!(amount(&traced.process()["leaked"]), (2, 748));
    assert!(text(&traced.output.stderr).contains("48 B, in the test Lexer.RejectsBadInput"));
    let kept = check("gtest_suite --gtest_filter=Dictionary*", 0);
    assert_eq!(kept.verdict(), "no-growth");
    assert!(kept.process()["holders"][0]["path"][0].as_str().unwrap().contains("loaded"));
    check_with("", "--max-leaked 748", "gtest_suite", 0);
    check_with("", "--max-leaked 747", "gtest_suite", 3);
}

#[test]
fn rust_test_that_leaks_is_named_in_full() {
    for program in ["rust_suite", "rust_suite-optimized"] {
        for threads in [1, 4] {
            let traced = check(&format!("{program} --test-threads={threads}"), 3);
            assert_eq!(leaks_by_test(&traced), [("parser::bad_input_is_rejected", 72)]);
            check(&format!("{program} --test-threads={threads} table"), 0);
        }
    }
}

#[test]
fn catch2_test_that_leaks_is_named_from_its_source() {
    let traced = TestDir::new().run_with("--max-leaked 0", "catch2_suite", |command| command);
    assert_eq!(traced.output.status.code(), Some(3));
    let [(test, 56)] = leaks_by_test(&traced)[..] else { panic!("{:#}", traced.json) };
    let source_is_here =
        fs::exists(concat!(env!("CARGO_MANIFEST_DIR"), "/programs/catch2_suite.cpp"));
    assert_eq!(
        test,
        if source_is_here.unwrap() { "bad input is rejected" } else { "at catch2_suite.cpp:14" }
    );
}

#[test]
fn last_block_that_main_loses_is_found_by_default() {
    for program in ["lost", "lost-unoptimized", "lost-musl", "lost-static"] {
        let traced =
            check_with("", "", &format!("{program} one"), 0).assert_finding("leak", "lose");
        assert_eq!(amount(&traced.process()["leaked"]), (1, 48), "{program}");
    }
}

#[test]
fn leak_is_found_under_probes_too() {
    let traced = run("--engine probe --sample all", "lost many").assert_finding("leak", "lose");
    assert_eq!(traced.view("leaked").of("lose"), (1000, 100_000));
}

#[test]
fn blocks_that_a_variable_holds_at_the_exit_are_no_finding() {
    for mode in ["kept", "handed_over"] {
        let traced = check(&format!("lost {mode}"), 0).assert_verdict("no-growth");
        assert!(summary(traced.process()).contains("held by settings"), "{}", traced.report(""));
    }
    let both = check("lost kept_and_one", 3).assert_finding("leak", "lose");
    assert_eq!(both.process()["findings"].as_array().unwrap().len(), 1);
    assert_eq!(both.view("reachable").of("load_settings"), (1, 2 << 20));
    assert_eq!(sum_under(&both.folded("--view retained"), "settings"), 2 << 20);
    let [live, leaked, reachable] = ["live", "leaked", "reachable"].map(|it| both.view(it).total());
    assert_eq!(live, (leaked.blocks + reachable.blocks, leaked.bytes + reachable.bytes));
}

#[test]
fn growth_stays_growth_and_says_what_is_lost_and_what_is_held() {
    for (keeps_every, lost, phrase) in [
        (0, 600, "All of it is unreachable"),
        (1, 0, "held by history"),
        (3, 400, "is unreachable, and"),
    ] {
        let traced = run("", &format!("lost piles_up {keeps_every}")).assert_verdict("heap-growth");
        assert_eq!(traced.process()["findings"][0]["leaked"], lost * 8192);
        assert!(summary(traced.process()).contains(phrase), "{}", traced.report(""));
    }
}

#[test]
fn leaks_are_found_with_every_allocator() {
    for library in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let preload = format!("env LD_PRELOAD={library}");
        let leaked = check_with(&preload, "--max-leaked 0", "lost many", 3).view("leaked");
        assert_eq!(leaked.of("lose"), (1000, 100_000), "{library}");
        check_with(&preload, "--max-leaked 0", "lost kept", 0);
    }
}

#[test]
fn sampled_run_proves_the_exact_total() {
    let traced = check_with("", "--sample 4k --max-leaked 0", "lost many", 3);
    assert_eq!(amount(&traced.process()["leaked"]).blocks, 1000);
    assert!(traced.view("leaked").of("lose").blocks > 0);
}

#[test]
fn suppression_covers_what_hangs_from_a_suppressed_block() {
    let traced = check("lost family", 3);
    let status_with = |patterns: &str| {
        fs::write(traced.dir.path("lsan.supp"), patterns).unwrap();
        let mut report = traced.dir.tracer("report it.trace --max-leaked 0 --suppress lsan.supp");
        report.output().unwrap().status.code()
    };
    assert_eq!(amount(&traced.process()["leaked"]), (2, 64));
    // The parent's stack does not pass through `new_child`.
    assert_eq!(["leak:new_child", "leak:other"].map(status_with), [Some(0), Some(3)]);
}

#[test]
fn forked_child_answers_only_for_its_own_blocks() {
    let traced = check("lost child_loses", 3);
    let leaked: Vec<_> = traced.processes().iter().map(|it| amount(&it["leaked"])).collect();
    assert_eq!(leaked, [(1, 1000), (1, 48)]);
}

#[test]
fn every_short_process_is_checked() {
    let dir = open_folder("lost");
    let script = "i=0; while [ $i -lt 40 ]; do ./lost kept; i=$((i+1)); done; ./lost one";
    let mut tracer =
        as_nobody(&dir, &format!("./tracer run {FILES} --max-leaked 0 --process lost* -- sh -c"));
    let output = tracer.arg(script).output().unwrap();
    let traced = dir.collect(output);
    let budgets = traced.json["budgets"].as_array().unwrap();
    let count = |outcome| budgets.iter().filter(|it| it["outcome"] == outcome).count();
    assert_eq!(["met", "exceeded", "undecided"].map(count), [40, 1, 0]);
}

#[test]
fn threads_that_move_their_only_pointers_at_the_exit_cause_no_false_leak() {
    for _ in 0..if is_thorough() { 200 } else { scaled(10) } {
        let traced = check("lost jugglers", 3);
        assert_eq!(amount(&traced.process()["leaked"]), (1, 48), "{}", traced.report(""));
    }
}

#[test]
fn other_threads_do_not_run_on_during_the_inspection() {
    let traced = check("lost outstaying_thread", 0);
    assert_eq!(traced.view("reachable").of("build_list").blocks, 1_000_000);
}

#[test]
fn limit_on_leaks_never_passes_without_an_inspection() {
    let killed = check("lost killed", 137);
    assert_eq!(killed.json["budgets"][0]["outcome"], "undecided");
    let unchecked = run("--inspect never", "lost kept");
    assert!(unchecked.process().get("leaked").is_none());
    let checked = run("", "lost kept");
    for (traced, options, status) in
        [(&unchecked, "", 4), (&checked, "", 0), (&checked, "--since 1ns", 4)]
    {
        let mut report = traced.dir.tracer(&format!("report it.trace --max-leaked 1G {options}"));
        assert_eq!(report.output().unwrap().status.code(), Some(status), "{options}");
    }
    let go = TestDir::new().run_with("--max-leaked 1G", "go_app", |command| command);
    assert_eq!(go.output.status.code(), Some(4));
}
