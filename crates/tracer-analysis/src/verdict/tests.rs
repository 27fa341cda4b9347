//! Verdicts on small models, from the records to the kind of finding.

use tracer_format::{
    amount::Amount,
    ids::{ProcessId, SECOND, StackId, ThreadId},
    model::Model,
    recording::{self, *},
};

use super::{Assessment, Kind};

const PROCESS: ProcessId = ProcessId(1);
const THREAD: ThreadId = ThreadId(2);

/// Each series is one stack's live megabytes at the end of each second.
fn model(origin: Origin, all_series: &[&[u64]], more: Vec<Record>) -> Model {
    model_of(|count| Amount::exact(count, count << 20), origin, all_series, more)
}

fn model_of(
    megabytes: fn(u64) -> Amount,
    origin: Origin,
    all_series: &[&[u64]],
    more: Vec<Record>,
) -> Model {
    let mut model = Model::new(Start {
        tracer_version: String::new(),
        unix_seconds: 0,
        sampling: Sampling::All,
        depth: 8,
    });
    let mut records: Vec<Record> = vec![
        Process { id: PROCESS, time: 0, pid: 1, name: "p".into(), origin }.into(),
        recording::Thread { id: THREAD, process: PROCESS, time: 0, tid: 2, name: "t".into() }
            .into(),
        Probed { process: PROCESS, allocator: Allocator::Glibc }.into(),
    ];
    for second in 0..all_series[0].len() {
        let changes = all_series.iter().zip(0..).map(|(series, stack)| {
            let (before, after) =
                (second.checked_sub(1).map_or(0, |it| series[it]), series[second]);
            let [allocated, freed, temporary, withdrawn] =
                [after.saturating_sub(before), before.saturating_sub(after), 0, 0].map(megabytes);
            Change { thread: THREAD, stack: StackId(stack), allocated, freed, temporary, withdrawn }
        });
        let (time, changes) = ((second as u64 + 1) * SECOND, changes.collect());
        records.push(
            Tick { process: PROCESS, time, samples: 1, changes, transfers: Vec::new(), peak: None }
                .into(),
        );
    }
    records
        .into_iter()
        .chain(more)
        .chain([End { time: 0 }.into()])
        .for_each(|it| model.apply(it).unwrap());
    model
}

fn verdict(origin: Origin, all_series: &[&[u64]], more: Vec<Record>) -> Kind {
    let model = model(origin, all_series, more);
    Assessment::of(&model, model.process(PROCESS).unwrap(), &[]).verdict().kind
}

fn memory(time: u64, bytes: u64) -> Record {
    Memory { process: PROCESS, time, resident: bytes, anonymous: bytes, data: bytes }.into()
}

const LEAK: &[u64] = &[1, 2, 3, 4, 5, 6, 7, 8];

#[test]
fn steady_leak_is_growth_whatever_else_the_heap_does() {
    let (spike, working_set) = ([200, 0, 0, 0, 0, 0, 0, 0], [200, 200, 200, 200, 200, 200, 200, 0]);
    for all_series in [
        &[LEAK][..],
        &[LEAK, &spike],
        &[LEAK, &working_set],
        &[&[200, 2, 3, 4, 5, 6, 7, 8]],
        &[LEAK, &[500; 8]],
        &[&[501, 502, 503, 504, 505, 506, 507, 508]],
        &[&[1, 2, 2, 4, 4, 4, 8, 8]],
    ] {
        assert_eq!(
            verdict(Origin::Executed, all_series, Vec::new()),
            Kind::HeapGrowth,
            "{all_series:?}"
        );
    }
}

#[test]
fn cache_that_fills_and_blocks_that_come_and_go_are_no_growth() {
    for series in [
        [3, 6, 9, 9, 9, 9, 9, 9],
        [9, 1, 9, 1, 9, 1, 1, 9],
        [40, 64, 78, 87, 92, 95, 97, 98],
        [2, 4, 6, 8, 10, 10, 10, 10],
    ] {
        assert_eq!(verdict(Origin::Executed, &[&series], Vec::new()), Kind::NoGrowth, "{series:?}");
    }
}

#[test]
fn sampled_level_that_drifts_is_growth_only_if_the_process_grows_or_it_goes_far() {
    let verdict_of = |series: &[u64], gained: u64| {
        let sampled = |count| (0..count * 4).map(|_| Amount::sampled(1024, 256.0, 0.0)).sum();
        let readings = [(0, 20), (4, 20), (8, 20 + gained)];
        let readings = readings.map(|(second, size)| memory(second * SECOND, size << 20));
        let model = model_of(sampled, Origin::Executed, &[series], readings.into());
        Assessment::of(&model, model.process(PROCESS).unwrap(), &[]).verdict().kind
    };
    let (drifts, climbs) = ([16, 18, 17, 18, 20, 19, 22, 24], [16, 18, 17, 18, 30, 29, 42, 54]);
    assert_eq!(
        [verdict_of(&drifts, 0), verdict_of(&drifts, 6), verdict_of(&climbs, 0)],
        [Kind::NoGrowth, Kind::HeapGrowth, Kind::HeapGrowth]
    );
}

