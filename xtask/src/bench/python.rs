//! `tracer run` with Python frames beside `memray run --native`, by the wall time of the whole command.

use std::{path::Path, process::Stdio, time::Instant};

use anyhow::Result;
use tempfile::TempDir;

use super::{Spread, harness::Harness};
use crate::{packages, programs, shell::Run};

/// The seconds alone, under tracer and under memray.
fn round(harness: &Harness, python: &Path, allocator: &str, is_reversed: bool) -> Result<[f64; 3]> {
    let (mut seconds, mut sides) = ([0.0; 3], [0, 1, 2]);
    if is_reversed {
        sides.reverse();
    }
    for side in sides {
        let (folder, mut command) = (TempDir::new_in(&harness.scratch)?, harness.command("env"));
        match side {
            0 => command.arg(python),
            1 => {
                command = harness.tracer("run --");
                command.arg(python)
            }
            _ => command.arg(python).args("-m memray run --native -o memray.bin".split(' ')),
        };
        command.arg(programs::sources().join("workload.py")).env("PYTHONMALLOC", allocator);
        let started = Instant::now();
        command.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).run()?;
        seconds[side] = started.elapsed().as_secs_f64();
    }
    Ok(seconds)
}

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    let python = packages::from_conda("memray", "python=3.12 memray")?.join("python3");
    println!(
        "\n| PYTHONMALLOC, seconds | alone | memray | tracer | ratio | target | |\n|---|---|---|---|---|---|---|"
    );
    for allocator in ["pymalloc", "malloc"] {
        let rounds = (0..rounds).map(|number| round(harness, &python, allocator, number % 2 == 1));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        let [alone, tracer, memray] =
            [0, 1, 2].map(|side| Spread::of(rounds.iter().map(|round| round[side])).median);
        let ratios =
            rounds.iter().map(|[alone, tracer, memray]| (tracer - alone) / (memray - alone));
        Spread::of(ratios).check(
            &format!("{allocator} | {alone:.3} | {memray:.3} | {tracer:.3}"),
            "less than the time that memray adds",
            |ratio| ratio < 1.0,
        );
    }
    Ok(())
}
