//! `tracer run` with default options beside heaptrack, by the wall time of the whole command.
//!
//! So each tool's start, report and end are counted. The order of the sides is reversed in every
//! other round, and ratios are taken within a round.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::{
    Spread,
    harness::Harness,
    usage::{children_cpu_seconds, watch},
};
use crate::{programs, shell::Run};

/// A hash table costs most for each block just after it has doubled. These counts lie just above
/// 4/8, 5/8, 6/8 and 7/8 of a power of two, and the last one is in the next doubling.
const BLOCK_COUNTS: [u64; 5] = [530_000, 660_000, 790_000, 920_000, 1_840_000];
const MAX_BYTES_A_BLOCK: f64 = 100.0;

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Alone,
    Tracer,
    Heaptrack,
}

#[derive(Clone, Copy)]
enum Target {
    /// The most time that tracer may add, as a share of what heaptrack adds.
    ShareOfAdded(f64),
    NoLongerThanHeaptrack,
    /// heaptrack does not follow children, so it is no measure here.
    TimesAlone(f64),
}

struct Case {
    name: &'static str,
    line: Vec<String>,
    /// A file of `tests/programs`, for the standard input.
    input: Option<&'static str>,
    target: Target,
}

#[derive(Clone, Copy, Default)]
struct Timing {
    seconds: f64,
    /// Of the command and the tool together.
    cpu_seconds: f64,
}

/// One round of a case, indexed by [`Side`].
type Round = [Timing; 3];

fn cases(harness: &Harness) -> Vec<Case> {
    let case = |name, line: &[&str], input, target| Case {
        name,
        line: line.iter().map(|&word| word.into()).collect(),
        input,
        target,
    };
    let source = programs::sources().join("workload.cpp");
    let (pairs, source) = (harness.pairs.to_string_lossy(), source.to_string_lossy());
    // clang compiles in one process, which heaptrack needs. On gcc's cc1plus, heaptrack 1.4 uses up
    // all of the machine's memory.
    let compile = ["clang++-14", "-std=c++17", "-c", &source, "-o", "workload.o"];
    let spawn = "i=0; while [ $i -lt 600 ]; do /bin/true; i=$((i + 1)); done";
    let (fifth, quarter) = (Target::ShareOfAdded(0.2), Target::ShareOfAdded(0.25));
    vec![
        case("loop, 1 thread", &[&pairs, "loop", "5000000"], None, fifth),
        case("loop, 2 threads", &[&pairs, "two", "4000000"], None, fifth),
        case("loop, 64 threads", &[&pairs, "sixty_four", "4000000"], None, fifth),
        case("sqlite3", &["sqlite3", ":memory:"], Some("workload.sql"), quarter),
        case("python3 through malloc", &["/usr/bin/python3"], Some("workload.py"), quarter),
        case("clang++", &compile, None, quarter),
        case("/bin/true", &["/bin/true"], None, Target::NoLongerThanHeaptrack),
        case("600 short processes", &["sh", "-c", spawn], None, Target::TimesAlone(3.0)),
    ]
}

/// The report on the only recording in `folder`. A trace that was not exact did less work than
/// heaptrack, so it is an error.
fn exact_report(harness: &Harness, folder: &Path) -> Result<Value> {
    let mut paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    let recording = paths.find(|path| path.extension().is_some_and(|it| it == "trace"));
    let mut report = harness.tracer("report --format json -o bench.json");
    report.arg(recording.context("the tracer wrote no recording")?).stderr(Stdio::null()).run()?;
    let report = harness.check_report()?;
    ensure!(report["trust"]["exact"] == true, "the trace was not exact: {}", report["trust"]);
    Ok(report)
}

impl Case {
    fn time(&self, harness: &Harness, side: Side) -> Result<Timing> {
        let folder = TempDir::new_in(&harness.scratch)?;
        let (mut command, skipped): (Command, _) = match side {
            Side::Alone => (harness.command(&self.line[0]), 1),
            Side::Tracer => (harness.tracer("run --"), 0),
            Side::Heaptrack => (harness.command("heaptrack"), 0),
        };
        let input = self.input.map(|name| File::open(programs::sources().join(name)));
        command.args(&self.line[skipped..]).current_dir(&folder).env("PYTHONMALLOC", "malloc");
        command.stdin(input.transpose()?.map_or(Stdio::null(), Stdio::from));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (cpu_before, started) = (children_cpu_seconds()?, Instant::now());
        command.run()?;
        let seconds = started.elapsed().as_secs_f64();
        let timing = Timing { seconds, cpu_seconds: children_cpu_seconds()? - cpu_before };
        if side == Side::Tracer {
            exact_report(harness, folder.path())?;
        }
        Ok(timing)
    }

