//! Checks the ledger and the model together against a simple reference implementation, on random
//! histories.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tracer_analysis::View;
use tracer_common::sampler::{self, Sampler};
use tracer_format::{
    amount::Amount,
    ids::SECOND,
    model::{Model, Process},
    recording::{self, Origin, Start},
};

use super::*;
use crate::event::Caller;

const PROCESS: ProcessId = ProcessId(1);
const THREADS: u32 = 4;

/// A ledger whose records go to a model.
struct Harness {
    ledger: Ledger,
    model: Model,
    time: Nanos,
}

impl Harness {
    fn new(sampling: Sampling, tracked: usize, seed: u64) -> Self {
        let mut model = Model::new(Start {
            tracer_version: String::new(),
            unix_seconds: 0,
            sampling,
            depth: 8,
        });
        let process = recording::Process {
            id: PROCESS,
            time: 0,
            pid: 1,
            name: "p".into(),
            origin: Origin::Executed,
        };
        model.apply(process.into()).unwrap();
        for tid in 0..THREADS {
            let thread = recording::Thread {
                id: ThreadId(tid),
                process: PROCESS,
                time: 0,
                tid,
                name: "t".into(),
            };
            model.apply(thread.into()).unwrap();
        }
        let mut ledger = Ledger::new(sampling, tracked, seed);
        ledger.open(PROCESS, 0);
        Self { ledger, model, time: 0 }
    }

    fn tick(&mut self) {
        self.ledger.tick(self.time);
        self.ledger.take_records().into_iter().for_each(|record| self.model.apply(record).unwrap());
    }

    fn close(&mut self) {
        self.ledger.close_all(self.time);
        self.tick();
    }

    fn process(&self) -> &Process {
        self.model.process(PROCESS).unwrap()
    }
}

#[derive(Clone, Debug)]
enum Action {
    Alloc { stack: u32, size: u64 },
    Free,
    Realloc { fails: bool },
    LateFree,
    Exit,
    Tick,
}

#[derive(Clone, Debug)]
struct Step {
    thread: u32,
    address: u64,
    action: Action,
}

/// There are only a few threads and addresses, so that the steps collide.
fn histories() -> impl Strategy<Value = Vec<Step>> {
    let action = prop_oneof![
        16 => (0..StackId::ROOTS, 0..5000u64).prop_map(|(stack, size)| Action::Alloc { stack, size }),
        10 => Just(Action::Free),
        4 => any::<bool>().prop_map(|fails| Action::Realloc { fails }),
        2 => Just(Action::LateFree),
        1 => Just(Action::Exit),
        2 => Just(Action::Tick),
    ];
    let step = (0..THREADS, 1..24u64, action).prop_map(|(thread, address, action)| Step {
        thread,
        address,
        action,
    });
    vec(step, 0..200)
}

type Totals = BTreeMap<(ThreadId, StackId), (u64, u64)>;

#[derive(Clone, Copy)]
struct Block {
    by: Caller,
    stack: StackId,
    size: u64,
}

/// The expected contents of each view, computed block by block.
#[derive(Default)]
struct Reference {
    live: BTreeMap<u64, Block>,
    exited: BTreeSet<ThreadId>,
    views: BTreeMap<&'static str, Totals>,
    highest: u64,
}

impl Reference {
    fn add(&mut self, view: View, Block { by, stack, size }: Block) {
        let (blocks, bytes) =
            self.views.entry(view.name()).or_default().entry((by.thread, stack)).or_default();
        *blocks += 1;
        *bytes += size;
    }

    fn free(&mut self, address: u64, by: Option<Caller>) {
        let Some(block) = self.live.remove(&address) else { return };
        let crossed = by.is_some_and(|by| by.thread != block.by.thread);
        let views = [
            (View::Freed, true),
            (View::Temporary, by == Some(block.by)),
            (View::CrossThread, crossed),
            (View::HandedOff, crossed && self.exited.contains(&block.by.thread)),
        ];
        views
            .into_iter()
            .filter(|&(_, applies)| applies)
            .for_each(|(view, _)| self.add(view, block));
    }

    fn alloc(&mut self, address: u64, block: Block) {
        self.free(address, None);
        self.live.insert(address, block);
        self.add(View::Allocated, block);
        let bytes = self.live.values().map(|block| block.size).sum();
        if bytes > self.highest {
            self.highest = bytes;
            self.note_live(View::Peak);
        }
    }

    fn note_live(&mut self, view: View) {
        self.views.remove(view.name());
        for block in self.live.clone().into_values() {
            if view != View::Outlived || self.exited.contains(&block.by.thread) {
                self.add(view, block);
            }
        }
    }
}

