//! A traced program behaves exactly as it does untraced.

use nix::sys::signal::Signal;

use crate::{allocators::PRELOADS, harness::*};

/// Whether libc's code in the process equals the file. A uprobe or a gate patch makes them differ.
pub fn is_unprobed(pid: u32) -> bool {
    !changed_files(pid).iter().any(|path| path.contains("libc.so") || path.contains("musl"))
}

#[test]
pub fn exceptions_jumps_and_stack_switches_work_as_untraced() {
    // Debian's mimalloc is built as C, and aborts where `new` should throw.
    for (preload, allocator) in &PRELOADS[..3] {
        let line = format!("{preload} operators escapes");
        let traced = run_exact(&line);
        assert_eq!(text(&traced.output.stdout), "caught\njumped\nswitched\n");
        assert_eq!(traced.output.stdout, command(&line).output().unwrap().stdout);
        let live = traced.view("live");
        assert_eq!(
            [live.of("after_escape"), live.of("make_reserve")],
            [(300, 300 * 77), (0, 0)],
            "{allocator}: {live:#?}"
        );
    }
}

#[test]
fn probes_and_kills_leave_a_busy_target_unharmed() {
    let mut target = Running::ready("processes busy 2");
    for round in 0..scaled(if is_thorough() { 200 } else { 24 }) {
        let attached = attach("--engine probe --max-overhead off --buffer-size 4M", target.pid());
        assert!(!is_unprobed(target.pid()));
        if round % 4 == 0 {
            drop(attached);
        } else {
            assert!(!attached.stop(Signal::SIGINT).processes().is_empty());
        }
        eventually("the probes are gone", || is_unprobed(target.pid()));
    }
    target.finish();
    target.expect("unharmed");
}

#[test]
pub fn command_runs_on_when_the_tracer_is_killed() {
    let dir = TestDir::new();
    let mut tracer =
        Running::spawn(&mut dir.tracer("run -q --record it.trace -- processes busy 2"));
    tracer.expect("ready");
    let input = tracer.child.stdin.take();
    let report = || dir.tracer("report it.trace").output().unwrap();
    eventually("something is recorded", || text(&report().stdout).contains("allocated"));
    signal(tracer.pid(), Signal::SIGKILL);
    tracer.child.wait().unwrap();
    drop(input);
    tracer.expect("unharmed");
    assert!(
        text(&report().stdout).contains("Verdict: unknown. The recording is cut"),
        "{:?}",
        report()
    );
}

#[test]
fn probed_process_under_a_seccomp_filter_is_unharmed() {
    for options in ["--sample all --engine probe", "--sample all --testing no-return-probes"] {
        assert_eq!(
            run(options, "processes confined 50").exact().view("live").of("in_child"),
            (50, 10_000)
        );
    }
}

#[test]
pub fn ignored_signal_does_not_interrupt_a_wait() {
    assert_eq!(run("", "processes waits_undisturbed").processes().len(), 2);
}

#[test]
pub fn stream_of_ignored_signals_does_not_put_a_timeout_off() {
    assert_eq!(run("", "processes waits_under_signals").processes().len(), 2);
}

#[test]
pub fn signal_to_the_process_group_reaches_the_command_once() {
    use std::os::unix::process::CommandExt;
    let dir = TestDir::new();
    let mut tracer = Running::spawn(
        dir.tracer("run --no-record -o it.json -- processes counts_signals").process_group(0),
    );
    tracer.expect("ready");
    nix::sys::signal::killpg(nix::unistd::Pid::from_raw(tracer.pid() as i32), Signal::SIGTERM)
        .unwrap();
    tracer.expect("signal");
    // A duplicate signal would have been forwarded within this time.
    std::thread::sleep(std::time::Duration::from_millis(400));
    tracer.finish();
    tracer.expect("done");
}

#[test]
pub fn command_inherits_what_it_would_have_without_us() {
    // The last seven digits leave out the signals that glibc keeps for itself.
    let script = "grep -E 'SigBlk|SigIgn' /proc/self/status | cut -c18-; ulimit -n; ls /proc/self/fd; cut -d' ' -f19 /proc/self/stat";
    let traced = TestDir::new().run_with("", "sh -c", |it| it.arg(script));
    assert_eq!(
        text(&traced.output.stdout),
        text(&command("sh -c").arg(script).output().unwrap().stdout)
    );
}

#[test]
fn sample_off_places_no_probe() {
    let target = Running::ready("processes busy 1");
    let attached = attach("--sample off", target.pid());
    assert!(is_unprobed(target.pid()));
    let traced = attached.stop(Signal::SIGTERM);
    assert_eq!((traced.verdict(), number(&traced.process()["samples"])), ("unknown", 0));
}
