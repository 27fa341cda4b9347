//! Lost events are counted and reported, and never show up as a leak.

use nix::sys::signal::Signal;

use crate::harness::*;

/// The target frees all its blocks while the tracer is stopped and its ring is full.
fn overflow_ring(options: &str) -> Traced {
    let mut target = Running::ready("processes outruns 2000");
    let attached = attach(&format!("--engine probe --buffer-size 64k {options}"), target.pid());
    target.resume();
    target.expect("ready");
    signal(attached.tracer.pid(), Signal::SIGSTOP);
    target.resume();
    target.expect("ready");
    signal(attached.tracer.pid(), Signal::SIGCONT);
    target.finish();
    let traced = attached.wait();
    assert!(amount(&traced.process()["allocated"]).blocks > 100);
    assert_eq!(amount(&traced.process()["live"]), (0, 0), "{:#}", traced.json);
    assert_eq!((traced.verdict(), &traced.json["trust"]["exact"]), ("unknown", &false.into()));
    assert!(traced.report("").contains("allocations lost"), "{}", traced.report(""));
    traced
}

fn lost(traced: &Traced, kind: &str) -> u64 {
    number(&traced.json["trust"]["lost"][kind])
}

#[test]
fn frees_that_find_the_ring_full_are_applied_late() {
    for sample in ["all", "64"] {
        let traced = overflow_ring(&format!("--sample {sample}"));
        assert!(
            lost(&traced, "late_frees") > 0 && lost(&traced, "written_off") == 0,
            "{:#}",
            traced.json
        );
    }
}

#[test]
fn blocks_whose_frees_may_be_lost_are_written_off() {
    let traced = overflow_ring("--sample all --max-tracked 16");
    assert!(lost(&traced, "frees") > 0 && lost(&traced, "written_off") > 0, "{:#}", traced.json);
}

#[test]
fn totals_stay_exact_when_stacks_are_given_up() {
    let traced =
        run("--engine probe --sample all --no-mappings --buffer-size 32k", "stacks wide 65536");
    assert_eq!(traced.view("live").of("[stack lost]"), (1, 123));
    assert_eq!(
        [&traced.json["trust"]["lost_stacks"], &traced.json["trust"]["lost_events"]],
        [1, 0]
    );
}

#[test]
fn threads_beyond_the_limit_are_counted_and_cause_no_leak() {
    let traced = run("--engine probe --sample all --max-threads 3", "threads fan_out 2000");
    assert!(lost(&traced, "untracked_tasks") > 0);
    assert_eq!(amount(&traced.process()["outlived"]), (0, 0));
    assert_eq!(traced.verdict(), "unknown");
}

#[test]
pub fn full_tracked_set_is_thinned_or_counted() {
    let traced = run("--sample 1 --max-tracked 4000 --seed 1", "sizes hoard 20000");
    let live = &traced.process()["live"];
    let truth = 100 * (20_000 - lost(&traced, "untracked_blocks"));
    let width = number(&live["bytes_high"]) - number(&live["bytes_low"]);
    assert!(number(&traced.process()["samples"]) > 8000, "{:#}", traced.json);
    assert!(width > 0 && amount(live).bytes.abs_diff(truth) < 2 * width, "{live} for {truth}");
}

#[test]
fn gate_drops_allocations_before_frees_so_that_earlier_blocks_stay_known() {
    let mut target = Running::ready("service leaks_and_then_churns 50000");
    let attached = attach("", target.pid());
    target.step();
    signal(attached.tracer.pid(), Signal::SIGSTOP);
    target.step();
    signal(attached.tracer.pid(), Signal::SIGCONT);
    let traced = attached.stop(Signal::SIGINT);
    assert!(lost(&traced, "allocations") > 0, "{}", traced.report(""));
    assert_eq!([lost(&traced, "frees"), lost(&traced, "written_off")], [0, 0]);
    assert_eq!(traced.view("live").of("leak_session"), (1, 1 << 20));
}
