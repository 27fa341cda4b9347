//! The size of the HTML page for a large report, and the time until it is usable.

use std::fs::File;

use anyhow::{Context, Result};

use super::{Spread, harness::Harness};
use crate::{
    packages, programs,
    shell::{Run, cargo, workspace},
};

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    packages::install(packages::TESTS)?;
    packages::for_the_page()?;
    let mut tracer = harness.tracer("run --sample all --no-record -o page.html --");
    tracer.arg(programs::build_plain("stacks")?).args(["crowded", "100000"]).run()?;
    measure(harness, rounds, "100,000 stacks and 10,000 threads", 2.0)?;
    Spread::of([megabytes(harness)?]).check("MB", "under 10", |it| it < 10.0);
    let generator = "run --quiet --locked --package tracer-tests --example long_recording";
    cargo(generator).stdout(File::create(harness.scratch.path().join("long.trace"))?).run()?;
    harness.tracer("report long.trace -o page.html").run()?;
    measure(harness, rounds, "12 hours and 5,000 threads", 3.0)?;
    println!("| MB | {:.2} | | |", megabytes(harness)?);
    Ok(())
}

fn megabytes(harness: &Harness) -> Result<f64> {
    Ok(harness.scratch.path().join("page.html").metadata()?.len() as f64 / 1e6)
}

fn measure(harness: &Harness, rounds: u32, title: &str, max_seconds: f64) -> Result<()> {
    let open = |_| {
        let seen = harness
            .command("node")
            .arg(workspace().join("tests/page/browse.js"))
            .arg("page.html")
            .read()?;
        serde_json::from_str::<serde_json::Value>(&seen)?["seconds"].as_f64().context("no time")
    };
    let seconds = Spread::of((0..rounds).map(open).collect::<Result<Vec<_>>>()?);
    println!("\n| {title} | measured | target | |\n|---|---|---|---|");
    seconds
        .check("seconds until it is drawn", &format!("under {max_seconds}"), |it| it < max_seconds);
    Ok(())
}
