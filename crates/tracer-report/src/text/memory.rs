//! Where resident memory went, what the cgroup holds, and the pools.

use std::io::{self, Write};

use tracer_analysis::{Accounting, Assessment, Kind, View};
use tracer_format::{
    amount::about,
    model::{Model, Process},
    names::fit,
    recording::{CgroupMemory, Layer, Origin},
    units::{duration, size},
};

use super::layout::{paragraph, table};

/// Resident memory is not shown for an ended process whose peak was below this.
const MIN_SHOWN: u64 = 8 << 20;

fn change(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { "-" } else { "" }, size(bytes.unsigned_abs()))
}

pub fn write(
    model: &Model,
    process: &Process,
    assessment: &Assessment,
    out: &mut dyn Write,
) -> io::Result<()> {
    pools(model, process, out)?;
    let peak = tracer_analysis::peak_resident(process).unwrap_or(0);
    if let [first, .., last] = process.memory[..]
        && (process.fate.is_none() || peak >= MIN_SHOWN)
    {
        let from = if process.origin == Origin::Executed {
            "rose".into()
        } else {
            format!("went from {}", size(first.resident))
        };
        let mut text = format!("Resident memory {from} to {}", size(last.resident));
        if peak.saturating_sub(last.resident) > last.resident / 20 {
            text += &format!(", with a peak of {}", size(peak));
        }
        paragraph(
            out,
            &(text
                + &assessment
                    .accounting
                    .map(|it| breakdown(it, process.is_sampled()))
                    .unwrap_or_default()
                + "."),
        )?;
    }
    let outside = assessment.findings.iter().any(|it| it.kind == Kind::OutsideProcess);
    let left = tracer_analysis::time_left(process)
        .filter(|_| process.fate.is_none() && assessment.verdict().kind != Kind::NoGrowth);
    match tracer_analysis::cgroup_readings(process).last() {
        Some(&(_, group)) if outside || left.is_some() || process.out_of_memory => {
            let left =
                left.map(|it| format!(" At this rate it reaches the limit in {}.", duration(it)));
            paragraph(out, &(cgroup(group) + &left.unwrap_or_default()))
        }
        _ => Ok(()),
    }
}

/// Breaks down the change in resident memory. Parts under 2% of the largest part, or under 64 KiB,
/// are omitted.
fn breakdown(accounting: Accounting, is_sampled: bool) -> String {
    let mut parts = accounting.parts();
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes.abs()));
    let min_bytes = (parts[0].bytes.abs() / 50).max(64 << 10);
    let parts = parts.iter().filter(|part| part.bytes.abs() >= min_bytes).map(|part| {
        let is_estimated = is_sampled && ["live_heap", "allocator"].contains(&part.key);
        format!("{} {}{}", part.label, about(is_estimated), change(part.bytes))
    });
    match parts.collect::<Vec<_>>().join(", ") {
        nothing if nothing.is_empty() => nothing,
        parts => format!(". The change is {parts}"),
    }
}

fn cgroup(group: CgroupMemory) -> String {
    let limit = group.limit.map(|it| format!(" of its {}", size(it))).unwrap_or_default();
    let [usage, anonymous, shared, kernel, file] =
        [group.usage, group.anonymous, group.shared, group.kernel, group.file].map(size);
    format!(
        "Its cgroup holds {usage}{limit}: anonymous {anonymous}, tmpfs and shared {shared}, kernel {kernel}, page cache {file}."
    )
}

fn pools(model: &Model, process: &Process, out: &mut dyn Write) -> io::Result<()> {
    if process.pools.is_empty() {
        return Ok(());
    }
    let titles = ["Pools (--layer shows one)", "handed out", "still out", "unused", "stranded"];
    let rows = process.pools.iter().map(|&pool| {
        let total = |view: View| view.total(model, process, Some(pool)).bytes;
        let unused = process.layer_totals(Layer::Cached(pool)).live_bytes;
        let figures = [total(View::Allocated), total(View::Live), unused, total(View::Stranded)];
        [format!("  {}", fit(&model.pools[pool as usize], 44))]
            .into_iter()
            .chain(figures.map(size))
            .collect()
    });
    table(out, &[titles.map(String::from).to_vec()].into_iter().chain(rows).collect::<Vec<_>>())?;
    writeln!(out)
}
