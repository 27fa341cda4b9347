//! The cost of whole runs with probes: attaching, detaching, and a real program from start to end.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{
    harness::{Harness, PROBES},
    usage::{Usage, watch},
};
use crate::programs;

/// The seconds from the tracer's start to its `tracing` line, and from Ctrl-C to its exit.
pub fn attach_and_detach(harness: &Harness) -> Result<[f64; 2]> {
    let mut target = harness.start_loop(100_000_000_000)?;
    drop(target.child.stdin.take());
    let started = Instant::now();
    let mut tracer = harness.attach(&target, &format!("{PROBES} --sample auto"))?;
    let attaching = started.elapsed();
    std::thread::sleep(Duration::from_millis(500));
    let interrupted = Instant::now();
    tracer.interrupt()?;
    ensure!(tracer.child.wait()?.success(), "the tracer failed");
    Ok([attaching, interrupted.elapsed()].map(|time| time.as_secs_f64()))
}

/// An exact trace of the SQLite script.
pub fn sqlite(harness: &Harness) -> Result<Usage> {
    let line =
        format!("run {PROBES} --sample all --record bench.trace -o bench.json -- sqlite3 :memory:");
    let script = File::open(programs::sources().join("workload.sql"))?;
    let usage = watch(harness.tracer(&line).stdin(script))?;
    harness.check_report()?;
    Ok(usage)
}
