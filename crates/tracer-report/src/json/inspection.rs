//! The keys that a process has if its heap was inspected.

use serde_json::{Value, json};
use tracer_format::model::{Inspection, Process};

use super::{amount, seconds};
use crate::Options;

/// How many types and holders are listed, unless `--top` asks for more.
const MIN_LISTED: usize = 100;

pub fn add_to(value: &mut Value, process: &Process, options: &Options) {
    if let Some(reason) = &process.not_inspected {
        value["not_inspected"] = json!(reason);
    }
    let Some(inspection @ Inspection { summary, .. }) = &process.inspection else { return };
    let listed = options.top.max(MIN_LISTED);
    let types = inspection.types.iter().take(listed).map(|it| {
        let leaked = amount(it.leaked, 0.0);
        json!({ "name": it.name, "blocks": it.all.blocks, "bytes": it.all.bytes, "leaked": leaked })
    });
    let holders = inspection.roots().into_iter().take(listed).map(|root| {
        let (path, retained) = (inspection.main_path(root), root.retained);
        json!({ "path": path, "blocks": retained.blocks, "bytes": retained.bytes })
    });
    (value["leaked"], value["reachable"]) =
        (amount(summary.leaked, 0.0), amount(summary.reachable, 0.0));
    (value["types"], value["holders"]) = (types.collect(), holders.collect());
    value["inspection"] = json!({
        "finds_all_leaks": summary.doubt_about_leaks().is_none(),
        "doubts": summary.doubts.iter().map(|doubt| doubt.text.as_str()).collect::<Value>(),
        "free": summary.free.map(|it| json!({ "bytes": it.bytes, "resident": it.resident })),
        "stopped_seconds": seconds(summary.pause),
    });
}
