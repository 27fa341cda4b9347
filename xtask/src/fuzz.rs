//! Runs the cargo-fuzz targets, on stable Rust.

use std::fs;

use anyhow::{Result, ensure};

use crate::{
    packages,
    shell::{Run, cargo, on_path, target_dir, workspace},
};

pub const TARGETS: [&str; 8] =
    ["cores", "events", "heap", "recording", "rings", "sites", "sizes", "suppressions"];
const CARGO_FUZZ: &str = "0.13.2";
/// The limits on a single input.
const LIMITS: [&str; 3] = ["-timeout=20", "-rss_limit_mb=2048", "-max_len=32768"];

/// An empty `targets` means all of them.
pub fn run(minutes: u32, targets: &[String]) -> Result<()> {
    packages::install("g++")?;
    if !on_path("cargo-fuzz") {
        cargo("install cargo-fuzz --debug --locked --version").arg(CARGO_FUZZ).run()?;
    }
    let (folder, mut failed) = (target_dir().join("fuzz"), Vec::new());
    for target in
        TARGETS.into_iter().filter(|it| targets.is_empty() || targets.contains(&it.to_string()))
    {
        let corpus = folder.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        // The sanitizers need a nightly compiler. Overflow checks and assertions are on.
        let mut fuzz = cargo("fuzz run --sanitizer none --codegen-units 16 --target-dir");
        fuzz.arg(&folder).arg(target).arg(corpus);
        fuzz.arg(workspace().join("tracer/src/fuzz/corpus").join(target)).arg("--").args(LIMITS);
        fuzz.arg(format!("-max_total_time={}", minutes * 60));
        failed.extend(fuzz.run().err().map(|_| target));
    }
    ensure!(
        failed.is_empty(),
        "{failed:?} failed; fix the fault, and keep its input in tracer/src/fuzz/corpus"
    );
    Ok(())
}
