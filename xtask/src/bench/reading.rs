//! An exact recording of the SQLite script beside heaptrack's: its size, and the time to report on it.

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result};

use super::{Spread, harness::Harness};
use crate::{programs, shell::Run};

fn seconds(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    command.stdout(Stdio::null()).stderr(Stdio::null()).run()?;
    Ok(started.elapsed().as_secs_f64())
}

/// The kilobytes and the seconds, of tracer and of heaptrack.
fn round(harness: &Harness) -> Result<[[f64; 2]; 2]> {
    let mut heaptrack = harness.command("heaptrack");
    heaptrack.args(["--output", "theirs"]);
    for mut tool in [harness.tracer("run --sample all --record ours -o bench.json --"), heaptrack] {
        let script = File::open(programs::sources().join("workload.sql"))?;
        seconds(tool.args(["sqlite3", ":memory:"]).stdin(script))?;
    }
    harness.check_report()?;
    let path = |name| harness.scratch.path().join(name);
    let theirs = ["theirs.zst", "theirs.gz"].map(path).into_iter().find(|it| it.exists());
    let theirs = theirs.context("heaptrack wrote no recording")?;
    let kilobytes = |path| fs::metadata(path).map(|it| it.len() as f64 / 1e3);
    Ok([
        [kilobytes(&path("ours"))?, kilobytes(&theirs)?],
        [
            seconds(&mut harness.tracer("report ours"))?,
            seconds(harness.command("heaptrack_print").arg(&theirs))?,
        ],
    ])
}

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    let all = (0..rounds).map(|_| round(harness)).collect::<Result<Vec<_>>>()?;
    println!(
        "\n| exact recording | tracer | heaptrack | ratio | target | |\n|---|---|---|---|---|---|"
    );
    for (at, (name, places, max_ratio)) in
        [("KB", 0, 2.0), ("seconds to report", 3, 1.0)].into_iter().enumerate()
    {
        let [ours, theirs] =
            [0, 1].map(|tool| Spread::of(all.iter().map(|it| it[at][tool])).show(places));
        let ratio = Spread::of(all.iter().map(|it| it[at][0] / it[at][1]));
        ratio.check(&format!("{name} | {ours} | {theirs}"), &format!("under {max_ratio}"), |it| {
            it < max_ratio
        });
    }
    Ok(())
}
