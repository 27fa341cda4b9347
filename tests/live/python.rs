//! Python's frames are merged into native stacks, and its objects are blamed on the line that made them.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::harness::*;

/// Debian's stripped program, its shared library, and conda's builds.
const PYTHONS: [&str; 7] = [
    "/usr/bin/python3",
    "python_shared",
    "conda-python3.9",
    "conda-python3.10",
    "conda-python3.12",
    "conda-python3.13",
    "conda-python3.14",
];
const REMEMBER: &str = "remember (python_service.py:13)";

/// Each block's size, and its Python frames outside `mark` as `file:name:line`.
fn marked_stacks(traced: &Traced) -> Vec<(u64, String)> {
    let stacks = traced.process()["stacks"].as_array().unwrap().iter().map(|stack| {
        let frames = stack["frames"].as_array().unwrap().iter();
        let mut frames: Vec<_> = (frames.filter(|it| it["module"] == "[python]"))
            .map(|it| {
                let file = it["file"].as_str().unwrap_or_default().rsplit('/').next().unwrap();
                format!("{file}:{}:{}", it["name"].as_str().unwrap(), it["line"])
            })
            .collect();
        frames.pop();
        (number(&stack["bytes"]) / 1000 * 1000, frames.join(";"))
    });
    stacks.collect()
}

fn assert_agrees_with_python(traced: &Traced, python: &str) {
    let (ours, printed) = (marked_stacks(traced), text(&traced.output.stdout));
    assert_eq!(printed.lines().count(), 18, "{python}: {printed}");
    for (size, stack) in printed.lines().map(|line| line.split_once(' ').unwrap()) {
        let found = ours.iter().find(|(bytes, _)| bytes.to_string() == size);
        assert_eq!(found.map(|(_, stack)| stack.as_str()), Some(stack), "{python}: {size}");
    }
}

#[test]
fn frames_and_lines_are_those_that_python_itself_sees() {
    for python in PYTHONS {
        let traced = run("--top 40", &format!("{python} python_frames.py shapes"));
        assert_agrees_with_python(&traced, python);
        let stacks = traced.folded("");
        let stack = stacks.keys().find(|it| it.contains(";shapes;recurse;")).unwrap();
        assert!(
            stack.contains(";__libc_start_main") && !stack.contains("_PyEval_EvalFrameDefault"),
            "{stack}"
        );
    }
}

#[test]
fn unknown_version_has_native_stacks_and_says_why() {
    let traced = run("", "conda-python3.8 python_frames.py shapes");
    assert!(traced.prose().contains("no Python frames, since its Python is older than 3.9"));
    let stacks = traced.folded("");
    assert!(sum_under(&stacks, "_PyEval_EvalFrameDefault") > 0 && sum_under(&stacks, "mark") == 0);
}

#[test]
fn loop_or_garbage_among_the_frames_harms_nothing() {
    for engine in ["gate", "probe"] {
        let options = format!("--sample all --engine {engine}");
        let traced = run(&options, "/usr/bin/python3 python_frames.py corrupt");
        assert_eq!(text(&traced.output.stdout), "unharmed\n");
        assert_eq!(traced.view("live").of("[truncated]").blocks, 6, "{:#?}", traced.folded(""));
    }
}

#[test]
fn small_objects_are_blamed_on_their_line_under_run() {
    for python in ["/usr/bin/python3", "conda-python3.9", "conda-python3.14"] {
        run("", &format!("{python} python_service.py plain 4"))
            .assert_advice("mapped-growth", REMEMBER);
    }
}

#[test]
fn small_objects_are_blamed_on_their_line_under_attach() {
    for python in ["/usr/bin/python3", "conda-python3.13"] {
        let service = Running::ready(&format!("{python} python_service.py plain 600"));
        attach("--duration 5s", service.pid()).wait().assert_advice("mapped-growth", REMEMBER);
    }
}

