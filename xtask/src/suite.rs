//! Builds the live tests, selects among them by name, and runs them on this machine.

use std::{collections::BTreeSet, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    arch::Arch,
    packages, programs,
    shell::{Run, as_root, cargo},
};

/// The executable of the live tests, and the programs that it runs.
pub struct Suite {
    pub tests: PathBuf,
    pub tracer: PathBuf,
    pub programs: PathBuf,
    /// The full name of every test.
    pub names: Vec<String>,
}

#[derive(Clone, Copy, clap::Args)]
pub struct RunOptions {
    /// Run every round of the stress tests, and all kernel tests in QEMU. Takes about an hour
    #[arg(long)]
    pub thorough: bool,
    /// Run the named tests even if they are marked as ignored
    #[arg(long, requires = "names")]
    pub include_ignored: bool,
}

impl Suite {
    pub fn build() -> Result<Self> {
        packages::install(packages::TESTS)?;
        packages::for_the_page()?;
        let (tracer, programs) = (Arch::HOST.build_tracer()?, programs::build_all()?);
        let tests =
            executable_of_tests(&mut cargo("test --locked --package tracer-tests --no-run"))?;
        let listing = Command::new(&tests).args(["--list", "--format=terse"]).read()?;
        let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
        let names: Vec<_> = names.map(String::from).collect();
        ensure!(!names.is_empty(), "{} lists no tests", tests.display());
        Ok(Self { tests, tracer, programs, names })
    }

    /// The same tests for an aarch64 guest. Clippy is the compiler, so that the code for aarch64 is linted
    /// without a second build.
    pub fn for_aarch64(&self, profile: &str) -> Result<Self> {
        let mut build = Arch::Aarch64.static_build(
            profile,
            "build --package tracer --package tracer-tests --bin tracer --test live",
        )?;
        build.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "-Dwarnings");
        Ok(Self {
            tests: executable_of_tests(&mut build)?,
            tracer: Arch::Aarch64.tracer(profile),
            programs: programs::build_for_aarch64()?,
            names: self.names.clone(),
        })
    }

    /// The full names of the tests that `selectors` name. See [`select`].
    pub fn select(&self, selectors: &[impl AsRef<str>]) -> Result<Vec<String>> {
        select(&self.names, selectors)
    }

    /// Runs the tests that have these full names.
    pub fn run(&self, names: &[String], options: RunOptions) -> Result<()> {
        // A shell starts a background job with SIGINT ignored, and the targets would inherit that.
        let status = as_root("env")
            .arg("--default-signal")
            .args(options.thorough.then_some("TRACER_TEST_THOROUGH=1"))
            .arg(format!("TRACER_TEST_BINARY={}", self.tracer.display()))
            .arg(format!("TRACER_TEST_PROGRAMS={}", self.programs.display()))
            .arg(&self.tests)
            .args(["--test-threads=2", "--exact"])
            .args(options.include_ignored.then_some("--include-ignored"))
            .args(names)
            .status()
            .context("cannot start the live tests")?;
        ensure!(status.success(), "the live tests failed: {status}");
        Ok(())
    }
}

fn executable_of_tests(build: &mut Command) -> Result<PathBuf> {
    let messages = build.arg("--message-format=json-render-diagnostics").read()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == "live")
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no executable for the live tests")
}

/// A selector is a test's full name, a module's path, or a function's name, which selects that test
/// on every engine. A selector that matches nothing is an error, so a renamed test cannot drop out
/// of a list unnoticed.
fn select(names: &[String], selectors: &[impl AsRef<str>]) -> Result<Vec<String>> {
    let mut selected = BTreeSet::new();
    for selector in selectors.iter().map(AsRef::as_ref) {
        let module = format!("{selector}::");
        let is_function = |name: &str| name.rsplit("::").next() == Some(selector);
        let matches: Vec<_> = names
            .iter()
            .filter(|name| *name == selector || name.starts_with(&module) || is_function(name))
            .cloned()
            .collect();
        ensure!(
            !matches.is_empty(),
            "no live test or module is named {selector:?}; give a whole name from tests/live"
        );
        selected.extend(matches);
    }
    Ok(Vec::from_iter(selected))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(selectors: &[&str]) -> Result<Vec<String>> {
        let names = ["engines::gate::is_exact", "gate::is_exact", "gate_attach::restores_code"];
        select(&names.map(String::from), selectors)
    }

    #[test]
    fn module_selects_only_its_own_tests() {
        assert_eq!(selected(&["gate"]).unwrap(), ["gate::is_exact"]);
    }

    #[test]
    fn full_name_selects_one_test() {
        assert_eq!(selected(&["gate::is_exact"]).unwrap(), ["gate::is_exact"]);
    }

    #[test]
    fn function_name_selects_the_test_on_every_engine_once() {
        let tests = selected(&["is_exact", "engines::gate"]).unwrap();
        assert_eq!(tests, ["engines::gate::is_exact", "gate::is_exact"]);
    }

    #[test]
    fn part_of_a_name_is_an_error_even_beside_a_match() {
        for part in ["exact", "gate_attach::restores", ""] {
            assert!(selected(&["gate", part]).is_err(), "{part}");
        }
    }
}
