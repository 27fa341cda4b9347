//! Puts the gate into a running process, and takes it out again.

use nix::sys::{ptrace, signal::Signal};

use crate::{allocators::PRELOADS, bad_input::assert_refused, harness::*};

const GATE: &str = "--engine gate";
/// What each step of `gate_target indirect_calls` leaves in `through_pointers`.
const THROUGH_POINTERS: (u64, u64) = (10, 700);
/// What each step of `attached leaks_on_cue` leaves in `leaks`.
const LEAKS: (u64, u64) = (7, 1400);

/// Traces the target for one of its steps, which `engine` must see exactly.
#[track_caller]
pub fn trace_step(options: &str, target: &mut Running, engine: &str) -> Traced {
    let attached = attach(options, target.pid());
    target.step();
    let traced = attached.stop(Signal::SIGINT).exact();
    assert_eq!(traced.process()["engine"], engine, "{:#}", traced.process());
    traced
}

#[track_caller]
fn assert_attach_refused(dir: &TestDir, options: &str, pid: u32, parts: [&str; 2]) {
    assert_refused(&mut dir.tracer(&format!("attach -p {pid} --no-record {options}")), 1, parts);
}

#[test]
fn saved_pointers_and_later_libraries_are_seen_on_each_allocator() {
    for (preload, allocator) in PRELOADS {
        let mut target = Running::ready(&format!("{preload} gate_target indirect_calls 2"));
        for _ in 0..2 {
            let traced = trace_step("", &mut target, "gate");
            let live = traced.view("live");
            assert_eq!(
                [live.of("through_pointers"), live.of("plugin_a")],
                [THROUGH_POINTERS, (1, 11)],
                "{allocator}"
            );
            assert!(traced.process()["stopped_seconds"].as_f64() > Some(0.0));
            assert_restored(target.pid());
        }
        target.finish();
    }
}

#[test]
fn threads_keep_their_registers_signal_masks_and_descriptors() {
    for program in ["gate_target", "gate_target-musl", "gate_target-fixed"] {
        let target = Running::ready(&format!("{program} small"));
        let files = open_files(target.pid());
        let attached = attach("", target.pid());
        eventually("blocks are seen", || has_blocks(&attached.report_so_far(), target.pid()));
        assert_eq!(status(target.pid(), "TracerPid"), "0");
        assert_eq!(attached.stop(Signal::SIGINT).process()["engine"], "gate", "{program}");
        assert_eq!(open_files(target.pid()), files);
        assert_restored(target.pid());
        assert_unharmed(target);
    }
}

#[test]
fn process_that_never_allocates_takes_its_signals_and_maps_nothing() {
    let mut target = Running::ready("gate_target awaits_signal");
    let (pid, before) = (target.pid(), maps(target.pid()));
    let attached = attach("", pid);
    assert!(!changed_files(pid).is_empty());
    signal(pid, Signal::SIGUSR1);
    target.expect("woken");
    assert_eq!(attached.stop(Signal::SIGINT).process()["engine"], "gate");
    assert_restored(pid);
    assert_eq!(maps(pid), before);
    target.finish();
}

#[test]
fn process_that_keeps_calling_exec_is_not_held_up() {
    let target = Running::ready("gate_target execs");
    for _ in 0..if is_thorough() { 200 } else { 4 } {
        let line = format!("attach -p {} --no-record --duration 100ms -o it.json", target.pid());
        // The attach may fail with status 1 if an `exec` interrupts it, but must not hang or crash.
        let status = TestDir::new().wrapped("timeout -s KILL 60", &line).output().unwrap().status;
        assert!(matches!(status.code(), Some(0 | 1)), "{status}");
    }
    assert_unharmed(target);
}

#[test]
fn code_that_a_killed_tracer_left_is_restored_by_the_next_on_either_engine() {
    let mut target = Running::ready("gate_target indirect_calls 6");
    for (options, engine) in [("--engine probe", "probe"), ("", "gate"), ("--sample all", "gate")] {
        let killed = attach("", target.pid());
        target.step();
        drop(killed);
        assert!(!changed_files(target.pid()).is_empty());
        let live = trace_step(options, &mut target, engine).view("live");
        assert_eq!(live.of("through_pointers"), THROUGH_POINTERS, "{options}");
        assert_restored(target.pid());
    }
    target.finish();
}

