//! The JSON report. `docs/report.schema.json` describes it, and keys are only ever added.

mod blocks;
mod budgets;
mod inspection;
mod memory;

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};
use tracer_analysis::{Assessment, EventView};
use tracer_format::{
    ids::{Nanos, SECOND},
    model::{Model, Place, Process},
    recording::{Fate, Origin, Sampling},
};

use self::blocks::Blocks;
pub(super) use self::blocks::amount;
use super::Options;

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let losses = &model.losses;
    let lost: Map<_, _> =
        losses.of_events().into_iter().map(|loss| (loss.key.into(), loss.count.into())).collect();
    let mut processes = model.processes().peekable();
    let (assessed, event_views) = (options.assess(model), EventView::all(model));
    let mut listed: Vec<_> = assessed.iter().zip(1u64..).collect();
    listed.sort_by_key(|((process, _), _)| process.id);
    let listed = listed.into_iter().map(|((it, assessment), rank)| {
        let mut value = process(model, it, assessment, options);
        add_events(model, it, &event_views, &mut value);
        value["rank"] = rank.into();
        value
    });
    let listed: Value = listed.collect();
    let mut report = json!({
        "schema": 1,
        "window": {
            "seconds": seconds(model.now.saturating_sub(model.since)),
            "since": seconds(model.since),
            "complete": !model.is_truncated(),
            "started": model.start.unix_seconds,
            "summarized_until": model.summary_end.as_ref().map(|it| seconds(it.time)),
            "sample": match model.start.sampling {
                Sampling::Auto => json!("auto"),
                Sampling::All => json!("all"),
                Sampling::Off => json!("off"),
                Sampling::Every(mean) => json!(mean),
            },
        },
        "trust": {
            "exact": processes.peek().is_some() && processes.all(|it| tracer_analysis::is_exact(model, it)),
            "lost_events": losses.events(),
            "lost_stacks": losses.stacks,
            "lost_samples": model.lost_samples,
            "truncated_stacks": losses.truncated_stacks,
            "guessed_stacks": losses.guessed_stacks,
            "unresolved_frames": model.stacks.unresolved_frames,
            "lost": lost,
        },
        "search": model.scope.as_ref().map(|wanted| json!({
            "wanted": wanted,
            "ended_too_soon": model.missed(),
            "left_out": model.summary_end.as_ref().map_or(0, |it| it.omitted_processes),
        })),
        "view": options.view.name(),
        "layer": options.layer,
        "filter": options.filter.describe(),
        "budgets": budgets::budgets(&options.budget_results(model, &assessed)),
        "suppressions": budgets::suppressions(model, options, &assessed),
        "processes": listed,
    });
    if let Some(snapshot) = model.snapshot {
        report["snapshot"] = json!(if snapshot.of_core_file { "core" } else { "process" });
    }
    serde_json::to_writer_pretty(&mut *out, &report)?;
    writeln!(out)
}

fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / SECOND as f64
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn names(places: &[&Place]) -> Value {
    places.iter().map(|place| place.name.as_str()).collect()
}

fn process(model: &Model, process: &Process, assessment: &Assessment, options: &Options) -> Value {
    let verdict = assessment.verdict();
    let findings = assessment.findings.iter().map(|it| {
        let mut finding = json!({
            "kind": it.kind.name(),
            "bytes": it.bytes,
            "bytes_per_second": it.per_second,
            "summary": it.summary,
            "next": non_empty(&it.next),
            "stack": names(&it.stack),
        });
        it.leaked.into_iter().for_each(|bytes| finding["leaked"] = bytes.into());
        it.test.iter().for_each(|test| finding["test"] = json!(test));
        finding
    });
    let blocks = |pool| Blocks { model, process, pool };
    let pools = process.pools.iter().map(|&pool| {
        let mut value = json!({ "name": model.pools[pool as usize] });
        blocks(Some(pool)).add_to(&mut value);
        value
    });
    let parent = if let Origin::Forked(parent) = process.origin { Some(parent.0) } else { None };
    let mut value = json!({
        "id": process.id.0,
        "pid": process.pid,
        "name": process.name,
        "container": process.container.as_ref().map(|it| {
            json!({ "id": it.id, "runtime": non_empty(&it.runtime), "name": non_empty(&it.name) })
        }),
        "forked_from": parent,
        "engine": process.engine_name(),
        "engine_reason": process.engine.as_ref().map(|it| &it.reason),
        "stopped_seconds": seconds(process.longest_stop),
        "allocators": process.allocators().map(|it| it.name()).collect::<Value>(),
        "exact": tracer_analysis::is_exact(model, process),
        "caveats": tracer_analysis::describe_caveats(model, process),
        "samples": process.heap.samples,
        "sample_mean": process.mean,
        "seconds": seconds(model.life(process)),
        "heap_ended_at": process.heap_ended.map(seconds),
        "overhead_seconds": seconds(process.overhead),
        "end": match process.fate {
            Some(Fate::Exited(status)) => json!({ "kind": "exit", "status": status }),
            Some(Fate::Killed(signal)) => {
                json!({ "kind": "signal", "signal": signal, "out_of_memory": process.out_of_memory })
            }
            Some(Fate::Replaced) => json!({ "kind": "exec" }),
            Some(Fate::Unknown) => json!({ "kind": "unknown" }),
            None if model.is_truncated() => json!({ "kind": "cut" }),
            None => json!({ "kind": if model.complete { "detach" } else { "running" } }),
        },
        "rss": memory::resident(process, assessment),
        "cgroup": memory::cgroup(process),
        "verdict": { "kind": verdict.kind.name(), "summary": verdict.summary, "next": non_empty(&verdict.next) },
        "findings": findings.collect::<Value>(),
        "counted": amount(model.counted(process), if process.counts_calls() { 0.0 } else { process.mean }),
        "set_aside": amount(assessment.exclusions.runtime_total(), process.mean),
        "suppressed": blocks(None).suppressed(assessment),
        "stacks": blocks(options.pool(model)).stacks(assessment, options),
        "pools": pools.collect::<Value>(),
        "events": {},
    });
    blocks(None).add_to(&mut value);
    inspection::add_to(&mut value, process, options);
    value
}

/// Adds the total of each perf event's view to a process and to its threads.
fn add_events(model: &Model, process: &Process, event_views: &[EventView], value: &mut Value) {
    for event_view in event_views {
        let (mut total, mut by_thread) = (0u64, FxHashMap::<_, u64>::default());
        for line in event_view.lines(model, process) {
            total = total.saturating_add(line.value);
            let sum = by_thread.entry(line.thread).or_default();
            *sum = sum.saturating_add(line.value);
        }
        let fields = event_view.fields(process).into_iter().map(|(field, values)| {
            (
                field.to_owned(),
                values
                    .iter()
                    .map(|(value, hits)| json!({ "value": value, "hits": hits }))
                    .collect(),
            )
        });
        value["events"][&event_view.name] = json!({
            "unit": event_view.unit(),
            "total": total,
            "fields": fields.collect::<Map<_, _>>(),
            "kernel_frames_denied": event_view.kernel_frames_denied(),
        });
        for (index, thread) in process.threads.iter().enumerate() {
            value["threads"][index]["events"][&event_view.name] =
                by_thread.get(thread).copied().unwrap_or(0).into();
        }
    }
}
