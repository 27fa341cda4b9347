//! A command does under `tracer run` what it does alone.

use std::{collections::BTreeSet, process::Stdio};

use crate::{allocators::PRELOADS, harness::*};

#[test]
fn blocking_transfers_are_not_cut_short() {
    run_as_nobody("", "undisturbed transfers_whole");
}

#[test]
fn command_that_gets_probes_by_default_is_not_disturbed_either() {
    for scenario in ["transfers_whole", "times_out"] {
        let dir = TestDir::new();
        output(&mut dir.command("objcopy --strip-all undisturbed-static stripped"));
        let line = format!("./stripped {scenario}");
        let traced = dir.run_with("", &line, |it| it.env("LD_LIBRARY_PATH", programs()));
        assert!(traced.output.status.success(), "{:?}", traced.output);
        assert!(traced.processes()[0]["mapped"]["bytes"].as_u64() > Some(0), "{:#}", traced.json);
    }
}

#[test]
fn timeouts_of_sockets_and_terminals_are_not_stretched() {
    run_as_nobody("", "undisturbed times_out");
}

#[test]
fn program_that_locks_or_limits_its_memory_still_has_room() {
    for program in ["undisturbed", "undisturbed-static"] {
        for (scenario, bytes) in [("locks_memory", 2 << 20), ("limits_address_space", 32 << 20)] {
            let line = format!("env MALLOC_ARENA_MAX=1 {program} {scenario}");
            assert_eq!(run_as_nobody("", &line).exact().view("live").of("take_room"), (1, bytes));
        }
    }
}

#[test]
fn gates_memory_is_not_counted_as_the_programs() {
    let traced = run_as_nobody("", "env MALLOC_ARENA_MAX=1 undisturbed churns 32").exact();
    let rss = &traced.process()["rss"];
    assert_eq!(traced.verdict(), "no-growth", "{}", traced.report(""));
    assert!(traced.growth("shared") == 0 && traced.growth("anonymous") < 256 << 10, "{rss:#}");
    let alone = output(&mut command("env MALLOC_ARENA_MAX=1 undisturbed churns 32"));
    let alone: u64 = alone.trim().parse().unwrap();
    assert!(number(&rss["peak"]).abs_diff(alone) < 1 << 20, "{alone} alone: {rss:#}");
    let mapped = traced.folded("--view mapped");
    let mut own = mapped.keys().filter(|stack| stack.starts_with("undisturbed "));
    assert!(
        own.all(|it| it.contains("[allocator]") || it.contains("[thread stacks]")),
        "{mapped:#?}"
    );
}

#[test]
fn command_finds_no_variable_descriptor_thread_child_or_ptracer_of_ours() {
    for wrapper in ["", "env", "env -i", "env LD_PRELOAD=libm.so.6", "env LD_PRELOAD="] {
        for program in ["undisturbed", "undisturbed-static"] {
            let line = format!("{wrapper} {program} describes_itself");
            let traced = run_as_nobody("", &line).exact();
            assert_eq!(
                text(&traced.output.stdout),
                output(&mut traced.dir.command(&line)),
                "{line}"
            );
        }
    }
}

#[test]
fn errno_alignment_and_usable_size_are_as_untraced() {
    let preloaded = PRELOADS.map(|(preload, _)| (preload, "gate_target"));
    for (preload, program) in preloaded.into_iter().chain([("", "gate_target-musl")]) {
        let line = format!("{preload} {program} observable_behavior");
        let untraced = output(&mut command(&line));
        assert!(untraced.contains("errno 12") && untraced.contains("errno 777"), "{untraced}");
        for sample in ["all", "auto", "1G"] {
            let traced = run(&format!("--sample {sample}"), &line);
            assert_eq!(traced.process()["engine"], "gate");
            assert_eq!(text(&traced.output.stdout), untraced);
        }
    }
}

#[test]
fn address_sanitizer_finds_its_leaks_and_so_do_we() {
    let traced = TestDir::of_nobody().run_with("", "demo-asan", |it| it);
    let alone = traced.dir.command("demo-asan").output().unwrap();
    for output in [&traced.output, &alone] {
        let summary = "SUMMARY: AddressSanitizer: 1228800 byte(s) leaked in 300 allocation(s)";
        assert!(text(&output.stderr).contains(summary), "{output:?}");
    }
    assert_eq!(traced.output.status, alone.status);
    assert_eq!(traced.view("live").of("open_session"), (300, 300 * 4096), "{}", traced.report(""));
}

