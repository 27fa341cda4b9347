//! The sampler's counts and confidence intervals agree with the theory.

use crate::harness::*;

/// The same sequence of sizes as `mixed` in `sizes.c`.
fn mixed(at: u64) -> u64 {
    1 << (((at * 2_654_435_761) >> 8) % 17)
}

type Pattern = (&'static str, fn(u64) -> u64);
const PATTERNS: [Pattern; 4] = [
    ("small", |at| 1 + at % 3),
    ("large", |_| 100_000),
    ("mixed", mixed),
    ("periodic", |at| if at % 64 == 0 { 65_536 } else { 16 }),
];
const BLOCKS: u64 = 50_000;

#[test]
pub fn sample_counts_meet_their_expectation_at_every_rate_and_pattern() {
    for mean in [100_000, 1000, 10, 1] {
        let rate = 1.0 / f64::from(mean);
        for (seed, (name, size)) in PATTERNS.into_iter().enumerate() {
            let traced =
                run(&format!("--sample {mean} --seed {seed}"), &format!("sizes {name} {BLOCKS}"));
            let chances = || (0..BLOCKS).map(|at| -(-(size(at) as f64) * rate).exp_m1());
            let (expected, variance): (f64, f64) =
                (chances().sum(), chances().map(|it| it * (1.0 - it)).sum());
            let process = traced.process();
            let seen = number(&process["samples"]) as f64;
            assert!(
                (seen - expected).abs() <= 5.7 * variance.sqrt() + 1e-6,
                "{name} at {rate}: {seen} for {expected}"
            );
            assert_counted(&process["counted"], (BLOCKS, (0..BLOCKS).map(size).sum()));
            assert_eq!(amount(&process["live"]), (0, 0));
        }
    }
}

#[test]
fn all_gives_every_block_and_off_gives_none() {
    for (sample, samples) in [("all", BLOCKS), ("off", 0)] {
        assert_eq!(
            run(&format!("--sample {sample}"), &format!("sizes mixed {BLOCKS}")).process()["samples"],
            samples
        );
    }
}

#[test]
fn auto_is_exact_for_a_modest_program_and_keeps_to_its_budget_for_a_busy_one() {
    for (engine, burst, blocks) in [("probe", 10_000, 500_000), ("gate", 10_000, 10_000_000)] {
        let options = format!("--engine {engine} --sample auto");
        run(&options, &format!("sizes mixed {}", burst * 9 / 10)).exact();
        let traced = run(&options, &format!("sizes mixed {blocks}"));
        let process = traced.process();
        // The budget is in samples a second, so this holds however fast the machine is.
        let budget = f64::from(burst) * (1.0 + process["seconds"].as_f64().unwrap());
        assert!((number(&process["samples"]) as f64) < 2.0 * budget, "{process:#}");
        assert_eq!(traced.json["trust"]["exact"], false);
    }
}

#[test]
pub fn interval_holds_the_truth_in_nine_of_ten_runs() {
    for (sample, blocks) in [("auto", 25_000), ("64k", 5000), ("2M", 5000)] {
        let traced =
            run(&format!("--sample {sample} --seed 7"), &format!("sizes repeats {blocks}"));
        let repeats = &traced.processes()[1..];
        assert_eq!((repeats.len(), number(&traced.json["trust"]["lost_events"])), (200, 0));
        let size = |at| 1 + mixed(at) / 16;
        let kept_before = |end| (0..end).step_by(50).map(size).sum::<u64>();
        let peak = (blocks - 2000..blocks).map(|at| kept_before(at) + size(at)).max().unwrap();
        let all = (0..blocks).map(size).sum();
        for (view, truth) in [("allocated", all), ("live", kept_before(blocks)), ("peak", peak)] {
            let estimates =
                repeats.iter().map(|repeat| &repeat[view]).filter(|it| it["bytes_low"].is_u64());
            let held: Vec<_> = estimates
                .map(|it| (number(&it["bytes_low"])..=number(&it["bytes_high"])).contains(&truth))
                .collect();
            let hits = held.iter().filter(|&&held| held).count();
            assert!(
                held.len() >= 180 && hits * 10 >= held.len() * 9,
                "{sample} {view}: {hits} of {}",
                held.len()
            );
        }
    }
}
