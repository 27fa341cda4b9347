//! Prometheus metrics. No label holds a pid, so a restart makes no new series.

use std::{cmp::Reverse, collections::BTreeMap, io::Write};

use prometheus::{
    Encoder, GaugeVec, IntCounter, IntCounterVec, Opts, Registry, Result, TextEncoder,
    core::Collector,
};
use tracer_analysis::{Assessment, Kind, View};
use tracer_format::{
    amount::Amount,
    ids::SECOND,
    model::{Model, Process},
    recording::Fate,
};

use crate::session::ProcessExit;

/// Programs beyond these, the smallest in resident memory, are summed under one name.
const MAX_GROUPS: usize = 100;
const OTHERS: &str = "[others]";

/// What the agent counts itself.
pub struct Counters {
    registry: Registry,
    ends: IntCounterVec,
    refusals: IntCounterVec,
    pub recording_errors: IntCounter,
    pub pushed: IntCounter,
    pub push_failures: IntCounter,
    push_drops: IntCounterVec,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("tracer")
}

fn registered<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

impl Counters {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let plain = |name, help| registered(&registry, IntCounter::with_opts(options(name, help)));
        // A series has to be there at zero for its first rise to show in a rate.
        let by = |name, help, label, values: &[&str]| {
            let counters =
                registered(&registry, IntCounterVec::new(options(name, help), &[label]))?;
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            Result::Ok(counters)
        };
        Ok(Self {
            ends: by(
                "process_ends_total",
                "Traced processes that have ended.",
                "cause",
                &["exit", "signal", "oom", "unknown"],
            )?,
            refusals: by(
                "requests_refused_total",
                "Requests that were turned away.",
                "reason",
                &["unauthorized", "too_large", "too_slow", "busy"],
            )?,
            recording_errors: plain(
                "recording_errors_total",
                "Recordings that could not be made or finished.",
            )?,
            pushed: plain("push_sent_total", "Profiles that the server has accepted.")?,
            push_failures: plain("push_failures_total", "Attempts to push that failed.")?,
            push_drops: by(
                "push_dropped_total",
                "Profiles that were given up.",
                "reason",
                &["queue_full", "refused", "retries"],
            )?,
            registry,
        })
    }

    pub fn count_end(&self, death: &ProcessExit) {
        let cause = match death.fate {
            _ if death.out_of_memory => "oom",
            Fate::Exited(_) => "exit",
            Fate::Killed(_) => "signal",
            Fate::Replaced | Fate::Unknown => "unknown",
        };
        self.ends.with_label_values(&[cause]).inc();
    }

    pub fn count_refusal(&self, reason: &str) {
        self.refusals.with_label_values(&[reason]).inc();
    }

    pub fn count_drop(&self, reason: &str) {
        self.push_drops.with_label_values(&[reason]).inc();
    }
}

fn resident(process: &Process) -> u64 {
    process.memory.last().map_or(0, |memory| memory.resident)
}

/// The running processes by name and container.
fn groups(model: &Model) -> Vec<([String; 2], Vec<&Process>)> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for process in model.processes().filter(|process| process.ended.is_none()) {
        let labels = [process.name.clone(), process.container_label().unwrap_or_default()];
        groups.entry(labels).or_default().push(process);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_cached_key(|group| Reverse(group.1.iter().map(|it| resident(it)).sum::<u64>()));
    let rest: Vec<_> = groups.drain(groups.len().min(MAX_GROUPS)..).flat_map(|it| it.1).collect();
    groups.extend((!rest.is_empty()).then(|| ([OTHERS.into(), String::new()], rest)));
    groups
}

/// A name, its help, and a process's part in it. A heap that is not traced has no figure: a zero or
/// its last one would pass for the present.
type Gauge = (&'static str, &'static str, fn(&Model, &Process) -> Option<u64>);

fn heap(model: &Model, process: &Process, view: View) -> Option<Amount> {
    process.is_current().then(|| view.total(model, process, None))
}

