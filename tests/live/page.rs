//! The HTML page in a real browser. `tests/page/tasks.js` has the steps of each task.

use serde_json::Value;

use crate::harness::*;

fn text_of(seen: &Value) -> &str {
    seen["text"].as_str().unwrap()
}

#[test]
fn page_zooms_searches_takes_a_range_and_leads_from_threads_to_stacks() {
    let traced = run_exact("demo");
    let seen =
        browse(&traced.write("it.html", ""), "zoomAndSearch range lanesAndCells theme narrow");
    assert!(
        text_of(&seen).contains("Verdict: outlived") && text_of(&seen).contains("malloc("),
        "{seen}"
    );
    let filtered = browse(&traced.write("it.html", "--function open_session"), "");
    let text = traced.report("--thread reader").replace("\n ", "");
    assert!(
        text.contains("1.17 MiB in 300 blocks is leaked") && text.contains("All 6,0"),
        "{text}"
    );
    for words in ["left nothing that matches", "Other threads freed nothing that matches"] {
        assert!(text_of(&filtered).contains(words), "{filtered}");
    }
}

#[test]
fn selection_survives_a_reload_is_undone_by_back_and_can_be_shared() {
    let script = format!("{0}/page_cases; {0}/demo; true", programs().display());
    let traced = TestDir::new().run_with("", "", |it| it.args(["sh", "-c", &script]));
    assert!(
        browse(&traced.write("it.html", ""), "links")["link"].as_str().unwrap().contains("zoom=")
    );
}

#[test]
fn lines_are_told_apart_and_a_range_blames_the_right_threads() {
    let traced = run("", "page_cases");
    browse(&traced.write("it.html", "--view live"), "lines deepMatch setAside shortLife");
    // The block that `giver` hands over is freed after 0.9 s, so it has not outlived the thread.
    let json: Value = serde_json::from_str(&traced.report("--format json --until 0.6s")).unwrap();
    let threads = json["processes"][0]["threads"].as_array().unwrap();
    let giver = threads.iter().find(|it| it["name"] == "giver").unwrap();
    assert_eq!(["live", "outlived"].map(|view| number(&giver[view]["bytes"])), [70_000, 0]);
    assert_eq!(json["processes"][0]["findings"][0]["bytes"], 500_016);
}

#[test]
fn legend_tells_nothing_from_not_known() {
    let legend = |options, line| {
        browse(&run(options, line).write("it.html", ""), "legend")["legend"].clone()
    };
    let freed = legend("", "page_cases frees_everything");
    assert_eq!(freed["at the end"]["Live heap"], "0 B", "{freed}");
    let late = legend("", "page_cases");
    assert_eq!(late["at the start"]["Resident"], "not measured", "{late}");
    assert!(["not traced", "0 B"].map(Value::from).contains(&late["early"]["Live heap"]), "{late}");
    assert_eq!(
        legend("--sample off", "page_cases frees_everything")["at the end"]["Live heap"],
        "not traced"
    );
    let pooled = run("--pool pool_get:pool_put", "pools slabs");
    let seen = browse(&pooled.write("it.html", "--layer pool_get"), "legend");
    assert!(seen["legend"]["at the end"]["Taken from the pool pool_get"].is_string(), "{seen}");
}

#[test]
fn sampled_time_is_marked_and_measured_time_is_not() {
    let traced =
        run("--sample off --event cpu --event off-cpu --frequency 999", "event_load split 10");
    for (view, title) in [("cpu", "Time on a CPU ~"), ("off-cpu", "Time spent waiting ")] {
        let seen = browse(&traced.write("it.html", &format!("--view {view}")), "");
        let heading = seen["heading"].as_str().unwrap();
        assert!(heading.strip_prefix(title).is_some_and(|rest| !rest.contains('~')), "{heading}");
    }
}

#[test]
fn graph_of_a_runtime_opens_on_the_programs_frames() {
    let script = "def keeps():\n    return [bytearray(100000) for _ in range(50)]\nkept = keeps()\nimport os; os._exit(0)";
    let traced = TestDir::new().run_with("", "", |it| it.args(["/usr/bin/python3", "-c", script]));
    let seen = browse(&traced.write("it.html", "--view live"), "labels");
    let labels = seen["labels"].to_string();
    assert!(labels.contains("frames of start-up]") && labels.contains("keeps"), "{labels}");
}

#[test]
fn proof_shows_leaked_beside_reachable_and_a_tree_of_holders() {
    let traced = run("", "demo");
    let seen = browse(&traced.write("it.html", ""), "proof");
    assert_eq!(seen["leaked"], 300 * 4096);
    assert!(number(&seen["reachable"]) > 0 && number(&seen["holders"]) > 0, "{seen}");
}
