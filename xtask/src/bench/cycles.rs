//! How long a thread of a busy process waits while `attach` puts the gate in,
//! and what 500 attaches leave behind in it.

use std::{fs, process::Stdio};

use anyhow::{Context, Result, ensure};

use super::{
    Spread,
    harness::{Harness, Process},
    real::{Program, await_redis, redis_client},
};
use crate::{programs, shell::Server};

const CYCLES: usize = 500;

pub fn run(harness: &Harness) -> Result<()> {
    println!(
        "\n| {CYCLES} cycles | ms that a thread waits | under 20 | mappings, after 10 and at the end | KiB resident, the same |\n\
         |---|---|---|---|---|"
    );
    // Lower the target's priority, or each tracer would take seconds to load.
    let mut target = harness.command("nice");
    let mut target = Process::reading_stdout(
        target.arg("-19").arg(programs::build_plain("gate_target")?).arg("busy_threads"),
    )?;
    target.line_with("ready")?;
    cycle(harness, "16 busy threads, and 6 that wait", &target)?;
    drop(target.child.stdin.take());
    target.line_with("unharmed")?;

    let line = format!("exec {} > /dev/null", Program::Redis.line().0);
    let redis = Process::reading_stdout(harness.command("sh").args(["-c", &line]))?;
    let folder = harness.scratch.path();
    await_redis(folder)?;
    let mut load = redis_client(folder, "redis-benchmark -q -l -c 4 -n 1000000000 -r 1000 -t set");
    let mut load = Server(load.stdin(Stdio::null()).spawn()?);
    cycle(harness, "redis-server under load", &redis)?;
    ensure!(load.0.try_wait()?.is_none(), "redis-benchmark met an error");
    Ok(())
}

fn cycle(harness: &Harness, name: &str, target: &Process) -> Result<()> {
    let (mut stops, mut sizes) = (Vec::new(), Vec::new());
    for _ in 0..CYCLES {
        let mut tracer = harness.attach(target, "--duration 100ms")?;
        ensure!(tracer.child.wait()?.success(), "the tracer failed");
        let process = &harness.check_report()?["processes"][0];
        ensure!(process["caveats"][0].is_null(), "{}", process["caveats"]);
        stops.push(process["stopped_seconds"].as_f64().context("no time")? * 1e3);
        let maps = fs::read_to_string(format!("/proc/{}/maps", target.child.id()))?;
        sizes.push([
            maps.lines().count() as u64,
            process["rss"]["last"].as_u64().context("no size")? >> 10,
        ]);
    }
    let (stops, early, last) = (Spread::of(stops), sizes[9], sizes[CYCLES - 1]);
    let verdict = if stops.high < 20.0 { "met" } else { "MISSED" };
    println!(
        "| {name} | {} | {verdict} | {}, {} | {}, {} |",
        stops.show(1),
        early[0],
        last[0],
        early[1],
        last[1]
    );
    Ok(())
}
