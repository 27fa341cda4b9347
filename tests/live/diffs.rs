//! What grew between two recordings.

use std::{fs, process::Output};

use serde_json::Value;

use crate::{bad_input::assert_refused, harness::*};

fn diff(before: &Traced, after: &Traced, options: &str) -> Output {
    let line = format!("diff {} it.trace {options}", before.dir.path("it.trace").display());
    after.dir.tracer(&line).output().unwrap()
}

fn json(before: &Traced, after: &Traced, options: &str) -> Value {
    serde_json::from_slice(&diff(before, after, &format!("--format json {options}")).stdout)
        .unwrap()
}

#[test]
fn growth_is_matched_by_function_across_builds_and_held_to_a_budget() {
    let (before, after) =
        (run_exact("stacks distinct 20"), run_exact("stacks-other-build distinct 50"));
    let report = json(&before, &after, "--unit blocks");
    assert_eq!(report["total"]["change"]["blocks"], 30);
    let stacks = report["stacks"].as_array().unwrap();
    assert!(
        stacks.len() == 30 && stacks.iter().all(|it| it["before"]["blocks"] == 0),
        "{report:#}"
    );
    let grown = number(&report["total"]["change"]["bytes"]);
    assert_eq!(report["functions"][0]["change"]["bytes"], grown);

    let status = |limit: u64| diff(&before, &after, &format!("--max-growth {limit}")).status.code();
    assert_eq!([status(grown), status(grown - 1)], [Some(0), Some(3)]);
    assert_eq!(diff(&after, &before, "--max-growth 0").status.code(), Some(0));
    let words = text(&diff(&before, &after, "--unit blocks").stdout);
    assert!(
        words.starts_with("Live at the end: +30 blocks\n") && words.contains("\nGrew\n  step "),
        "{words}"
    );
    assert!(text(&diff(&after, &before, "").stdout).contains("\nShrank\n  step "));

    assert!(diff(&before, &after, "--unit blocks -o it.svg").status.success());
    let svg = fs::read_to_string(after.dir.path("it.svg")).unwrap();
    assert!(
        svg.contains("total_samples=\"50\"") && svg.contains("; +2.00%") && svg.contains("; 0.00%"),
        "{svg}"
    );
}

#[test]
fn change_within_the_sampling_error_is_none() {
    let trace = |seed, blocks| {
        run(&format!("--sample 8k --seed {seed}"), &format!("gate_target repeated_calls {blocks}"))
    };
    let (first, same, larger) = (trace(1, 8000), trace(2, 8000), trace(3, 16_000));
    let report = json(&first, &same, "");
    assert!(
        report["total"]["change"]["bytes"] != 0 && report["total"]["changed"] == false,
        "{report:#}"
    );
    assert_eq!(report["stacks"], serde_json::json!([]));
    assert!(
        text(&diff(&first, &same, "").stdout)
            .starts_with("Live at the end: no change beyond the sampling error\n")
    );
    let folded = text(&diff(&first, &same, "--format folded").stdout);
    assert!(
        !folded.is_empty()
            && folded.lines().all(|line| line.rsplit(' ').next() == line.rsplit(' ').nth(1)),
        "{folded}"
    );
    assert_eq!(json(&first, &larger, "")["total"]["changed"], true);
    let status = |after, limit| diff(&first, after, &format!("--max-growth {limit}")).status.code();
    assert_eq!(
        [status(&same, "1k"), status(&same, "2M"), status(&larger, "1M")],
        [Some(4), Some(0), Some(3)]
    );
}

#[test]
fn recording_that_cannot_tell_never_passes() {
    let (seen, blind) = (run_exact("demo"), run("--sample off", "demo"));
    assert_eq!(diff(&seen, &blind, "--max-growth 1G").status.code(), Some(4));
    let (unmapped, other) = (run("--sample all --no-mappings", "demo"), run_exact("stacks deep 3"));
    for (after, options) in [
        (&unmapped, "--view mapped"),
        (&seen, "--view stranded"),
        (&other, "--function open_session"),
    ] {
        assert_eq!(
            diff(&seen, after, &format!("--max-growth 1G {options}")).status.code(),
            Some(4),
            "{options}"
        );
    }
    let whole = fs::read(seen.dir.path("it.trace")).unwrap();
    fs::write(blind.dir.path("it.trace"), &whole[..whole.len() - 1]).unwrap();
    assert_eq!(diff(&seen, &blind, "--max-growth 1G").status.code(), Some(4));
    for (options, parts) in
        [("-o x.html", ["text, json, svg", "choose"]), ("--view cpu", ["memory", "--view"])]
    {
        assert_refused(
            &mut seen.dir.tracer(&format!("diff it.trace it.trace {options}")),
            1,
            parts,
        );
    }
}
