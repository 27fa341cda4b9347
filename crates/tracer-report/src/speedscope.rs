//! A file for speedscope, with a profile for each process or thread.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use rustc_hash::FxHashMap;
use serde_json::json;
use tracer_format::model::Model;

use super::{
    Options,
    weights::{WeightedStack, Weights},
};

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let weights = Weights::new(model, options);
    let (view, unit) = (weights.view(), weights.unit());
    let unit = if matches!(unit, "bytes" | "microseconds") { unit } else { "none" };
    let (mut frames, mut numbers, mut profiles) = (Vec::new(), FxHashMap::default(), Vec::new());
    for process in model.processes() {
        let mut parts: BTreeMap<_, BTreeMap<Vec<usize>, u64>> = BTreeMap::new();
        for WeightedStack { thread, places, value } in weights.stacks(process) {
            let stack = places.into_iter().map(|place| {
                *numbers.entry((&place.name, &place.file)).or_insert_with(|| {
                    frames.push(match place.file.is_empty() {
                        true => json!({ "name": place.name }),
                        false => json!({ "name": place.name, "file": place.file }),
                    });
                    frames.len() - 1
                })
            });
            let sum = parts
                .entry(options.per_thread.then_some(thread))
                .or_default()
                .entry(stack.collect())
                .or_default();
            *sum = sum.saturating_add(value);
        }
        if parts.is_empty() {
            parts.insert(None, BTreeMap::new());
        }
        profiles.extend(parts.into_iter().map(|(thread, stacks)| {
            let thread =
                thread.map(|it| format!(", {}", model.thread(it).label())).unwrap_or_default();
            json!({
                "type": "sampled",
                "name": format!("{}{thread}: {view}", process.label()),
                "unit": unit,
                "startValue": 0,
                "endValue": stacks.values().copied().fold(0, u64::saturating_add),
                "samples": stacks.keys().collect::<Vec<_>>(),
                "weights": stacks.values().collect::<Vec<_>>(),
            })
        }));
    }
    let file = json!({
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": concat!("tracer@", env!("CARGO_PKG_VERSION")),
        "name": view,
        "shared": { "frames": frames },
        "profiles": profiles,
    });
    serde_json::to_writer(&mut *out, &file)?;
    writeln!(out)
}
