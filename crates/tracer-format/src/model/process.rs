//! One process: its layers of blocks, and the kernel's memory counters.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use super::{Inspection, LayerTotals};
use crate::{
    escape,
    ids::{Nanos, ProcessId, SHORT_CONTAINER_ID, StackId, ThreadId},
    recording::{
        self, Ages, Allocator, Caveat, Census, Fate, Gauge, GaugeKind, Layer, Limit, Memory,
        Origin, Reading,
    },
};

/// Limits the caveats that carry a text or figure, of which a process could have any number.
const MAX_CAVEATS: usize = 64;

#[derive(Clone)]
pub struct Process {
    pub id: ProcessId,
    pub pid: u32,
    pub name: String,
    pub origin: Origin,
    pub started: Nanos,
    pub ended: Option<Nanos>,
    pub fate: Option<Fate>,
    /// The OOM killer chose this process.
    pub out_of_memory: bool,
    pub container: Option<recording::Container>,
    pub threads: Vec<ThreadId>,
    pub heap: LayerTotals,
    /// Every layer except the heap.
    layers: BTreeMap<Layer, LayerTotals>,
    /// The pools that were probed.
    pub pools: BTreeSet<u32>,
    pub censuses: Vec<Census>,
    pub readings: Vec<Reading>,
    pub gauges: BTreeMap<GaugeKind, Vec<Gauge>>,
    pub ages: Option<Ages>,
    pub inspection: Option<Inspection>,
    /// Why an inspection that was due did not take place.
    pub not_inspected: Option<String>,
    /// When the heap probes were removed, if the process kept running.
    pub heap_ended: Option<Nanos>,
    /// The sampled values of perf events, by source, thread and stack.
    pub profile: BTreeMap<(u32, ThreadId, StackId), u64>,
    /// The hits of each value, by source and field.
    pub fields: BTreeMap<(u32, String), BTreeMap<Option<String>, u64>>,
    pub memory: Vec<Memory>,
    /// The largest sampling mean, or zero if every block was recorded.
    pub mean: f64,
    pub probed: BTreeSet<Allocator>,
    pub engine: Option<recording::Engine>,
    pub runtime: Option<recording::Runtime>,
    /// The longest time for which the process was stopped while its code was patched.
    pub longest_stop: Nanos,
    pub caveats: Vec<Caveat>,
    /// The estimated CPU time that the probes cost the process.
    pub overhead: Nanos,
    /// The allocators that served a block, as a mask of [`Allocator::bit`].
    pub(super) used_allocators: u64,
    /// The process as it was before filtering.
    pub(super) unfiltered: Option<Arc<Self>>,
    /// A filter kept only some of each thread's stacks.
    pub(super) by_function: bool,
    /// The live bytes that a function filter dropped because their stack is lost or truncated.
    pub unattributed_bytes: u64,
}

impl Process {
    pub(super) fn new(record: recording::Process, mean: f64) -> Self {
        Self {
            id: record.id,
            pid: record.pid,
            name: escape::text(record.name),
            origin: record.origin,
            started: record.time,
            ended: None,
            fate: None,
            out_of_memory: false,
            container: None,
            threads: Vec::new(),
            heap: LayerTotals::default(),
            layers: BTreeMap::new(),
            pools: BTreeSet::new(),
            censuses: Vec::new(),
            readings: Vec::new(),
            gauges: BTreeMap::new(),
            ages: None,
            inspection: None,
            not_inspected: None,
            heap_ended: None,
            profile: BTreeMap::new(),
            fields: BTreeMap::new(),
            memory: Vec::new(),
            mean,
            probed: BTreeSet::new(),
            engine: None,
            runtime: None,
            longest_stop: 0,
            caveats: Vec::new(),
            overhead: 0,
            used_allocators: 0,
            unfiltered: None,
            by_function: false,
            unattributed_bytes: 0,
        }
    }

    /// The process as it was before filtering.
    pub fn unfiltered(&self) -> &Self {
        self.unfiltered.as_deref().unwrap_or(self)
    }

    pub fn label(&self) -> String {
        format!("{} ({})", self.name, self.pid)
    }

    /// The container's name, or else its short id.
    pub fn container_label(&self) -> Option<String> {
        self.container.as_ref().map(|it| match it.name.is_empty() {
            true => it.id.chars().take(SHORT_CONTAINER_ID).collect(),
            false => it.name.clone(),
        })
    }

