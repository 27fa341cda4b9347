//! The ledger and the model together, against a plain reckoning of random histories.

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
struct Books {
    ledger: Ledger,
    model: Model,
    time: Nanos,
}

impl Books {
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

    fn close(&mut self) -> (&Model, &Process) {
        self.ledger.close_all(self.time);
        self.tick();
        (&self.model, self.model.process(PROCESS).unwrap())
    }
}

#[derive(Clone, Debug)]
enum Act {
    Alloc { stack: u32, size: u64 },
    Free,
    Realloc { fails: bool },
    LateFree,
    Exit,
    Tick,
}

/// Each act has a thread and an address. Few of both, so that they collide.
fn histories() -> impl Strategy<Value = Vec<(u32, u64, Act)>> {
    let act = prop_oneof![
        16 => (0..StackId::ROOTS, 0..5000u64).prop_map(|(stack, size)| Act::Alloc { stack, size }),
        10 => Just(Act::Free),
        4 => any::<bool>().prop_map(|fails| Act::Realloc { fails }),
        2 => Just(Act::LateFree),
        1 => Just(Act::Exit),
        2 => Just(Act::Tick),
    ];
    vec((0..THREADS, 1..24u64, act), 0..200)
}

type Totals = BTreeMap<(ThreadId, StackId), (u64, u64)>;

/// What each view should hold, worked out block by block.
#[derive(Default)]
struct Reckoning {
    live: BTreeMap<u64, (Caller, StackId, u64)>,
    exited: BTreeSet<ThreadId>,
    views: BTreeMap<&'static str, Totals>,
    highest: u64,
}

impl Reckoning {
    fn add(&mut self, view: View, (by, stack, size): (Caller, StackId, u64)) {
        let total =
            self.views.entry(view.name()).or_default().entry((by.thread, stack)).or_default();
        *total = (total.0 + 1, total.1 + size);
    }

    fn free(&mut self, address: u64, by: Option<Caller>) {
        let Some(block) = self.live.remove(&address) else { return };
        let crossed = by.is_some_and(|by| by.thread != block.0.thread);
        let views = [
            (View::Freed, true),
            (View::Temporary, by == Some(block.0)),
            (View::CrossThread, crossed),
            (View::HandedOff, crossed && self.exited.contains(&block.0.thread)),
        ];
        views.into_iter().filter(|view| view.1).for_each(|view| self.add(view.0, block));
    }

    fn alloc(&mut self, address: u64, block: (Caller, StackId, u64)) {
        self.free(address, None);
        self.live.insert(address, block);
        self.add(View::Allocated, block);
        let bytes = self.live.values().map(|block| block.2).sum();
        if bytes > self.highest {
            self.highest = bytes;
            self.note_live(View::Peak);
        }
    }

    fn note_live(&mut self, view: View) {
        self.views.remove(view.name());
        for block in self.live.clone().into_values() {
            if view != View::Outlived || self.exited.contains(&block.0.thread) {
                self.add(view, block);
            }
        }
    }
}

