//! What `tracer attach` with default options costs a busy service, and a process beside it.
//!
//! The machine's speed drifts by far more than 1%. So each service has a twin that is never traced
//! and shares its core, and is measured against that twin in short periods with and without a tracer.
//! A traced period lasts from the tracer's start to its exit. What slows both twins alike cancels
//! out, and shows instead in the tracer's own CPU time and in the cost of a system call.

use std::{
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    Spread,
    harness::Harness,
    services::{Kind, Programs, Service},
    usage::children_cpu_seconds,
};
use crate::shell::Server;

const CASES: [(&str, Kind, bool); 7] = [
    ("redis", Kind::Redis, false),
    ("redis, seccomp", Kind::Redis, true),
    ("nginx", Kind::Nginx, false),
    ("nginx, seccomp", Kind::Nginx, true),
    ("tokio", Kind::Tokio, false),
    ("tokio, seccomp", Kind::Tokio, true),
    ("python3 through malloc", Kind::Python, false),
];
const CYCLES_A_ROUND: usize = 3;
const WARM_UP: Duration = Duration::from_millis(700);
const UNTRACED: Duration = Duration::from_millis(2500);
const ATTACH: &str = "attach --duration 5s --record bench.trace -o bench.json -p";
const READING_INTERVAL: Duration = Duration::from_millis(10);
const QUARTER: Duration = Duration::from_millis(250);

const MIN_QUARTER_SHARE: f64 = 0.6;
const MAX_PERCENT_LOST: f64 = 2.0;
const MAX_SYSTEM_CALL_RATIO: f64 = 1.1;

/// The work of one service in one period.
#[derive(Clone, Copy)]
struct Work {
    requests: f64,
    cpu_seconds: f64,
}

impl Work {
    fn so_far(service: &Service) -> Result<Self> {
        Ok(Self { requests: service.requests()?, cpu_seconds: service.cpu_seconds()? })
    }

    fn since(self, service: &Service) -> Result<Self> {
        let Self { requests, cpu_seconds } = Self::so_far(service)?;
        Ok(Self { requests: requests - self.requests, cpu_seconds: cpu_seconds - self.cpu_seconds })
    }
}

struct Period {
    seconds: f64,
    target: Work,
    twin: Work,
    /// The target's requests a second, in the quarter of a second from each reading.
    quarters: Vec<f64>,
}

impl Period {
    fn measure(
        target: &Service,
        twin: &Service,
        mut is_over: impl FnMut(Duration) -> Result<bool>,
    ) -> Result<Self> {
        let (started, before) = (Instant::now(), [Work::so_far(target)?, Work::so_far(twin)?]);
        let mut readings = vec![(Duration::ZERO, before[0].requests)];
        while !is_over(started.elapsed())? {
            sleep(READING_INTERVAL);
            readings.push((started.elapsed(), target.requests()?));
        }
        let (target, twin) = (before[0].since(target)?, before[1].since(twin)?);
        ensure!(target.requests > 0.0 && twin.requests > 0.0, "a server has answered nothing");
        let quarters = readings.iter().filter_map(|&(from, first)| {
            let (to, last) = readings.iter().find(|(time, _)| *time >= from + QUARTER)?;
            Some((last - first) / (*to - from).as_secs_f64())
        });
        let seconds = started.elapsed().as_secs_f64();
        Ok(Self { seconds, target, twin, quarters: quarters.collect() })
    }

    fn throughput(&self) -> f64 {
        self.target.requests / self.seconds
    }

    fn throughput_over_twin(&self) -> f64 {
        self.target.requests / self.twin.requests
    }

    fn cpu_a_request_over_twin(&self) -> f64 {
        self.target.cpu_seconds / self.twin.cpu_seconds / self.throughput_over_twin()
    }

    fn slowest_quarter(&self) -> f64 {
        self.quarters.iter().copied().fold(f64::INFINITY, f64::min)
    }
}

/// A period without a tracer, and the one with a tracer that follows it.
struct Cycle {
    untraced: Period,
    traced: Period,
    tracer_cpu_seconds: f64,
    coverage: Coverage,
}

/// An attach that leaves out a process, or gives up, must not count as cheap.
struct Coverage {
    engine: String,
    traced: usize,
    processes: usize,
}

impl Coverage {
    fn of(report: &Value, pids: &[u32]) -> Result<Self> {
        let processes = report["processes"].as_array().context("no processes")?;
        let is_traced = |pid: &&u32| {
            let is_whole = |process: &Value| process["heap_ended_at"].is_null();
            processes.iter().any(|process| process["pid"] == **pid && is_whole(process))
        };
        let engine = processes.last().and_then(|process| process["engine"].as_str());
        Ok(Self {
            engine: engine.context("no engine")?.into(),
            traced: pids.iter().filter(is_traced).count(),
            processes: pids.len(),
        })
    }
}

impl Cycle {
    fn measure(harness: &Harness, target: &Service, twin: &Service) -> Result<Self> {
        let untraced = Period::measure(target, twin, |elapsed| Ok(elapsed >= UNTRACED))?;
        let (pids, cpu_before) = (target.pids()?, children_cpu_seconds()?);
        let mut command = harness.tracer(&format!("{ATTACH} {}", pids[0]));
        let mut tracer = Server(command.stderr(Stdio::null()).spawn()?);
        let traced = Period::measure(target, twin, |_| Ok(tracer.0.try_wait()?.is_some()))?;
        ensure!(tracer.0.wait()?.success(), "{command:?} failed");
        let tracer_cpu_seconds = children_cpu_seconds()? - cpu_before;
        let coverage = Coverage::of(&harness.check_report()?, &pids)?;
        Ok(Self { untraced, traced, tracer_cpu_seconds, coverage })
    }

