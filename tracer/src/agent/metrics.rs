//! Prometheus metrics. No label holds a pid, so restarting a process creates no new series.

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
use tracer_report::pprof::CONTAINER_LABEL;

use crate::session::ProcessExit;

/// Only this many groups, the largest by resident memory, get their own series. The rest are summed
/// under [`OTHERS`].
const MAX_GROUPS: usize = 100;
const OTHERS: &str = "[others]";

/// Counters of the agent's own activity. All other metrics are computed from the model.
pub struct Counters {
    registry: Registry,
    exits: IntCounterVec,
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
        // A series must already exist at zero for its first increase to show in `rate()`.
        let labelled = |name, help, label, values: &[&str]| {
            let counters =
                registered(&registry, IntCounterVec::new(options(name, help), &[label]))?;
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            Result::Ok(counters)
        };
        Ok(Self {
            exits: labelled(
                "process_ends_total",
                "Traced processes that have ended.",
                "cause",
                &["exit", "signal", "oom", "unknown"],
            )?,
            refusals: labelled(
                "requests_refused_total",
                "Requests that were refused.",
                "reason",
                &["unauthorized", "too_large", "too_slow", "busy"],
            )?,
            recording_errors: plain(
                "recording_errors_total",
                "Recordings that could not be created or finished.",
            )?,
            pushed: plain("push_sent_total", "Profiles that the server has accepted.")?,
            push_failures: plain("push_failures_total", "Attempts to push that failed.")?,
            push_drops: labelled(
                "push_dropped_total",
                "Profiles that were dropped without being pushed.",
                "reason",
                &["queue_full", "refused", "retries"],
            )?,
            registry,
        })
    }

    pub fn count_exit(&self, exit: &ProcessExit) {
        let cause = match exit.fate {
            _ if exit.out_of_memory => "oom",
            Fate::Exited(_) => "exit",
            Fate::Killed(_) => "signal",
            Fate::Replaced | Fate::Unknown => "unknown",
        };
        self.exits.with_label_values(&[cause]).inc();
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

/// The running processes that have the same name and container.
struct Group<'a> {
    /// The values of the labels for the process and the container.
    labels: [String; 2],
    processes: Vec<&'a Process>,
}

fn groups(model: &Model) -> Vec<Group<'_>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for process in model.processes().filter(|process| process.ended.is_none()) {
        let labels = [process.name.clone(), process.container_label().unwrap_or_default()];
        groups.entry(labels).or_default().push(process);
    }
    let mut groups: Vec<_> =
        groups.into_iter().map(|(labels, processes)| Group { labels, processes }).collect();
    groups.sort_by_cached_key(|group| {
        Reverse(group.processes.iter().copied().map(resident).sum::<u64>())
    });
    let rest: Vec<_> =
        groups.drain(groups.len().min(MAX_GROUPS)..).flat_map(|group| group.processes).collect();
    groups.extend(
        (!rest.is_empty())
            .then(|| Group { labels: [OTHERS.into(), String::new()], processes: rest }),
    );
    groups
}

/// A gauge that is summed over the processes of each group.
struct GroupGauge {
    name: &'static str,
    help: &'static str,
    /// One process's contribution.
    value: fn(&Model, &Process) -> Option<u64>,
}

/// Returns `None` for a heap that is not being traced, because a zero or the last known value would
/// be mistaken for a current one.
fn heap(model: &Model, process: &Process, view: View) -> Option<Amount> {
    process.is_current().then(|| view.total(model, process, None))
}

fn running_threads(model: &Model, process: &Process) -> Option<u64> {
    Some(model.threads(process).filter(|thread| !thread.exited()).count() as u64)
}