#[test]
fn forked_child_is_traced_and_restored_too() {
    for options in ["", "--no-children"] {
        let mut target = Running::ready("gate_target forks");
        let attached = attach(options, target.pid());
        target.resume();
        let child = target.expect("child ")[6..].trim().parse().unwrap();
        target.expect("ready");
        if options.is_empty() {
            eventually("the child is traced", || {
                by_pid(&attached.report_so_far(), child)["engine"] == "gate"
            });
        }
        target.step();
        let traced = attached.stop(Signal::SIGINT);
        if options.is_empty() {
            assert_eq!(traced.view("live").of("in_child"), (7, 1400));
        }
        assert_restored(target.pid());
        assert_restored(child);
        target.finish();
    }
}

#[test]
fn process_stopped_by_job_control_stays_stopped() {
    let target = Running::ready("attached leaks_on_cue");
    let is_stopped = || status(target.pid(), "State").starts_with('T');
    signal(target.pid(), Signal::SIGSTOP);
    eventually("the target is stopped", is_stopped);
    let attached = attach("", target.pid());
    assert!(is_stopped());
    attached.stop(Signal::SIGINT);
    assert!(is_stopped());
    assert_restored(target.pid());
    signal(target.pid(), Signal::SIGCONT);
    assert_unharmed(target);
}

#[test]
fn what_cannot_be_done_safely_is_refused_before_any_change() {
    for (line, cause) in [
        ("gate_target confined", "seccomp"),
        ("attached dies_at_memfd_create", "seccomp"),
        ("tiny_allocator waits", "tiny_allocator"),
    ] {
        let mut target = Running::ready(line);
        let before = maps(target.pid());
        assert_attach_refused(&TestDir::new(), GATE, target.pid(), [cause, "--engine probe"]);
        assert_eq!(maps(target.pid()), before);
        assert_restored(target.pid());
        target.finish();
    }
}

#[test]
fn refusal_of_one_process_restores_the_others() {
    let (target, confined) =
        (Running::ready("gate_target small"), Running::ready("gate_target confined"));
    let line = format!("attach -p {},{} --no-record {GATE}", target.pid(), confined.pid());
    assert_refused(&mut TestDir::new().tracer(&line), 1, ["seccomp", "--engine probe"]);
    assert_restored(target.pid());
    assert_unharmed(target);
}

#[test]
fn seccomp_filter_leads_to_probes_only_if_it_forbids_a_call_of_the_gate() {
    for (line, engine, reason) in [
        ("docker_filter attached leaks_on_cue", "gate", "costs the least"),
        ("attached dies_at_memfd_create", "probe", "seccomp filter forbids"),
    ] {
        let mut target = Running::ready(line);
        let traced = trace_step("", &mut target, engine);
        assert!(traced.process()["engine_reason"].as_str().unwrap().contains(reason));
        assert_eq!(traced.view("live").of("leaks"), LEAKS);
        assert_unharmed(target);
    }
}

#[test]
fn process_under_a_debugger_takes_the_gate() {
    let mut target = Running::ready("attached leaks_on_cue");
    ptrace::seize(nix::unistd::Pid::from_raw(target.pid() as i32), ptrace::Options::empty())
        .unwrap();
    assert_eq!(trace_step("", &mut target, "gate").view("live").of("leaks"), LEAKS);
    assert_restored(target.pid());
    assert_unharmed(target);
}

#[test]
fn second_tracer_is_refused_and_leaves_the_first_ones_gate_alone() {
    let mut target = Running::ready("attached leaks_on_cue");
    let first = attach("", target.pid());
    // The process is only armed in the first round, and has the gate in the second.
    for _ in 0..2 {
        for options in ["", GATE, "--engine probe"] {
            let options = format!("{options} --duration 1s");
            assert_attach_refused(&TestDir::new(), &options, target.pid(), ["another tracer", ""]);
        }
        target.step();
    }
    assert_eq!(first.stop(Signal::SIGINT).exact().view("live").of("leaks"), (14, 2800));
    assert_restored(target.pid());
    assert_unharmed(target);
}

