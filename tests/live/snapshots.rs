//! `tracer snapshot` of a process that has already grown, and the inspection at the end of `attach`.

use std::fs;

use nix::sys::signal::Signal;

use crate::{
    bad_input::assert_refused,
    harness::*,
    leak_checks::{as_nobody, open_folder},
};

const CUSTOMERS: u64 = 20_000;
const RECEIPTS: u64 = CUSTOMERS / 4;
/// `sizeof(Receipt)`, which glibc does not round up.
const RECEIPT_BYTES: u64 = 520;

fn service() -> Running {
    Running::ready(&format!("grown_service {CUSTOMERS}"))
}

fn snapshot(dir: TestDir, target: &str) -> Traced {
    let output = dir.tracer(&format!("snapshot {target} {FILES}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    dir.collect(output)
}

fn blocks_of(traced: &Traced, name: &str) -> u64 {
    let types = traced.process()["types"].as_array().unwrap();
    types.iter().find(|it| it["name"] == name).map_or(0, |it| number(&it["blocks"]))
}

#[track_caller]
fn assert_whole_answer(traced: &Traced) {
    let process = traced.process();
    assert_eq!(amount(&process["leaked"]), (RECEIPTS, RECEIPTS * RECEIPT_BYTES), "{process:#}");
    assert_eq!(["Customer", "Receipt"].map(|it| blocks_of(traced, it)), [CUSTOMERS, RECEIPTS]);
    assert_eq!(process["holders"][0]["path"][0], "customers_by_id");
    assert!(number(&process["holders"][0]["bytes"]) > CUSTOMERS * 1000);
}

#[test]
fn owner_of_a_process_gets_its_leaks_types_and_holders_on_one_screen() {
    let dir = open_folder("grown_service");
    let mut service = Running::spawn(&mut as_nobody(&dir, &format!("./grown_service {CUSTOMERS}")));
    service.expect("ready");
    let line = format!("./tracer snapshot -p {} {FILES}", service.pid());
    let output = as_nobody(&dir, &line).output().unwrap();
    let traced = dir.collect(output);
    assert_whole_answer(&traced);
    let findings = traced.process()["findings"].as_array().unwrap();
    assert_eq!(Vec::from_iter(findings.iter().map(|it| &it["kind"])), ["retained", "leak"]);
    let screen = traced.report("");
    assert!(screen.lines().count() <= 35 && screen.lines().all(|it| it.len() <= 100), "{screen}");
    for part in ["is held by customers_by_id", "all of it in Receipt", "free in the allocator"] {
        assert!(screen.replace("\n  ", " ").contains(part), "{part} in {screen}");
    }
    service.finish();
}

#[test]
fn every_format_shows_the_views_and_none_has_bytes_of_the_heap() {
    let service = service();
    let traced = snapshot(TestDir::new(), &format!("-p {}", service.pid()));
    let [leaked, reachable] = ["leaked", "reachable"].map(|it| amount(&traced.process()[it]));
    assert_eq!([traced.view("leaked").of("Receipt"), traced.view("leaked").total()], [leaked; 2]);
    assert_eq!([traced.view("reachable").total(), traced.view("retained").total()], [reachable; 2]);
    assert_eq!(traced.view("live").total().bytes, leaked.bytes + reachable.bytes);
    assert_eq!(
        traced.view("retained").of("customers_by_id").bytes,
        number(&traced.process()["holders"][0]["bytes"])
    );
    for format in ["text", "json", "svg", "html", "speedscope", "folded"] {
        let report = traced.report(&format!("--view retained --format {format}"));
        assert!(report.contains("customers_by_id") && !report.contains("secret-of"), "{format}");
    }
    traced.report("--view retained -o retained.pb.gz");
    let profile = output(command("go tool pprof -top retained.pb.gz").current_dir(&traced.dir));
    assert!(profile.contains("retained_space") && profile.contains("customers_by_id"), "{profile}");
}

#[test]
fn core_gives_the_same_answer_as_the_process() {
    let (service, dir) = (service(), TestDir::new());
    output(command(&format!("gcore -o core {}", service.pid())).current_dir(&dir));
    let core = format!("core.{}", service.pid());
    let overwrites = format!("snapshot --core {core} --record {core}");
    assert_refused(&mut dir.tracer(&overwrites), 1, ["overwrite the core", "--record"]);
    let traced = snapshot(dir, &format!("--core {core}"));
    assert_whole_answer(&traced);
    assert_eq!(traced.json["snapshot"], "core");
}

#[test]
fn diff_of_two_snapshots_names_the_types_and_the_holder_that_grew() {
    let mut service = service();
    let target = format!("-p {}", service.pid());
    let before = snapshot(TestDir::new(), &target);
    service.resume();
    service.expect("ready");
    let after = snapshot(TestDir::new(), &target);
    let diff = |options| {
        let line = format!("diff {} it.trace {options}", before.dir.path("it.trace").display());
        after.dir.tracer(&line).output().unwrap()
    };
    let json: serde_json::Value = serde_json::from_slice(&diff("--format json").stdout).unwrap();
    let customers = json["types"].as_array().unwrap().iter().find(|it| it["name"] == "Customer");
    assert_eq!(customers.unwrap()["change"]["blocks"], CUSTOMERS);
    assert_eq!(json["leaked"]["change"]["blocks"], RECEIPTS);
    assert_eq!(json["holders"][0]["path"][0], "customers_by_id");
    let screen = text(&diff("").stdout);
    assert!(screen.contains("Holders that grew\n  customers_by_id"), "{screen}");
    assert_eq!(
        ["--max-growth 1M", "--max-growth 1G"].map(|it| diff(it).status.code()),
        [Some(3), Some(0)]
    );
}

#[test]
fn budgets_and_suppressions_apply_to_a_snapshot() {
    let (service, dir) = (service(), TestDir::new());
    fs::write(dir.path("types.supp"), "leak:Receipt").unwrap();
    for (options, status) in [
        ("--max-leaked 1M", 3),
        ("--max-leaked 3M", 0),
        ("--max-leaked 0 --suppress types.supp", 0),
        ("--max-live 3M", 3),
        ("--max-outlived 1G", 4),
    ] {
        let line = format!("snapshot -p {} --no-record {options}", service.pid());
        assert_eq!(dir.tracer(&line).output().unwrap().status.code(), Some(status), "{options}");
    }
}

#[test]
fn snapshot_of_another_allocator_counts_objects_and_decides_no_limit() {
    let service =
        Running::ready(&format!("env LD_PRELOAD=libjemalloc.so.2 grown_service {CUSTOMERS}"));
    let traced = snapshot(TestDir::new(), &format!("-p {}", service.pid()));
    assert_eq!((traced.verdict(), blocks_of(&traced, "Customer")), ("unknown", CUSTOMERS));
    assert_eq!(traced.process()["inspection"]["finds_all_leaks"], false);
    let mut limited = traced.dir.tracer("report it.trace --max-leaked 1G");
    assert_eq!(limited.output().unwrap().status.code(), Some(4));
}

#[test]
fn bad_targets_are_refused_with_the_fix_and_leave_no_file() {
    let dir = TestDir::new();
    assert_refused(&mut dir.tracer("snapshot -p 4194305"), 1, ["no such process", "pgrep"]);
    assert_refused(&mut dir.tracer("snapshot --name no-such-name"), 1, ["no processes", "ps"]);
    assert_refused(&mut dir.tracer("snapshot --core /etc/passwd"), 1, ["/etc/passwd", "core"]);
    assert_refused(&mut dir.tracer("snapshot --core x --view peak"), 1, ["retained", "attach"]);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn attach_proves_old_leaks_and_gives_new_ones_their_stack() {
    let mut service = service();
    let idle = attach("", service.pid()).stop(Signal::SIGINT);
    assert_whole_answer(&idle);
    assert_eq!(idle.verdict(), "leak");
    let attached = attach("--sample all --inspect always", service.pid());
    service.resume();
    service.expect("ready");
    let leaked = attached.stop(Signal::SIGINT).view("leaked");
    assert_eq!([leaked.of("lose_receipt").blocks, leaked.of("Receipt").blocks], [RECEIPTS; 2]);
    service.finish();
}