const GROUP_GAUGES: [GroupGauge; 10] = [
    GroupGauge {
        name: "processes",
        help: "Traced processes that are running.",
        value: |_, _| Some(1),
    },
    GroupGauge {
        name: "processes_relieved",
        help: "Processes whose heap tracing has ended early.",
        value: |_, process| Some(process.heap_ended.is_some().into()),
    },
    GroupGauge {
        name: "processes_without_heap",
        help: "Processes whose heap is not traced, for any reason.",
        value: |_, process| Some((!process.is_current()).into()),
    },
    GroupGauge {
        name: "threads",
        help: "Threads that have been seen and have not exited.",
        value: running_threads,
    },
    GroupGauge {
        name: "resident_bytes",
        help: "Resident memory.",
        value: |_, process| Some(resident(process)),
    },
    GroupGauge {
        name: "heap_live_bytes",
        help: "Bytes allocated while traced, and not yet freed.",
        value: |model, process| Some(heap(model, process, View::Live)?.bytes),
    },
    GroupGauge {
        name: "heap_live_blocks",
        help: "Blocks allocated while traced, and not yet freed.",
        value: |model, process| Some(heap(model, process, View::Live)?.blocks),
    },
    GroupGauge {
        name: "heap_outlived_bytes",
        help: "Live bytes allocated by threads that have exited.",
        value: |model, process| Some(heap(model, process, View::Outlived)?.bytes),
    },
    GroupGauge {
        name: "heap_allocated_bytes",
        help: "Bytes allocated while traced, freed or not.",
        value: |model, process| Some(heap(model, process, View::Allocated)?.bytes),
    },
    GroupGauge {
        name: "probe_cost_seconds",
        help: "The CPU time that the probes have cost the processes.",
        value: |_, process| Some(process.overhead / SECOND),
    },
];

pub fn write(
    model: &Model,
    counters: &Counters,
    recordings_bytes: u64,
    out: &mut impl Write,
) -> Result<()> {
    let registry = Registry::new();
    let gauges = |name, help, labels: &[&str]| {
        registered(&registry, GaugeVec::new(options(name, help), labels))
    };
    let groups = groups(model);
    for GroupGauge { name, help, value } in GROUP_GAUGES {
        let gauge = gauges(name, help, &["process", CONTAINER_LABEL])?;
        for Group { labels, processes } in &groups {
            for part in processes.iter().filter_map(|process| value(model, process)) {
                gauge.with_label_values(labels).add(part as f64);
            }
        }
    }
    let help = "Bytes of growth explained by verdicts of this kind.";
    let verdicts = gauges("verdict_bytes", help, &["process", CONTAINER_LABEL, "kind"])?;
    for Group { labels: [name, container], processes } in &groups {
        for assessment in processes
            .iter()
            .filter(|process| process.heap_ended.is_none())
            .map(|process| Assessment::of(model, process, &[]))
        {
            let verdict = assessment.verdict();
            let bytes = if verdict.kind == Kind::NoGrowth { 0 } else { verdict.bytes };
            verdicts.with_label_values(&[name, container, verdict.kind.name()]).add(bytes as f64);
        }
    }
    let running = gauges("traced_processes", "All traced processes that are running.", &[])?;
    running
        .with_label_values::<&str>(&[])
        .set(groups.iter().map(|group| group.processes.len()).sum::<usize>() as f64);
    let version = gauges("build_info", "The version of the agent.", &["version"])?;
    version.with_label_values(&[&model.start.tracer_version]).set(1.0);
    let size = gauges("recordings_bytes", "The total size of the rolling recordings.", &[])?;
    size.with_label_values::<&str>(&[]).set(recordings_bytes as f64);

    let help = "Events, stacks and samples that were lost.";
    let lost = registered(&registry, IntCounterVec::new(options("lost_total", help), &["kind"]))?;
    let events = model.losses.of_events().map(|loss| (loss.key, loss.count));
    for (kind, count) in
        events.into_iter().chain([("stacks", model.losses.stacks), ("samples", model.lost_samples)])
    {
        lost.with_label_values(&[kind]).inc_by(count);
    }
    let missed = options("processes_missed_total", "Processes that ended too soon to be traced.");
    registered(&registry, IntCounter::with_opts(missed))?.inc_by(model.missed());
    TextEncoder::new().encode(&[registry.gather(), counters.registry.gather()].concat(), out)
}