    /// Whether the process is running and its heap is visible and still traced.
    pub fn is_current(&self) -> bool {
        let hidden =
            self.probed.is_empty() || self.caveats.iter().any(|it| it.limit == Limit::GoHeap);
        self.ended.is_none() && self.heap_ended.is_none() && !hidden
    }

    pub fn is_sampled(&self) -> bool {
        self.mean > 0.0
    }

    pub fn is_gated(&self) -> bool {
        self.engine.as_ref().is_some_and(|it| it.gate)
    }

    pub fn engine_name(&self) -> &'static str {
        if self.is_gated() { "gate" } else { "probe" }
    }

    /// Whether exact call counts are available. The gate does not count the calls that it does not
    /// sample, and calls are never counted by function.
    pub fn counts_calls(&self) -> bool {
        !(self.by_function || self.is_gated() && self.is_sampled())
    }

    /// The allocators that served at least one block.
    pub fn allocators(&self) -> impl Iterator<Item = Allocator> {
        self.probed.iter().copied().filter(|allocator| self.used_allocators & allocator.bit() != 0)
    }

    pub fn layer_totals(&self, layer: Layer) -> &LayerTotals {
        static EMPTY: LazyLock<LayerTotals> = LazyLock::new(LayerTotals::default);
        if layer == Layer::Heap { &self.heap } else { self.layers.get(&layer).unwrap_or(&EMPTY) }
    }

    pub fn gauge(&self, kind: GaugeKind) -> &[Gauge] {
        self.gauges.get(&kind).map_or(&[], Vec::as_slice)
    }

    pub fn all_layers(&self) -> impl Iterator<Item = (Layer, &LayerTotals)> {
        [(Layer::Heap, &self.heap)]
            .into_iter()
            .chain(self.layers.iter().map(|(&layer, layer_totals)| (layer, layer_totals)))
    }

    pub(super) fn layer_totals_mut(&mut self, layer: Layer) -> &mut LayerTotals {
        if layer == Layer::Heap { &mut self.heap } else { self.layers.entry(layer).or_default() }
    }

    pub(super) fn footprint(&self) -> usize {
        let series = size_of_val(&self.memory[..])
            + size_of_val(&self.censuses[..])
            + size_of_val(&self.readings[..])
            + self.gauges.values().map(|series| size_of_val(&series[..])).sum::<usize>();
        let all_layers: usize =
            self.all_layers().map(|(_, layer_totals)| layer_totals.footprint()).sum();
        let inspection = self.inspection.as_ref().map_or(0, Inspection::footprint);
        // B-tree nodes and vectors are about half full.
        2 * (size_of::<Self>() + all_layers + series + inspection + self.profile.len() * 32)
    }

    pub(super) fn set_container(&mut self, container: recording::Container) {
        let [id, runtime, name] =
            [&container.id, &container.runtime, &container.name].map(escape::text);
        self.container = Some(recording::Container { id, runtime, name, ..container });
    }

    /// Whether the heap went untraced for a part of the window, because its probes were off.
    pub fn has_heap_gap(&self) -> bool {
        self.heap_ended.is_some() || self.caveats.iter().any(|it| it.limit == Limit::ProbedInTurns)
    }

    pub(super) fn add_caveat(&mut self, mut caveat: Caveat) {
        if let Limit::NotProbed(reason) = &mut caveat.limit {
            *reason = escape::text(&reason);
        }
        if caveat.limit == Limit::ProbedInTurns {
            self.heap_ended = None;
        }
        let has_detail = matches!(caveat.limit, Limit::NotProbed(_) | Limit::TooCostly(_));
        let has_room = !has_detail || self.caveats.len() < MAX_CAVEATS;
        if has_room && self.caveats.iter().all(|known| known.limit != caveat.limit) {
            self.caveats.push(caveat);
        }
    }

    pub(super) fn add_samples(&mut self, samples: recording::Samples) {
        for weight in samples.weights {
            let sum =
                self.profile.entry((samples.source, weight.thread, weight.stack)).or_default();
            *sum = sum.saturating_add(weight.value);
        }
    }

    pub(super) fn add_fields(&mut self, fields: recording::Fields) {
        let values = self.fields.entry((fields.source, escape::text(fields.field))).or_default();
        for new in fields.values {
            let hits = values.entry(new.value.map(escape::text)).or_default();
            *hits = hits.saturating_add(new.hits);
        }
    }
}