    fn round(&self, harness: &Harness, is_reversed: bool) -> Result<Round> {
        let mut sides = [Side::Alone, Side::Tracer, Side::Heaptrack];
        if is_reversed {
            sides.reverse();
        }
        let mut round = Round::default();
        for side in sides {
            round[side as usize] = self.time(harness, side).context(self.name)?;
        }
        Ok(round)
    }

    fn print(&self, rounds: &[Round]) {
        let median = |side: Side, figure: fn(&Timing) -> f64| {
            Spread::of(rounds.iter().map(|round| figure(&round[side as usize]))).median
        };
        let [alone, tracer, heaptrack] =
            [Side::Alone, Side::Tracer, Side::Heaptrack].map(|side| median(side, |it| it.seconds));
        let cpu = median(Side::Tracer, |it| it.cpu_seconds);
        let (limit, of) = match self.target {
            Target::ShareOfAdded(limit) => (limit, "of the time that heaptrack adds"),
            Target::NoLongerThanHeaptrack => (1.0, "of heaptrack's time"),
            Target::TimesAlone(limit) => (limit, "times the time alone"),
        };
        let ratios = rounds.iter().map(|round| {
            let [alone, tracer, heaptrack] = round.map(|timing| timing.seconds);
            match self.target {
                Target::ShareOfAdded(_) => (tracer - alone) / (heaptrack - alone),
                Target::NoLongerThanHeaptrack => tracer / heaptrack,
                Target::TimesAlone(_) => tracer / alone,
            }
        });
        Spread::of(ratios).check(
            &format!("{} | {alone:.3} | {heaptrack:.3} | {tracer:.3} | {cpu:.3}", self.name),
            &format!("at most {limit} {of}"),
            |ratio| ratio <= limit,
        );
    }
}

/// For each of [`BLOCK_COUNTS`], the bytes that a live block adds to the tracer's peak.
fn bytes_a_block(harness: &Harness, program: &Path) -> Result<Vec<f64>> {
    let peak = |count: u64| {
        let (folder, mut tracer) = (TempDir::new_in(&harness.scratch)?, harness.tracer("run --"));
        tracer.arg(program).args(["live_blocks", &count.to_string()]).current_dir(&folder);
        let usage = watch(&mut tracer)?;
        let report = exact_report(harness, folder.path())?;
        let seen = report["processes"][0]["live"]["blocks"].as_u64();
        ensure!(seen >= Some(count), "only {seen:?} of {count} blocks were seen");
        Ok(usage.megabytes * 1e6)
    };
    let fixed = peak(1)?;
    BLOCK_COUNTS.into_iter().map(|count| Ok((peak(count)? - fixed) / count as f64)).collect()
}

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    let (cases, scale) = (cases(harness), programs::build_plain("scale")?);
    let (mut timings, mut sizes) = (vec![Vec::new(); cases.len()], Vec::new());
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (case, timings) in cases.iter().zip(&mut timings) {
            timings.push(case.round(harness, round % 2 == 0)?);
        }
        sizes.push(bytes_a_block(harness, &scale)?);
    }
    println!(
        "\n| `tracer run`, seconds | alone | heaptrack | tracer | its CPU time, with the command's | ratio | target | |\n\
         |---|---|---|---|---|---|---|---|"
    );
    cases.iter().zip(&timings).for_each(|(case, rounds)| case.print(rounds));
    println!("\n| live blocks | bytes of tracer memory for each | target | |\n|---|---|---|---|");
    for (index, count) in BLOCK_COUNTS.into_iter().enumerate() {
        Spread::of(sizes.iter().map(|round| round[index])).check(
            &count.to_string(),
            &format!("under {MAX_BYTES_A_BLOCK}"),
            |bytes| bytes < MAX_BYTES_A_BLOCK,
        );
    }
    Ok(())
}
