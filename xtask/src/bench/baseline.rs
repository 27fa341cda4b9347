//! Compares the cost of this checkout's tracer with the cost of another tracer binary.
//!
//! The two binaries run each case back to back, and the one that goes first alternates between
//! rounds, so that drift in the machine's speed favours neither.

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};

use super::{
    Part, Spread,
    harness::{Harness, Process},
    slowdown::{CONFIGS, Config, Cost, LOOPS, REAL_PROGRAMS, Table, measure},
};
use crate::packages;

/// The results of both binaries for one case in one round.
#[derive(Clone, Copy)]
struct Comparison {
    current: Cost,
    baseline: Cost,
}

/// An empty `parts` means both `gate` and `loops`.
pub fn run(rounds: u32, baseline: &Path, parts: &[Part]) -> Result<()> {
    ensure!(
        parts.iter().all(|part| matches!(part, Part::Gate | Part::Loops)),
        "--baseline applies only to the parts `gate` and `loops`; run the others without it"
    );
    // The binary runs in a scratch folder, so its path must be absolute.
    let path = baseline
        .canonicalize()
        .with_context(|| format!("cannot find the baseline {}", baseline.display()))?;
    packages::install(packages::PEERS)?;
    let (current, baseline) = (Harness::new()?, Harness::with_tracer(path)?);
    for (part, table) in [(Part::Gate, &REAL_PROGRAMS), (Part::Loops, &LOOPS)] {
        if parts.is_empty() || parts.contains(&part) {
            compare(&current, &baseline, rounds, table)?;
        }
    }
    Ok(())
}

/// The seconds that a sampling `tracer run` adds to each system call of an untraced process. A binary
/// that hooks system calls slows the untraced copy of a workload too, which would hide that cost.
fn system_call_overhead(harness: &Harness) -> Result<f64> {
    let before = harness.system_call_seconds()?;
    let mut tracer = harness.tracer("run --engine gate --sample auto --no-record --");
    tracer.arg(&harness.pairs).args(["timed", "1"]).stderr(Stdio::null());
    let mut tracer = Process::reading_stdout(&mut tracer)?;
    tracer.line_with("ready")?;
    let during = harness.system_call_seconds()?;
    drop(tracer.child.stdin.take());
    ensure!(tracer.child.wait()?.success(), "the tracer failed");
    Ok((during - before).max(0.0))
}

fn compare(current: &Harness, baseline: &Harness, rounds: u32, table: &Table) -> Result<()> {
    let configs: Vec<_> = CONFIGS.iter().filter(|config| config.uses_tracer()).collect();
    let calls = table.count_system_calls(current)?;
    let mut results = vec![vec![Vec::new(); calls.len()]; configs.len()];
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        let (current_overhead, baseline_overhead) =
            (system_call_overhead(current)?, system_call_overhead(baseline)?);
        for (config, row) in configs.iter().zip(&mut results) {
            for ((workload, calls), results) in table.workloads.iter().zip(&calls).zip(row) {
                let current = || measure(current, config, workload, calls * current_overhead);
                let baseline = || measure(baseline, config, workload, calls * baseline_overhead);
                // Fields are evaluated in the order in which they are written.
                results.push(if round % 2 == 1 {
                    Comparison { current: current()?, baseline: baseline()? }
                } else {
                    Comparison { baseline: baseline()?, current: current()? }
                });
            }
        }
    }
    print(table, &configs, &results);
    Ok(())
}

/// `results` is indexed by configuration, then workload, then round.
fn print(table: &Table, configs: &[&Config], results: &[Vec<Vec<Comparison>>]) {
    table.print_header("times slower");
    for (config, row) in configs.iter().zip(results) {
        let print_row = |label: &str, figure: fn(&Comparison) -> f64| {
            table.print_row(&format!("{}: {label}", config.name), |column| {
                Spread::of(row[column].iter().map(figure)).show(3)
            });
        };
        print_row("current", |result| result.current.slowdown);
        print_row("baseline", |result| result.baseline.slowdown);
        print_row("**ratio**", |result| result.current.slowdown / result.baseline.slowdown);
    }
    println!("\nA ratio above 1 means that the current binary costs more than the baseline.");
}
