//! On generated recordings, for random filters and ranges, the page's figures are those of the JSON.

#[path = "../generator/recording.rs"]
mod recording;

use std::{collections::BTreeMap, fs};

use fastrand::Rng;
use serde_json::Value;
use tracer_format::recording::Sampling;

use self::recording::Shape;
use crate::harness::*;

const FILTERS: [&str; 5] = [
    "",
    "--thread worker*",
    "--function step_1",
    "--group-threads",
    "--thread reader* --thread timer* --function step_ --group-threads",
];
const RANGES: usize = 4;

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// `seen` is what `figures` in `tasks.js` read for one range.
fn compare(seen: &Value, process: &Value) {
    let bytes = |of: &Value, view: &str| number(&of[view]["bytes"]);
    for (view, shown) in seen["totals"].as_object().unwrap() {
        let pairs = || list(&process["cross_thread"]).iter().map(|it| number(&it["bytes"])).sum();
        assert_eq!(
            shown["value"],
            if view == "cross-thread" { pairs() } else { bytes(process, view) },
            "{view}"
        );
        if let [low, high] = list(&shown["interval"]) {
            let differs = |seen, key| number(seen).abs_diff(number(&process[view][key])) > 1;
            assert!(
                view == "cross-thread"
                    || !differs(low, "bytes_low") && !differs(high, "bytes_high"),
                "{view}: {shown}"
            );
        }
    }
    // A lane has what its threads left, or else what they hold.
    let figure = |it: &Value| {
        [bytes(it, "outlived"), bytes(it, "live")]
            .into_iter()
            .zip([true, false])
            .find(|it| it.0 > 0)
    };
    let mut expected = Vec::from_iter(list(&process["threads"]).iter().filter_map(figure));
    let lanes = list(&seen["lanes"]).iter().map(|it| (number(&it["value"]), it["isRed"] == true));
    let mut lanes = Vec::from_iter(lanes.filter(|it| it.0 > 0));
    [&mut expected, &mut lanes].into_iter().for_each(|it| it.sort());
    assert_eq!(lanes, expected);
    let cells: u64 = list(&seen["cells"]).iter().map(|it| number(&it["value"])).sum();
    assert_eq!(
        cells,
        list(&process["cross_thread"]).iter().map(|it| number(&it["bytes"])).sum::<u64>()
    );
    let names = BTreeMap::from_iter(list(&process["threads"]).iter().map(|it| {
        (number(&it["id"]), format!("{} ({})", it["name"].as_str().unwrap(), it["tid"]))
    }));
    for pair in list(&process["cross_thread"]) {
        let [Some(from), Some(to)] = ["from", "to"].map(|key| names.get(&number(&pair[key])))
        else {
            continue;
        };
        let cell = list(&seen["cells"])
            .iter()
            .find(|it| it["title"] == format!("Allocated by {from}, freed by {to}"));
        assert!(
            cell.is_none_or(|it| it["value"] == pair["bytes"])
                || list(&process["threads"]).iter().any(|it| it["stands_for"] != 1),
            "{pair}"
        );
    }
    for clicked in
        list(&seen["lanes"]).iter().chain(list(&seen["cells"])).filter(|it| it["value"] != 0)
    {
        assert!(
            clicked["opened"] == clicked["value"] && number(&clicked["frames"]) > 1,
            "{clicked}"
        );
    }
}

#[test]
fn figures_equal_the_json_and_each_opens_its_stacks() {
    let dir = TestDir::new();
    for seed in 0..if is_thorough() { 100 } else { 5 } {
        let mut random = Rng::with_seed(seed);
        let sampling = [Sampling::All, Sampling::Every(8000.0)][seed as usize % 2];
        // A long recording has several ticks in each of the page's buckets.
        let seconds = [3, 20, 2000][seed as usize % 3];
        let shape =
            Shape { seconds, threads: random.u32(3..20), stacks: 6, changes_per_tick: 8, sampling };
        fs::write(dir.path("it.trace"), shape.generate(&mut random)).unwrap();
        let filter = FILTERS[seed as usize % FILTERS.len()];
        let report =
            |options: &str| output(&mut dir.tracer(&format!("report it.trace {filter} {options}")));
        report("-o it.html");
        let mut time = || random.u64(..seconds * 1100) as f64 / 1000.0;
        let ranges = Vec::from_iter((0..RANGES).map(|_| format!("from={}&to={}", time(), time())));
        let seen = browse(&dir.path("it.html"), &format!("figures=from=0,{}", ranges.join(",")));
        assert_eq!(list(&seen["figures"]).len(), RANGES + 1);
        for seen in list(&seen["figures"]) {
            let range = format!("--since {}ms --until {}ms", seen["from"], seen["to"])
                .replace("--since 0ms", "");
            println!("seed {seed}: {filter} {range}");
            let json: Value =
                serde_json::from_str(&report(&format!("--format json {range}"))).unwrap();
            compare(seen, &json["processes"][0]);
        }
    }
}

#[test]
fn heap_that_was_not_traced_is_never_shown_as_zero() {
    let dir = TestDir::new();
    let shape =
        Shape { seconds: 5, threads: 8, stacks: 6, changes_per_tick: 8, sampling: Sampling::Off };
    fs::write(dir.path("it.trace"), shape.generate(&mut Rng::with_seed(0))).unwrap();
    output(&mut dir.tracer("report it.trace -o it.html"));
    let seen = browse(&dir.path("it.html"), "figures=from=0,from=1&to=3");
    for figures in list(&seen["figures"]) {
        assert_eq!(figures["totals"]["live"]["text"], "not known");
        assert!(
            !list(&figures["lanes"]).is_empty()
                && list(&figures["lanes"]).iter().all(|it| it["text"] == "heap not traced"),
            "{figures}"
        );
    }
    let text = seen["text"].as_str().unwrap();
    assert!(
        text.contains("Not known.") && !text.contains(" 0 B") && !text.contains("nothing"),
        "{text}"
    );
}

#[test]
fn time_axis_of_twelve_hours_is_in_whole_hours() {
    let dir = TestDir::new();
    let shape = Shape { threads: 50, changes_per_tick: 1, ..Shape::twelve_hours() };
    fs::write(dir.path("it.trace"), shape.generate(&mut Rng::with_seed(0))).unwrap();
    output(&mut dir.tracer("report it.trace -o it.html"));
    let seen = browse(&dir.path("it.html"), "");
    assert!(seen["axis"].as_str().unwrap().contains("over 0, 1 h, 2 h, 3 h"), "{}", seen["axis"]);
}
