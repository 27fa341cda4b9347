//! Per-thread totals, cross-thread frees, and the difference between outlived and handed-off
//! blocks.

use serde_json::Value;

use crate::harness::*;

/// The blocks and bytes that `churn` in the test programs allocates.
fn churned(rounds: u64, blocks: u64) -> (u64, u64) {
    (rounds * blocks, rounds * (16..16 + blocks).sum::<u64>())
}

fn pairs(traced: &Traced) -> &[Value] {
    traced.process()["cross_thread"].as_array().unwrap()
}

fn assert_clean(traced: &Traced) {
    let process = traced.process();
    assert_eq!(amount(&process["outlived"]), (0, 0));
    assert_eq!(amount(&process["live"]), amount(&process["set_aside"]));
    assert_eq!(traced.verdict(), "no-growth");
}

#[test]
pub fn one_thread_that_frees_everything_leaves_nothing() {
    let rounds = scaled(10_000);
    let traced = run_exact(&format!("threads one_thread {rounds}"));
    let process = traced.process();
    assert_eq!(amount(&process["allocated"]), churned(rounds, 64));
    assert_eq!(amount(&process["live"]), (0, 0));
    assert_eq!(amount(&process["peak"]), churned(1, 64));
    // Only the last block of a round is freed before the next allocation.
    assert_eq!(amount(&process["temporary"]), (rounds, rounds * 79));
    assert!(pairs(&traced).is_empty());
    assert_clean(&traced);
}

#[test]
pub fn blocks_freed_through_a_queue_are_one_pair() {
    let blocks = scaled(50_000);
    let traced = run_exact(&format!("threads handover {blocks}"));
    let [pair] = pairs(&traced) else { panic!("{:#}", traced.json) };
    assert_eq!(
        [&pair["from"], &pair["to"]],
        ["producer", "consumer"].map(|name| &traced.thread(name)["id"])
    );
    assert_eq!(amount(pair), (blocks, blocks * 48));
    assert_eq!(traced.view("cross-thread").of("produce"), amount(pair));
    assert_clean(&traced);
}

#[test]
pub fn pair_holds_only_the_other_threads_share() {
    let blocks = scaled(50_000);
    let traced = run_exact(&format!("threads partial_handover {blocks}"));
    assert_eq!(amount(&traced.thread("producer")["freed"]).blocks, blocks);
    assert_eq!(
        pairs(&traced).iter().map(|pair| amount(pair).blocks).collect::<Vec<_>>(),
        [blocks.div_ceil(3)]
    );
}

#[test]
pub fn short_lived_pairs_of_threads_leave_nothing_outlived() {
    let blocks = scaled(1000);
    let traced = run_exact(&format!("threads short_lived_pairs {blocks}"));
    let threads = traced.process()["threads"].as_array().unwrap();
    assert_eq!(threads.iter().filter(|thread| thread["exited"] == true).count(), 40);
    assert_eq!(
        pairs(&traced).iter().map(|pair| amount(pair).blocks).collect::<Vec<_>>(),
        [blocks; 20]
    );
    assert_clean(&traced);
}

#[test]
pub fn four_consumers_add_up_to_their_producer() {
    let blocks = scaled(60_000).max(6000);
    let traced = run_exact(&format!("threads fan_out {blocks}"));
    assert_eq!(pairs(&traced).len(), 4);
    assert_eq!(pairs(&traced).iter().map(|pair| amount(pair).blocks).sum::<u64>(), blocks);
    assert_clean(&traced);
}

fn assert_each_worker(scenario: &str, workers: usize, rounds: u64, blocks: u64) {
    // Other tests compete for the CPUs, so many threads need a larger buffer for their stacks.
    let room = if workers > 100 && !is_emulated() { "--buffer-size 256M" } else { "" };
    let traced =
        run(&format!("--sample all {room}"), &format!("threads {scenario} {rounds}")).exact();
    let totals = traced
        .threads("worker")
        .into_iter()
        .map(|it| [amount(&it["allocated"]), amount(&it["freed"])]);
    assert_eq!(totals.collect::<Vec<_>>(), vec![[churned(rounds, blocks); 2]; workers]);
    assert_clean(&traced);
}

#[test]
fn eight_busy_threads_lose_nothing() {
    assert_each_worker("eight_threads", 8, scaled(10_000), 32);
}

#[test]
pub fn two_hundred_threads_are_each_exact() {
    assert_each_worker("many_threads", 200, scaled(100), 10);
}

#[test]
pub fn blocks_that_a_worker_drops_are_outlived() {
    let traced = run_exact("threads dropped");
    let (process, worker) = (traced.process(), traced.thread("worker"));
    assert_eq!([amount(&process["outlived"]), amount(&worker["outlived"])], [(100, 100_000); 2]);
    assert_eq!((traced.verdict(), &worker["exited"]), ("outlived", &true.into()));
    assert_eq!(process["findings"][0]["stack"].as_array().unwrap().last().unwrap(), "make_blocks");
    let stacks = traced.folded("--view outlived --per-thread");
    assert!(
        !stacks.is_empty()
            && stacks
                .keys()
                .all(|stack| stack.starts_with(&format!("worker ({});", worker["tid"]))),
        "{stacks:?}"
    );
}

#[test]
pub fn blocks_freed_after_the_join_are_handed_off() {
    // Many rounds, since the joiner races the rest of the thread's exit.
    let traced = run_exact("threads returned 50");
    let handed: Vec<_> =
        traced.threads("worker").iter().map(|it| amount(&it["handed_off"])).collect();
    assert_eq!(handed, [(100, 100_000); 50]);
    assert_eq!(traced.view("handed-off").of("make_blocks").blocks, 5000);
    assert_clean(&traced);
}

