//! Real programs under a tool, by their own CPU time.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use super::{Spread, harness::Harness};
use crate::{programs, shell::Run};

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Sqlite,
    Python,
    Redis,
}

impl Program {
    pub const ALL: [Self; 3] = [Self::Sqlite, Self::Python, Self::Redis];

    pub fn name(self) -> &'static str {
        ["sqlite3", "python3", "redis-server"][self as usize]
    }

    /// The program's command line, and the file that it reads as standard input.
    pub fn line(self) -> (&'static str, &'static str) {
        match self {
            Self::Sqlite => ("sqlite3 :memory:", "workload.sql"),
            Self::Python => ("/usr/bin/python3", "workload.py"),
            Self::Redis => ("redis-server --port 0 --unixsocket socket --save ''", "workload.sql"),
        }
    }

    /// The program's user and system seconds, when it runs in a shell under `wrapper`.
    pub fn time(self, harness: &Harness, mut wrapper: Command) -> Result<f64> {
        let (line, input) = self.line();
        wrapper.env("PYTHONMALLOC", "malloc");
        wrapper.args([
            "bash",
            "-c",
            &format!("TIMEFORMAT='%3U %3S'; {{ time {line} > /dev/null; }} 2> seconds"),
        ]);
        wrapper
            .stdin(File::open(programs::sources().join(input))?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut child = wrapper.spawn()?;
        if self == Self::Redis {
            load_redis(harness.scratch.path(), 1)?;
        }
        ensure!(child.wait()?.success(), "{wrapper:?} failed");
        let printed = fs::read_to_string(harness.scratch.path().join("seconds"))?;
        let times =
            printed.lines().last().unwrap_or_default().split_whitespace().map(str::parse::<f64>);
        times.sum::<Result<_, _>>().context("the shell printed no time")
    }
}

/// A client of the server in `folder`.
pub fn redis_client(folder: &Path, line: &str) -> Command {
    let (program, arguments) = line.split_once(' ').unwrap_or_default();
    let mut client = Command::new(program);
    client.args(["-s", "socket"]).args(arguments.split(' ')).current_dir(folder);
    client.stdout(Stdio::null()).stderr(Stdio::null());
    client
}

pub fn await_redis(folder: &Path) -> Result<()> {
    let ready = (0..1000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        redis_client(folder, "redis-cli ping").run().is_ok()
    });
    ensure!(ready, "redis-server did not start");
    Ok(())
}

pub fn load_redis(folder: &Path, times: u32) -> Result<()> {
    await_redis(folder)?;
    let load = "redis-benchmark -q -c 4 -P 32 -n 400000 -r 200000 -d 500 -t set,get";
    let loaded = (0..times).try_for_each(|_| redis_client(folder, load).run());
    redis_client(folder, "redis-cli shutdown nosave").run().and(loaded)
}

/// For each program: the slowdown in percent from tracing mappings, and the percentage of its time
/// that the eBPF programs measured as their own.
pub fn mappings(harness: &Harness) -> Result<Vec<[f64; 2]>> {
    let measure = |program: Program| {
        let tracer = |more| {
            harness.tracer(&format!(
                "run --engine probe --sample off {more} --no-record -o bench.json --"
            ))
        };
        let [without, with] = ["--no-mappings", ""].map(|more| program.time(harness, tracer(more)));
        let report: serde_json::Value =
            serde_json::from_slice(&fs::read(harness.scratch.path().join("bench.json"))?)?;
        let costs = report["processes"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it["overhead_seconds"].as_f64());
        let with = with?;
        Ok([(with / without? - 1.0) * 100.0, costs.sum::<f64>() / with * 100.0])
    };
    Program::ALL.into_iter().map(measure).collect()
}

pub fn print_mappings(rounds: &[Vec<[f64; 2]>]) {
    println!(
        "\n| following mappings | percent slower | percent of its time in the eBPF programs |\n|---|---|---|"
    );
    for (index, program) in Program::ALL.into_iter().enumerate() {
        let [slower, inside] =
            [0, 1].map(|at| Spread::of(rounds.iter().map(|round| round[index][at])).show(2));
        println!("| {} | {slower} | {inside} |", program.name());
    }
}