fn play(history: &[Step], harness: &mut Harness, mean: f64) -> Reference {
    let (mut truth, mut calls) = (Reference::default(), [0; THREADS as usize]);
    for &Step { thread: index, address, ref action } in history {
        let thread = ThreadId(index);
        if truth.exited.contains(&thread) {
            continue;
        }
        harness.time += 1;
        calls[index as usize] += u32::from(matches!(action, Action::Alloc { .. }));
        let (by, time) = (Caller { thread, calls: calls[index as usize] }, harness.time);
        let mut apply = |event| harness.ledger.apply(PROCESS, time, event);
        match *action {
            Action::Alloc { stack, size } => {
                harness.ledger.alloc(
                    PROCESS,
                    time,
                    Sample { by, address, size, mean, refills: None, gated: false },
                    StackId(stack),
                );
                truth.alloc(address, Block { by, stack: StackId(stack), size });
            }
            Action::Free => {
                apply(HeapEvent::Free(by, address));
                truth.free(address, Some(by));
            }
            Action::Realloc { fails } => {
                apply(HeapEvent::Release(by, address));
                apply(if fails {
                    HeapEvent::Restore(thread, address)
                } else {
                    HeapEvent::Commit(thread)
                });
                if !fails {
                    truth.free(address, Some(by));
                }
            }
            Action::LateFree => {
                apply(HeapEvent::LateFree(address));
                truth.free(address, None);
            }
            Action::Exit => {
                harness.ledger.thread_exit(PROCESS, thread, 0);
                harness.model.apply(recording::ThreadExit { id: thread, time }.into()).unwrap();
                truth.exited.insert(thread);
            }
            Action::Tick => harness.tick(),
        }
    }
    [View::Live, View::Outlived].into_iter().for_each(|view| truth.note_live(view));
    truth
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_view_of_an_exact_history_is_right(history in histories()) {
        let mut harness = Harness::new(Sampling::All, 0, 0);
        let mut truth = play(&history, &mut harness, 0.0);
        harness.close();
        let (model, process) = (&harness.model, harness.process());
        // A heap that was always empty has no peak.
        for view in View::ALL.into_iter().filter(|&view| view != View::Peak || truth.highest > 0) {
            let rows = view.rows(model, process, None).map(|row| ((row.thread, row.stack), (row.amount.blocks, row.amount.bytes)));
            prop_assert_eq!(rows.collect::<Totals>(), truth.views.remove(view.name()).unwrap_or_default(), "{:?}", view);
        }
    }

    #[test]
    fn sampled_block_is_freed_at_most_once_and_allocated_is_freed_plus_live(history in histories(), tracked in 4..40usize) {
        let mut harness = Harness::new(Sampling::Every(2000.0), tracked, 0);
        let truth = play(&history, &mut harness, 2000.0);
        harness.tick();
        let blocks_and_bytes = |amount: Amount| (amount.blocks, amount.bytes);
        for totals in harness.process().heap.sites.values() {
            prop_assert_eq!(blocks_and_bytes(totals.allocated), blocks_and_bytes(totals.freed + totals.live()));
        }
        let by = Caller { thread: ThreadId(0), calls: u32::MAX };
        for &address in truth.live.keys().chain(truth.live.keys()) {
            harness.ledger.apply(PROCESS, harness.time, HeapEvent::Free(by, address));
        }
        harness.close();
        for totals in harness.process().heap.sites.values() {
            prop_assert_eq!(blocks_and_bytes(totals.allocated), blocks_and_bytes(totals.freed));
        }
    }
}

/// Whether the intervals of `allocated` and `live` hold the truth, for a program that allocates a
/// million blocks a second and keeps every `keep`th.
fn covered(sampling: Sampling, tracked: usize, keep: u64, seed: u64) -> [bool; 2] {
    let mut harness = Harness::new(sampling, tracked, seed);
    let mut mean =
        sampler::Mean::from_bytes(if let Sampling::Every(mean) = sampling { mean } else { 0.0 });
    let (mut sampler, mut truth) = (Sampler::new(!seed, mean), [0, 0]);
    for address in 0..if sampling == Sampling::Auto { 15_000 } else { 3000 } {
        let (size, kept) = (1 << (Random::new(address).draw() % 12), address % keep == 0);
        truth = [truth[0] + size, truth[1] + size * u64::from(kept)];
        harness.time += SECOND / 1_000_000;
        let Some(used) = sampler.sample(size, || mean) else { continue };
        let by = Caller { thread: ThreadId(0), calls: 0 };
        harness.ledger.alloc(
            PROCESS,
            harness.time,
            Sample { by, address, size, mean: used.bytes(), refills: None, gated: false },
            StackId::LOST,
        );
        if !kept {
            harness.ledger.apply(PROCESS, harness.time, HeapEvent::Free(by, address));
        }
        for request in harness.ledger.take_requests() {
            if let Request::SetMean(_, bytes) = request {
                mean = sampler::Mean::from_bytes(bytes);
            }
        }
    }
    harness.close();
    let (model, process) = (&harness.model, harness.process());
    assert!(process.is_sampled());
    [(View::Allocated, truth[0]), (View::Live, truth[1])].map(|(view, truth)| {
        let (low, high) = view.total(model, process, None).interval(process.mean);
        (low..=high).contains(&truth)
    })
}