#[test]
pub fn block_freed_by_tls_destructor_is_not_outlived() {
    let traced = run_exact("operators destructors");
    assert!(
        traced
            .threads("worker")
            .iter()
            .all(|it| amount(&it["allocated"]).bytes >= 500 && it["exited"] == true)
    );
    assert_eq!(amount(&traced.process()["handed_off"]), (0, 0));
    assert_clean(&traced);
}

#[test]
pub fn threads_that_end_with_their_process_have_not_exited() {
    for (how, status, end) in [(0, 0, "exit"), (1, 137, "signal"), (2, 0, "exec")] {
        let traced = TestDir::new()
            .run_with("--sample all", &format!("threads end_while_held {how}"), |it| it)
            .exact();
        let process = &traced.processes()[0];
        assert_eq!(
            (traced.output.status.code(), &process["end"]["kind"]),
            (Some(status), &end.into())
        );
        let threads = process["threads"].as_array().unwrap();
        assert!(threads.len() > 1 && threads.iter().all(|thread| thread["exited"] == false));
        assert_eq!(amount(&process["outlived"]), (0, 0));
        assert_eq!(traced.view("live").of("make_blocks"), (300, 300_000));
    }
}

#[test]
pub fn reused_thread_id_is_another_thread_with_its_last_name() {
    let dir = TestDir::new();
    let line = "run --sample all -o it.json -- threads reused_id";
    let output = dir.wrapped("unshare --pid --fork --mount-proc", line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let traced = dir.collect(output).exact();
    let [elder, younger] = ["elder", "younger"].map(|name| traced.thread(name));
    assert!(elder["tid"] == younger["tid"] && elder["id"] != younger["id"]);
    assert!(number(&elder["tid"]) < 1000, "ids are those of the tracer's namespace");
    assert_eq!([amount(&elder["outlived"]), amount(&younger["outlived"])], [(100, 100_000); 2]);
}

#[test]
pub fn threads_are_traced_after_the_main_thread_exits() {
    for options in ["--sample all", "--sample all --testing perf-links"] {
        let traced = run(options, "threads main_exits").exact();
        assert_eq!(
            traced.view("live").of("outlast;make_and_leave;make_blocks"),
            (100, 100_000),
            "{options}"
        );
        assert_eq!(
            traced.thread("successor")["exited"],
            false,
            "the last thread ends with the process"
        );
    }
}

#[test]
pub fn process_whose_main_thread_is_gone_can_be_attached_to() {
    let mut target = Running::ready("threads main_exits 1");
    let attached = attach("--sample all", target.pid());
    target.finish();
    assert_eq!(attached.wait().view("live").of("make_blocks"), (100, 100_000));
}

#[test]
pub fn trace_outlasts_the_main_thread_and_another_tracers_leaving() {
    let mut target = Running::ready("threads main_exits_later");
    let attached = attach("--sample all", target.pid());
    let changed = |task| changed_bytes(task).into_iter().map(|(_, count)| count).sum::<usize>();
    let at_first = changed(target.pid());
    target.resume();
    target.expect("ready");
    eventually("the exit is recorded", || {
        attached.report_so_far()["processes"][0]["threads"][0]["exited"] == true
    });
    run("", "threads one_thread 1");
    // Probes are kept in place by a perf event, which waits while any other tracer closes its own.
    let threads = std::fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap().flatten();
    let mut threads = threads.map(|it| it.file_name().to_str().unwrap().parse().unwrap());
    let tid = threads.find(|&tid| tid != target.pid()).unwrap();
    eventually("the probes are in place", || changed(tid) >= at_first);
    target.finish();
    assert_eq!(attached.wait().view("live").of("make_blocks"), (100, 100_000));
}

#[test]
fn gap_while_perf_probes_move_is_marked() {
    let mut target = Running::ready("threads main_exits_later");
    let attached = attach("--sample all --testing perf-links", target.pid());
    target.finish();
    let traced = attached.wait();
    assert!(traced.process()["caveats"].to_string().contains("ran unseen"), "{:#}", traced.json);
    assert_eq!(traced.json["trust"]["exact"], false);
}

#[test]
pub fn attach_sees_old_and_new_threads() {
    let mut target = Running::ready("threads before_and_after");
    let attached = attach("--sample all", target.pid());
    target.finish();
    let traced = attached.wait().exact();
    assert_eq!(
        ["early", "late"].map(|name| amount(&traced.thread(name)["outlived"])),
        [(100, 100_000); 2]
    );
    assert_eq!(traced.json["trust"]["truncated_stacks"], 0);
}

#[test]
pub fn address_reused_at_once_by_another_thread_is_no_leak() {
    let blocks = scaled(1_000_000);
    for sample in ["all", "4k"] {
        let line = format!("threads address_reuse {blocks}");
        let traced = TestDir::new()
            .run_with(&format!("--sample {sample}"), &line, |it| it.env("MALLOC_ARENA_MAX", "1"));
        assert!(traced.output.status.success(), "{:?}", traced.output);
        assert_eq!(traced.json["trust"]["lost_events"], 0);
        assert!(pairs(&traced).is_empty());
        assert_eq!(traced.threads("worker").len(), 2);
        for worker in traced.threads("worker") {
            assert_counted(&worker["counted"], (blocks + blocks / 4, blocks * 2750));
            assert_eq!(amount(&worker["live"]), (0, 0));
            assert!(sample != "all" || amount(&worker["allocated"]) == amount(&worker["counted"]));
        }
    }
}
