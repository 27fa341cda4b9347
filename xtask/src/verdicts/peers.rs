//! What valgrind's memcheck and heaptrack call leaked in the same workloads.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
};

use anyhow::{Context, Result};

use super::{
    in_parallel,
    launch::Launch,
    programs::Programs,
    traced_run::RUN_TIME,
    workload::{Entry, Part, Workload},
};
use crate::shell::Run;

fn run_under<'a>(tool: &str, workload: &'a Workload, programs: &Programs) -> Result<Launch<'a>> {
    let launch = Launch::prepare(workload, programs)?;
    launch.run(launch.command(tool), |_| {
        sleep(RUN_TIME);
        Ok(())
    })?;
    Ok(launch)
}

fn outputs(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.file_stem().is_some_and(|stem| stem == "peer")).collect())
}

/// The bytes that memcheck calls definitely lost, in all of the workload's processes.
pub fn lost_by_memcheck(workload: &Workload, programs: &Programs) -> Result<u64> {
    let tool = "valgrind --trace-children=yes --undef-value-errors=no --log-file=peer.%p";
    let launch = run_under(tool, workload, programs)?;
    let logs = outputs(launch.folder())?.into_iter().map(fs::read_to_string);
    let text = logs.collect::<Result<String, _>>()?;
    anyhow::ensure!(text.contains("HEAP SUMMARY"), "memcheck printed no summary");
    let amounts = text.split("definitely lost: ").skip(1).flat_map(|rest| rest.split(' ').next());
    Ok(amounts.map(|it| it.replace(',', "").parse::<u64>()).sum::<Result<_, _>>()?)
}

fn memcheck(workload: &Workload, programs: &Programs) -> Result<bool> {
    Ok(lost_by_memcheck(workload, programs)? > 0)
}

fn heaptrack(workload: &Workload, programs: &Programs) -> Result<bool> {
    let launch = run_under("heaptrack -o peer", workload, programs)?;
    let recording = outputs(launch.folder())?.pop().context("heaptrack wrote no recording")?;
    let text = Command::new("heaptrack_print").arg(recording).read()?;
    let leaked = text.lines().find_map(|line| line.strip_prefix("total memory leaked: "));
    Ok(leaked.context("heaptrack printed no total")? != "0B")
}

type Peer = fn(&Workload, &Programs) -> Result<bool>;

pub fn print_table(entries: &[Entry], programs: &Programs, jobs: u32) {
    println!("\n| tool | part | healthy called leaked | growing called leaked | no answer |");
    println!("|---|---|---|---|---|");
    for (name, peer) in [("memcheck", memcheck as Peer), ("heaptrack", heaptrack)] {
        for part in Part::ALL {
            let entries: Vec<_> = entries.iter().filter(|it| it.part == part).collect();
            let answers = in_parallel(&entries, jobs, |Entry { workload, .. }| {
                let answer = peer(workload, programs);
                let answer =
                    answer.inspect_err(|it| eprintln!("{name}, {}: {it:#}", workload.name));
                Some((workload.is_healthy(), answer.ok()?))
            });
            let count = |answer| answers.iter().filter(|it| **it == answer).count();
            let [healthy, growing] = [true, false].map(|is_healthy| {
                let leaked = count(Some((is_healthy, true)));
                format!("{leaked} of {}", leaked + count(Some((is_healthy, false))))
            });
            if !answers.is_empty() {
                println!("| {name} | {} | {healthy} | {growing} | {} |", part.name(), count(None));
            }
        }
    }
}
