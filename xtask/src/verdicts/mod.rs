//! Measures tracer's verdicts on a corpus of workloads that are known to be healthy or growing.

mod judge;
mod labels;
mod launch;
mod load;
mod peers;
mod process;
mod programs;
mod real;
mod score;
mod synthetic;
mod traced_run;
mod workload;

use std::{
    fs,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};

pub use self::programs::sources;
use self::{
    judge::Judgement,
    programs::Programs,
    traced_run::{Mode, TracedRun},
    workload::{Entry, Part},
};
use crate::{arch::Arch, packages};

#[derive(Parser)]
pub struct Options {
    /// Measure this binary instead of building one
    #[arg(long, value_name = "PATH")]
    tracer: Option<PathBuf>,
    /// How often to trace each workload in each mode
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// How many workloads to run at once
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    jobs: u32,
    /// Add the third of the corpus that the rules must not be tuned on
    #[arg(long)]
    held_out: bool,
    /// Run a few clear-cut workloads once, and fail unless every verdict is right
    #[arg(long, conflicts_with_all = ["rounds", "held_out"])]
    quick: bool,
    /// Judge the recordings of earlier runs again, and run nothing
    #[arg(long, conflicts_with = "peers")]
    rejudge: bool,
    /// Also run valgrind's memcheck and heaptrack once on each workload
    #[arg(long)]
    peers: bool,
    /// Check the labels instead: print each workload's resident memory and what memcheck finds lost
    #[arg(long, conflicts_with_all = ["rejudge", "peers", "tracer", "rounds"])]
    labels: bool,
    /// Run only the workloads whose names contain one of these
    names: Vec<String>,
}

impl Options {
    fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries: Vec<_> = workload::corpus()
            .filter(|it| self.held_out || it.part == Part::Tuning)
            .filter(|it| !self.quick || it.workload.is_quick)
            .collect();
        for name in &self.names {
            let is_known = entries.iter().any(|it| it.workload.name.contains(name));
            ensure!(is_known, "no workload matches {name}; the held-out ones need --held-out");
        }
        if !self.names.is_empty() {
            entries.retain(|it| self.names.iter().any(|name| it.workload.name.contains(name)));
        }
        Ok(entries)
    }

    /// The longer attaches come first, so that the jobs end at about the same time.
    fn runs(&self, entries: &[Entry]) -> Vec<TracedRun> {
        let mut runs = Vec::new();
        for round in 1..=if self.quick { 1 } else { self.rounds } {
            for mode in [Mode::Attach, Mode::Run] {
                runs.extend(entries.iter().map(|&entry| TracedRun { entry, mode, round }));
            }
        }
        runs
    }

    fn tracer(&self) -> Result<PathBuf> {
        let Some(path) = &self.tracer else { return Arch::HOST.build_tracer() };
        path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
    }
}

pub fn quick() -> Result<()> {
    run(&Options::parse_from(["verdicts", "--quick"]))
}

pub fn run(options: &Options) -> Result<()> {
    let (entries, jobs) = (options.entries()?, options.jobs);
    if options.peers || options.labels {
        packages::install(packages::CORPUS_PEERS)?;
    }
    if options.labels {
        labels::print_table(&entries, &Programs::build(&entries)?, jobs);
        return Ok(());
    }
    let (tracer, mut runs) = (options.tracer()?, options.runs(&entries));
    let programs = (!options.rejudge).then(|| Programs::build(&entries)).transpose()?;
    if options.rejudge {
        runs.retain(|it| it.recording().exists());
        ensure!(!runs.is_empty(), "there are no recordings; run without --rejudge first");
    }
    fs::create_dir_all(traced_run::recordings())?;
    eprintln!("judging {} runs, {jobs} at a time", runs.len());
    let judgements = in_parallel(&runs, jobs, |run| match &programs {
        Some(programs) => Judgement::of(*run, run.record(&tracer, programs)),
        None => Judgement::of(*run, run.rejudge(&tracer)),
    });
    score::print_table(&judgements);
    if let Some(programs) = programs.filter(|_| options.peers) {
        peers::print_table(&entries, &programs, jobs);
    }
    score::print_failures(&judgements);
    ensure!(!options.quick || judgements.iter().all(Judgement::is_right), "a verdict is wrong");
    let missed = score::missed_limits(&judgements);
    ensure!(missed.is_empty(), "the verdicts miss their limits:\n{}", missed.join("\n"));
    Ok(())
}

/// Maps the items on several threads. The results are in no particular order.
fn in_parallel<T: Sync, R: Send>(items: &[T], jobs: u32, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take = || items.get(next.fetch_add(1, Ordering::Relaxed));
    thread::scope(|scope| {
        let job = || std::iter::from_fn(take).map(&work).collect::<Vec<_>>();
        let threads: Vec<_> = (0..jobs).map(|_| scope.spawn(job)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("no panic")).collect()
    })
}