#[test]
fn growth_after_attach_needs_the_process_to_have_grown() {
    let grown_by = |bytes: u64| {
        verdict(
            Origin::Attached,
            &[LEAK],
            vec![memory(0, 1 << 30), memory(8 * SECOND, (1 << 30) + bytes)],
        )
    };
    assert_eq!([grown_by(0), grown_by(8 << 20)], [Kind::NoGrowth, Kind::HeapGrowth]);
}

#[test]
fn memory_that_stays_resident_after_its_frees_is_unknown() {
    let ending_at = |bytes| {
        verdict(Origin::Executed, &[&[100, 0, 0, 0]], vec![memory(0, 0), memory(4 * SECOND, bytes)])
    };
    assert_eq!([ending_at(1 << 20), ending_at(100 << 20)], [Kind::NoGrowth, Kind::Unknown]);
}

#[test]
fn thread_that_exits_after_the_probes_were_removed_leaves_nothing_outlived() {
    let exiting_at = |second: u64| {
        let (end, exit) = (
            HeapEnd { process: PROCESS, time: 4 * SECOND },
            ThreadExit { id: THREAD, time: second * SECOND },
        );
        verdict(Origin::Executed, &[&[1, 1, 1, 1]], vec![end.into(), exit.into()])
    };
    assert_eq!([exiting_at(3), exiting_at(5)], [Kind::Outlived, Kind::Unknown]);
}

#[test]
fn blocks_that_move_from_one_stack_to_another_are_no_growth() {
    assert_eq!(
        verdict(Origin::Executed, &[LEAK, &[8, 7, 6, 5, 4, 3, 2, 1]], Vec::new()),
        Kind::NoGrowth
    );
}

#[test]
fn one_late_step_is_unknown() {
    assert_eq!(verdict(Origin::Executed, &[&[1, 1, 1, 1, 1, 1, 9, 9]], Vec::new()), Kind::Unknown);
}

#[test]
fn growth_of_a_shared_cgroup_is_attributed_to_its_longest_traced_process() {
    let younger = ProcessId(3);
    let name = "young".into();
    let mut records: Vec<Record> =
        vec![Process { id: younger, time: SECOND, pid: 3, name, origin: Origin::Executed }.into()];
    for (process, second) in [PROCESS, younger].into_iter().flat_map(|it| [(it, 2), (it, 4)]) {
        let (time, shared) = (second * SECOND, second << 24);
        let group = Some(CgroupMemory {
            id: 1,
            usage: shared,
            limit: None,
            anonymous: 0,
            file: 0,
            shared,
            kernel: 0,
            alone: true,
        });
        records.push(
            Reading { process, time, peak: 0, shared: 0, written: 0, last: false, group }.into(),
        );
    }
    let model = model(Origin::Executed, &[&[1; 4]], records);
    let verdicts: Vec<_> = Assessment::all(&model, &[]).map(|(_, it)| it.verdict().kind).collect();
    assert_eq!(verdicts, [Kind::OutsideProcess, Kind::Unknown]);
}

#[test]
fn two_heavy_samples_at_a_quick_exit_are_too_few_to_call_a_leak() {
    let verdict_of = |mean: f64, freed: u64| {
        let weighed =
            |count| (0..count).map(|_| Amount::sampled(64, (mean / 64.0).max(1.0), 0.0)).sum();
        let [allocated, freed, temporary, withdrawn] = [3, freed, 0, 0].map(weighed);
        let change =
            Change { thread: THREAD, stack: StackId(0), allocated, freed, temporary, withdrawn };
        let since =
            vec![SincePeak { thread: THREAD, stack: StackId(0), added: temporary, removed: freed }];
        let (peak, changes) = (Some(Peak { time: 1, since }), vec![change]);
        let records = vec![
            Mean { process: PROCESS, bytes: mean }.into(),
            Tick { process: PROCESS, time: 2, samples: 3, changes, transfers: Vec::new(), peak }
                .into(),
            ProcessEnd { id: PROCESS, time: 3, fate: Fate::Exited(0) }.into(),
        ];
        verdict(Origin::Executed, &[&[]], records)
    };
    assert_eq!(
        [(0.0, 1), (7e5, 0), (7e5, 1), (7e5, 2)].map(|(mean, freed)| verdict_of(mean, freed)),
        [Kind::HeapGrowth, Kind::HeapGrowth, Kind::Unknown, Kind::NoGrowth]
    );
}
