//! What is known to break preloaded tracers neither harms the program nor hides a block.

use crate::harness::*;

/// Checks that the trace is exact, and that `leaks` has left this many blocks in all processes.
#[track_caller]
fn assert_leaks(line: &str, blocks: u64) -> Traced {
    let traced = run_as_nobody("", line).exact();
    assert_eq!(traced.view("live").of("leaks"), (blocks, blocks * 200), "{line}");
    traced
}

fn assert_leaks_with_each_linking(scenario: &str, processes: usize, blocks: u64) {
    for program in ["hazards", "hazards-static"] {
        let traced = assert_leaks(&format!("{program} {scenario}"), blocks);
        let leaking = traced.folded("--view live").into_keys().filter(|it| it.ends_with(";leaks"));
        assert_eq!(leaking.count(), processes, "{program} {scenario}");
    }
}

#[test]
fn forks_among_busy_threads_are_each_traced() {
    assert_leaks_with_each_linking("forks_among_threads 40", 40, 40 * 7);
}

#[test]
fn spawns_from_several_threads_are_each_traced() {
    assert_leaks_with_each_linking("spawns_from_threads", 30, 30 * 7);
}

#[test]
fn every_way_to_exec_without_an_environment_is_followed() {
    assert_leaks_with_each_linking("execs_every_way", 6, 6 * 7);
}

#[test]
fn failed_exec_keeps_its_error_and_leaves_no_descriptor() {
    assert_leaks_with_each_linking("survives_failed_execs", 1, 7);
}

#[test]
fn daemon_that_closes_every_descriptor_stays_traced() {
    assert_leaks_with_each_linking("closes_every_descriptor", 3, 3 * 7);
}

#[test]
fn no_thread_of_ours_takes_a_signal_or_fails_an_unshare() {
    assert_leaks_with_each_linking("needs_to_be_alone", 1, 7);
}

#[test]
fn process_exits_while_its_threads_allocate() {
    assert_leaks_with_each_linking("exits_among_threads", 1, 7);
}

#[test]
fn fibers_keep_their_own_stacks() {
    let live = assert_leaks("hazards switches_fibers 1000", 1000).view("live");
    assert!(!live.ending(";fiber;leaks").contains("main"), "{live:#?}");
}

#[test]
fn loader_and_thread_local_storage_allocate_under_their_locks() {
    let allocated = assert_leaks("hazards allocates_in_the_loader", 700).view("allocated");
    assert_eq!(allocated.of("on_load"), (20, 20 * 31));
    assert_eq!(allocated.of("touches_storage"), (20, 20 * 7777));
}

#[test]
fn dlopen_searches_the_runpath_of_its_caller() {
    let dir = TestDir::of_nobody();
    std::fs::create_dir(dir.path("private")).unwrap();
    std::fs::copy(dir.path("libplugin_b.so"), dir.path("private/libneighbour.so")).unwrap();
    assert_eq!(dir.run("", "hazards follows_runpath").exact().view("live").of("on_load"), (1, 31));
}

#[test]
fn calls_that_bypass_symbol_lookup_are_seen() {
    for (scenario, function) in [
        ("binds_deeply", "library_allocates"),
        ("opens_a_namespace", "library_allocates"),
        ("uses_inner_names", "uses_inner_names"),
    ] {
        let traced = run_as_nobody("", &format!("hazards {scenario}")).exact();
        assert_eq!(traced.view("live").of(function), (1, 32), "{scenario}");
    }
}

#[test]
fn program_started_with_two_users_gets_nothing_of_ours_and_is_not_called_clean() {
    let dir = TestDir::new();
    dir.copy("undisturbed");
    let traced = dir.run("", "hazards runs_with_two_users");
    let alone = output(&mut traced.dir.command("hazards runs_with_two_users"));
    assert_eq!((text(&traced.output.stdout), traced.verdict()), (alone, "unknown"));
}

#[test]
fn children_in_another_network_namespace_are_not_called_clean() {
    let traced = run("", "hazards leaves_the_network");
    assert_eq!((traced.verdict(), &traced.json["trust"]["exact"]), ("unknown", &false.into()));
    assert!(traced.prose().contains("could not be reached"), "{}", traced.prose());
}
