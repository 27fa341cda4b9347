//! Checks that no format panics on recordings with extreme or inconsistent figures.

use proptest::{collection::vec, prelude::*, sample::select};
use tracer_analysis::{
    View,
    budget::{self, Budget},
};
use tracer_format::{
    amount::Amount,
    ids::{ProcessId, SECOND, StackId, ThreadId},
    recording::*,
};

use super::{diff::Diff, *};

const PROCESS: ProcessId = ProcessId(0);
const NUMBERS: [u64; 8] = [0, 1, 1 << 24, SECOND, 9 * SECOND, 1 << 56, 1 << 63, u64::MAX];
const MEANS: [f64; 5] = [0.0, -1.0, 4096.0, f64::MAX, f64::MIN_POSITIVE];
const LAYERS: [Layer; 6] = [
    Layer::Heap,
    Layer::Mapped(Backing::Anonymous),
    Layer::Resident(Backing::Anonymous),
    Layer::Released,
    Layer::Taken(0),
    Layer::Cached(0),
];

/// A record about the only process, or about one of its two threads.
fn record() -> impl Strategy<Value = Record> {
    let numbers = prop::array::uniform5(select(&NUMBERS[..]));
    let owner = ((0..2u32).prop_map(ThreadId), (0..StackId::ROOTS).prop_map(StackId));
    let parts = (0..18, numbers, owner, select(&MEANS[..]), select(&LAYERS[..]));
    parts.prop_map(|(kind, [time, a, b, c, d], (thread, stack), mean, layer)| {
        let process = PROCESS;
        match kind {
            0 => ProcessEnd { id: process, time, fate: Fate::Exited(0) }.into(),
            1 => ThreadExit { id: thread, time }.into(),
            2 => Merged { thread, threads: a }.into(),
            3 => Mean { process, bytes: mean }.into(),
            4 => Samples {
                process,
                time,
                source: 0,
                weights: vec![Weight { thread, stack, value: a }],
            }
            .into(),
            5 | 6 => Memory { process, time, resident: a, anonymous: b, data: c }.into(),
            7 => {
                let pages = Pages { resident: a, heap: b, stacks: c, file: d, ..Pages::default() };
                Census { process, time, pages }.into()
            }
            8 | 9 => {
                let group = Some(CgroupMemory {
                    id: 0,
                    usage: a,
                    limit: Some(b),
                    anonymous: c,
                    file: d,
                    shared: a,
                    kernel: b,
                    alone: true,
                });
                Reading { process, time, peak: b, shared: c, written: d, last: false, group }.into()
            }
            10 => Snapshot { of_core_file: a > 1 }.into(),
            11 => {
                inspection(time, [Amount::exact(a, b), Amount::exact(c, d)], thread, stack).into()
            }
            _ => {
                let (allocated, freed) = (Amount::sampled(a, mean, 0.0), Amount::exact(b, c));
                let (temporary, withdrawn) = (freed, Amount::default());
                let changes =
                    vec![Change { thread, stack, allocated, freed, temporary, withdrawn }];
                let transfers = vec![Transfer {
                    thread,
                    stack,
                    to: ThreadId(1),
                    handed_off: true,
                    amount: freed,
                }];
                let tick = Tick { process, time, samples: d, changes, transfers, peak: None };
                LayerTick { layer, tick }.into()
            }
        }
    })
}

fn inspection(
    time: u64,
    [one, other]: [Amount; 2],
    thread: ThreadId,
    stack: StackId,
) -> Inspection {
    let holder = |parent, own| Holder { parent, name: "".into(), own, may_be_stale: false };
    let traced = |reach, amount, root| TracedBlocks {
        thread,
        stack,
        reach,
        amount,
        root,
        under: vec![StackId::LOST],
    };
    let untraced = |reach, amount| UntracedBlocks { type_index: 0, head_type: None, reach, amount };
    let free = Some(FreeMemory { bytes: one.bytes, resident: other.bytes });
    Inspection {
        process: PROCESS,
        time,
        summary: InspectionSummary { leaked: one, reachable: other, free, ..Default::default() },
        types: vec![TypeTotals { name: "".into(), all: one, leaked: other }; 7],
        holders: vec![holder(None, one), holder(Some(0), other), holder(None, other)],
        traced: vec![traced(Reach::Lost, other, None), traced(Reach::Reachable, one, Some(0))],
        untraced: vec![untraced(Reach::Lost, one), untraced(Reach::Reachable, other)],
    }
}

fn model(records: Vec<Record>) -> Model {
    let (tracer_version, sampling) = (String::new(), Sampling::Auto);
    let mut model =
        Model::new(Start { tracer_version, unix_seconds: i64::MAX, sampling, depth: 0 });
    let thread =
        |id| Thread { id: ThreadId(id), process: PROCESS, time: 0, tid: id, name: "".into() };
    let start: [Record; _] = [
        Process { id: PROCESS, time: 0, pid: 0, name: "".into(), origin: Origin::Executed }.into(),
        thread(0).into(),
        thread(1).into(),
        Probed { process: PROCESS, allocator: Allocator::Glibc }.into(),
        Pool { name: "pool".into() }.into(),
        PoolProbed { process: PROCESS, pool: 0 }.into(),
        Source { name: "cpu".into(), measure: Measure::Cpu, kernel_frames_denied: false }.into(),
        End { time: 0 }.into(),
    ];
    start.into_iter().chain(records).for_each(|it| model.apply(it).unwrap());
    model
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn no_figures_make_a_format_panic(records in vec(record(), 0..40), view in select(&View::ALL[..])) {
        write_all(&model(records), view);
    }
}

fn write_all(model: &Model, view: View) {
    let (empty, others) =
        (self::model(Vec::new()), [Format::Html, Format::Pprof, Format::Speedscope]);
    let measures = [budget::Measure::Blocks(view), budget::Measure::ResidentGrowth];
    for format in Diff::FORMATS.into_iter().chain(others) {
        let budgets = measures.map(|measure| Budget { measure, limit: 1 << 24 }).into();
        let options =
            Options { view, budgets, overview: view == View::Live, ..Options::new(format, None) };
        let diff = Diff::new(
            [if view == View::Retained { model } else { &empty }, model],
            &options,
            Some(0),
            None,
        );
        for written in [write(model, &options, &mut io::sink()), diff.write(&mut io::sink())] {
            // A flame graph may refuse figures that are too large.
            assert!(written.is_ok() || format == Format::Svg);
        }
    }
}
