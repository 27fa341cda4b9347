//! CPU sampling beside `perf record --call-graph dwarf`, on the SQLite script.

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use super::{Spread, harness::Harness};
use crate::{programs, shell::Run};

/// The script runs this repeated_calls in one go, so that start-up does not decide.
const REPEATS: usize = 8;
/// The cost at 99 Hz is far below the drift between runs, so it is also measured at this rate.
const HIGH_RATE: f64 = 9900.0;

pub struct Round {
    /// The script's own seconds: untraced, at 99 Hz and at the high rate.
    own: [f64; 3],
    /// The seconds to record and report, and the bytes on disk: tracer's, then perf's.
    whole: [f64; 2],
    disk: [f64; 2],
}

/// Returns the seconds that the script itself took, by the shell's clock.
fn script(harness: &Harness, mut wrapper: Command) -> Result<f64> {
    let once = fs::read_to_string(programs::sources().join("workload.sql"))? + "DROP TABLE item;\n";
    let path = harness.scratch.path().join("long.sql");
    fs::write(&path, once.repeat(REPEATS))?;
    let timed = "TIMEFORMAT=%R; { time sqlite3 :memory: > /dev/null; } 2>&1";
    let printed = wrapper
        .args(["bash", "-c", timed])
        .stdin(File::open(path)?)
        .stderr(Stdio::null())
        .output()?;
    ensure!(printed.status.success(), "{wrapper:?} failed");
    String::from_utf8_lossy(&printed.stdout).trim().parse().context("the script printed no time")
}

pub fn round(harness: &Harness) -> Result<Round> {
    let tracer = |rate: f64| {
        harness.tracer(&format!(
            "run --sample off --event cpu --frequency {rate} --record cpu.trace -o cpu.txt --"
        ))
    };
    let (untraced, high) =
        (script(harness, harness.command("env"))?, script(harness, tracer(HIGH_RATE))?);
    let started = Instant::now();
    let sampled = script(harness, tracer(99.0))?;
    let ours = started.elapsed();
    let mut record = harness.command("perf");
    record.args(
        "record --quiet --no-buildid-cache -F 99 --call-graph dwarf -o perf.data --".split(' '),
    );
    script(harness, record)?;
    harness
        .command("perf")
        .args(["report", "--stdio"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .run()?;
    let whole = [ours, started.elapsed() - ours].map(|time| time.as_secs_f64());
    let size = |name| fs::metadata(harness.scratch.path().join(name)).map(|it| it.len() as f64);
    Ok(Round {
        own: [untraced, sampled, high],
        whole,
        disk: [size("cpu.trace")?, size("perf.data")?],
    })
}

pub fn print(rounds: &[Round]) {
    let spread = |figure: fn(&Round) -> f64| Spread::of(rounds.iter().map(figure));
    println!("\n| CPU sampling | measured | target | |\n|---|---|---|---|");
    spread(|it| (it.own[1] / it.own[0] - 1.0) * 100.0).check(
        "percent slower at 99 Hz",
        "under 1",
        |it| it < 1.0,
    );
    let scaled = spread(|it| (it.own[2] / it.own[0] - 1.0) * 100.0 * 99.0 / HIGH_RATE);
    scaled.check("the same, from a hundredth of the cost at 9,900 Hz", "under 1", |it| it < 1.0);
    spread(|it| it.whole[0] / it.whole[1]).check(
        "time to record and report, over perf's",
        "under 1",
        |it| it < 1.0,
    );
    spread(|it| it.disk[1] / it.disk[0])
        .check("perf's disk over tracer's", "at least 20", |it| it >= 20.0);
}
