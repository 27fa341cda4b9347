//! The time, memory and pause of a snapshot, at two sizes of heap.

use anyhow::{Context, Result, ensure};

use super::{
    Spread,
    harness::{Harness, Process},
    usage::watch,
};
use crate::programs;

/// So many accounts take about 0.5 GB and 5 GB.
const ACCOUNTS: [u64; 2] = [440_000, 4_400_000];

/// Each figure is for one GB of heap.
struct Cost {
    seconds: f64,
    megabytes: f64,
    paused_millis: f64,
}

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    let program = programs::build("heap_types")?;
    println!("\n| figure | measured | target | |\n|---|---|---|---|");
    for state in ["idle", "busy"] {
        let mut seconds = Vec::new();
        for (accounts, size) in ACCOUNTS.into_iter().zip(["0.5 GB", "5 GB"]) {
            let mut target = Process::reading_stdout(
                harness.command(&program).args([state, &accounts.to_string()]),
            )?;
            target.line_with("ready")?;
            let costs: Vec<_> =
                (0..rounds).map(|_| measure(harness, &target, accounts)).collect::<Result<_>>()?;
            let figure = |of: fn(&Cost) -> f64| Spread::of(costs.iter().map(of));
            println!("| {state}, {size}: seconds a GB | {} | | |", figure(|it| it.seconds).show(2));
            figure(|it| it.megabytes).check(
                &format!("{state}, {size}: tracer's MB a GB"),
                "at most 250",
                |it| it <= 250.0,
            );
            figure(|it| it.paused_millis).check(
                &format!("{state}, {size}: ms of pause a GB"),
                "at most 50",
                |it| it <= 50.0,
            );
            seconds.push(figure(|it| it.seconds).median);
        }
        let what = format!("{state}: seconds a GB, 5 GB over 0.5 GB");
        Spread::of([seconds[1] / seconds[0]]).check(
            &what,
            "at most 1.3, the drift of timings",
            |it| it <= 1.3,
        );
    }
    Ok(())
}

fn measure(harness: &Harness, target: &Process, accounts: u64) -> Result<Cost> {
    let line = format!("snapshot -p {} --record bench.trace -o bench.json", target.child.id());
    let usage = watch(&mut harness.tracer(&line))?;
    let report = harness.check_report()?;
    let figure = |path: &str| {
        let value = report["processes"][0].pointer(path).and_then(|it| it.as_f64());
        value.with_context(|| format!("the report has no {path}"))
    };
    // One receipt in eight is lost, with its note.
    let found = figure("/leaked/blocks")? / (accounts / 4) as f64;
    ensure!((0.98..=1.0).contains(&found), "the snapshot found {found} of the leaks");
    let gigabytes = (figure("/leaked/bytes")? + figure("/reachable/bytes")?) / 1e9;
    Ok(Cost {
        seconds: usage.seconds / gigabytes,
        megabytes: usage.megabytes / gigabytes,
        paused_millis: figure("/inspection/stopped_seconds")? * 1e3 / gigabytes,
    })
}
