//! The linters and the tests.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use crate::{
    arch::Arch,
    ebpf, gate, layers, licences, packages, programs,
    shell::{Run, cargo, workspace},
    suite::{RunOptions, Suite},
    verdicts, vm,
};

/// Live tests that take long. They run only with `--thorough`.
const SLOW_TESTS: &[&str] = &[
    "attach_cycles::repeated_attaches_to_busy_threads_restore_the_code_and_leak_nothing",
    "engines::probes::address_reused_at_once_by_another_thread_is_no_leak",
    "engines::probes::interval_holds_the_truth_in_nine_of_ten_runs",
    "engines::probes::sample_counts_meet_their_expectation_at_every_rate_and_pattern",
    "graphics::page_of_a_hundred_thousand_stacks_and_ten_thousand_threads_is_small_and_whole",
    "guard::leak_of_a_process_too_busy_for_probes_is_found_and_turnover_is_not_accused",
    "hostile::binaries_beyond_the_limit_are_named_as_missed",
    "hostile::symbolizer_that_hangs_is_abandoned",
    "hostile::tables_of_a_terabyte_are_not_read",
    "real_programs::sqlite_agrees_with_valgrind_and_its_stacks_are_whole",
];

pub fn everything(thorough: bool) -> Result<()> {
    let lists =
        vm::GUESTS.iter().map(|it| (it, if thorough { it.tests } else { it.quick_tests }.to_vec()));
    let guests: Vec<_> = lists.filter(|(_, tests)| !tests.is_empty()).collect();
    // Installing is mostly waiting for downloads, so it runs in parallel with the compiler.
    std::thread::scope(|scope| {
        let others = scope.spawn(|| {
            packages::install(
                &[packages::TESTS, packages::LINTERS, packages::GUESTS, packages::CROSS_COMPILER]
                    .join(" "),
            )?;
            guests.iter().try_for_each(|(guest, _)| guest.download())?;
            packages::pythons()?;
            packages::newer_allocators()?;
            lint_others()
        });
        lint_rust()?;
        ebpf::check()?;
        gate::check()?;
        unit_tests()?;
        others.join().expect("no panic")
    })?;
    let suite = Suite::build()?;
    // A stale name in a list of guest tests should fail the check before the long run starts.
    vm::GUESTS
        .iter()
        .try_for_each(|guest| suite.select(&[guest.tests, guest.quick_tests].concat()).map(drop))?;
    let slow = suite.select(SLOW_TESTS)?;
    let (skipped, names): (Vec<_>, Vec<_>) =
        suite.names.iter().cloned().partition(|it| !thorough && slow.contains(it));
    skipped
        .iter()
        .for_each(|name| println!("test {name} ... skipped, since it is slow; --thorough runs it"));
    // The tests often wait, so the compiler for aarch64 takes the time that they leave.
    let aarch64 = std::thread::scope(|scope| {
        let build = scope.spawn(|| {
            lower_priority()?;
            suite.for_aarch64(if thorough { "release" } else { "guest" })
        });
        suite.run(&names, RunOptions { thorough, include_ignored: false })?;
        verdicts::quick()?;
        build.join().expect("no panic")
    })?;
    in_guests(&suite, Some(aarch64), guests)
}

/// Applies to the calling thread, and to the commands that it starts.
fn lower_priority() -> Result<()> {
    Command::new("chrt").args(["--idle", "--pid", "0", &nix::unistd::gettid().to_string()]).run()
}

/// Runs the selected tests in each guest. The suite for `aarch64` is built if it is needed and not given.
pub fn in_guests(
    suite: &Suite,
    aarch64: Option<Suite>,
    guests: Vec<(&vm::Guest, Vec<&str>)>,
) -> Result<()> {
    let needs_aarch64 = guests.iter().any(|(guest, _)| guest.arch == Arch::Aarch64);
    let aarch64 = aarch64
        .map(Ok)
        .or_else(|| needs_aarch64.then(|| suite.for_aarch64("release")))
        .transpose()?;
    let jobs = guests.into_iter().map(|(guest, selectors)| {
        let suite = aarch64.as_ref().filter(|_| guest.arch == Arch::Aarch64).unwrap_or(suite);
        Ok(vm::Job { guest, suite, tests: suite.select(&selectors)? })
    });
    vm::run(&jobs.collect::<Result<Vec<_>>>()?)
}

