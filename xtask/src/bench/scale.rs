//! Whether time and memory grow faster than the work.

use anyhow::{Result, ensure};

use super::{
    Spread,
    harness::Harness,
    usage::{Usage, watch},
};
use crate::programs;

/// Each scenario, the unit that it counts, and the base count.
const WORK: [(&str, &str, u64); 2] =
    [("live_blocks", "blocks", 1_000_000), ("live_threads", "threads", 1000)];

pub fn run(harness: &Harness, rounds: u32) -> Result<()> {
    let program = programs::build_plain("scale")?;
    let measure = |sample: &str, scenario: &str, count: u64| {
        let line = format!("run --sample {sample} --record bench.trace -o bench.json --");
        let usage =
            watch(harness.tracer(&line).arg(&program).args([scenario, &count.to_string()]))?;
        let seen = harness.check_report()?["processes"][0]["live"]["blocks"].as_u64();
        ensure!(sample != "all" || seen >= Some(count), "only {seen:?} blocks were seen");
        Ok(usage)
    };
    println!(
        "\n| live at once | seconds | times the usual | peak MB | times the usual |\n|---|---|---|---|---|"
    );
    for sample in ["all", "auto"] {
        for (scenario, noun, usual) in WORK {
            let counts = [1, usual, 10 * usual];
            let round = |_| counts.iter().map(|&it| measure(sample, scenario, it)).collect();
            let all: Vec<Vec<Usage>> = (0..rounds).map(round).collect::<Result<_>>()?;
            for (at, count) in counts.into_iter().enumerate() {
                let cells = [|it: Usage| it.seconds, |it: Usage| it.megabytes].map(|figure| {
                    let times = Spread::of(all.iter().map(|it| figure(it[at]) / figure(it[1])));
                    let times = if at == 2 { times.show(1) } else { String::new() };
                    format!("{} | {times}", Spread::of(all.iter().map(|it| figure(it[at]))).show(1))
                });
                println!("| {count} {noun}, `--sample {sample}` | {} |", cells.join(" | "));
            }
        }
    }
    Ok(())
}
