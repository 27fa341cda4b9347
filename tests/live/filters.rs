//! Reports on a part of a recording, and the source lines in them.

use std::fs;

use serde_json::Value;

use crate::{bad_input::assert_refused, harness::*};

fn json(traced: &Traced, options: &str) -> Value {
    serde_json::from_str(&traced.report(&format!("--format json {options}"))).unwrap()
}

#[test]
fn filters_narrow_the_figures_and_leave_the_verdict_whole() {
    let traced = run_exact("demo");
    let tid = &traced.threads("worker")[1]["tid"];
    for (options, allocated) in [
        ("--thread reader".into(), (3000, 624_000)),
        ("--function open_sess".into(), (3000, 3000 * 4096)),
        (format!("--thread {tid} --function open_session --process dem*"), (1000, 1000 * 4096)),
        (
            "--thread wor* --thread reader --function open_session --function reader".into(),
            (6000, 3000 * 4096 + 624_000),
        ),
    ] {
        let process = &json(&traced, &options)["processes"][0];
        assert_eq!(
            [amount(&process["allocated"]), amount(&process["counted"])],
            [allocated; 2],
            "{options}"
        );
        assert_eq!(process["verdict"], traced.process()["verdict"]);
        assert!(traced.report(&options).starts_with("Only "));
    }
    let budget = |function| {
        traced
            .dir
            .tracer(&format!("report it.trace --max-live 1k --function {function}"))
            .output()
            .unwrap()
            .status
            .code()
    };
    assert_eq!(
        [budget("open_session"), budget("reader"), budget("no_such")],
        [Some(3), Some(0), Some(1)]
    );
}

#[test]
fn budget_on_a_function_is_not_met_while_stacks_are_cut_below_it() {
    // Stacks that are cut to one frame no longer show the caller of open_session.
    let traced = run("--sample all --depth 1", "demo");
    let output = traced
        .dir
        .tracer("report it.trace --max-live 1k --function read_request")
        .output()
        .unwrap();
    assert!(
        output.status.code() == Some(4) && text(&output.stdout).contains("undecided"),
        "{output:?}"
    );
}

#[test]
fn process_filter_leaves_one_of_a_tree() {
    let traced = run_exact("processes forks");
    let child = &traced.process()["pid"];
    let folded = traced.report(&format!("--format folded --process {child}"));
    assert!(
        folded.lines().count() == 1
            && folded.starts_with("_start;")
            && folded.ends_with("in_child 1400\n"),
        "{folded}"
    );
}

#[test]
fn pool_of_two_hundred_threads_reads_as_one_row() {
    let traced = run_exact("stacks crowded 2000");
    let grouped = json(&traced, "--group-threads");
    let (process, whole) = (&grouped["processes"][0], traced.process());
    let rows: Vec<_> = process["threads"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (number(&it["stands_for"]), amount(&it["outlived"]).blocks))
        .collect();
    assert_eq!(rows, [(1, 0), (200, 2000)]);
    for key in ["allocated", "live", "peak", "outlived", "counted", "verdict"] {
        assert_eq!(process[key], whole[key], "{key}");
    }
    assert!(traced.report("--group-threads").contains("\n  worker (200 threads), exited "));
    let stacks = traced.folded("--group-threads --per-thread --view outlived");
    assert!(
        !stacks.is_empty() && stacks.keys().all(|stack| stack.starts_with("worker (200 threads);")),
        "{stacks:#?}"
    );
}

#[test]
fn filter_that_matches_nothing_is_named_and_costs_no_trace() {
    let traced = TestDir::new().run_with("--thread wroker", "demo", |it| it);
    assert_eq!((traced.output.status.code(), traced.verdict()), (Some(125), "outlived"));
    for (options, parts) in [
        ("--thread wroker", ["wroker", "worker"]),
        ("--process 1", ["no process", "demo"]),
        ("--function mian", ["mian", "folded"]),
    ] {
        assert_refused(&mut traced.dir.tracer(&format!("report it.trace {options}")), 1, parts);
    }
}

#[test]
fn source_line_is_quoted_only_from_an_unchanged_source_file_that_is_open_to_the_user() {
    use std::os::unix::fs::PermissionsExt;
    let dir = TestDir::new();
    let source = dir.path("leak.c");
    fs::write(
        &source,
        "#include <stdlib.h>\nint main(void) {\n\treturn !malloc(77); /* \x1b[2J */\n}\n",
    )
    .unwrap();
    output(command("gcc -g -fno-builtin -o leak leak.c").current_dir(&dir));
    let traced = dir.run_with("", "./leak", |it| it);
    let is_quoted = || traced.report("").contains("\n    | return !malloc(77); /* \\x1b[2J */\n");
    assert!(is_quoted(), "{}", traced.report(""));
    for (path, closed, open) in [(&source, 0o600, 0o644), (&traced.dir.path(""), 0o700, 0o755)] {
        std::os::unix::fs::chown(path, Some(61_234), None).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(closed)).unwrap();
        assert!(!is_quoted());
        fs::set_permissions(path, fs::Permissions::from_mode(open)).unwrap();
    }
    fs::rename(&source, traced.dir.path("secret")).unwrap();
    std::os::unix::fs::symlink("secret", &source).unwrap();
    assert!(!is_quoted());
    fs::rename(traced.dir.path("secret"), &source).unwrap();
    assert!(is_quoted());
    output(command("touch -d tomorrow").arg(&source));
    assert!(!is_quoted());
}
