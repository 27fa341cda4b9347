//! A diff as text: the total, and the functions that changed.

use std::io::{self, Write};

use tracer_analysis::{
    Unit,
    diff::{Change, Figure, FunctionChange},
};
use tracer_format::{
    amount::about,
    names::{fit, function, of_type},
    units::{count, counted, size},
};

use super::Diff;
use crate::text::layout::{WIDTH, paragraph, table};

const CALLERS: usize = 2;
const NAME_WIDTH: usize = WIDTH - 42;

/// The row that counts what `--top` has left out.
fn more(all: usize, top: usize) -> Option<Vec<String>> {
    (all > top).then(|| vec![format!("  and {} more (--top shows them)", all - top)])
}

pub fn write(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let (unit, top) = (diff.options.unit, diff.options.top);
    writeln!(out, "{}\n", diff.headline())?;
    let figure = |it: Figure| {
        let value =
            if unit == Unit::Bytes { size(it.amount.bytes) } else { count(it.amount.blocks) };
        format!("{}{value}", about(it.mean > 0.0))
    };
    let row = |name: String, change: Change| {
        let by = if change.is_real(unit) { diff.format_value(change.by(unit)) } else { "-".into() };
        vec![fit(&name, NAME_WIDTH).into(), figure(change.sides[0]), figure(change.sides[1]), by]
    };
    let mut rows = vec![
        ["", "before", "after", "change"].map(String::from).into(),
        row("In all".into(), diff.comparison.total),
    ];
    let heaps = diff.comparison.heaps.as_ref().filter(|_| diff.comparison.is_of_snapshots);
    if let Some(heaps) = heaps {
        rows.extend([row("Reachable".into(), heaps.reachable), row("Leaked".into(), heaps.leaked)]);
        for (noun, changes) in [("Types", &heaps.types), ("Holders", &heaps.holders)] {
            let grown = changes.iter().filter(|it| it.change.by(unit) > 0);
            let shrunk = changes.iter().rev().filter(|it| it.change.by(unit) < 0);
            for (verb, all) in [("grew", Vec::from_iter(grown)), ("shrank", shrunk.collect())] {
                if !all.is_empty() {
                    rows.extend([vec![], vec![format!("{noun} that {verb}")]]);
                }
                let shown = all.iter().take(top);
                rows.extend(shown.map(|it| {
                    row(
                        format!(
                            "  {}",
                            Vec::from_iter(it.path.iter().map(|it| of_type(it))).join(" > ")
                        ),
                        it.change,
                    )
                }));
                rows.extend(more(all.len(), top));
            }
        }
    }
    // The stacks of snapshots are only their types again.
    let functions = if heaps.is_some() { Vec::new() } else { diff.comparison.functions(unit) };
    let (changed, steady): (Vec<_>, Vec<_>) =
        functions.into_iter().partition(|function| function.change.is_real(unit));
    let (grown, mut shrunk): (Vec<_>, Vec<_>) =
        changed.into_iter().partition(|function| function.change.by(unit) > 0);
    shrunk.reverse();
    for (title, functions) in [("Grew", grown), ("Shrank", shrunk)]
        .into_iter()
        .filter(|(_, functions)| !functions.is_empty())
    {
        rows.extend([vec![], vec![title.into()]]);
        for FunctionChange { stack, change, .. } in functions.iter().take(top) {
            let mut names = stack.iter().rev().copied().map(function);
            rows.push(row(format!("  {}", names.next().unwrap_or_default()), *change));
            let callers: Vec<_> =
                names.take(CALLERS).take_while(|it| !it.starts_with(['_', '['])).collect();
            rows.extend((!callers.is_empty()).then(|| {
                vec![fit(&format!("    called from {}", callers.join(" < ")), NAME_WIDTH).into()]
            }));
        }
        rows.extend(more(functions.len(), top));
    }
    table(out, &rows)?;
    let noise = if diff.comparison.total.is_estimated() {
        ", or only within the sampling error"
    } else {
        ""
    };
    writeln!(out)?;
    let steady = (!steady.is_empty())
        .then(|| format!("{} did not change{noise}.", counted(steady.len() as u64, "function")));
    let notes =
        steady.into_iter().chain(diff.options.filter.describe().map(|it| format!("Only {it}.")));
    let notes = notes.chain(diff.doubts().iter().map(|it| format!("Doubt {it}.")));
    notes.chain(diff.verdict()).try_for_each(|note| paragraph(out, &note))
}
