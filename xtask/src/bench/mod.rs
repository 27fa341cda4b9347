//! Measures tracer beside its peers. The contenders take turns within each round, since timings
//! drift, and ratios are taken within a round.

mod contender;
mod cpu;
mod cycles;
mod gate;
mod kills;
mod lifecycle;
mod page;
mod reading;
mod real;
mod scale;
pub mod soak;
mod usage;

use anyhow::Result;

use self::contender::{Contender, Stage};
use crate::packages;

/// The median, the lowest and the highest.
struct Spread([f64; 3]);

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self([values[values.len() / 2], values[0], values[values.len() - 1]])
    }

    fn show(&self, places: usize) -> String {
        let [median, low, high] = self.0;
        format!("{median:.places$} ({low:.places$} to {high:.places$})")
    }

    fn check(&self, what: &str, target: &str, met: impl Fn(f64) -> bool) {
        println!(
            "| {what} | {} | {target} | {} |",
            self.show(if (1.0..1.1).contains(&self.0[0]) { 3 } else { 2 }),
            if met(self.0[0]) { "met" } else { "MISSED" }
        );
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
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
}

/// No `parts` means all.
pub fn run(rounds: u32, parts: &[Part]) -> Result<()> {
    packages::install(packages::PEERS)?;
    let (stage, wanted) = (Stage::set()?, |part| parts.is_empty() || parts.contains(&part));
    if wanted(Part::Gate) {
        gate::real_programs(&stage, rounds)?;
    }
    if wanted(Part::Loops) {
        gate::loops(&stage, rounds)?;
    }
    if wanted(Part::Cycles) {
        cycles::run(&stage)?;
    }
    if wanted(Part::Page) {
        page::run(&stage, rounds)?;
    }
    if wanted(Part::Scale) {
        scale::run(&stage, rounds)?;
    }
    if wanted(Part::Reading) {
        reading::run(&stage, rounds)?;
    }
    if wanted(Part::Kills) {
        kills::run(&stage)?;
    }
    if wanted(Part::Heap) {
        heap(&stage, rounds)?;
    }
    if wanted(Part::Cpu) {
        cpu::print(&(0..rounds).map(|_| cpu::round(&stage)).collect::<Result<Vec<_>>>()?);
    }
    if wanted(Part::Mappings) {
        real::print_mappings(
            &(0..rounds).map(|_| real::mappings(&stage)).collect::<Result<Vec<_>>>()?,
        );
    }
    Ok(())
}

fn heap(stage: &Stage, rounds: u32) -> Result<()> {
    let contenders = [
        ("untraced", Contender::Untraced),
        (
            "empty probes on the same sites (the floor)",
            Contender::Tracer("--sample 512K --testing empty-probes"),
        ),
        ("tracer `--sample 512K`", Contender::Tracer("--sample 512K")),
        (
            "tracer `--sample 512K`, through perf links",
            Contender::Tracer("--sample 512K --testing perf-links"),
        ),
        ("tracer `--sample auto`", Contender::Tracer("--sample auto")),
        ("tracer `--sample all`", Contender::Tracer("--sample all")),
        ("bcc memleak (every block)", Contender::Memleak),
        ("heaptrack (every block, in-process)", Contender::Heaptrack),
    ];
    let (mut pairs, mut cycles, mut scripts) = (Vec::new(), Vec::new(), Vec::new());
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        pairs.push(contenders.iter().map(|it| it.1.time_pair(stage)).collect::<Result<Vec<_>>>()?);
        cycles.push(lifecycle::attach_and_detach(stage)?);
        scripts.push(lifecycle::sqlite(stage)?);
    }
    let ratio = |of: usize, to: usize| Spread::of(pairs.iter().map(|round| round[of] / round[to]));
    let (floor, sampled, all, memleak) = (1, 2, 5, 6);
    println!("\n| malloc and free | ns a pair | times the floor |\n|---|---|---|");
    for (index, (name, _)) in contenders.iter().enumerate() {
        let time = Spread::of(pairs.iter().map(|round| round[index]));
        println!("| {name} | {} | {} |", time.show(0), ratio(index, floor).show(2));
    }
    println!("\n| SQLite script | seconds |\n|---|---|");
    for (index, name) in lifecycle::SQLITE_RUNS.into_iter().enumerate() {
        println!("| {name} | {} |", Spread::of(scripts.iter().map(|it| it.seconds[index])).show(2));
    }
    println!("\n| figure | measured | target | |\n|---|---|---|---|");
    ratio(sampled, floor).check("512K over the floor", "at most 1.25", |it| it <= 1.25);
    ratio(memleak, sampled).check("memleak over 512K", "at least 2.5", |it| it >= 2.5);
    ratio(all, floor).check("`all` over the floor", "at most 2", |it| it <= 2.0);
    for (index, what) in ["seconds to attach", "seconds to detach"].into_iter().enumerate() {
        Spread::of(cycles.iter().map(|it| it[index])).check(what, "under 1", |it| it < 1.0);
    }
    let memory = |figure: fn(&lifecycle::Sqlite) -> f64| Spread::of(scripts.iter().map(figure));
    memory(|it| it.peak_megabytes).check(
        "tracer's peak MB on the script, rings included",
        "under 150",
        |it| it < 150.0,
    );
    Ok(())
}