#[test]
fn cache_that_turns_over_is_not_blamed_for_a_smaller_leak() {
    let service = Running::ready("/usr/bin/python3 python_service.py beside_cache 600");
    attach("--duration 8s", service.pid()).wait().assert_advice("mapped-growth", REMEMBER);
}

#[test]
fn block_that_a_native_call_loses_is_to_be_freed() {
    let script = "import ctypes, time\nfor _ in range(1500): ctypes.CDLL(None).malloc(9000); time.sleep(.001)";
    let traced = TestDir::new().run_with("", "/usr/bin/python3 -c", |it| it.arg(script));
    traced.assert_advice("heap-growth", "Free what <module> (<string>:2) allocates");
}

#[test]
fn task_on_a_second_thread_is_blamed_without_root() {
    let dir = TestDir::of_nobody();
    let mut line = dir.command("/usr/bin/python3 python_service.py in_task 600");
    let service = Running::ready_from(&mut line);
    let traced = dir.attach(&format!("-p {} --duration 5s", service.pid())).wait();
    let mapped = traced.assert_advice("mapped-growth", REMEMBER).view("mapped");
    assert!(mapped.of("task;handle;remember;[Python objects]").bytes > 0, "{mapped:#?}");
}

#[test]
fn gunicorn_worker_is_blamed() {
    let dir = TestDir::new();
    dir.copy("python_service.py");
    let line = "/usr/bin/python3 -m gunicorn --bind unix:socket python_service:application";
    let mut server = Running::logging(&mut dir.command(line));
    server.skip_to("Booting worker");
    let request = || {
        let (mut socket, mut response) =
            (UnixStream::connect(dir.path("socket")).unwrap(), String::new());
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut response).unwrap();
        assert!(response.ends_with("done"), "{response}");
    };
    request();
    let (attached, start) = (attach("", server.pid()), Instant::now());
    while start.elapsed() < Duration::from_secs(5) {
        request();
        std::thread::sleep(Duration::from_millis(10));
    }
    let traced = attached.stop(Signal::SIGINT);
    signal(server.pid(), Signal::SIGINT);
    server.child.wait().unwrap();
    let worker = traced.processes().iter().find(|it| it["rank"] == 1).unwrap();
    assert!(
        worker["pid"] != server.pid() && worker["verdict"]["next"].to_string().contains(REMEMBER),
        "{}",
        traced.report("")
    );
}

#[test]
fn numpy_arrays_show_both_kinds_of_frame() {
    let traced = run("", "/usr/bin/python3 python_service.py arrays 4");
    let traced = traced.assert_advice("heap-growth", "keep_array (python_service.py:");
    let stack = traced.process()["findings"][0]["stack"].to_string();
    let (_, inner) = stack.split_once(r#""keep_array","ones""#).unwrap();
    assert!(inner.contains("_multiarray_umath"), "{stack}");
}

#[test]
fn cpu_and_waiting_samples_have_python_frames() {
    for python in ["/usr/bin/python3", "conda-python3.9", "conda-python3.14"] {
        let target = Running::ready(&format!("{python} python_frames.py sampled"));
        let traced = attach("--event cpu --event off-cpu --duration 1s", target.pid()).wait();
        let (cpu, waits) = (traced.folded("--view cpu"), traced.folded("--view off-cpu"));
        assert!(sum_under(&cpu, "spin") * 10 > cpu.values().sum::<u64>() * 8, "{cpu:#?}");
        for frames in ["nap", "wait_for_good", "<module>;sampled"] {
            assert!(sum_under(&waits, frames) > 0, "{python}: {frames} in {waits:#?}");
        }
    }
}

#[test]
fn allocator_is_put_back_around_tracemalloc_and_after_the_trace() {
    for python in ["/usr/bin/python3", "conda-python3.13"] {
        let mut target = Running::ready(&format!("{python} python_frames.py wrapped"));
        let attached = attach("", target.pid());
        target.step();
        attached.stop(Signal::SIGINT);
        assert_unharmed(target);
    }
}