#[test]
fn interval_holds_the_truth_with_many_samples_with_few_under_auto_and_after_thinning() {
    let cases = [
        (Sampling::Every(1000.0), 1 << 20, 10),
        (Sampling::Every(1e6), 1 << 20, 10),
        (Sampling::Auto, 1 << 20, 10),
        (Sampling::Every(100.0), 200, 1),
    ];
    for (sampling, tracked, keep) in cases {
        let runs: Vec<_> = (0..200).map(|seed| covered(sampling, tracked, keep, seed)).collect();
        let hits = [0, 1].map(|view| runs.iter().filter(|run| run[view]).count());
        assert!(
            hits.iter().all(|&hits| hits >= 180),
            "{sampling:?}, {tracked} tracked: {hits:?} of 200"
        );
    }
}

#[test]
fn late_free_spares_a_newer_block_at_its_address() {
    let mut harness = Harness::new(Sampling::All, 0, 0);
    let by = Caller { thread: ThreadId(0), calls: 1 };
    harness.ledger.alloc(
        PROCESS,
        10,
        Sample { by, address: 8, size: 5, mean: 0.0, refills: None, gated: false },
        StackId::LOST,
    );
    harness.ledger.apply(PROCESS, 9, HeapEvent::LateFree(8));
    harness.ledger.write_off(None, 9);
    harness.close();
    assert_eq!(harness.process().heap.live_bytes, 5);
}

#[test]
fn block_inside_realloc_when_the_trace_ends_is_live() {
    for returns_after_the_end in [false, true] {
        let mut harness = Harness::new(Sampling::All, 0, 0);
        let by = Caller { thread: ThreadId(0), calls: 1 };
        let sample = Sample { by, address: 8, size: 5, mean: 0.0, refills: None, gated: false };
        harness.ledger.alloc(PROCESS, 10, sample, StackId::LOST);
        harness.ledger.apply(PROCESS, 11, HeapEvent::Release(by, 8));
        harness.ledger.freeze(PROCESS);
        if returns_after_the_end {
            harness.ledger.apply(PROCESS, 12, HeapEvent::Commit(by.thread));
        }
        harness.close();
        assert_eq!(harness.process().heap.live_bytes, 5);
    }
}

fn exact_sample(gated: bool) -> Sample {
    let by = Caller { thread: ThreadId(1), calls: 0 };
    Sample { by, address: 8, size: 64, mean: 0.0, refills: None, gated }
}

/// The final mean after 20,000 samples of 64 bytes in 20 ms.
fn burst(controller: &mut SamplingController, gated: bool) -> f64 {
    (0..20_000)
        .filter_map(|nth| controller.count_sample(nth * 1000, exact_sample(gated), 1.0))
        .last()
        .unwrap()
}

#[test]
fn gate_that_is_ahead_gets_no_credit_for_samples_yet_to_be_counted() {
    let (mut controller, taken) = (SamplingController::new(0), INITIAL_CREDIT as u64 + 400);
    let mut credit = INITIAL_CREDIT - taken as i64;
    for count in 1..=taken {
        controller.count_sample(0, exact_sample(true), 1.0);
        credit = controller.update_credit(0, false).map_or(credit, |it| it.applied_to(credit));
        // It may be 600 samples ahead of an empty bucket, and has taken 400 of those.
        assert!(
            credit <= 200 || count > INITIAL_CREDIT as u64 && credit < 600,
            "{credit} at {count}"
        );
    }
    assert_eq!(credit, 599, "the debt is cleared once all is counted");
}

#[test]
fn credit_for_lost_samples_comes_back_and_a_quiet_gate_is_left_alone() {
    let (mut controller, mut credit) = (SamplingController::new(0), -700);
    controller.count_sample(0, exact_sample(true), 1.0);
    for update in (1..50).map(|tenth| controller.update_credit(tenth * SECOND / 10, true)) {
        credit = update.unwrap().applied_to(credit);
    }
    // The first update grants the 600, and 1,500 a second are repaid.
    assert_eq!((credit, controller.update_credit(6 * SECOND, true)), (-700 + 600 + 7350, None));
}

#[test]
fn auto_returns_to_exact_when_the_program_calms_down() {
    let mut controller = SamplingController::new(0);
    assert!(burst(&mut controller, false) > 1000.0);
    assert_eq!(
        (1..30).filter_map(|second| controller.adjust(second * SECOND, 0)).last(),
        Some(0.0)
    );
}

#[test]
fn gate_takes_fewer_samples_and_keeps_to_a_thinning_while_the_heap_is_large() {
    let mut controller = SamplingController::new(0);
    assert!(burst(&mut controller, true) > 4.0 * burst(&mut SamplingController::new(0), false));
    controller.note_thinning(5000.0, 1000);
    let mut last = |from, live| {
        (from..from + 30).filter_map(|second| controller.adjust(second * SECOND, live)).last()
    };
    assert_eq!([last(1, 900), last(31, 100)], [Some(5000.0), Some(0.0)]);
}
