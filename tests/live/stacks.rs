//! Stacks are complete or marked as truncated, and each frame is resolved from the right file.

use std::fs;

use crate::harness::*;

#[test]
pub fn deep_stack_without_frame_pointers_is_whole() {
    for program in ["stacks", "stacks-static", "stacks-debug-frame"] {
        let traced = run_exact(&format!("{program} deep 100"));
        let live = traced.view("live");
        assert!(live.ending(&format!(";main;{}leaf", "deep;".repeat(100))).starts_with("_start;"));
        assert_eq!(traced.json["trust"]["truncated_stacks"], 0);
    }
}

#[test]
fn depth_keeps_the_inner_frames_and_marks_the_cut() {
    let traced = run("--depth 4", "stacks deep 100");
    assert_eq!(traced.view("live").ending("leaf"), "[truncated];deep;deep;deep;leaf");
    assert_eq!(traced.json["trust"]["truncated_stacks"], 1);
}

#[test]
fn inlined_calls_are_frames_with_file_and_line() {
    ["stacks", "stacks-dwo", "stacks-dwp", "stacks-dwz"].into_iter().for_each(assert_inlined_calls);
}

fn assert_inlined_calls(program: &str) {
    let traced = run_exact(&format!("{program} inlined"));
    traced.view("live").ending(";main;inlined;outer_inline;inner_inline");
    let leaf = traced.process()["stacks"][0]["frames"].as_array().unwrap().last().unwrap();
    let source = include_str!("../programs/stacks.c");
    assert_eq!(
        leaf["line"],
        1 + source.lines().position(|it| it.contains("a test looks for")).unwrap()
    );
    assert!(leaf["file"].as_str().unwrap().ends_with("/stacks.c"));
}

#[test]
pub fn large_frame_is_crossed_and_a_huge_one_is_marked() {
    assert!(
        run_exact("stacks wide 65536")
            .view("live")
            .ending(";main;wide;leaf")
            .starts_with("_start;")
    );
    assert_eq!(
        run_exact("stacks wide 1000000").view("live").ending("leaf"),
        "[truncated];wide;leaf"
    );
}

#[test]
pub fn signal_frame_is_crossed_unless_the_handler_has_its_own_stack() {
    let live = run_exact("stacks signalled 0").view("live");
    let stack = live.ending(";handler;leaf");
    assert!(stack.starts_with("_start;") && stack.contains(";main;signalled;"), "{stack}");
    assert!(
        run_exact("stacks signalled 1")
            .view("live")
            .ending(";handler;leaf")
            .starts_with("[truncated];")
    );
}

#[test]
fn process_that_lives_a_millisecond_is_complete_and_resolved() {
    for _ in 0..scaled(20) {
        let traced = run("", "stacks deep 1").exact();
        assert_eq!(amount(&traced.process()["allocated"]), (1, 123));
        traced.view("live").ending(";main;deep;leaf");
    }
}

#[test]
pub fn libraries_that_take_turns_at_one_address_keep_their_names() {
    let mut target = Running::ready("stacks plugins 20");
    let attached = attach("--sample all", target.pid());
    target.finish();
    for traced in [attached.wait(), run_exact("stacks plugins 20")] {
        let live = traced.view("live");
        assert_eq!([live.of("plugin_a"), live.of("plugin_b")], [(20, 220), (20, 440)], "{live:#?}");
    }
}

#[test]
pub fn deleted_program_on_a_replaced_libc_is_traced_and_resolved() {
    let files = TestDir::new();
    let (program, libc) = (files.path("program"), files.path("libc.so.6"));
    // Avoid `fs::copy`: a child that another test forks would inherit the open file, and `exec`
    // would refuse it.
    let copy = format!("cp stacks /lib/x86_64-linux-gnu/libc.so.6 {}", files.as_ref().display());
    assert!(command(&copy).status().unwrap().success());
    fs::rename(files.path("stacks"), &program).unwrap();
    let line =
        format!("env LD_LIBRARY_PATH={} {} on_cue", files.as_ref().display(), program.display());
    let mut target = Running::ready(&line);
    fs::remove_file(&program).unwrap();
    fs::remove_file(&libc).unwrap();
    fs::copy(programs().join("libplugin_a.so"), &libc).unwrap();
    let attached = attach("", target.pid());
    target.finish();
    let live = attached.wait().exact().view("live");
    assert!(live.ending(";main;on_cue;leaf").starts_with("_start;__libc_start_main"), "{live:?}");
}

#[test]
fn symbols_are_found_wherever_they_were_put() {
    for variant in ["debuglink", "checksum", "zlib", "zstd", "dwo4"] {
        run_exact(&format!("stacks-{variant} inlined"))
            .view("live")
            .ending(";main;inlined;outer_inline;inner_inline");
    }
    run_exact("stacks-minidebuginfo deep 1").view("live").ending(";main;deep;leaf");
}

#[test]
fn build_id_file_is_found_in_the_targets_own_root() {
    let folder = programs();
    let script = format!(
        "mount --bind {0}/debug /usr/lib/debug && exec {0}/stacks-stripped inlined",
        folder.display()
    );
    let traced = TestDir::new().run_with("", "unshare --mount sh -c", |it| it.arg(script));
    traced.view("live").ending(";main;inlined;outer_inline;inner_inline");
}

#[test]
fn stripped_frame_is_a_module_and_an_offset_and_a_stale_debug_file_is_ignored() {
    let dir = TestDir::new();
    assert!(command("cp stacks-debuglink").arg(dir.path("app")).status().unwrap().success());
    fs::copy(programs().join("threads"), dir.path("stacks.debug")).unwrap();
    let traced = dir.run_with("", "./app deep 1", |it| it);
    let stacks = traced.folded("");
    let inner: Vec<_> = stacks.keys().flat_map(|stack| stack.rsplit(';').take(3)).collect();
    assert!(
        inner.len() == 3 && inner.iter().all(|frame| frame.starts_with("app+0x")),
        "{stacks:?}"
    );
    assert!(number(&traced.json["trust"]["unresolved_frames"]) >= 3);
}

#[test]
pub fn generated_code_is_named_from_its_perf_map() {
    let traced = run_exact("stacks generated");
    fs::remove_file(format!("/tmp/perf-{}.map", traced.process()["pid"])).unwrap();
    assert!(traced.view("live").ending(";main;generated;script:main;leaf").starts_with("_start;"));
    assert_eq!(traced.json["trust"]["guessed_stacks"], 1);
}

#[test]
fn hundred_thousand_distinct_stacks_stay_apart() {
    let count = scaled(100_000);
    let stacks = run_exact(&format!("stacks distinct {count}")).folded("--unit blocks");
    assert_eq!(stacks.len() as u64, count);
    assert!(stacks.values().all(|&blocks| blocks == 1));
}
