//! Targets that are selected by name, by cgroup or with `--all`.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

fn pids(report: &Value) -> Vec<u64> {
    report["processes"].as_array().unwrap().iter().map(|it| number(&it["pid"])).collect()
}

fn has_grown(report: &Value, pid: u32) -> bool {
    by_pid(report, pid)["live"]["blocks"].as_u64() > Some(100)
}

#[test]
fn name_finds_those_that_run_and_those_that_start_later_each_with_its_own_libc() {
    let [first, second] = [TestDir::new(), TestDir::new()];
    let (glibc, musl) = (first.unique_copy("service"), second.unique_copy("service-musl"));
    let (early, _unnamed) =
        (Running::ready(&format!("{} serves", glibc.path)), Running::ready("service leaks 1"));
    let attached = attach_to(&format!("--name {} --name {}", glibc.name, musl.name));
    let late = Running::ready(&format!("{} leaks 16", musl.path));
    eventually("the late process grows", || has_grown(&attached.report_so_far(), late.pid()));
    let traced = attached.stop(Signal::SIGINT);
    assert_eq!(pids(&traced.json), [early.pid(), late.pid()].map(u64::from));
    let [early, late] = [early, late].map(|it| by_pid(&traced.json, it.pid()).clone());
    assert_eq!([&early["allocators"][0], &late["allocators"][0]], ["glibc", "musl"]);
    assert_eq!([&early["verdict"]["kind"], &late["verdict"]["kind"]], ["no-growth", "heap-growth"]);
    assert_eq!([&early["rank"], &late["rank"]], [2, 1]);
}

#[test]
fn cgroup_takes_all_below_it_and_counts_those_that_end_too_soon() {
    let group = Cgroup::new();
    let below = group.child();
    let (inside, _outside) = (below.ready("service leaks 1"), Running::ready("service leaks 1"));
    let attached = attach_to(&format!("--cgroup {}", group.path.display()));
    for _ in 0..10 {
        output(&mut group.command("service ends_at_once"));
    }
    let moved = Running::ready("service leaks 1");
    std::fs::write(group.path.join("cgroup.procs"), moved.pid().to_string()).unwrap();
    eventually("the moved process is found", || has_blocks(&attached.report_so_far(), moved.pid()));
    let traced = attached.stop(Signal::SIGTERM);
    let (mut pids, missed) = (pids(&traced.json), number(&traced.json["search"]["ended_too_soon"]));
    pids.dedup();
    // Engine a slow machine a short-lived process may last long enough to be listed.
    assert_eq!(pids.len() as u64 + missed, 12, "{:#}", traced.json);
    assert_eq!([pids[0], pids[pids.len() - 1]], [inside.pid(), moved.pid()].map(u64::from));
}

#[test]
fn overhead_guard_detaches_only_from_the_hot_process() {
    let group = Cgroup::new();
    let (calm, hot) = (group.ready("service serves"), group.ready("processes busy 1"));
    let mut attached =
        attach_to(&format!("--cgroup {} --engine probe --max-overhead 5", group.path.display()));
    attached.tracer.expect(&format!("({}): the probes were taken off", hot.pid()));
    let traced = attached.stop(Signal::SIGINT);
    assert_eq!(
        [hot, calm].map(|it| by_pid(&traced.json, it.pid())["heap_ended_at"].is_number()),
        [true, false]
    );
}

#[test]
fn tracer_in_the_cgroup_does_not_trace_itself() {
    let (group, dir) = (Cgroup::new(), TestDir::new());
    let target = group.ready("service serves");
    let line = format!(
        "{} attach --cgroup {} --duration 1.5s {FILES}",
        binary().display(),
        group.path.display()
    );
    let output = group.command(&line).current_dir(&dir).output().unwrap();
    assert_eq!(pids(&dir.collect(output).json), [u64::from(target.pid())]);
}

#[test]
fn target_that_is_oom_killed_leaves_a_recording_that_says_so() {
    let group = Cgroup::limited(48 << 20);
    let mut target = group.ready("service leaks_on_cue 512");
    let mut agent = agent(&format!("--cgroup {} --dir kept", group.path.display()));
    target.resume();
    agent.tracer.expect("was killed by the OOM killer");
    agent.tracer.expect(&format!("-oom-{}.trace", target.pid()));
    let report = agent.open(&agent.recordings()[0]);
    let process = by_pid(&report, target.pid());
    assert_eq!([&report["window"]["complete"], &process["end"]["out_of_memory"]], [true, true]);
    assert!((40 << 20..49 << 20).contains(&amount(&process["live"]).bytes), "{process:#}");
    assert!(
        process["verdict"]["summary"].as_str().unwrap().contains("leak_session"),
        "{process:#}"
    );
    assert_eq!(agent.metric(r#"tracer_process_ends_total{cause="oom"}"#), 1.0);
    agent.stop();
}

#[test]
#[ignore = "it traces the whole machine, so `cargo xtask vm` runs it in a guest"]
fn all_finds_the_one_leak_among_fifty() {
    assert!(is_emulated(), "this is no guest");
    let mut calm: Vec<_> = (0..48).map(|_| Running::ready("service serves")).collect();
    let attached = attach_to("--all");
    calm.push(Running::ready("service serves"));
    let leak = Running::ready("service leaks 16");
    let mut rounds = 0;
    eventually("the leak grows", || {
        // Poll rarely, since each poll starts a process that is traced too.
        std::thread::sleep(std::time::Duration::from_secs(2));
        rounds += 1;
        rounds > 2 && has_grown(&attached.report_so_far(), leak.pid())
    });
    let ours = attached.tracer.pid();
    let traced = attached.stop(Signal::SIGINT);
    let found = by_pid(&traced.json, leak.pid());
    assert_eq!(
        (number(&found["rank"]), &found["verdict"]["kind"]),
        (1, &"heap-growth".into()),
        "{found:#}"
    );
    assert_eq!(found["findings"][0]["stack"].as_array().unwrap().last().unwrap(), "leak_session");
    for process in calm.iter().map(|it| by_pid(&traced.json, it.pid())) {
        assert_eq!(process["verdict"]["kind"], "no-growth", "{process:#}");
    }
    assert!(by_pid(&traced.json, ours).is_null());
}
