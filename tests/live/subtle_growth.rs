//! The verdict for growth that the trend of sampled blocks does not show by itself.

use nix::sys::signal::Signal;

use crate::harness::*;

/// Attaches for the time in which a scenario works.
fn attach_during(mut target: Running) -> Traced {
    let attached = attach("", target.pid());
    target.step();
    attached.stop(Signal::SIGINT)
}

fn attach_to_scenario(scenario: &str) -> Traced {
    attach_during(Running::ready(&format!("subtle_growth {scenario}")))
}

#[track_caller]
fn assert_says(traced: &Traced, kind: &str, phrase: &str) {
    let summary = traced.process()["verdict"]["summary"].as_str().unwrap();
    assert!(traced.verdict() == kind && summary.contains(phrase), "{}", traced.report(""));
}

#[test]
fn busy_call_sites_do_not_take_the_samples_of_a_quiet_one() {
    let traced = run("--sample auto", "subtle_growth keeps_little_beside_churn");
    let notes = traced.view("live").of("keep_note");
    assert!(
        traced.json["trust"]["exact"] == false && (120..=180).contains(&notes.blocks),
        "{notes:?}"
    );
    assert_says(&traced, "heap-growth", "from keep_note");
}

#[test]
fn blocks_that_are_kept_in_the_heaps_holes_are_growth() {
    assert_says(&attach_to_scenario("keeps_in_holes"), "heap-growth", "from keep_note");
}

#[test]
fn small_cache_that_turns_over_is_no_growth_and_the_smallest_visible_leak_is_stated() {
    assert_says(
        &attach_to_scenario("turns_over_slowly"),
        "no-growth",
        "a second would have been seen",
    );
}

#[test]
fn older_block_that_keeps_filling_is_growth_and_its_holder_is_named() {
    assert_says(&attach_to_scenario("fills_an_older_block"), "heap-growth", "held by history");
}

#[test]
fn vector_that_grows_until_its_program_ends_is_growth() {
    let traced = run("", "subtle_growth frees_its_vector_at_the_end");
    assert_says(&traced, "heap-growth", "all from append_to_vector");
}

#[test]
fn lost_blocks_without_a_stack_are_matched_to_a_line_by_their_size() {
    assert_says(&attach_to_scenario("has_lost_buffers"), "leak", "came from take_buffer");
}

#[test]
fn cache_that_short_threads_fill_is_growth_and_not_outlived() {
    assert_says(&run("", "subtle_growth threads_fill_a_cache"), "heap-growth", "held by entries");
    assert_says(&attach_to_scenario("threads_fill_a_cache"), "heap-growth", "held by entries");
}

#[test]
fn child_that_writes_to_its_parents_pages_is_copy_on_write() {
    let traced = run("", "subtle_growth copies_its_parents_pages");
    assert_says(&traced, "copy-on-write", "after a fork");
    assert_eq!(traced.processes()[0]["verdict"]["kind"], "no-growth");
}

#[test]
fn parent_of_short_children_is_not_copy_on_write() {
    let traced = run("", "subtle_growth forks_for_each_request");
    assert_eq!(traced.processes()[0]["verdict"]["kind"], "no-growth", "{}", traced.report(""));
}

#[test]
fn lazily_freed_pages_are_named_and_no_leak() {
    for traced in [run("", "subtle_growth frees_lazily"), attach_to_scenario("frees_lazily")] {
        assert_says(&traced, "allocator-retention", "MADV_FREE");
        assert_eq!(traced.process()["findings"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn kernel_memory_of_a_cgroup_gets_its_cause() {
    for (scenario, cause) in [
        ("looks_for_missing_files", "missing file names"),
        ("never_reads_its_sockets", "socket buffers"),
    ] {
        // A tmpfs, which the system's temporary folder may be, remembers no missing names.
        let (group, folder) =
            (Cgroup::limited(512 << 20), tempfile::tempdir_in(programs()).unwrap());
        let mut command = group.command(&format!("subtle_growth {scenario}"));
        let traced = attach_during(Running::ready_from(command.current_dir(&folder)));
        assert_says(&traced, "outside-process", cause);
    }
}

#[test]
fn wrapper_script_comes_after_its_program() {
    let dir = TestDir::new();
    let script = format!(
        "#!/bin/bash\nlist=({{1..3000}})\n{} small 9\ntrue\n",
        programs().join("sizes").display()
    );
    std::fs::write(dir.path("start.sh"), script).unwrap();
    let report = dir.run("", "bash start.sh").report("");
    assert!(report.starts_with("sizes (pid "), "{report}");
}
