//! Node and Java programs are blamed by function, and their collected heaps are told from native memory.

use std::{fs, time::Duration};

use nix::sys::signal::Signal;

use crate::harness::*;

const NODE: &str = "/usr/bin/node --interpreted-frames-native-stack";

/// Starts `JavaService`.
fn java(options: &str, arguments: &str) -> String {
    format!(
        "java -XX:+PreserveFramePointer {options} -cp {} JavaService {arguments}",
        programs().display()
    )
}

fn without_perf_map(traced: Traced) -> Traced {
    fs::remove_file(format!("/tmp/perf-{}.map", traced.process()["pid"])).unwrap();
    traced
}

#[test]
fn node_buffers_are_blamed_through_a_perf_map() {
    let dir = TestDir::new();
    // After some seconds V8 would inline the function, and a perf map cannot show that.
    let line = format!("{NODE} --perf-basic-prof --no-turbo-inlining node_service.js buffers");
    let service = Running::ready_from(&mut dir.command(&format!("{line} 600")));
    for traced in [attach("--duration 4s", service.pid()).wait(), run("", &format!("{line} 3"))] {
        let traced = without_perf_map(traced);
        let traced = traced.assert_advice("heap-growth", "remember (node_service.js:3)");
        assert_eq!(traced.process()["findings"][0]["stack"][0], "_start");
    }
}

#[test]
fn node_buffers_are_blamed_through_a_jitdump() {
    run("", &format!("{NODE} --perf-prof node_service.js buffers 3"))
        .assert_advice("heap-growth", "remember (node_service.js:3)");
}

#[test]
fn node_buffers_that_move_from_tier_to_tier_are_one_finding() {
    let traced = run("", &format!("{NODE} --perf-basic-prof node_service.js small 6"));
    without_perf_map(traced).assert_advice("heap-growth", "node_service.js");
}

#[test]
fn node_without_names_is_told_its_flags() {
    run("", "/usr/bin/node node_service.js buffers 3")
        .assert_advice("heap-growth", "--perf-basic-prof --interpreted-frames-native-stack");
}

#[test]
fn javascript_objects_are_left_to_a_heap_snapshot() {
    run("", "/usr/bin/node node_service.js objects 3")
        .assert_advice("unknown", "--heapsnapshot-signal");
}

#[test]
fn direct_buffers_are_blamed_through_a_map_that_is_written_at_the_exit() {
    let line = java("-XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit", "buffers 5");
    without_perf_map(run("", &line)).assert_advice("heap-growth", "JavaService.keepBuffer");
}

#[test]
fn inflaters_are_blamed_through_a_map_that_jcmd_rewrites() {
    let service = Running::ready(&java("", "inflaters 600"));
    let jcmd = format!("jcmd {} Compiler.perfmap", service.pid());
    attach("--duration 3s", service.pid()).wait().assert_advice("heap-growth", &jcmd);
    output(&mut command(&jcmd));
    let attached = attach("", service.pid());
    std::thread::sleep(Duration::from_secs(3));
    output(&mut command(&jcmd));
    without_perf_map(attached.stop(Signal::SIGINT))
        .assert_advice("heap-growth", "JavaService.openInflater");
}

#[test]
fn java_arrays_are_left_to_a_class_histogram() {
    run("", &java("-Xms8m", "arrays 4")).assert_advice("unknown", "GC.class_histogram");
}
