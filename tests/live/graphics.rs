//! The HTML page, the flame graph and the profiles, each opened with the tool that users open it
//! with.

use std::{fs, path::Path};

use serde_json::Value;

use crate::harness::*;

fn svg_total(svg: &str) -> u64 {
    svg.split("total_samples=\"").nth(1).unwrap().split('"').next().unwrap().parse().unwrap()
}

/// Checks the speedscope export against the schema that speedscope publishes.
fn speedscope(path: &Path) -> Value {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    let schema =
        format!("{PAGE_TOOLS}/node_modules/speedscope/dist/release/file-format-schema.json");
    let schema = compiler.compile(&schema, &mut schemas).unwrap();
    let file = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    schemas.validate(&file, schema).unwrap_or_else(|error| panic!("{error:#}"));
    file
}

/// The total in each format but text and JSON.
fn totals(traced: &Traced, options: &str, sample_type: &str) -> [u64; 5] {
    let file = |name| traced.write(name, options);
    let profiles = speedscope(&file("it.speedscope.json"))["profiles"].clone();
    let weights =
        profiles.as_array().unwrap().iter().flat_map(|it| it["weights"].as_array().unwrap());
    let profiled = pprof(&traced.dir, file("it.pb.gz").to_str().unwrap(), sample_type).total;
    [
        traced.folded(options).values().sum(),
        svg_total(&fs::read_to_string(file("it.svg")).unwrap()),
        number(&browse(&file("it.html"), "")["total"]),
        if sample_type == "cpu" { profiled / 1000 } else { profiled },
        weights.map(number).sum(),
    ]
}

#[test]
fn totals_are_equal_in_every_format() {
    let traced = run("--sample 8k --event cpu --frequency 4999", "demo");
    for (options, view, unit, sample_type) in [
        ("", "live", "bytes", "inuse_space"),
        ("--view allocated --unit blocks --per-thread", "allocated", "blocks", "alloc_objects"),
        (
            "--view peak --thread worker --group-threads --function handle_",
            "peak",
            "bytes",
            "peak_space",
        ),
    ] {
        let json: Value =
            serde_json::from_str(&traced.report(&format!("--format json {options}"))).unwrap();
        let total = &json["processes"][0][view];
        assert!(number(&total[unit]) > 0);
        assert_eq!(totals(&traced, options, sample_type), [number(&total[unit]); 5], "{options}");
        let text = traced.report(options);
        let blocks =
            text.lines().find(|line| line.starts_with("  blocks")).unwrap().replace([',', '~'], "");
        let column =
            ["allocated", "freed", "live", "peak"].iter().position(|&it| it == view).unwrap();
        assert_eq!(blocks.split_whitespace().nth(column + 1), Some(&*total["blocks"].to_string()));
    }
    assert_eq!(
        totals(&traced, "--view cpu", "cpu"),
        [number(&traced.process()["events"]["cpu"]["total"]); 5]
    );
}

#[test]
fn agent_serves_the_same_page() {
    let mut target = Running::ready("service leaks_in_threads 40");
    let agent = agent(&format!("-p {}", target.pid()));
    target.resume();
    target.expect("ready");
    eventually("the leaks are in", || agent.metric("tracer_heap_outlived_bytes") == 40_000.0);
    let seen = browse(Path::new(&format!("http://{}/?view=outlived", agent.address)), "");
    assert_eq!(seen["total"], 40_000);
    assert_eq!(get(&agent.address, "/folded?function=no_such").status, 404);
    assert!(agent.text("/report.txt?thread=work*&group_threads=1").contains("worker (40 threads)"));
}

#[test]
fn page_of_a_hundred_thousand_stacks_and_ten_thousand_threads_is_small_and_whole() {
    let traced = run("--sample all --buffer-size 256M", "stacks crowded 100000");
    let page = traced.write("it.html", "--view outlived --unit blocks");
    let seen = browse(&page, "");
    assert!(fs::metadata(page).unwrap().len() < 10_000_000);
    assert!(
        seen["total"] == 100_000 && seen["text"].as_str().unwrap().contains("10,001 threads"),
        "{}",
        seen["total"]
    );
    assert!(number(&seen["frames"]) > 100);
}

#[test]
fn hostile_names_stay_text() {
    let dir = TestDir::new();
    let name = "./<script>\"'&\x1b\u{ffff}";
    std::os::unix::fs::symlink(programs().join("stacks-odd"), dir.path(name)).unwrap();
    let traced = dir.run_with("", "", |it| it.args([name, "odd_names"]));
    let function = r#" "<script>\x1b[31m\xfe"#;
    let options = "--view outlived --per-thread";
    for (file, scripts) in [("it.html", 3), ("it.svg", 1)] {
        let seen = browse(&traced.write(file, options), "");
        assert!(
            seen["scripts"] == scripts && seen["text"].as_str().unwrap().contains(function),
            "{seen}"
        );
    }
    let frames =
        speedscope(&traced.write("it.speedscope.json", options))["shared"]["frames"].clone();
    assert!(
        frames.as_array().unwrap().iter().any(|it| it["name"].as_str().unwrap().contains(function))
    );
    let PprofTop { total, listing } =
        pprof(&traced.dir, traced.write("it.pb.gz", options).to_str().unwrap(), "outlived_space");
    assert!(total == 123 && !listing.contains('\x1b'), "{listing}");
}

#[test]
fn empty_view_is_a_valid_file_in_every_format() {
    let traced = run("--sample off --no-mappings", "demo");
    assert_eq!(svg_total(&traced.report("--format svg")), 0);
    browse(&traced.write("it.svg", ""), "");
    speedscope(&traced.write("it.speedscope.json", ""));
    let seen = browse(&traced.write("it.html", ""), "");
    assert!(seen["text"].as_str().unwrap().contains("The heap was not traced"), "{seen}");
    assert!(traced.report("--format svg").contains("Live at the end: not traced"));
}

#[test]
fn completions_and_manual_pages_have_every_command_and_a_closed_pipe_is_no_error() {
    let dir = TestDir::new();
    for shell in ["bash", "zsh", "fish"] {
        assert!(output(&mut dir.tracer(&format!("completions {shell}"))).contains("max-growth"));
    }
    output(&mut dir.tracer("man pages"));
    for name in ["run", "attach", "top", "agent", "report", "diff", "gate", "doctor"] {
        let page = fs::read_to_string(dir.path(&format!("pages/tracer-{name}.1"))).unwrap();
        let help = output(dir.tracer(&format!("{name} --help")).env("NO_COLOR", "1"));
        assert!(
            page.contains("Examples:")
                && help.contains(&format!("tracer {name} "))
                && !help.contains('\x1b')
        );
    }
    let traced = run_exact("demo");
    for line in [
        "completions bash",
        "report it.trace --format html",
        "report it.trace --format svg",
        "diff it.trace it.trace",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let closed = traced.dir.tracer(line).stdout(writer).output().unwrap();
        assert!(closed.status.success() && closed.stderr.is_empty(), "{line}: {closed:?}");
    }
}
