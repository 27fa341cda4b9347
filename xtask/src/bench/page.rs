//! The size of the HTML page for a large report, and the time until it is usable.

use anyhow::{Context, Result};

use super::{Spread, harness::Harness};
use crate::{
    packages, programs,
    shell::{Run, workspace},
};

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    packages::install(packages::TESTS)?;
    packages::for_the_page()?;
    let mut tracer = harness.tracer("run --sample all --no-record -o page.html --");
    tracer.arg(programs::build_plain("stacks")?).args(["crowded", "100000"]).run()?;
    let open = |_| {
        let seen = harness
            .command("node")
            .arg(workspace().join("tests/page/browse.js"))
            .arg("page.html")
            .read()?;
        serde_json::from_str::<serde_json::Value>(&seen)?["seconds"].as_f64().context("no time")
    };
    let seconds = Spread::of((0..rounds).map(open).collect::<Result<Vec<_>>>()?);
    let megabytes = harness.scratch.path().join("page.html").metadata()?.len() as f64 / 1e6;
    println!("\n| 100,000 stacks and 10,000 threads | measured | target | |\n|---|---|---|---|");
    Spread::of([megabytes]).check("MB", "under 10", |it| it < 10.0);
    seconds.check("seconds until it is drawn", "under 2", |it| it < 2.0);
    Ok(())
}