fn unit_tests() -> Result<()> {
    // Cargo unifies features across a workspace, which would hide a dependency that these crates
    // use but do not declare.
    for name in layers::PORTABLE_CRATES {
        cargo("test --locked --package").arg(name).run()?;
    }
    let excluded = ["tracer-tests", "tracer-fuzz", "tracer-ebpf"].into_iter();
    let excluded: Vec<_> =
        excluded.chain(layers::PORTABLE_CRATES).map(|name| format!("--exclude={name}")).collect();
    cargo("test --locked --workspace").args(&excluded).run()?;
    // A unit test that needs root is ignored, and its name begins with `as_root`.
    let mut as_root = cargo("test --locked --workspace --lib");
    if !nix::unistd::geteuid().is_root() {
        as_root.arg("--config=target.'cfg(unix)'.runner='sudo'");
    }
    as_root.args(&excluded).args(["--", "--ignored", "::as_root_"]).run()
}

pub fn lint_rust() -> Result<()> {
    cargo("fmt --all --check").run()?;
    licences::check()?;
    layers::check()?;
    // Nothing is linked, so libFuzzer need not be compiled.
    cargo("clippy --locked --workspace --all-targets -- -D warnings")
        .env("CUSTOM_LIBFUZZER_PATH", "/absent/libfuzzer.a")
        .run()?;
    ebpf::clippy()?;
    gate::clippy()
}

pub fn lint_others() -> Result<()> {
    packages::install(&[packages::TESTS, packages::LINTERS].join(" "))?;
    Command::new("shellcheck")
        .args([".ci/run", "xtask/guest-init.sh"])
        .current_dir(workspace())
        .run()?;
    let tools = packages::for_the_page()?;
    for (tool, arguments) in [
        (
            tools.join("eslint"),
            "--config tests/page/eslint.config.js --max-warnings 0 tests/page/*.js tests/corpus/*.js tests/programs/*.js crates/tracer-report/src/html/*.js",
        ),
        (tools.join("tsc"), "--project tests/page"),
        (
            tools.join("stylelint"),
            "--config tests/page/stylelint.json crates/tracer-report/src/html/page.css",
        ),
        (
            "tidy".into(),
            "-errors -quiet --drop-empty-elements no crates/tracer-report/src/html/page.html",
        ),
    ] {
        Command::new(tool).args(arguments.split(' ')).current_dir(workspace()).run()?;
    }
    for entry in fs::read_dir(programs::sources())?.chain(fs::read_dir(verdicts::sources())?) {
        let path = entry?.path();
        let tidy = |flags: &[&str]| {
            let mut tidy = Command::new("clang-tidy");
            tidy.arg("--quiet")
                .arg(&path)
                .args(["--", "-DSIZE=1", "-Wno-unknown-attributes"])
                .args(flags)
                .run()
        };
        match path.extension().and_then(|it| it.to_str()) {
            Some("c") => tidy(&[])?,
            Some("cpp") => tidy(&["-std=c++17", "-fsized-deallocation"])?,
            // Clippy checks these programs when they are built.
            Some("rs") => {
                Command::new("rustfmt").args(["--edition=2024", "--check"]).arg(&path).run()?
            }
            Some("sh") => Command::new("shellcheck").arg(&path).run()?,
            Some("py") => Command::new("pyflakes3").arg(&path).run()?,
            Some("go") => {
                Command::new("go").arg("vet").arg(&path).run()?;
                let changes = Command::new("gofmt").arg("-d").arg(&path).read()?;
                ensure!(changes.is_empty(), "gofmt wants:\n{changes}");
            }
            _ => {}
        }
    }
    Ok(())
}