fn running_threads(model: &Model, process: &Process) -> Option<u64> {
    Some(model.threads(process).filter(|thread| !thread.exited()).count() as u64)
}

#[rustfmt::skip]
const BY_GROUP: [Gauge; 10] = [
    ("processes", "Traced processes that run.", |_, _| Some(1)),
    ("processes_relieved", "Those whose heap probes have come off.",
        |_, it| Some(it.heap_cut.is_some().into())),
    ("processes_without_heap", "Those whose heap is not traced, for any reason.",
        |_, it| Some((!it.is_current()).into())),
    ("threads", "Their threads that have been seen and have not exited.", running_threads),
    ("resident_bytes", "Their resident memory.", |_, it| Some(resident(it))),
    ("heap_live_bytes", "Allocated while traced, and not yet freed.",
        |model, it| Some(heap(model, it, View::Live)?.bytes)),
    ("heap_live_blocks", "The same in blocks.",
        |model, it| Some(heap(model, it, View::Live)?.blocks)),
    ("heap_outlived_bytes", "Live, from threads that have exited.",
        |model, it| Some(heap(model, it, View::Outlived)?.bytes)),
    ("heap_allocated_bytes", "Allocated while traced, freed or not.",
        |model, it| Some(heap(model, it, View::Allocated)?.bytes)),
    ("probe_cost_seconds", "The CPU time that the probes have cost them.",
        |_, it| Some(it.overhead / SECOND)),
];

pub fn write(
    model: &Model,
    counters: &Counters,
    recorded: u64,
    out: &mut impl Write,
) -> Result<()> {
    let registry = Registry::new();
    let gauges = |name, help, labels: &[&str]| {
        registered(&registry, GaugeVec::new(options(name, help), labels))
    };
    let groups = groups(model);
    for (name, help, figure) in BY_GROUP {
        let gauge = gauges(name, help, &["process", "container"])?;
        for (labels, processes) in &groups {
            for part in processes.iter().filter_map(|it| figure(model, it)) {
                gauge.with_label_values(labels).add(part as f64);
            }
        }
    }
    let help = "The bytes that the verdicts of a kind explain.";
    let verdicts = gauges("verdict_bytes", help, &["process", "container", "kind"])?;
    for ([name, container], processes) in &groups {
        for assessment in processes
            .iter()
            .filter(|it| it.heap_cut.is_none())
            .map(|it| Assessment::of(model, it, &[]))
        {
            let verdict = assessment.verdict();
            let bytes = if verdict.kind == Kind::NoGrowth { 0 } else { verdict.bytes };
            verdicts.with_label_values(&[name, container, verdict.kind.name()]).add(bytes as f64);
        }
    }
    let running = gauges("traced_processes", "All traced processes that run.", &[])?;
    running
        .with_label_values::<&str>(&[])
        .set(groups.iter().map(|it| it.1.len()).sum::<usize>() as f64);
    let version = gauges("build_info", "The release of the agent.", &["version"])?;
    version.with_label_values(&[&model.start.tracer_version]).set(1.0);
    let size = gauges("recordings_bytes", "What the rolling recordings take.", &[])?;
    size.with_label_values::<&str>(&[]).set(recorded as f64);

    let help = "Events, stacks and samples that were lost.";
    let lost = registered(&registry, IntCounterVec::new(options("lost_total", help), &["kind"]))?;
    let events = model.losses.of_events().map(|(kind, _, count)| (kind, count));
    for (kind, count) in
        events.into_iter().chain([("stacks", model.losses.stacks), ("samples", model.lost_samples)])
    {
        lost.with_label_values(&[kind]).inc_by(count);
    }
    let missed = options("processes_missed_total", "Processes that ended too soon to be traced.");
    registered(&registry, IntCounter::with_opts(missed))?.inc_by(model.missed());
    TextEncoder::new().encode(&[registry.gather(), counters.registry.gather()].concat(), out)
}
