//! A diff as JSON. `docs/diff.md` describes it, and keys are only ever added.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use serde_json::{Value, json};
use tracer_analysis::{Unit, diff::Change};

use super::{Diff, GrowthResult};
use crate::json::amount;

pub fn write(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let (comparison, unit) = (&diff.comparison, diff.options.unit);
    let number = |it: i128| it.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
    let entry = |change: Change, name: Option<(&str, Value)>| {
        let ([before, after], (low, high)) =
            (change.sides.map(|it| amount(it.amount, it.mean)), change.bounds());
        let mut value = json!({
            "before": before,
            "after": after,
            "change": {
                "bytes": number(change.by(Unit::Bytes)),
                "blocks": number(change.by(Unit::Blocks)),
                "bytes_low": number(low),
                "bytes_high": number(high),
            },
            "changed": change.is_real(unit),
        });
        name.into_iter().for_each(|(key, name)| value[key] = name);
        value
    };
    let functions = comparison
        .functions(unit)
        .into_iter()
        .map(|it| entry(it.change, Some(("function", json!(it.stack.last())))));
    let mut stacks: Vec<_> =
        comparison.stacks.iter().filter(|(_, stack)| stack.change.is_real(unit)).collect();
    stacks.sort_by_key(|(_, stack)| Reverse(stack.change.by(unit)));
    let stacks =
        stacks.into_iter().map(|(names, stack)| entry(stack.change, Some(("stack", json!(names)))));
    let mut report = json!({
        "schema": 1,
        "view": comparison.view.name(),
        "filter": diff.options.filter.describe(),
        "total": entry(comparison.total, None),
        "functions": functions.collect::<Value>(),
        "stacks": stacks.collect::<Value>(),
        "doubts": diff.doubts(),
        "budget": diff.growth.as_ref().map(|GrowthResult { limit, outcome, reason }| {
            json!({ "limit": limit, "outcome": outcome.name(), "reason": reason })
        }),
    });
    if let Some(heaps) = &comparison.heaps {
        (report["leaked"], report["reachable"]) =
            (entry(heaps.leaked, None), entry(heaps.reachable, None));
        let types =
            heaps.types.iter().map(|it| entry(it.change, Some(("name", json!(it.path[0])))));
        let holders =
            heaps.holders.iter().map(|it| entry(it.change, Some(("path", json!(it.path)))));
        (report["types"], report["holders"]) = (types.collect(), holders.collect());
    }
    serde_json::to_writer_pretty(&mut *out, &report)?;
    writeln!(out)
}
