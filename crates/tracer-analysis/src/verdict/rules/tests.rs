//! The rules on plain evidence, without a model.

use tracer_format::{
    amount::Amount,
    ids::{SECOND, StackId, ThreadId},
    recording::{Layer, Step},
};

use super::*;
use crate::{
    accounting::Accounting,
    verdict::evidence::{
        BlockEvidence, CgroupEvidence, CgroupGrowth, Estimate, History, Level, PageEvidence,
        PoolEvidence, ProcessEvidence, ResidentEvidence, ThreadExit, WorkingLife,
    },
    view::Row,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn row(bytes: u64) -> Row {
    let amount = Amount::exact(1, bytes);
    Row { thread: ThreadId(1), stack: StackId(1), amount, layer: Layer::Heap }
}

fn diagnoses(conclusions: Vec<Conclusion>) -> Vec<Diagnosis> {
    conclusions.into_iter().map(|conclusion| conclusion.diagnosis).collect()
}

/// The diagnoses for one stack that gains `gains[n]` bytes in second `n`.
fn diagnose_gains(process: &ProcessEvidence, gains: [u64; 8]) -> Vec<Diagnosis> {
    let row = row(gains.iter().sum());
    let owner = (row.thread, row.stack);
    let steps: Vec<_> = (1..)
        .zip(gains)
        .map(|(second, bytes)| Step { time: second * SECOND, owner, bytes: bytes as i64 })
        .collect();
    let blocks = BlockEvidence {
        live: Estimate::of(row.amount, 0.0),
        history: History::new(0, 8 * SECOND, &steps),
        ..BlockEvidence::default()
    };
    diagnoses(blocks::conclude(process, &blocks, &[row]))
}

#[test]
fn small_rise_must_be_steadier_than_a_large_one() {
    let process = ProcessEvidence { traced_from_exec: true, ..ProcessEvidence::default() };
    let three_steps = |step| diagnose_gains(&process, [0, 0, 0, step, 0, step, 0, step]);
    assert_eq!(three_steps(MIB), [Diagnosis::BlocksGrowing]);
    assert_eq!(three_steps(64 * KIB), []);
    assert_eq!(diagnose_gains(&process, [64 * KIB; 8]), [Diagnosis::BlocksGrowing]);
}

#[test]
fn buffer_that_two_stacks_extend_in_turn_is_growth() {
    let owner = |tick: u64| (ThreadId(1), StackId(if tick.is_multiple_of(30) { 2 } else { 1 }));
    let steps: Vec<_> = (1..=100)
        .flat_map(|tick| {
            let (time, bytes) = (tick * SECOND / 20, 20_000 * tick as i64);
            let freed = Step { time, owner: owner(tick - 1), bytes: 20_000 - bytes };
            [freed, Step { time, owner: owner(tick), bytes }]
        })
        .collect();
    let history = History::new(0, 5 * SECOND, &steps);
    let growth = trend::Trend::of(&history).unwrap().growing(&[row(2_000_000)]).unwrap();
    assert_eq!((growth.rows.len(), growth.rise), (1, 1_000_000));
}

#[test]
fn resident_memory_rises_steadily_only_if_every_quarter_has_its_share() {
    let process = ProcessEvidence { duration: 4 * SECOND, ..ProcessEvidence::default() };
    let rise = |levels: [u64; 5]| {
        let levels = (0..).zip(levels).map(|(at, it)| Level { time: at * SECOND, bytes: it * MIB });
        let resident = ResidentEvidence { anonymous: levels.collect(), ..Default::default() };
        resident::steady_rise(&process, &resident)
    };
    assert_eq!(rise([50, 59, 68, 77, 86]), Some(18 * MIB));
    assert_eq!([[50, 50, 50, 51, 86], [50, 70, 80, 85, 86], [9; 5]].map(rise), [None; 3]);
}

#[test]
fn stack_that_frees_most_of_its_blocks_grew_until_the_exit_only_if_the_process_did() {
    let held = row(8 * MIB);
    let step = |at| Step { time: at * SECOND, owner: (held.thread, held.stack), bytes: MIB as i64 };
    let steps = Vec::from_iter((1..=8).map(step));
    let has_grown = |allocated, resident_rise| {
        let (history, allocated) =
            (History::new(0, 8 * SECOND, &steps), [(held.stack, allocated)].into());
        let life = WorkingLife { history, rows: vec![held], allocated, resident_rise };
        working_life::freed_for_exit(&ProcessEvidence::default(), &life, &[]).is_some()
    };
    assert!(has_grown(8 * MIB, 0) && has_grown(80 * MIB, 4 * MIB));
    assert!(!has_grown(80 * MIB, 300 * KIB));
}

#[test]
fn sawtooth_is_growth_only_if_its_minima_rise() {
    let grows = |period: u64, ticks: u64, kept: i64| {
        let change = |tick: u64| match tick % period {
            0 => kept - (period as i64 - 1) * 50_000,
            _ => 50_000,
        };
        let owner = (ThreadId(1), StackId(1));
        let step = |tick| Step { time: tick * SECOND / 20, owner, bytes: change(tick) };
        let steps: Vec<_> = (1..=ticks).map(step).collect();
        let row = row(steps.iter().map(|it| it.bytes).sum::<i64>() as u64);
        let history = History::new(0, ticks * SECOND / 20, &steps);
        trend::Trend::of(&history).unwrap().growing(&[row]).is_some()
    };
    for ticks in 100..200 {
        assert!((2..50).all(|period| !grows(period, ticks, 0)), "{ticks}");
        assert!((2..12).all(|period| grows(period, ticks, 100_000)), "{ticks}");
    }
}

#[test]
fn unconfirmed_rise_after_attach_is_dismissed_only_if_it_is_large() {
    let mut process = ProcessEvidence::default();
    assert_eq!(diagnose_gains(&process, [MIB; 8]), []);
    assert_eq!(
        diagnose_gains(&process, [64 * KIB; 8]),
        [Diagnosis::PossibleTurnover { process_growth: 0 }]
    );
    process.growth.anonymous = MIB;
    assert_eq!(diagnose_gains(&process, [MIB; 8]), [Diagnosis::BlocksGrowing]);
}

#[test]
fn blocks_left_at_exit_are_a_leak_only_if_the_interval_excludes_a_cleanup() {
    let process = ProcessEvidence { exited: true, ..ProcessEvidence::default() };
    let left = |low, bytes| {
        let live = Estimate { low, bytes, high: 100 };
        let blocks = BlockEvidence { live, peak: 100, ..BlockEvidence::default() };
        diagnoses(blocks::conclude(&process, &blocks, &[row(bytes)]))
    };
    assert_eq!(left(49, 49), []);
    assert_eq!(left(49, 60), [Diagnosis::TooFewSamples]);
    assert_eq!(left(50, 60), [Diagnosis::UnfreedAtExit]);
}

#[test]
fn caches_of_successive_threads_are_stranded_and_those_of_concurrent_threads_are_not() {
    let threads_started_at = |starts: [u64; 3]| {
        let exits = (1..).zip(starts).map(|(number, started)| ThreadExit {
            started,
            exited: number * 10,
            cached_bytes: number * MIB,
            left_blocks: true,
        });
        let (exits, stranded) = (Some(exits.collect()), vec![row(3 * MIB)]);
        let pool = PoolEvidence { exits, stranded, ..PoolEvidence::default() };
        diagnoses(pools::conclude(&ProcessEvidence::default(), &pool))
    };
    assert_eq!(threads_started_at([0, 10, 20]), [Diagnosis::Stranded]);
    assert_eq!(threads_started_at([0, 0, 0]), []);
}

#[test]
fn memory_that_was_only_just_freed_is_not_retention() {
    let retained_if_freed_at = |time| {
        let accounting = Accounting { allocator: 64 << 20, time: 2 * SECOND, ..Default::default() };
        let resident = ResidentEvidence {
            accounting: Some(accounting),
            heap_levels: vec![Level { time: 0, bytes: 64 * MIB }, Level { time, bytes: 0 }],
            ..ResidentEvidence::default()
        };
        resident::allocator_retention(&ProcessEvidence::default(), &resident).map(|it| it.bytes)
    };
    assert_eq!(retained_if_freed_at(SECOND), Some(64 * MIB));
    assert_eq!(retained_if_freed_at(2 * SECOND - SECOND / 10), None);
}

#[test]
fn shared_memory_growth_needs_a_responsible_process_and_must_not_have_stopped() {
    let shared = CgroupGrowth { all: 20 * MIB, late: 10 * MIB };
    let growing = CgroupEvidence { shared, ..CgroupEvidence::default() };
    let is_found = |cgroup| kernel::shared_memory(&cgroup).is_some();
    assert!(!is_found(growing));
    assert!(is_found(CgroupEvidence { written: 10 * MIB, ..growing }));
    let alone = CgroupEvidence { represents_cgroup: true, ..growing };
    assert!(is_found(alone));
    assert!(!is_found(CgroupEvidence { shared: CgroupGrowth { late: MIB, ..shared }, ..alone }));
}

#[test]
fn pages_that_stop_being_shared_at_one_stroke_were_not_copied() {
    let copied = |steps: &[u64]| {
        let copied = steps.iter().map(|it| it * MIB).collect();
        kernel::copy_on_write(&PageEvidence { copied, ..Default::default() })
            .map(|it| it.bytes / MIB)
    };
    assert_eq!(
        [copied(&[4, 4, 0, 4, 4]), copied(&[1, 1, 1, 90]), copied(&[])],
        [Some(16), None, None]
    );
}

#[test]
fn address_space_counts_in_full_unless_another_conclusion_holds_more_memory() {
    let weight_beside = |heap_bytes| {
        let diagnosis = Diagnosis::ThreadsAccumulating { resident: 2 * MIB };
        let stacks =
            Conclusion { rows: vec![row(800 * MIB)], ..Conclusion::new(diagnosis, 2 * MIB) };
        let mut found = [stacks, Conclusion::new(Diagnosis::BlocksGrowing, heap_bytes)];
        weigh_address_space(&mut found);
        found[0].bytes
    };
    assert_eq!([weight_beside(MIB), weight_beside(3 * MIB)], [800 * MIB, 2 * MIB]);
}