    /// By how many percent a figure is higher with the tracer.
    fn percent_more(&self, figure: fn(&Period) -> f64) -> f64 {
        (figure(&self.traced) / figure(&self.untraced) - 1.0) * 100.0
    }
}

/// A mean, and half the width of its 95% confidence interval.
struct Estimate {
    mean: f64,
    margin: f64,
}

impl Estimate {
    /// It takes at least three values.
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let values: Vec<_> = values.collect();
        let count = values.len() as f64;
        let (mean, freedom) = (values.iter().sum::<f64>() / count, count - 1.0);
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / freedom;
        // This is within 2% of Student's t.
        let t = 1.96 + 2.37 / freedom + 4.5 / freedom.powi(2);
        Self { mean, margin: t * (variance / count).sqrt() }
    }

    fn show(&self) -> String {
        format!("{:.1} ± {:.1}", self.mean, self.margin)
    }

    fn show_against(&self, limit: f64) -> String {
        let verdict = if self.mean + self.margin <= limit {
            "met"
        } else if self.mean - self.margin > limit {
            "MISSED"
        } else {
            "too noisy to tell"
        };
        format!("{}, {verdict}", self.show())
    }
}

fn print_row(name: &str, cycles: &[Cycle]) {
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let coverages = cycles.iter().map(|cycle| &cycle.coverage);
    let Some(Coverage { engine, traced, processes }) = coverages.min_by_key(|it| it.traced) else {
        return;
    };
    let slowest = |period: fn(&Cycle) -> &Period| {
        let shares = cycles.chunks(CYCLES_A_ROUND).flat_map(|round| {
            let usual = round.iter().flat_map(|cycle| cycle.untraced.quarters.iter().copied());
            let median = Spread::of(usual).median;
            round.iter().map(move |cycle| period(cycle).slowest_quarter() / median)
        });
        Spread::of(shares).low
    };
    let (slowest, noise) = (slowest(|cycle| &cycle.traced), slowest(|cycle| &cycle.untraced));
    let estimate = |figure: fn(&Cycle) -> f64| Estimate::of(cycles.iter().map(figure));
    let cells = [
        format!("{:.0}", Spread::of(cycles.iter().map(|it| it.untraced.throughput())).median),
        format!("{traced} of {processes}, {engine}, {}", verdict(traced == processes)),
        format!("{slowest:.2} ({noise:.2}), {}", verdict(slowest >= MIN_QUARTER_SHARE)),
        estimate(|it| -it.percent_more(Period::throughput_over_twin))
            .show_against(MAX_PERCENT_LOST),
        estimate(|it| it.percent_more(Period::cpu_a_request_over_twin))
            .show_against(MAX_PERCENT_LOST),
        estimate(|it| -it.percent_more(Period::throughput)).show(),
        estimate(|it| it.tracer_cpu_seconds / it.traced.seconds * 100.0).show(),
    ];
    println!("| {name} | {} |", cells.join(" | "));
}

/// How many times as much `getppid` costs while a tracer is attached to another process.
fn system_call_ratio(harness: &Harness) -> Result<f64> {
    let (target, before) = (harness.start_loop(0)?, harness.system_call_seconds()?);
    let mut tracer = harness.attach(&target, "")?;
    let during = harness.system_call_seconds()?;
    tracer.interrupt()?;
    ensure!(tracer.child.wait()?.success(), "the tracer failed");
    Ok(during / before)
}

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    let (programs, mut results, mut ratios) = (Programs::build()?, CASES.map(|_| vec![]), vec![]);
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for ((name, kind, is_filtered), cycles) in CASES.into_iter().zip(&mut results) {
            let start = || Service::start(harness, &programs, kind, is_filtered).context(name);
            let (mut target, twin) = (start()?, start()?);
            sleep(WARM_UP);
            for _ in 0..CYCLES_A_ROUND {
                cycles.push(Cycle::measure(harness, &target, &twin).context(name)?);
            }
            target.check_running().context(name)?;
        }
        for _ in 0..CYCLES_A_ROUND {
            ratios.push(system_call_ratio(harness)?);
        }
    }
    println!(
        "\n| `tracer attach` | requests a second | processes traced to the end \
         | slowest quarter second over the median (untraced), at least {MIN_QUARTER_SHARE} \
         | % of throughput lost against the twin, at most {MAX_PERCENT_LOST} \
         | % more CPU time a request against the twin, at most {MAX_PERCENT_LOST} \
         | % of throughput lost, drift included | tracer's own % of a core |\n\
         |---|---|---|---|---|---|---|---|"
    );
    CASES.iter().zip(&results).for_each(|((name, ..), cycles)| print_row(name, cycles));
    println!("\nEach ± is a 95% confidence interval, over {} attaches.", ratios.len());
    println!("\n| untraced process | measured | target | |\n|---|---|---|---|");
    Spread::of(ratios).check(
        "`getppid`, times as long",
        &format!("at most {MAX_SYSTEM_CALL_RATIO}"),
        |ratio| ratio <= MAX_SYSTEM_CALL_RATIO,
    );
    Ok(())
}
