//! The linters and the tests.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    ebpf, gate, licences, packages, programs,
    shell::{Run, as_root, build_tracer, cargo, workspace},
    vm,
};

/// The live tests that the usual check has no time for. Each has a quicker one of its kind.
const SLOW_TESTS: &str = "sqlite_agrees_with_valgrind address_reused eight_busy_threads hundred_thousand_distinct \
                          exact_without_return exact_through engines::probes::sample_counts engines::probes::scattered \
                          engines::gate::unflushed engines::gate::one_thread sampling_gate::children \
                          sampling_gate::jemalloc_calls_are_exact_under keeps_calling_exec redis_that_overwrites \
                          page_of_a_hundred reader_that_hangs";

pub fn everything(thorough: bool) -> Result<()> {
    // Installing mostly waits, so it goes on beside the compiling.
    std::thread::scope(|scope| {
        let others = scope.spawn(|| {
            packages::install(&[packages::TESTS, packages::LINTERS, packages::GUESTS].join(" "))?;
            vm::KERNELS.into_iter().try_for_each(|version| vm::image(version).map(drop))?;
            lint_others()
        });
        lint_rust()?;
        ebpf::check()?;
        gate::check()?;
        cargo("test --locked --workspace --exclude tracer-tests --exclude tracer-fuzz --exclude tracer-ebpf")
            .run()?;
        others.join().expect("no panic")
    })?;
    let suite = Suite::build()?;
    if thorough {
        suite.run(&[], true)?;
        return vm::run(&suite, None, &[]);
    }
    eprintln!("skipped for time, and run by `cargo xtask test --thorough`: {SLOW_TESTS}");
    let skips: Vec<_> = SLOW_TESTS.split_whitespace().map(|it| format!("--skip={it}")).collect();
    suite.run(&skips, false)?;
    vm::run(&suite, None, &[vm::QUICK_TESTS.into()])
}

pub fn lint_rust() -> Result<()> {
    cargo("fmt --all --check").run()?;
    licences::check()?;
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
            "--config tests/page/eslint.config.js --max-warnings 0 tests/page/*.js crates/tracer-report/src/html/*.js",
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
    for entry in fs::read_dir(programs::sources())? {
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
            // Clippy sees it when it is built.
            Some("rs") => {
                Command::new("rustfmt").args(["--edition=2024", "--check"]).arg(&path).run()?
            }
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

/// The live tests and all that they run.
pub struct Suite {
    pub tests: PathBuf,
    pub tracer: PathBuf,
    pub programs: PathBuf,
}

impl Suite {
    pub fn build() -> Result<Self> {
        packages::install(packages::TESTS)?;
        packages::for_the_page()?;
        let (tracer, programs) = (build_tracer()?, programs::build_all()?);
        let messages = cargo("test --locked --package tracer-tests --no-run --message-format=json-render-diagnostics").read()?;
        let executable = |line| {
            let message = serde_json::from_str::<serde_json::Value>(line).ok()?;
            Some(
                message["executable"]
                    .as_str()
                    .filter(|_| message["target"]["name"] == "live")?
                    .into(),
            )
        };
        let tests = messages.lines().rev().find_map(executable).context("cargo built no test")?;
        Ok(Self { tests, tracer, programs })
    }

    pub fn run(&self, filters: &[String], thorough: bool) -> Result<()> {
        // A shell starts a job in the background with SIGINT ignored, and targets would inherit that.
        as_root("env")
            .arg("--default-signal")
            .args(thorough.then_some("TRACER_TEST_THOROUGH=1"))
            .arg(format!("TRACER_TEST_BINARY={}", self.tracer.display()))
            .arg(format!("TRACER_TEST_PROGRAMS={}", self.programs.display()))
            .arg(&self.tests)
            .arg("--test-threads=2")
            .args(filters)
            .run()
    }
}