fn play(history: &[(u32, u64, Act)], books: &mut Books, mean: f64) -> Reckoning {
    let (mut truth, mut calls) = (Reckoning::default(), [0; THREADS as usize]);
    for &(index, address, ref act) in history {
        let thread = ThreadId(index);
        if truth.exited.contains(&thread) {
            continue;
        }
        books.time += 1;
        calls[index as usize] += u32::from(matches!(act, Act::Alloc { .. }));
        let (by, time) = (Caller { thread, calls: calls[index as usize] }, books.time);
        let mut apply = |event| books.ledger.apply(PROCESS, time, event);
        match *act {
            Act::Alloc { stack, size } => {
                books.ledger.alloc(
                    PROCESS,
                    time,
                    Sample { by, address, size, mean, refills: None, gated: false },
                    StackId(stack),
                );
                truth.alloc(address, (by, StackId(stack), size));
            }
            Act::Free => {
                apply(HeapEvent::Free(by, address));
                truth.free(address, Some(by));
            }
            Act::Realloc { fails } => {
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
            Act::LateFree => {
                apply(HeapEvent::LateFree(address));
                truth.free(address, None);
            }
            Act::Exit => {
                books.ledger.thread_exit(PROCESS, thread, 0);
                books.model.apply(recording::ThreadExit { id: thread, time }.into()).unwrap();
                truth.exited.insert(thread);
            }
            Act::Tick => books.tick(),
        }
    }
    [View::Live, View::Outlived].into_iter().for_each(|view| truth.note_live(view));
    truth
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_view_of_an_exact_history_is_right(history in histories()) {
        let mut books = Books::new(Sampling::All, 0, 0);
        let mut truth = play(&history, &mut books, 0.0);
        let (model, process) = books.close();
        // An empty heap has no peak to speak of.
        for view in View::ALL.into_iter().filter(|&view| view != View::Peak || truth.highest > 0) {
            let rows = view.rows(model, process, None).map(|it| ((it.thread, it.stack), (it.amount.blocks, it.amount.bytes)));
            prop_assert_eq!(rows.collect::<Totals>(), truth.views.remove(view.name()).unwrap_or_default(), "{:?}", view);
        }
    }

    #[test]
    fn sampled_block_is_freed_at_most_once_and_allocated_is_freed_plus_live(history in histories(), tracked in 4..40usize) {
        let mut books = Books::new(Sampling::Every(2000.0), tracked, 0);
        let truth = play(&history, &mut books, 2000.0);
        books.tick();
        let tally = |amount: Amount| (amount.blocks, amount.bytes);
        for cell in books.model.process(PROCESS).unwrap().heap.cells.values() {
            prop_assert_eq!(tally(cell.allocated), tally(cell.freed + cell.live()));
        }
        let by = Caller { thread: ThreadId(0), calls: u32::MAX };
        for &address in truth.live.keys().chain(truth.live.keys()) {
            books.ledger.apply(PROCESS, books.time, HeapEvent::Free(by, address));
        }
        for cell in books.close().1.heap.cells.values() {
            prop_assert_eq!(tally(cell.allocated), tally(cell.freed));
        }
    }
}

/// Whether the intervals of `allocated` and `live` hold the truth, for a program that allocates a
/// million blocks a second and keeps every `keep`th.
fn covered(sampling: Sampling, tracked: usize, keep: u64, seed: u64) -> [bool; 2] {
    let mut books = Books::new(sampling, tracked, seed);
    let mut mean =
        sampler::Mean::from_bytes(if let Sampling::Every(mean) = sampling { mean } else { 0.0 });
    let (mut sampler, mut truth) = (Sampler::new(!seed, mean), [0, 0]);
    for address in 0..if sampling == Sampling::Auto { 15_000 } else { 3000 } {
        let (size, kept) = (1 << (Random::new(address).draw() % 12), address % keep == 0);
        truth = [truth[0] + size, truth[1] + size * u64::from(kept)];
        books.time += SECOND / 1_000_000;
        let Some(used) = sampler.sample(size, || mean) else { continue };
        let by = Caller { thread: ThreadId(0), calls: 0 };
        books.ledger.alloc(
            PROCESS,
            books.time,
            Sample { by, address, size, mean: used.bytes(), refills: None, gated: false },
            StackId::LOST,
        );
        if !kept {
            books.ledger.apply(PROCESS, books.time, HeapEvent::Free(by, address));
        }
        for request in books.ledger.take_requests() {
            if let Request::SetMean(_, bytes) = request {
                mean = sampler::Mean::from_bytes(bytes);
            }
        }
    }
    let (model, process) = books.close();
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
    let mut books = Books::new(Sampling::All, 0, 0);
    let by = Caller { thread: ThreadId(0), calls: 1 };
    books.ledger.alloc(
        PROCESS,
        10,
        Sample { by, address: 8, size: 5, mean: 0.0, refills: None, gated: false },
        StackId::LOST,
    );
    books.ledger.apply(PROCESS, 9, HeapEvent::LateFree(8));
    books.ledger.write_off(None, 9);
    assert_eq!(books.close().1.heap.live_bytes, 5);
}

fn exact_sample(gated: bool) -> Sample {
    let by = Caller { thread: ThreadId(1), calls: 0 };
    Sample { by, address: 8, size: 64, mean: 0.0, refills: None, gated }
}

/// The last mean that 20,000 samples of 64 bytes in 20 ms lead to.
fn burst(budget: &mut Budget, gated: bool) -> f64 {
    (0..20_000).filter_map(|nth| budget.spend(nth * 1000, exact_sample(gated), 1.0)).last().unwrap()
}

#[test]
fn gate_that_is_ahead_gets_no_credit_for_samples_yet_to_be_counted() {
    let (mut budget, taken) = (Budget::new(0), 1400);
    let mut credit = FIRST_CREDIT - taken as i64;
    for time in (0..taken).map(|nth| nth * 1000) {
        budget.spend(time, exact_sample(true), 1.0);
        credit = budget.renew_credit(time, false).map_or(credit, |it| it.applied_to(credit));
        assert!(credit <= 150, "{credit} at {time}");
    }
    assert!(credit > 140, "the debt is cleared once all is counted: {credit}");
}

#[test]
fn credit_for_lost_samples_comes_back_and_a_quiet_gate_is_left_alone() {
    let (mut budget, mut credit) = (Budget::new(0), -700);
    budget.spend(0, exact_sample(true), 1.0);
    for renewal in (1..50).map(|tenth| budget.renew_credit(tenth * SECOND / 10, true)) {
        credit = renewal.unwrap().applied_to(credit);
    }
    assert_eq!((credit, budget.renew_credit(6 * SECOND, true)), (1149, None));
}

#[test]
fn auto_returns_to_exact_when_the_program_calms_down() {
    let mut budget = Budget::new(0);
    assert!(burst(&mut budget, false) > 1000.0);
    assert_eq!((1..30).filter_map(|second| budget.review(second * SECOND, 0)).last(), Some(0.0));
}

#[test]
fn gate_takes_fewer_samples_and_keeps_to_a_thinning_while_the_heap_is_large() {
    let mut budget = Budget::new(0);
    assert!(burst(&mut budget, true) > 4.0 * burst(&mut Budget::new(0), false));
    budget.note_thinning(5000.0, 1000);
    let mut last =
        |from, live| (from..from + 30).filter_map(|it| budget.review(it * SECOND, live)).last();
    assert_eq!([last(1, 900), last(31, 100)], [Some(5000.0), Some(0.0)]);
}
