//! A trace that rolls must give the same figures as a trace that does not.

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};
use tracer_analysis::View;
use tracer_capture::{
    event::{Caller, HeapEvent, Sample},
    ledger::Ledger,
    pipeline::IdsInUse,
};
use tracer_format::{
    ids::{FrameId, ProcessId, SECOND, StackId, ThreadId},
    model::Model,
    recording::{self, *},
};

use super::id_map::IdMap;

const PROCESS: ProcessId = ProcessId(1);
const NAMES: [&str; 3] = ["reader", "writer", "<b>\x1b"];

#[derive(Clone, Debug)]
enum Action {
    Alloc { thread: usize, address: u64, size: u64, path: Vec<u8> },
    Free { thread: usize, address: u64 },
    Replace { thread: usize },
    Tick,
    Roll,
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let (thread, address) = (0..3usize, 1..40u64);
    let alloc = (thread.clone(), address.clone(), 1..1000u64, prop::collection::vec(0..3u8, 1..4));
    let action = prop_oneof![
        8 => alloc.prop_map(|(thread, address, size, path)| Action::Alloc { thread, address, size, path }),
        6 => (thread.clone(), address).prop_map(|(thread, address)| Action::Free { thread, address }),
        5 => thread.prop_map(|thread| Action::Replace { thread }),
        2 => Just(Action::Tick),
        1 => Just(Action::Roll),
    ];
    prop::collection::vec(action, 0..400)
}

/// The stages after the unwinder, which a test runs with or without rolls.
struct Trace {
    ledger: Ledger,
    id_map: IdMap,
    model: Model,
    threads: [ThreadId; 3],
    /// The number of frames and nodes since the last roll. As in the unwinder, a roll resets it.
    frame_count: u32,
    time: u64,
}

impl Trace {
    fn play(actions: &[Action], rolls: bool) -> Model {
        let start = Start {
            tracer_version: String::new(),
            unix_seconds: 0,
            sampling: Sampling::All,
            depth: 8,
        };
        let (ledger, id_map) = (Ledger::new(Sampling::All, 100, 1), IdMap::default());
        let threads = [ThreadId(0); 3];
        let mut trace =
            Self { ledger, id_map, model: Model::new(start), threads, frame_count: 0, time: 0 };
        trace.ledger.open(PROCESS, 0);
        trace.send(Process {
            id: PROCESS,
            time: 0,
            pid: 1,
            name: "p".into(),
            origin: Origin::Executed,
        });
        (0..3).for_each(|thread| trace.start(thread));
        for action in actions.iter().chain([&Action::Tick]) {
            trace.time += SECOND / 10;
            trace.perform(action, rolls);
        }
        trace.model
    }

    fn send(&mut self, record: impl Into<Record>) {
        let mut translated = Vec::new();
        self.id_map.translate(record.into(), &mut translated);
        translated.into_iter().for_each(|record| self.model.apply(record).unwrap());
    }

    fn start(&mut self, thread: usize) {
        let id = ThreadId(self.threads.iter().map(|&ThreadId(id)| id).max().unwrap() + 1);
        self.threads[thread] = id;
        self.send(recording::Thread {
            id,
            process: PROCESS,
            time: self.time,
            tid: id.0,
            name: NAMES[thread].into(),
        });
    }

    fn stack(&mut self, path: &[u8]) -> StackId {
        path.iter().fold(StackId::WHOLE, |parent, &name| {
            let symbols =
                vec![Symbol { name: NAMES[name as usize].into(), file: String::new(), line: 0 }];
            let (frame, node) = (FrameId(self.frame_count), StackId::ROOTS + self.frame_count);
            self.frame_count += 1;
            self.send(Frame { module: None, offset: 0, symbols });
            self.send(recording::Stacks { nodes: vec![(node - parent.0, frame)] });
            StackId(node)
        })
    }

    fn perform(&mut self, action: &Action, rolls: bool) {
        let by = |thread: usize| Caller { thread: self.threads[thread], calls: 0 };
        match *action {
            Action::Alloc { thread, address, size, ref path } => {
                let sample = Sample {
                    by: by(thread),
                    address,
                    size,
                    mean: 0.0,
                    refills: None,
                    gated: false,
                };
                let stack = self.stack(path);
                self.ledger.alloc(PROCESS, self.time, sample, stack);
            }
            Action::Free { thread, address } => {
                self.ledger.apply(PROCESS, self.time, HeapEvent::Free(by(thread), address))
            }
            Action::Replace { thread } => {
                self.ledger.thread_exit(PROCESS, self.threads[thread], 0);
                self.send(ThreadExit { id: self.threads[thread], time: self.time });
                self.start(thread);
            }
            Action::Tick | Action::Roll => {
                self.ledger.tick(self.time);
                self.ledger.take_records().into_iter().for_each(|record| self.send(record));
            }
        }
        if rolls && matches!(action, Action::Roll) {
            let mut in_use = IdsInUse::new(self.threads.into_iter());
            self.ledger.for_each_owner(&mut |owner| in_use.keep(owner));
            let summary = self.id_map.roll(&self.model, in_use);
            (self.model, self.frame_count) = (Model::new(self.model.start.clone()), 0);
            summary.into_iter().for_each(|record| self.model.apply(record).unwrap());
        }
    }
}

/// Each view's blocks and bytes by thread name and stack.
fn figures(model: &Model) -> BTreeMap<(&str, &str, Vec<&str>), (u64, u64)> {
    let (process, mut figures) = (model.process(PROCESS).unwrap(), BTreeMap::new());
    for view in View::ALL {
        for row in view.rows(model, process, None) {
            let names = model.stacks.places(row.stack).iter().map(|it| it.name.as_str()).collect();
            let (blocks, bytes) = figures
                .entry((view.name(), model.thread(row.thread).name.as_str(), names))
                .or_insert((0, 0));
            *blocks += row.amount.blocks;
            *bytes += row.amount.bytes;
        }
    }
    figures
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn rolls_change_no_view(actions in actions()) {
        let [whole, rolled] = [false, true].map(|rolls| Trace::play(&actions, rolls));
        prop_assert_eq!(figures(&rolled), figures(&whole));
        let totals = |model: &Model| {
            let process = model.process(PROCESS).unwrap();
            let history: i64 = process.heap.history.iter().map(|step| step.bytes).sum();
            let passed: u64 = process.heap.cross_thread.values().map(|it| it.bytes).sum();
            (model.count_threads(process.threads.iter().copied()), process.heap.live_bytes, history, passed)
        };
        prop_assert_eq!(totals(&rolled), totals(&whole));
    }
}

#[test]
fn ten_thousand_exited_threads_are_merged_into_a_few() {
    let round = |at: u64| {
        let alloc = Action::Alloc { thread: 0, address: at + 1, size: 10, path: vec![0] };
        [
            alloc,
            Action::Replace { thread: 0 },
            if at % 1000 == 999 { Action::Roll } else { Action::Tick },
        ]
    };
    let model = Trace::play(&(0..10_000).flat_map(round).collect::<Vec<_>>(), true);
    let process = model.process(PROCESS).unwrap();
    assert_eq!(View::Outlived.total(&model, process, None).bytes, 100_000);
    assert_eq!([process.threads.len(), process.heap.sites.len()], [20, 17]);
    assert!(process.heap.history.len() < 200, "{}", process.heap.history.len());
}
