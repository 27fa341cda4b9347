//! A recording stays readable after truncation, a full disk or an upgrade. A crafted one is
//! refused.

use std::{
    fs,
    process::{Output, Stdio},
};

use crate::{bad_input::assert_refused, harm::is_unprobed, harness::*};

const FORMAT_1: &[u8] = include_bytes!("../recordings/format-1.trace");
const FORMAT_1_LAYERS: &[u8] = include_bytes!("../recordings/format-1-layers.trace");
const HEADER: usize = 12;

/// Each architecture runs this, and so reads the other one's recording of the demo.
#[test]
fn recording_of_either_architecture_is_reported() {
    let dir = TestDir::new();
    for recording in [
        &include_bytes!("../recordings/aarch64.trace")[..],
        include_bytes!("../recordings/golden/outlived.trace"),
    ] {
        fs::write(dir.path("kept"), recording).unwrap();
        let report = output(&mut dir.tracer("report kept"));
        assert!(
            report.contains("1.17 MiB in 300 blocks outlived")
                && report.contains("open_session (demo.c:15)"),
            "{report}"
        );
    }
}

/// Stored recordings in format 1 must still give the stacks that they gave when they were made.
#[test]
fn kept_recordings_still_open_whole() {
    let dir = TestDir::new();
    let read = |recording, options: &str, views: &[&str]| {
        fs::write(dir.path("kept"), recording).unwrap();
        let views = views.iter().map(|view| {
            let line = format!("report kept --format folded {options} --view {view}");
            let output = dir.tracer(&line).output().unwrap();
            assert!(output.stderr.is_empty(), "{output:?}");
            text(&output.stdout)
        });
        views.collect::<String>()
    };
    let views = ["allocated", "outlived", "cross-thread", "event:syscalls:sys_enter_write"];
    assert_eq!(
        read(FORMAT_1, "--per-thread", &views),
        include_str!("../recordings/format-1.folded")
    );
    let views = ["stranded", "mapped", "released", "allocated --layer pool_get", "cpu"];
    assert_eq!(
        read(FORMAT_1_LAYERS, "", &views),
        include_str!("../recordings/format-1-layers.folded")
    );
}

/// The offsets at which a recording's header and each of its chunks end.
fn chunk_ends(recording: &[u8]) -> Vec<usize> {
    let next =
        |&at: &usize| Some(at + 8 + u32::from_le_bytes(*recording[at..].first_chunk()?) as usize);
    std::iter::successors(Some(HEADER), next).collect()
}

#[test]
fn cut_at_any_byte_gives_its_whole_chunks_with_a_warning_and_passes_no_budget() {
    let traced = run("--engine probe --sample all", "growth leak_in_churn");
    let (dir, whole) = (&traced.dir, fs::read(traced.dir.path("it.trace")).unwrap());
    let tracer = |line| dir.tracer(line).output().unwrap();
    let report = "report cut --format json --max-live 1G --max-outlived 1G --max-rss-growth 1G";
    let cut_at = |len: usize| {
        fs::write(dir.path("cut"), &whole[..len]).unwrap();
        tracer(report)
    };
    assert!(cut_at(whole.len()).status.success());

    let (ends, mut blocks) = (chunk_ends(&whole), Vec::new());
    assert!(ends.len() > 4, "{ends:?}");
    for (start, end) in [1].into_iter().chain(ends.clone()).zip(ends) {
        let first = cut_at(start);
        let step = if is_thorough() { 1 } else { (end - start) / 4 + 1 };
        for len in (start..end).step_by(step).chain([end - 1]) {
            let Output { status, stdout, stderr } = cut_at(len);
            assert!(
                text(&stderr).contains("warning: cut is cut short"),
                "{len}: {}",
                text(&stderr)
            );
            assert_eq!((status.code(), text(&stdout)), (Some(4), text(&first.stdout)), "{len}");
        }
        for line in ["diff it.trace cut --max-growth 1G", "diff cut it.trace --max-growth 1G"] {
            assert_eq!(tracer(line).status.code(), Some(4), "{line} at {start}");
        }
        let json: serde_json::Value = serde_json::from_slice(&first.stdout).unwrap();
        blocks.push(json["processes"][0]["allocated"]["blocks"].as_u64().unwrap_or(0));
    }
    assert!(blocks.is_sorted() && blocks.last() > Some(&0), "{blocks:?}");
}