#[test]
fn second_tracer_beside_probes_is_right_whichever_leaves_first() {
    let mut target = Running::ready("attached leaks_on_cue");
    for leaves_first in 0..2 {
        let mut both = vec![attach("--engine probe", target.pid()), attach("", target.pid())];
        for (index, leaks) in [(leaves_first, LEAKS), (0, (14, 2800))] {
            target.step();
            let traced = both.remove(index).stop(Signal::SIGINT).exact();
            assert_eq!(traced.view("live").of("leaks"), leaks, "{:#}", traced.process());
        }
        assert_restored(target.pid());
    }
    assert_unharmed(target);
}

#[test]
fn process_that_moves_its_own_text_survives() {
    for program in ["attached", "attached-static"] {
        for allocates_first in 0..2 {
            let line = format!("{program} moves_its_text {allocates_first}");
            let mut target = Running::ready(&line);
            let attached = attach("", target.pid());
            target.step();
            target.step();
            let traced = attached.stop(Signal::SIGINT);
            assert_eq!(traced.view("live").of("leaks"), LEAKS, "{line}: {:#}", traced.process());
            target.step();
            assert_unharmed(target);
        }
    }
}

#[test]
fn frees_that_bypass_symbol_lookup_are_seen() {
    let dir = TestDir::new();
    let dormant = format!("env LD_PRELOAD={}", crate::gate::install(&dir));
    for preload in ["", &dormant] {
        let mut target = Running::ready(&format!("{preload} attached frees_unusually"));
        let traced = trace_step("", &mut target, "gate");
        let (allocated, live) = (traced.view("allocated"), traced.view("live"));
        for way in ["by_inner_name", "by_deep_binding", "in_a_namespace"] {
            assert_eq!(
                [allocated.of(way), live.of(way)],
                [(50, 5000), (1, 100)],
                "{preload} {way}"
            );
        }
        assert_restored(target.pid());
        target.finish();
    }
}

#[test]
fn bad_alloc_passes_through_each_allocators_new() {
    // Debian's mimalloc is built as C, and aborts where `new` should throw.
    for (preload, allocator) in &PRELOADS[..3] {
        let mut target = Running::ready(&format!("{preload} operators escapes 1"));
        let attached = attach("", target.pid());
        target.finish();
        ["caught", "jumped", "switched"].iter().for_each(|line| _ = target.expect(line));
        let traced = attached.wait().exact();
        assert_eq!(traced.process()["engine"], "gate", "{:#}", traced.process());
        let live = traced.view("live");
        assert_eq!(
            [live.of("after_escape"), live.of("make_reserve")],
            [(300, 300 * 77), (0, 0)],
            "{allocator}: {live:#?}"
        );
    }
}

#[test]
fn each_allocators_new_counts_once_in_a_running_process() {
    for (preload, allocator) in PRELOADS {
        let mut target = Running::ready(&format!("{preload} operators forms 1"));
        let attached = attach("--sample all", target.pid());
        target.finish();
        let traced = attached.wait().exact();
        assert_eq!(traced.process()["engine"], "gate", "{:#}", traced.process());
        crate::allocators::assert_forms_of_new(&traced, allocator);
    }
}

#[test]
fn cpu_samples_and_the_gate_agree_on_the_threads() {
    let mut target = Running::ready("threads before_and_after");
    let attached = attach("--event cpu", target.pid());
    target.finish();
    let traced = attached.wait();
    assert_eq!(traced.process()["engine"], "gate");
    let threads = traced.process()["threads"].as_array().unwrap();
    let mut names: Vec<_> = threads.iter().map(|it| it["name"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert_eq!(names, ["early", "late", "threads"], "{threads:#?}");
    for name in ["early", "late"] {
        assert_eq!(amount(&traced.thread(name)["outlived"]), (100, 100_000));
    }
}

#[test]
fn doctor_says_whether_a_process_can_take_the_gate() {
    let gate_line = |line| {
        let target = Running::ready(line);
        let lines = output(&mut TestDir::new().tracer(&format!("doctor --pid {}", target.pid())));
        assert_restored(target.pid());
        lines.lines().find(|it| it[6..].starts_with("gate")).expect(&lines).to_owned()
    };
    assert!(gate_line("gate_target small").starts_with("ok"));
    assert!(gate_line("gate_target confined").contains("seccomp"));
}
