//! The reports agree with each other, with their schema and with the tools that read them.

use std::fs;

use crate::harness::*;

const VIEWS: [&str; 6] = ["live", "allocated", "peak", "temporary", "outlived", "handed-off"];

fn flame_graph(folded: &str) -> String {
    let mut svg = Vec::new();
    inferno::flamegraph::from_lines(&mut Default::default(), folded.lines(), &mut svg).unwrap();
    text(&svg)
}

#[test]
fn report_from_the_recording_is_the_live_report() {
    for format in ["text", "json", "folded", "svg", "html", "speedscope"] {
        let dir = TestDir::new();
        let live = dir
            .tracer(&format!("run --sample 8k --record it.trace --format {format} -o live -- demo"))
            .output();
        assert!(live.unwrap().status.success());
        let again = dir.tracer(&format!("report it.trace --format {format}")).output().unwrap();
        assert_eq!(text(&again.stdout), fs::read_to_string(dir.path("live")).unwrap());
    }
}

#[test]
fn totals_agree_across_formats_threads_and_views() {
    for sample in ["all", "8k"] {
        let traced = run(&format!("--sample {sample}"), "demo");
        let process = traced.process();
        for view in VIEWS {
            assert_eq!(
                traced.view(view).total(),
                amount(&process[view.replace('-', "_")]),
                "{view}"
            );
        }
        for holder in process["threads"].as_array().unwrap().iter().chain([process]) {
            let [allocated, freed, live] =
                ["allocated", "freed", "live"].map(|key| amount(&holder[key]));
            assert_eq!(allocated, (freed.blocks + live.blocks, freed.bytes + live.bytes));
            assert_eq!(holder["live"]["bytes_high"].is_u64(), sample != "all");
        }
    }
}

#[test]
fn json_follows_its_published_schema() {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    let schema = serde_json::from_str(include_str!("../../docs/report.schema.json")).unwrap();
    compiler.add_resource("urn:report", schema).unwrap();
    let schema = compiler.compile("urn:report", &mut schemas).unwrap();
    for (options, line) in [
        ("", "demo"),
        ("--sample 4k", "demo"),
        ("--sample off --event cpu --event syscalls:sys_enter_wait4", "processes forks"),
        ("", "go_app"),
    ] {
        schemas
            .validate(&run(options, line).json, schema)
            .unwrap_or_else(|error| panic!("{error:#}"));
    }
}

#[test]
fn folded_stacks_are_sorted_and_render_in_inferno() {
    let traced = run_exact("demo");
    let folded = traced.report("--format folded --view allocated --per-thread");
    assert!(folded.lines().is_sorted());
    let svg = flame_graph(&folded);
    let total = amount(&traced.process()["allocated"]).bytes;
    assert!(svg.contains(&format!("total_samples=\"{total}\"")) && svg.contains("open_session"));
}

#[test]
fn text_report_fits_a_screen_and_leads_with_the_programs_own_frames() {
    for line in ["demo", "threads many_threads 1", "stacks distinct 500", "operators container"] {
        let report = run("--sample 100", line).report("--view allocated");
        assert!(
            report.lines().filter(|it| !it.starts_with("    | ")).count() <= 45
                && report.lines().all(|it| it.chars().count() <= 100),
            "{report}"
        );
    }
    let report = run_exact("operators container").report("");
    assert!(
        report.contains(" 1. shop::fill_basket (operators.cpp:")
            && report.contains("Set aside: 71.0 KiB in 1 block"),
        "{report}"
    );
}

#[test]
fn hostile_names_stay_text_in_every_format() {
    let dir = TestDir::new();
    let name = "./p;\x1b]0;x\x07 1";
    std::os::unix::fs::symlink(programs().join("stacks-odd"), dir.path(name)).unwrap();
    let traced = dir.run_with("", "", |it| it.args([name, "odd_names"]));
    assert_eq!(traced.process()["name"], r"p;\x1b]0;x\x07 1");
    assert_eq!(traced.thread(r#"a;b\x1b[2J\x0a"\xff 7"#)["exited"], true);
    for format in ["text", "json", "folded"] {
        let report = traced.report(&format!("--format {format} --per-thread"));
        assert!(
            report.contains("<script>") && !report.chars().any(|it| it.is_control() && it != '\n'),
            "{report}"
        );
    }
    assert_eq!(traced.view("outlived").of(r#"odd_thread;x:y "<script>\x1b[31m\xfe_9"#), (1, 123));
    assert!(
        flame_graph(&traced.report("--format folded --view outlived"))
            .contains("total_samples=\"123\"")
    );
}

#[test]
fn status_line_shows_on_a_terminal() {
    let target = Running::ready("processes leaks_steadily");
    for (engine, ending) in [("gate", "allocations\x1b[K"), ("probe", "% of a core\x1b[K")] {
        let (tracer, pid) = (binary(), target.pid());
        let options = format!("-p {pid} --engine {engine} --no-record --duration 2s");
        let mut terminal = command("script --quiet /dev/null --command");
        terminal.arg(format!("{} attach {options}", tracer.display())).env("TERM", "xterm");
        let screen = text(&terminal.output().unwrap().stdout);
        assert!(screen.contains(" s | live ") && screen.contains(ending), "{screen}");
    }
}
