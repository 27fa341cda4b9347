//! `--pid` takes in the descendants that exist already.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

/// How many processes of a report have allocated.
fn allocating(report: &Value) -> usize {
    let processes = report["processes"].as_array().into_iter().flatten();
    processes.filter(|it| it["allocated"]["blocks"].as_u64() > Some(0)).count()
}

#[test]
fn attach_traces_workers_and_their_children_unless_told_not_to() {
    let mut master = Running::ready("family workers");
    let attached = attach("--sample all", master.pid());
    eventually("both workers allocate", || allocating(&attached.report_so_far()) == 2);
    assert_eq!(attached.stop(Signal::SIGINT).processes().len(), 4);
    let alone = attach("--no-children", master.pid()).stop(Signal::SIGINT);
    assert_eq!(alone.processes().len(), 1);
    master.finish();
}

#[test]
fn no_process_is_missed_or_doubled_in_a_tree_that_grows_during_the_attach() {
    let mut root = Running::ready("family grows 100");
    let attached = attach("--sample off", root.pid());
    root.expect("grown");
    let traced = attached.stop(Signal::SIGINT);
    let mut pids: Vec<_> = traced.processes().iter().map(|it| number(&it["pid"])).collect();
    pids.sort_unstable();
    assert!(pids.len() == 101 && pids.windows(2).all(|pair| pair[0] < pair[1]), "{pids:?}");
    root.finish();
}

#[test]
fn tracer_that_attaches_to_its_parent_leaves_itself_out() {
    let dir = TestDir::new();
    let script =
        format!("sleep 60 & {} attach -p $$ --duration 300ms {FILES}; kill $!", binary().display());
    let output = command("sh -c").arg(script).current_dir(&dir).output().unwrap();
    let traced = dir.collect(output);
    let mut names: Vec<_> = traced.processes().iter().map(|it| it["name"].to_string()).collect();
    names.sort();
    assert_eq!(names, [r#""sh""#, r#""sleep""#]);
}

#[test]
fn agent_traces_the_workers_of_its_pid() {
    let mut master = Running::ready("family workers");
    let mut agent = agent(&format!("-p {} --sample all --no-record", master.pid()));
    eventually("both workers allocate", || allocating(&agent.json()) == 2);
    agent.stop();
    master.finish();
}
