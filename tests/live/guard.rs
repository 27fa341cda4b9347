//! The overhead guard takes probes off a process that they slow, and there is still an answer.

use crate::{harm::is_unprobed, harness::*};

#[test]
fn probes_come_off_a_busy_process_at_once() {
    let mut target = Running::ready("processes busy 2");
    let mut attached = attach("--engine probe --max-overhead 2", target.pid());
    attached.tracer.expect("--max-overhead off");
    eventually("the probes are gone", || is_unprobed(target.pid()));
    target.finish();
    let traced = attached.wait();
    let process = traced.process();
    assert_eq!(
        (&process["end"]["kind"], traced.verdict()),
        (&"exit".into(), "unknown"),
        "{process:#}"
    );
}

#[test]
fn leak_of_a_process_too_busy_for_probes_is_found_and_turnover_is_not_accused() {
    let cases = [
        ("on_main_thread 1", "heap-growth"),
        ("on_other_thread 1", "heap-growth"),
        ("on_main_thread 0", "unknown"),
    ];
    for (scenario, verdict) in cases {
        let mut target = Running::ready(&format!("busy_service {scenario}"));
        let traced = attach("--engine probe --duration 4s", target.pid()).wait();
        target.finish();
        let report = traced.report("");
        assert_eq!(traced.verdict(), verdict, "{scenario}: {report}");
        let summary = traced.process()["verdict"].to_string();
        let blames = summary.contains("too busy for probes") && summary.contains("new_record");
        assert_eq!(blames, verdict == "heap-growth", "{scenario}: {report}");
    }
}

#[test]
fn probes_return_after_a_burst_and_a_free_that_they_missed_is_no_leak() {
    let mut target = Running::ready("busy_service bursts_once");
    let mut attached = attach("--engine probe --sample all --max-overhead 25", target.pid());
    target.resume();
    attached.tracer.expect("the probes were taken off");
    target.expect("ready");
    eventually("the probes are back", || {
        attached.report_so_far()["processes"][0]["caveats"].to_string().contains("in turns")
    });
    target.finish();
    let traced = attached.wait();
    let (live, process) = (traced.view("live"), traced.process());
    assert_eq!([live.of("before_burst"), live.of("after_burst")], [(0, 0), (7, 1400)], "{live:#?}");
    assert_eq!(traced.view("allocated").of("before_burst"), (1, 100));
    assert!(process["exact"] == false && process["heap_ended_at"].is_null(), "{process:#}");
}
