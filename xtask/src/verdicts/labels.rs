//! Measures the workloads without tracer, to show whether their labels are true.

use std::{fs, thread::sleep, time::Duration};

use anyhow::Result;

use super::{
    in_parallel,
    launch::Launch,
    peers::lost_by_memcheck,
    process::{Process, stat},
    programs::Programs,
    workload::{Entry, Workload},
};

const PERIOD: Duration = Duration::from_millis(2500);
const PERIODS: u32 = 4;
const SAMPLES: u32 = 25;
/// Growth of this many KiB needs no confirmation from memcheck.
const CLEAR_GROWTH: u64 = 256;

fn anonymous_kib(process: &Process) -> u64 {
    let of = |pid| {
        let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        text.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<u64>().ok()
    };
    process.family().into_iter().filter_map(of).sum()
}

/// User and system time, in hundredths of a second.
fn cpu_ticks(process: &Process) -> u64 {
    let times = process.family().into_iter().flat_map(|pid| stat(pid).into_iter().skip(11).take(4));
    times.flat_map(|it| it.parse::<u64>()).sum()
}

fn measure(workload: &Workload, programs: &Programs) -> Result<String> {
    let launch = Launch::prepare(workload, programs)?;
    let (peaks, ticks) = launch.run(launch.command(""), |process| {
        let sample = |_| {
            sleep(PERIOD / SAMPLES);
            anonymous_kib(process)
        };
        let peaks: Vec<_> = (0..PERIODS).filter_map(|_| (0..SAMPLES).map(sample).max()).collect();
        Ok((peaks, cpu_ticks(process)))
    })?;
    let lost = if workload.is_healthy() || peaks.last() < Some(&(peaks[0] + CLEAR_GROWTH)) {
        lost_by_memcheck(workload, programs)
            .map_or_else(|it| format!("{it:#}"), |it| it.to_string())
    } else {
        "not run".into()
    };
    Ok(format!("{peaks:?} | {}% | {lost}", ticks / (PERIOD * PERIODS).as_secs()))
}

pub fn print_table(entries: &[Entry], programs: &Programs, jobs: u32) {
    println!("| workload | label | peak anonymous KiB in each {PERIOD:?} | CPU | bytes lost |");
    println!("|---|---|---|---|---|");
    in_parallel(entries, jobs, |Entry { workload, .. }| {
        let label = if workload.is_healthy() { "healthy" } else { "growing" };
        let cells = measure(workload, programs).unwrap_or_else(|error| format!("{error:#}"));
        println!("| {} | {label} | {cells} |", workload.name);
    });
}
