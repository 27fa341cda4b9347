//! CPU time, waiting, page faults and other perf events.
//!
//! The programs measure their own time, so a busy machine changes none of the answers.

use nix::sys::signal::Signal;

use crate::harness::*;

fn sample(events: &str, line: &str) -> Traced {
    // The emulator runs its CPUs in turns of 100 ms, in which the other's clock runs on unsampled.
    let (dir, wrapper) = (TestDir::new(), if is_emulated() { "taskset 1" } else { "" });
    let output = dir
        .wrapped(wrapper, &format!("run {FILES} --sample off {events} -- {line}"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let traced = dir.collect(output);
    assert_eq!(traced.json["trust"]["lost_samples"], 0);
    traced
}

/// The microseconds for which a hypervisor has withheld this machine's CPUs. A thread's CPU clock
/// leaves them out, while the clock of perf events runs on.
fn stolen_time() -> u64 {
    const MICROSECONDS_A_TICK: u64 = 10_000;
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    stat.split_whitespace().nth(8).unwrap().parse::<u64>().unwrap() * MICROSECONDS_A_TICK
}

/// The value of the stacks that have these consecutive frames.
fn under(traced: &Traced, view: &str, frames: &str) -> u64 {
    sum_under(&traced.folded(&format!("--view {view}")), frames)
}

#[test]
fn cpu_time_is_split_as_it_was_spent() {
    let before = stolen_time();
    let traced = sample("--event cpu", "event_load split 200");
    let stolen = stolen_time() - before;
    let total = number(&traced.process()["events"]["cpu"]["total"]);
    // Each function overshoots by part of a round, and the process has to start and end.
    assert!((1_950_000..2_400_000 + stolen).contains(&total), "{total}");
    let total = under(&traced, "cpu", "split_in_thread");
    for (function, share) in [("sixty", 60), ("thirty", 30), ("ten", 10)] {
        let seen = under(&traced, "cpu", &format!("split_in_thread;{function}")) * 100 / total;
        assert!(
            seen.abs_diff(share) < 3 + stolen * 100 / total,
            "{function}: {}",
            traced.report("")
        );
    }
    let (down, up) = (traced.report("--view cpu"), traced.report("--view cpu --tree bottom-up"));
    assert!(
        down.find("split_in_thread") < down.find("sixty")
            && up.find("sixty") < up.find("split_in_thread")
    );
}

#[test]
fn waits_and_work_add_up_to_each_threads_life() {
    let before = stolen_time();
    let traced = sample("--event cpu --event off-cpu", "event_load waits_and_computes");
    let stolen = stolen_time() - before;
    let waits: Vec<u64> =
        text(&traced.output.stdout).split_whitespace().map(|it| it.parse().unwrap()).collect();
    assert_within(5, under(&traced, "off-cpu", "run_worker;sleeps"), waits[0]);
    assert_within(5, under(&traced, "off-cpu", "run_worker;waits"), waits[1]);
    // The worker computes for one second by its own CPU clock. Under emulation the samples can come
    // to 6% more than that clock says, and more of the time gets no sample.
    let percent = if is_emulated() { 12 } else { 5 };
    let expected = (100 - percent) * 10_000..=(100 + percent) * 10_000 + stolen;
    let of_thread = number(&traced.thread("worker")["events"]["cpu"]);
    for seen in [of_thread, under(&traced, "cpu", "run_worker;ten")] {
        assert!(expected.contains(&seen), "{seen} is not in {expected:?}");
    }
    let threads = traced.process()["threads"].as_array().unwrap();
    assert_eq!(threads.len(), 2);
    for thread in threads {
        // One late sample stands for a stolen stretch, however long that was.
        let life = (thread["seconds"].as_f64().unwrap() * 1e6) as u64;
        let wall = number(&thread["events"]["wall"]);
        assert!(wall + stolen >= life * 98 / 100 && wall <= life * 102 / 100, "{wall} of {life}");
    }
    let stacks = traced.folded("--view off-cpu");
    assert!(
        stacks.keys().any(|it| it.contains(";sleeps;") && it.ends_with("schedule_[k]")),
        "{stacks:#?}"
    );
}

#[test]
fn thread_that_is_blocked_through_the_whole_window_is_counted() {
    let target = Running::ready("event_load stays_blocked");
    eventually("the target is blocked", || {
        std::fs::read_to_string(format!("/proc/{}/syscall", target.pid()))
            .unwrap()
            .starts_with(&format!("{} ", nix::libc::SYS_read))
    });
    let traced = attach("--sample off --event off-cpu --duration 500ms", target.pid()).wait();
    let window = traced.process()["seconds"].as_f64().unwrap() * 1e6;
    assert_within(2, under(&traced, "off-cpu", "main;stays_blocked"), window as u64);
}

#[test]
fn attach_samples_the_threads_that_are_running() {
    let target = Running::ready("processes busy 1");
    let attached = attach("--sample off --event cpu --user-only", target.pid());
    eventually("the target is sampled", || {
        attached.report_so_far()["processes"][0]["events"]["cpu"]["total"].as_u64() > Some(100_000)
    });
    let traced = attached.stop(Signal::SIGINT);
    assert!(under(&traced, "cpu", "verify_blocks") > 100_000);
    assert!(!traced.report("--format folded").contains("_[k]"));
}

#[test]
fn kernel_only_has_kernel_frames_alone() {
    let stacks =
        sample("--event cpu --frequency 999 --kernel-only", "event_load small_pages 64").folded("");
    let ours = |frame: &str| frame.ends_with("_[k]") || frame.starts_with('[');
    assert!(
        stacks.keys().any(|it| it.contains("page_fault"))
            && stacks.keys().all(|it| it.split(';').all(ours)),
        "{stacks:#?}"
    );
}

#[test]
fn hidden_kernel_symbols_cost_only_the_kernel_frames() {
    let dir = TestDir::new();
    let line = format!(
        "{} run --sample off --event cpu --record it.trace -o it.json -- {} split 20",
        binary().display(),
        programs().join("event_load").display()
    );
    let mut hidden = command("unshare --mount sh -c");
    let output = hidden
        .arg(format!("mount --bind /dev/null /proc/kallsyms && exec {line}"))
        .current_dir(&dir)
        .output();
    let traced = dir.collect(output.unwrap());
    assert!(under(&traced, "cpu", "sixty") > 0 && !traced.report("--format folded").contains("[k"));
    assert!(traced.report("").contains("Kernel frames are left out"));
}

#[test]
fn touched_bytes_are_right_with_and_without_huge_pages() {
    let mebibytes = scaled(256).next_multiple_of(2);
    for (scenario, page) in [("small_pages", 4096), ("huge_pages", 2 << 20)] {
        let traced = sample(
            "--event faults --event page-faults",
            &format!("event_load {scenario} {mebibytes}"),
        );
        assert_within(5, under(&traced, "faults", "touch"), mebibytes << 20);
        let faults = under(&traced, "event:page-faults", "touch");
        assert!(
            faults <= 3 * (mebibytes << 20) / page,
            "{faults} faults: are transparent huge pages off?"
        );
    }
}

#[test]
fn tracepoint_counts_each_call_and_decodes_its_fields() {
    let traced = sample("--event syscalls:sys_enter_getpgid", "event_load asks 1000");
    let (view, process) = ("event:syscalls:sys_enter_getpgid", traced.process());
    assert_eq!(
        [number(&process["events"][view]["total"]), under(&traced, view, "main;asks")],
        [1000; 2]
    );
    let pids = serde_json::json!([{ "value": process["pid"].to_string(), "hits": 750 }, { "value": "0", "hits": 250 }]);
    assert_eq!(process["events"][view]["fields"]["pid"], pids);
}

#[test]
fn group_gives_each_members_value() {
    let traced = sample("--event {page-faults,task-clock} --period 16", "event_load small_pages 8");
    assert_within(2, under(&traced, "event:page-faults", "touch"), 4096);
    let (clock, life) = (
        under(&traced, "event:task-clock", "touch"),
        traced.process()["seconds"].as_f64().unwrap(),
    );
    assert!(clock > 0 && (clock as f64) < life * 1e9, "{clock} ns of {life} s");
}

#[test]
fn group_counts_in_later_threads_and_children() {
    let traced = sample(
        "--event {task-clock,page-faults,cs,migrations} --period 1000000",
        "event_load split 20",
    );
    let stacks = traced.folded("--view event:task-clock");
    assert!(sum_under(&stacks, "split_in_thread;sixty") > 0, "{stacks:#?}");
    assert_eq!(traced.json["trust"]["lost_samples"], 0);
}

#[test]
fn threads_too_short_for_a_sample_still_count() {
    let traced = sample("--event cpu", "event_load short_threads 50");
    assert!(
        number(&traced.process()["events"]["cpu"]["total"]) >= 150_000
            && under(&traced, "cpu", "[unsampled]") > 0
    );
}

#[test]
fn events_count_afresh_after_an_exec_even_as_another_user() {
    for user in [0, 65534] {
        let traced = sample(
            "--event faults --event {page-faults,task-clock} --period 16",
            &format!("event_load touches_then_execs {user}"),
        );
        let total = |view: &str| number(&traced.process()["events"][view]["total"]);
        // 512 pages, each read and then written, and the program's start.
        assert!(
            (1000..1400).contains(&total("event:page-faults")) && total("faults") >= 2 << 20,
            "{:#}",
            traced.json
        );
    }
}

#[test]
fn user_only_keeps_the_switches_that_the_program_causes() {
    assert!(
        under(
            &sample("--event cs --user-only", "event_load short_threads 5"),
            "event:cs",
            "short_threads"
        ) >= 5
    );
}

#[test]
fn time_in_our_probes_is_not_charged_to_the_program() {
    let traced = run(
        "--engine probe --event cpu --frequency 499",
        &format!("event_load allocates {}", scaled(50_000)),
    );
    let total = number(&traced.process()["events"]["cpu"]["total"]);
    assert!(
        under(&traced, "cpu", "[tracer probes]") * 2 > total,
        "{}",
        traced.report("--view cpu")
    );
    assert!(!traced.report("--view cpu --format folded").contains("uprobe"));
    assert_eq!(amount(&traced.process()["live"]), (0, 0));
}

#[test]
fn event_that_the_machine_lacks_is_refused_with_those_that_it_has() {
    for (options, parts) in [
        ("--event cycels", ["cycels", "task-clock"]),
        ("--event syscalls:sys_enter_getpgi", ["no such tracepoint", "sys_enter_getpgid"]),
        ("--event cs --branches", ["hardware event", "page-faults"]),
        ("--event cpu --view wall", ["no wall view", "--event off-cpu"]),
    ] {
        crate::bad_input::assert_refused(
            &mut TestDir::new().tracer(&format!("run {options} -- echo ran")),
            125,
            parts,
        );
    }
}
