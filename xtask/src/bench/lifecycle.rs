//! The cost of whole runs: attaching, detaching, and a real program from start to end.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{harness::Harness, usage::watch};
use crate::programs;

/// The seconds from the tracer's start to its `tracing` line, and from Ctrl-C to its exit.
pub fn attach_and_detach(harness: &Harness) -> Result<[f64; 2]> {
    let mut target = harness.start_loop(None, 100_000_000_000)?;
    drop(target.child.stdin.take());
    let started = Instant::now();
    let mut tracer = harness.attach(&target, "")?;
    let attaching = started.elapsed();
    std::thread::sleep(Duration::from_millis(500));
    let interrupted = Instant::now();
    tracer.interrupt()?;
    ensure!(tracer.child.wait()?.success(), "the tracer failed");
    Ok([attaching, interrupted.elapsed()].map(|time| time.as_secs_f64()))
}

pub const SQLITE_RUNS: [&str; 4] =
    ["untraced", "heaptrack", "`tracer run`, on the gate", "`tracer run --sample all`"];

pub struct Sqlite {
    /// For each of [`SQLITE_RUNS`].
    pub seconds: [f64; 4],
    /// Under `--sample all`.
    pub peak_megabytes: f64,
}

pub fn sqlite(harness: &Harness) -> Result<Sqlite> {
    let tracer = |sample| {
        harness.tracer(&format!("run --sample {sample} --record bench.trace -o bench.json --"))
    };
    let runs =
        [harness.command("env"), harness.command("heaptrack"), tracer("auto"), tracer("all")];
    let mut result = Sqlite { seconds: [0.0; 4], peak_megabytes: 0.0 };
    for (seconds, mut command) in result.seconds.iter_mut().zip(runs) {
        command
            .args(["sqlite3", ":memory:"])
            .stdin(File::open(programs::sources().join("workload.sql"))?);
        let usage = watch(&mut command)?;
        (*seconds, result.peak_megabytes) = (usage.seconds, usage.megabytes);
    }
    harness.check_report()?;
    Ok(result)
}
