//! Each process in a tree has its own heap in the report.

use crate::harness::*;

/// The live blocks and bytes of each process that runs the test program.
fn heaps(traced: &Traced) -> Vec<(u64, u64)> {
    let ours =
        traced.processes().iter().filter(|it| it["name"] == "processes" || it["name"] == "exe");
    let own = ours.map(|it| (amount(&it["live"]), amount(&it["set_aside"])));
    own.map(|(live, kept)| (live.blocks - kept.blocks, live.bytes - kept.bytes)).collect()
}

#[test]
pub fn children_and_new_programs_have_heaps_of_their_own() {
    for options in ["--sample all", "--sample all --testing perf-links"] {
        for scenario in ["forks", "vforks", "execs_from_thread", "execs_with_signals_blocked"] {
            let traced = run(options, &format!("processes {scenario}")).exact();
            assert_eq!(heaps(&traced), [(4, 400), (7, 1400)], "{scenario} {options}");
            assert_eq!(traced.view("live").of("in_child"), (7, 1400));
        }
    }
}

#[test]
pub fn daemon_is_followed_after_the_command_has_ended() {
    let traced = run_exact("processes daemonizes");
    assert_eq!(heaps(&traced), [(4, 400), (0, 0), (7, 1400)]);
    let label = format!("processes ({});", traced.process()["pid"]);
    assert!(traced.view("live").ending("in_child").starts_with(&label));
}

#[test]
pub fn shell_wrapper_does_not_hide_its_programs() {
    let script = format!(
        "{0} in_child 1 | cat; exec {0} in_child 2",
        programs().join("processes").display()
    );
    let traced = TestDir::new().run_with("--sample all", "sh -c", |it| it.arg(script));
    assert_eq!(heaps(&traced), [(1, 200), (2, 400)]);
    assert!(traced.report("").starts_with("processes (pid"), "{}", traced.report(""));
}

#[test]
pub fn attach_follows_a_fork_and_admits_the_gap() {
    let mut target = Running::ready("processes forks 1");
    let attached = attach("--sample all", target.pid());
    target.resume();
    target.expect("ready");
    eventually("the child is probed", || {
        attached.report_so_far()["processes"][1]["caveats"][0].is_string()
    });
    target.finish();
    let traced = attached.wait();
    assert_eq!(heaps(&traced), [(4, 400), (7, 1400)]);
    assert_eq!([0, 1].map(|at| &traced.processes()[at]["exact"]), [true, false]);
}

#[test]
pub fn attach_follows_an_exec() {
    let script =
        format!("echo ready; read line; exec {} on_cue", programs().join("stacks").display());
    let mut target = Running::spawn(command("sh -c").arg(script));
    target.expect("ready");
    let attached = attach("--sample all", target.pid());
    target.resume();
    target.expect("ready");
    eventually("the new program is probed", || {
        attached.report_so_far()["processes"][1]["caveats"][0].is_string()
    });
    target.finish();
    let traced = attached.wait();
    assert_eq!(traced.processes()[0]["end"]["kind"], "exec");
    assert_eq!(traced.view("live").of("main;on_cue;leaf"), (1, 123));
}

#[test]
pub fn no_stop_is_missed_among_a_thousand_threads() {
    let count = if is_emulated() { 300 } else { 1000 };
    let traced = run("--sample 1G", &format!("scale live_threads {count}"));
    let threads = traced.process()["threads"].as_array().unwrap();
    assert_eq!(threads.iter().filter(|it| it["exited"] == true).count(), count);
}