#[test]
fn newer_format_is_refused_by_name() {
    let dir = TestDir::new();
    fs::write(dir.path("newer"), [&FORMAT_1[..8], &[2], &FORMAT_1[9..]].concat()).unwrap();
    assert_refused(&mut dir.tracer("report newer"), 1, ["recording format 2", "newer tracer"]);
}

#[test]
fn small_file_that_unpacks_to_gigabytes_is_refused_within_a_little_memory() {
    let (dir, packed) = (TestDir::new(), zstd_zeros(8 << 30));
    let head = [packed.len() as u32, crc32fast::hash(&packed)].map(u32::to_le_bytes);
    fs::write(dir.path("bomb"), [&FORMAT_1[..HEADER], head.as_flattened(), &packed].concat())
        .unwrap();
    let mut report = dir.wrapped("prlimit --data=400000000", "report bomb");
    assert_refused(&mut report, 1, ["500 times its size", "record it again"]);
}

/// Starts the tracer with a disk at `small/` that has room for one page, or for none.
fn on_small_disk(dir: &TestDir, is_full: bool, line: &str) -> std::process::Command {
    let fill = if is_full { "echo > small/filler" } else { "true" };
    let script = format!(
        "mkdir -p small && mount -t tmpfs -o size=4k none small && {fill} && \"$@\"; status=$?; \
         cp small/it.trace . 2> /dev/null; exit $status"
    );
    let mut shell = command("unshare --mount sh -c");
    shell.args([&script, "sh"]).arg(binary()).args(words(line)).current_dir(dir);
    shell
}

const SMALL: &str = "--record small/it.trace -o it.json";

fn assert_ended_early(dir: &TestDir, tracer: &mut Running) {
    tracer.expect("the recording stops here: no space left");
    tracer.expect("the trace ended early");
    let report: serde_json::Value =
        serde_json::from_slice(&fs::read(dir.path("it.json")).unwrap()).unwrap();
    assert_eq!(report["processes"][0]["end"]["kind"], "detach");
}

#[test]
fn full_disk_ends_an_attach_with_a_report_and_a_recording_that_opens() {
    let (dir, mut target) = (TestDir::new(), Running::ready("processes busy 1"));
    let line = format!("attach -p {} --max-overhead off --event cpu {SMALL}", target.pid());
    let mut tracer = Running::logging(&mut on_small_disk(&dir, false, &line));
    tracer.expect("tracing ");
    assert_ended_early(&dir, &mut tracer);
    assert_eq!(tracer.child.wait().unwrap().code(), Some(1));
    assert!(is_unprobed(target.pid()));
    target.finish();
    let report = dir.tracer("report it.trace").output().unwrap();
    assert!(report.status.success() && text(&report.stderr).contains("cut short"), "{report:?}");
}

#[test]
fn full_disk_costs_a_command_only_its_recording() {
    let read_report = |dir: &TestDir| -> serde_json::Value {
        serde_json::from_slice(&fs::read(dir.path("it.json")).unwrap()).unwrap()
    };
    for options in ["", "--event cpu"] {
        let (dir, line) = (TestDir::new(), format!("run {options} {SMALL} -- processes busy 1"));
        let mut shell = on_small_disk(&dir, false, &line);
        let mut tracer = Running::logging(shell.stdin(Stdio::piped()).stdout(Stdio::piped()));
        tracer.expect("the recording stops here: no space left");
        tracer.finish();
        let said = std::io::read_to_string(tracer.child.stdout.take().unwrap()).unwrap();
        assert_eq!(said, "ready\nunharmed\n");
        assert_eq!(read_report(&dir)["processes"][0]["end"]["kind"], "exit");
    }
    for status in [0, 7] {
        let dir = TestDir::new();
        let mut shell = on_small_disk(&dir, true, &format!("run {SMALL} -- sh -c"));
        let output = shell.arg(format!("echo ran; exit {status}")).output().unwrap();
        assert_eq!((output.status.code(), &*text(&output.stdout)), (Some(status), "ran\n"));
        assert!(text(&output.stderr).contains("nothing is recorded"), "{output:?}");
        assert_eq!(read_report(&dir)["processes"][0]["end"]["status"], status);
    }
}
