//! Measures tracer beside its peers. Timings drift, so the tools take turns within each round, and
//! ratios are taken within a round.

mod attach;
pub mod baseline;
mod cpu;
mod cycles;
mod exact;
mod harness;
mod kills;
mod lifecycle;
mod page;
mod profilers;
mod python;
mod reading;
mod real;
mod scale;
mod services;
mod slowdown;
mod snapshot;
pub mod soak;
mod usage;

use anyhow::Result;

use self::{harness::Harness, profilers::Profiler};
use crate::packages;

/// A summary of one figure over all rounds.
struct Spread {
    median: f64,
    low: f64,
    high: f64,
}

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self { median: values[values.len() / 2], low: values[0], high: values[values.len() - 1] }
    }

    fn show(&self, places: usize) -> String {
        let Self { median, low, high } = self;
        format!("{median:.places$} ({low:.places$} to {high:.places$})")
    }

    fn check(&self, what: &str, target: &str, met: impl Fn(f64) -> bool) {
        println!(
            "| {what} | {} | {target} | {} |",
            self.show(if (1.0..1.1).contains(&self.median) { 3 } else { 2 }),
            if met(self.median) { "met" } else { "MISSED" }
        );
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Exact,
    Python,
    Attach,
    Gate,
    Loops,
    Cycles,
    Heap,
    Cpu,
    Mappings,
    Page,
    Scale,
    Reading,
    Kills,
    Snapshot,
}

/// An empty `parts` means all of them.
pub fn run(rounds: u32, parts: &[Part]) -> Result<()> {
    packages::install(packages::PEERS)?;
    let (harness, wanted) = (Harness::new()?, |part| parts.is_empty() || parts.contains(&part));
    if wanted(Part::Exact) {
        exact::run(&harness, rounds)?;
    }
    if wanted(Part::Python) {
        python::run(&harness, rounds)?;
    }
    if wanted(Part::Attach) {
        attach::run(&harness, rounds)?;
    }
    if wanted(Part::Gate) {
        slowdown::tabulate(&harness, rounds, &slowdown::REAL_PROGRAMS)?;
    }
    if wanted(Part::Loops) {
        slowdown::tabulate(&harness, rounds, &slowdown::LOOPS)?;
    }
    if wanted(Part::Cycles) {
        cycles::run(&harness)?;
    }
    if wanted(Part::Page) {
        page::run(&harness, rounds)?;
    }
    if wanted(Part::Scale) {
        scale::run(&harness, rounds)?;
    }
    if wanted(Part::Reading) {
        reading::run(&harness, rounds)?;
    }
    if wanted(Part::Kills) {
        kills::run(&harness)?;
    }
    if wanted(Part::Snapshot) {
        snapshot::run(&harness, rounds)?;
    }
    if wanted(Part::Heap) {
        heap(&harness, rounds)?;
    }
    if wanted(Part::Cpu) {
        cpu::print(&(0..rounds).map(|_| cpu::round(&harness)).collect::<Result<Vec<_>>>()?);
    }
    if wanted(Part::Mappings) {
        real::print_mappings(
            &(0..rounds).map(|_| real::mappings(&harness)).collect::<Result<Vec<_>>>()?,
        );
    }
    Ok(())
}

/// The probe engine beside bcc's memleak.
fn heap(harness: &Harness, rounds: u32) -> Result<()> {
    let profilers = [
        ("untraced", Profiler::Untraced),
        (
            "empty probes on the same sites (the floor)",
            Profiler::Probes("--sample 512K --testing empty-probes"),
        ),
        ("probes `--sample 512K`", Profiler::Probes("--sample 512K")),
        (
            "probes `--sample 512K`, through perf links",
            Profiler::Probes("--sample 512K --testing perf-links"),
        ),
        ("probes `--sample auto`", Profiler::Probes("--sample auto")),
        ("probes `--sample all`", Profiler::Probes("--sample all")),
        ("bcc memleak (every block)", Profiler::Memleak),
    ];
    let (mut pairs, mut cycles, mut scripts) = (Vec::new(), Vec::new(), Vec::new());
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        pairs.push(
            profilers
                .iter()
                .map(|(_, profiler)| profiler.time_pair(harness))
                .collect::<Result<Vec<_>>>()?,
        );
        cycles.push(lifecycle::attach_and_detach(harness)?);
        scripts.push(lifecycle::sqlite(harness)?);
    }
    let ratio = |of: usize, to: usize| Spread::of(pairs.iter().map(|round| round[of] / round[to]));
    let (floor, sampled, all, memleak) = (1, 2, 5, 6);
    println!("\n| malloc and free | ns a pair | times the floor |\n|---|---|---|");
    for (index, (name, _)) in profilers.iter().enumerate() {
        let time = Spread::of(pairs.iter().map(|round| round[index]));
        println!("| {name} | {} | {} |", time.show(0), ratio(index, floor).show(2));
    }
    let seconds = Spread::of(scripts.iter().map(|usage| usage.seconds)).show(2);
    println!("\nWith probes and `--sample all`, the SQLite script takes {seconds} seconds.");
    println!("\n| figure | measured | target | |\n|---|---|---|---|");
    ratio(sampled, floor).check("512K over the floor", "at most 1.25", |it| it <= 1.25);
    ratio(memleak, sampled).check("memleak over 512K", "at least 2.5", |it| it >= 2.5);
    ratio(all, floor).check("`all` over the floor", "at most 2", |it| it <= 2.0);
    for (index, what) in ["seconds to attach", "seconds to detach"].into_iter().enumerate() {
        Spread::of(cycles.iter().map(|it| it[index])).check(what, "under 1", |it| it < 1.0);
    }
    Spread::of(scripts.iter().map(|usage| usage.megabytes)).check(
        "tracer's peak MB on the script, rings included",
        "under 150",
        |it| it < 150.0,
    );
    Ok(())
}
