//! Frames of a stripped program get their names when the report is made.

use std::{fs, net::TcpListener};

use crate::harness::*;

const NAMED: &str = ";main;deep;";

/// A recording of `program` without its symbols, and a folder with only its debug file.
fn stripped(program: &str) -> Traced {
    let dir = TestDir::new();
    fs::create_dir(dir.path("symbols")).unwrap();
    for line in [
        format!("--only-keep-debug {program} symbols/any-name"),
        format!("--strip-all {program} app"),
    ] {
        output(command(&format!("objcopy {line}")).current_dir(&dir));
    }
    let traced = dir.run_with("", "./app deep 3", |it| it);
    assert!(!traced.report("--format folded").contains(NAMED));
    fs::remove_file(traced.dir.path("app")).unwrap();
    traced
}

#[test]
fn debug_dir_gives_the_names_that_an_unstripped_program_gets() {
    // The second program is not position-independent, so its addresses differ from its file
    // offsets.
    for program in ["stacks", "stacks-other-build"] {
        let (traced, unstripped) = (stripped(program), run("", &format!("{program} deep 3")));
        let folded = traced.report("--format folded --debug-dir symbols");
        assert!(folded.contains(NAMED), "{folded}");
        assert_eq!(folded, unstripped.report("--format folded"));
        assert!(traced.report("--debug-dir symbols").contains(" 1. leaf (stacks.c:"));
    }
}

#[test]
fn debug_file_of_another_build_is_not_used() {
    let traced = stripped("stacks");
    output(command("cp stacks-other-build symbols/any-name").current_dir(&traced.dir));
    let report =
        traced.dir.tracer("report it.trace --format folded --debug-dir symbols").output().unwrap();
    assert!(
        !text(&report.stdout).contains(NAMED) && text(&report.stderr).contains("build id"),
        "{report:?}"
    );
}

#[test]
fn debuginfod_is_asked_only_when_it_is_named_and_its_files_are_kept() {
    let traced = stripped("stacks");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let report = |urls: &str| {
        let mut report = traced.dir.tracer("report it.trace --format folded");
        let output = report
            .env("DEBUGINFOD_URLS", urls)
            .env("DEBUGINFOD_CACHE_PATH", "cache")
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        (text(&output.stdout).contains(NAMED), text(&output.stderr))
    };
    let url = format!("http://127.0.0.1:{port}/");
    assert!(
        matches!(report(&url), (false, warning) if warning.contains("DEBUGINFOD_URLS") && warning.lines().count() == 1)
    );

    // debuginfod listens on every address, so it runs in a network namespace that has only
    // loopback.
    let script = format!(
        "ip link set lo up; DEBUGINFOD_URLS= debuginfod -p {port} -d :memory: -F symbols > /dev/null 2>&1 & \
         for try in $(seq 300); do {} report it.trace --format folded 2> /dev/null | grep -F '{NAMED}' && break; sleep 0.1; done",
        binary().display()
    );
    let mut isolated = command("unshare --net --pid --fork --mount-proc sh -c");
    isolated
        .arg(script)
        .current_dir(&traced.dir)
        .env("DEBUGINFOD_URLS", &url)
        .env("DEBUGINFOD_CACHE_PATH", "cache");
    assert!(output(&mut isolated).contains(NAMED));

    assert!(report(&url).0);
    assert_eq!(report(""), (false, String::new()));
}
