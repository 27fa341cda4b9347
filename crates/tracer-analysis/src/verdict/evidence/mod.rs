//! The numbers that the rules decide on, gathered from the model. Nothing here has a threshold.
//!
//! All of it is plain data, so a test of a rule needs no model.

mod attribution;
mod blocks;
mod history;
mod kernel;
mod mappings;
mod proof;
mod resident;
mod working_life;

use tracer_format::{
    amount::Amount,
    ids::Nanos,
    model::{Model, Process},
    recording::{Fate, GaugeKind, Layer, Limit, Memory, Origin},
};

pub use self::{
    attribution::Attribution,
    blocks::{BlockEvidence, HeapEvidence, PoolEvidence, ThreadExit, WholeHeap},
    history::{Curve, History, Level, SEGMENTS},
    kernel::{CgroupEvidence, CgroupGrowth, LongestTraced, PageEvidence},
    mappings::{BackingEvidence, MappingEvidence},
    proof::{ProofEvidence, Proved},
    resident::ResidentEvidence,
    working_life::WorkingLife,
};
use crate::{
    accounting::Accounting,
    coverage::{BlindSpot, DataGap},
    exclusions::Exclusions,
    languages::LanguageRuntime,
    view::Row,
};

pub struct Evidence<'a> {
    pub process: ProcessEvidence,
    pub heap: HeapEvidence<'a>,
    pub pools: Vec<PoolEvidence<'a>>,
    pub mappings: MappingEvidence<'a>,
    pub resident: ResidentEvidence,
    pub pages: PageEvidence,
    pub cgroup: Option<CgroupEvidence>,
    /// Present if the heap was inspected.
    pub proof: Option<ProofEvidence<'a>>,
}

impl<'a> Evidence<'a> {
    pub fn gather(
        model: &'a Model,
        process: &'a Process,
        exclusions: &Exclusions,
        accounting: Option<Accounting>,
        longest_traced: &LongestTraced,
    ) -> Self {
        let source = Source { model, process, exclusions, accounting };
        Self {
            process: ProcessEvidence::gather(&source),
            heap: HeapEvidence::gather(&source),
            pools: process.pools.iter().map(|&pool| PoolEvidence::gather(&source, pool)).collect(),
            mappings: MappingEvidence::gather(&source),
            resident: ResidentEvidence::gather(&source),
            pages: PageEvidence::gather(&source),
            cgroup: CgroupEvidence::gather(&source, longest_traced),
            proof: process.inspection.as_ref().map(|it| ProofEvidence::gather(&source, it)),
        }
    }
}

/// A number of bytes with its 95% confidence interval.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub bytes: u64,
    pub low: u64,
    pub high: u64,
}

impl Estimate {
    pub fn of(amount: Amount, sampling_mean: f64) -> Self {
        let (low, high) = amount.interval(sampling_mean);
        Self { bytes: amount.bytes, low, high }
    }
}

/// How the process began and ended, how well it was traced, and how much it grew.
#[derive(Default)]
pub struct ProcessEvidence {
    pub started: Nanos,
    /// For how long the process was traced, and for how long its heap was.
    pub duration: Nanos,
    pub heap_window: Nanos,
    /// The middle of `heap_window`.
    pub halfway: Nanos,
    /// It was traced from its `exec`, so none of its memory is older than the window.
    pub traced_from_exec: bool,
    /// It exited by itself, with its heap traced to the end.
    pub exited: bool,
    pub replaced_by_exec: bool,
    /// When the recording was cut, if the process was running then.
    pub cut_at: Option<Nanos>,
    pub blind_spot: Option<BlindSpot>,
    pub data_gap: Option<DataGap>,
    pub has_caveats: bool,
    pub runtime: Option<LanguageRuntime>,
    /// It has a heap of its own, but calls `malloc` too, as a Go program does through cgo.
    pub has_native_blocks: bool,
    /// It read or wrote a file, pipe or socket, so it was not idle.
    pub has_done_io: bool,
    pub growth: MemoryGrowth,
    pub is_snapshot: bool,
    /// The trace inspected heaps, though perhaps not this one.
    pub trace_has_inspections: bool,
    /// Why an inspection of this process was left out, or has failed.
    pub not_inspected: Option<String>,
}

/// How much each of the kernel's figures rose while the heap was traced.
#[derive(Clone, Copy, Default)]
pub struct MemoryGrowth {
    pub resident: u64,
    pub anonymous: u64,
    /// Private writable address space, touched or not.
    pub data: u64,
}

impl ProcessEvidence {
    fn gather(source: &Source) -> Self {
        let Source { model, process, .. } = source;
        let heap_window = model.heap_window(process);
        let end = process.started.saturating_add(heap_window);
        let growth = |figure: fn(&Memory) -> u64| {
            let mut readings = process.memory.iter().take_while(|it| it.time <= end).map(figure);
            let first = readings.next().unwrap_or(0);
            readings.last().unwrap_or(0).saturating_sub(first)
        };
        Self {
            started: process.started,
            duration: model.end_of(process).saturating_sub(process.started),
            heap_window,
            halfway: source.halfway(),
            traced_from_exec: process.origin == Origin::Executed && !process.has_heap_gap(),
            exited: matches!(process.fate, Some(Fate::Exited(_))) && !process.has_heap_gap(),
            replaced_by_exec: process.fate == Some(Fate::Replaced),
            cut_at: model.is_truncated_during(process).then_some(model.now),
            blind_spot: BlindSpot::of(model, process),
            data_gap: DataGap::of(model, process),
            trace_has_inspections: model.has_inspections,
            is_snapshot: model.snapshot.is_some(),
            not_inspected: process.not_inspected.clone(),
            runtime: LanguageRuntime::of(process),
            has_caveats: !process.caveats.is_empty(),
            has_native_blocks: process.caveats.iter().any(|it| it.limit == Limit::GoHeap)
                && model.has_allocated(process),
            has_done_io: matches!(&process.readings[..], [first, .., last] if last.written > first.written)
                || kernel::rise(process, GaugeKind::ReadBytes).is_some_and(|bytes| bytes > 0),
            growth: MemoryGrowth {
                resident: growth(|memory| memory.resident),
                anonymous: growth(|memory| memory.anonymous),
                data: growth(|memory| memory.data),
            },
        }
    }
}

/// What evidence is gathered from.
struct Source<'a, 'b> {
    model: &'a Model,
    process: &'a Process,
    exclusions: &'b Exclusions,
    accounting: Option<Accounting>,
}

impl<'a> Source<'a, '_> {
    /// What is live in a layer, without the excluded blocks and those that are known to be freed later.
    fn live(&self, layer: Layer) -> Vec<Row> {
        let sites = self.process.layer_totals(layer).sites.iter();
        let rows = sites.map(|(&(thread, stack), site)| Row {
            thread,
            stack,
            amount: site.left_behind(),
            layer,
        });
        rows.filter(|row| !row.amount.is_empty() && !self.exclusions.covers(row)).collect()
    }

    fn history(&self, layer: Layer) -> History<'a> {
        History::gather(self.model, self.process, layer)
    }

    fn halfway(&self) -> Nanos {
        self.process.started + self.model.heap_window(self.process) / 2
    }
}