#[test]
fn strace_follows_its_program_and_so_do_we() {
    let traced = run_as_nobody("", "strace -f -e trace=write demo");
    assert!(text(&traced.output.stderr).contains(r#"write(1, "served 3000 requests\n", 21)"#));
    assert_eq!(traced.view("outlived").of("open_session"), (300, 300 * 4096));
}

#[test]
fn gdb_stops_at_a_breakpoint_and_shows_the_stack() {
    let script = ["break leaf", "run deep 3", "backtrace", "continue"].map(|it| ["-ex", it]);
    let traced = TestDir::of_nobody()
        .run_with("", "gdb -nx -batch stacks", |it| it.args(script.as_flattened()));
    let (said, complaints) = (text(&traced.output.stdout), text(&traced.output.stderr));
    assert!(traced.output.status.success() && !complaints.contains("warning"), "{complaints}");
    assert!(said.matches(" in deep ").count() == 3 && said.contains("exited normally"), "{said}");
    assert_eq!(traced.view("live").of("main;deep;deep;deep;leaf"), (1, 123));
}

#[test]
fn exit_status_is_the_commands() {
    for (script, status) in
        [("exit 0", 0), ("exit 125", 125), ("kill -KILL $$", 137), ("exec env false", 1)]
    {
        let traced = TestDir::of_nobody().run_with("", "sh -c", |it| it.arg(script));
        assert_eq!(traced.output.status.code(), Some(status), "{script}");
    }
}

#[test]
fn terminal_stops_resumes_and_interrupts_the_command() {
    let dir = TestDir::of_nobody();
    dir.copy(binary());
    dir.copy("processes");
    let mut terminal = dir.command("timeout 100 script --quiet /dev/null --command");
    terminal.arg("bash --norc --noediting -i").env("SHELL", "/bin/sh");
    let mut shell = Running::spawn(&mut terminal);

    // The command reads the terminal, which only the foreground process group may do.
    shell.send("./tracer run --no-record -o first -- sed s/typed/answered/\ntyped 1\n");
    shell.skip_to("answered 1");
    // The stop lasts for longer than a gate waits for a tracer that does not respond.
    shell.send("\x1a");
    shell.skip_to("Stopped");
    shell.send("sleep 1.2; fg; echo status=$?\ntyped 2\n");
    shell.skip_to("answered 2");
    shell.send("\x04");
    shell.skip_to("status=0");

    shell.send(&format!("./tracer run {FILES} -- ./processes leaks_steadily\n"));
    shell.skip_to("ready");
    shell.send("\x1a");
    shell.skip_to("Stopped");
    shell.send("sleep 1.2; bg; sleep 0.2; jobs; fg\n");
    shell.skip_to("Running");
    shell.skip_to("leaks_steadily");
    eventually("the job is in the foreground", || is_in_foreground(&dir));
    shell.send("\x03");
    shell.skip_to("recorded in");
    shell.send("echo status=$?; exit 0\n");
    shell.skip_to("status=130");
    let status = shell.child.wait().unwrap();
    let traced = dir.collect(std::process::Output { status, stdout: vec![], stderr: vec![] });
    assert_eq!(traced.exact().process()["end"]["signal"], 2);
}

/// Whether the process that is being recorded is in its terminal's foreground process group.
fn is_in_foreground(dir: &TestDir) -> bool {
    let report = dir.tracer("report it.trace --format json").output().unwrap().stdout;
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap_or_default();
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", report["processes"][0]["pid"]));
    stat.is_ok_and(|stat| stat.split(' ').nth(4) == stat.split(' ').nth(7))
}

/// The quick round takes the tests about `fork`, `exec` and descriptors. All of them take minutes.
#[test]
fn cpythons_own_tests_give_the_same_results_as_alone() {
    let quick = "-m *fork* -m *close_fds -m *pass_fds* -m test_env -m test_empty_env -m ExecTests \
                 -m WakeupSignalTests";
    let line = format!(
        "/usr/bin/python3 -m test --junit-xml results.xml {} test_thread test_threading \
         test_threadsignals test_signal test_subprocess test_os",
        if is_thorough() { "" } else { quick }
    );
    let results = |dir: &TestDir| -> BTreeSet<String> {
        let xml = std::fs::read_to_string(dir.path("results.xml")).unwrap();
        let result = |case: &str| {
            let flaw = ["<failure", "<error", "<skipped"].into_iter().find(|it| case.contains(it));
            format!("{} {flaw:?}", case.split('"').next().unwrap())
        };
        xml.split("<testcase name=\"").skip(1).map(result).collect()
    };
    let alone = TestDir::of_nobody();
    let mut running = alone.command(&line).stdout(Stdio::null()).spawn().unwrap();
    let traced = TestDir::of_nobody().run_with("", &line, |it| it);
    let status = running.wait().unwrap();
    let (alone, ours) = (results(&alone), results(&traced.dir));
    let different: Vec<_> = alone.symmetric_difference(&ours).collect();
    assert!(alone.len() > 20 && different.is_empty(), "{different:#?}\n{:?}", traced.output);
    assert_eq!(traced.output.status, status);
}
