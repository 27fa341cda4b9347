//! What an inspection found in a heap: how much is leaked, its types, and what holds the rest.

use std::io::{self, Write};

use tracer_analysis::{Assessment, View};
use tracer_format::{
    amount::Amount,
    model::{Holder, Inspection, Model, Process},
    names::{self, fit},
    units::{count, counted, size},
};

use super::layout::{WIDTH, paragraph, table};
use crate::Options;

/// A holder with less than this share of the reachable bytes is left out of the tree.
const MIN_HOLDER_DIVISOR: u64 = 100;
/// The tree's depth and the children of each holder, unless `--view retained` was given.
const BRIEF_DEPTH: usize = 4;
const BRIEF_CHILDREN: usize = 2;
const NAME_WIDTH: usize = WIDTH - 40;
const MAX_ROOTS_IN_A_LINE: usize = 2;

pub struct InspectionSection<'a> {
    pub inspection: &'a Inspection,
    pub options: &'a Options,
}

fn type_name(name: &str, max_width: usize) -> String {
    fit(&names::type_within(name, max_width), max_width).into()
}

fn in_blocks(amount: Amount) -> String {
    format!("{} in {}", size(amount.bytes), counted(amount.blocks, "block"))
}

/// One paragraph for the report of a trace, or nothing if no inspection was due.
pub fn summary(process: &Process, assessment: &Assessment, out: &mut dyn Write) -> io::Result<()> {
    let Some(inspection) = &process.unfiltered().inspection else {
        let Some(reason) = &process.not_inspected else { return Ok(()) };
        return paragraph(out, &format!("The heap was not inspected: {reason}."));
    };
    let (leaked, reachable) = (inspection.summary.leaked, inspection.summary.reachable);
    let mut text = match inspection.summary.doubt_about_leaks() {
        _ if !leaked.is_empty() => format!("{} is leaked", in_blocks(leaked)),
        Some(_) => "no leak can be proved".into(),
        None if reachable.is_empty() => return Ok(()),
        None => "nothing is leaked".into(),
    };
    if !reachable.is_empty() {
        text += &format!(", and {} is reachable", size(reachable.bytes));
    }
    let roots = inspection.roots().into_iter().take(MAX_ROOTS_IN_A_LINE);
    let roots = roots
        .map(|it| format!("{} is held by {}", size(it.retained.bytes), names::of_type(&it.name)));
    let roots = roots.collect::<Vec<_>>().join(", ");
    let roots = if roots.is_empty() { roots } else { format!(": {roots} (--view retained)") };
    let is_shown = assessment.verdict().view == Some(View::Leaked);
    let more = if leaked.is_empty() || is_shown { "" } else { " --view leaked lists the leaks." };
    paragraph(out, &format!("In the whole heap, {text}{roots}.{more}"))
}

impl InspectionSection<'_> {
    /// The body of a snapshot's report.
    pub fn write(&self, process: &Process, out: &mut dyn Write) -> io::Result<()> {
        self.totals(process, out)?;
        if self.options.overview || self.options.view == View::Retained {
            self.holders(out)?;
        }
        if self.options.overview || self.options.view != View::Retained {
            self.types(out)?;
        }
        Ok(())
    }

    fn totals(&self, process: &Process, out: &mut dyn Write) -> io::Result<()> {
        let summary = &self.inspection.summary;
        let in_use = summary.leaked + summary.reachable;
        let column = |title: &str, it: Amount| [title.into(), count(it.blocks), size(it.bytes)];
        let bytes_only = |title: &str, bytes| [title.into(), String::new(), size(bytes)];
        let mut columns = vec![["", "  blocks", "  bytes"].map(String::from)];
        if !in_use.is_empty() {
            columns.extend([column("in use", in_use), column("reachable", summary.reachable)]);
            columns.push(
                match summary.leaked.is_empty() && summary.doubt_about_leaks().is_some() {
                    true => ["leaked", "", "unknown"].map(String::from),
                    false => column("leaked", summary.leaked),
                },
            );
        }
        if let Some(free) = summary.free {
            columns.push(bytes_only("free in the allocator", free.bytes));
            columns.push(bytes_only("of that resident", free.resident));
        }
        columns.extend(process.memory.last().map(|it| bytes_only("all resident", it.resident)));
        if in_use.is_empty() && columns.len() == 1 {
            return Ok(());
        }
        let row = |row: usize| columns.iter().map(|column| column[row].clone()).collect();
        let rows = [0, 1, 2].into_iter().filter(|&row| row != 1 || !in_use.is_empty());
        table(out, &rows.map(row).collect::<Vec<_>>())?;
        writeln!(out)
    }

    /// The tree of holders, from the roots inwards.
    pub fn holders(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { inspection, options } = *self;
        let roots = inspection.roots();
        if roots.is_empty() {
            return Ok(());
        }
        let all: Amount = roots.iter().map(|root| root.retained).sum();
        let is_large = |it: &&Holder| it.retained.bytes >= all.bytes / MIN_HOLDER_DIVISOR;
        let (max_depth, max_children) = match options.overview {
            true => (BRIEF_DEPTH, BRIEF_CHILDREN),
            false => (usize::MAX, options.top),
        };
        let shown = roots.iter().copied().take(options.top);
        let shown: Vec<_> = shown.filter(|it| !options.overview || is_large(it)).collect();
        let titles = ["Held by, from the root inwards", "blocks", "retained", "share"];
        let mut rows = vec![titles.map(String::from).to_vec()];
        let mut pending: Vec<_> = shown.iter().rev().map(|&root| (1, root)).collect();
        while let Some((depth, holder)) = pending.pop() {
            let Amount { blocks, bytes, .. } = holder.retained;
            let indent = "  ".repeat(depth.min(NAME_WIDTH / 4));
            rows.push(vec![
                format!("{indent}{}", type_name(&holder.name, NAME_WIDTH - indent.len())),
                count(blocks),
                size(bytes),
                format!("{:.0}%", bytes as f64 * 100.0 / all.bytes.max(1) as f64),
            ]);
            let children = holder.children.iter().take(max_children).rev();
            let children = children.map(|&child| &inspection.holders[child]).filter(is_large);
            pending.extend(children.filter(|_| depth < max_depth).map(|child| (depth + 1, child)));
        }
        table(out, &rows)?;
        let rest = &roots[shown.len()..];
        if !rest.is_empty() {
            let bytes = size(rest.iter().map(|root| root.retained).sum::<Amount>().bytes);
            let option = if options.overview { "--view retained" } else { "--top" };
            let roots = counted(rest.len() as u64, "more root");
            writeln!(out, "  and {bytes} from {roots} ({option} shows more)")?;
        }
        writeln!(out)
    }

    /// The types with the most of the view. An overview always has the type with the largest leak.
    pub fn types(&self, out: &mut dyn Write) -> io::Result<()> {
        let Options { view, unit, top, overview, .. } = *self.options;
        let mut types: Vec<_> = self.inspection.types.iter().collect();
        let amount = |all: Amount, leaked: Amount| match view {
            View::Leaked => leaked,
            View::Reachable => all - leaked,
            _ => all,
        };
        types.retain(|it| !amount(it.all, it.leaked).is_empty());
        types.sort_by_key(|it| std::cmp::Reverse(unit.of(amount(it.all, it.leaked))));
        if types.is_empty() {
            return if overview { Ok(()) } else { writeln!(out, "{}: nothing.\n", view.heading()) };
        }
        let mut shown = types.len().min(top);
        let most_leaked = (0..types.len()).rev().max_by_key(|&at| types[at].leaked.bytes);
        if let Some(at) = most_leaked.filter(|&at| overview && at >= shown) {
            types[shown..=at].rotate_right(1);
            shown += 1;
        }
        let or_dash = |bytes| if bytes == 0 { "-".into() } else { size(bytes) };
        let mut rows = vec![["Types", "blocks", "bytes", "leaked"].map(String::from).to_vec()];
        rows.extend(types[..shown].iter().map(|it| {
            let name = format!("  {}", type_name(&it.name, NAME_WIDTH - 2));
            vec![name, count(it.all.blocks), or_dash(it.all.bytes), or_dash(it.leaked.bytes)]
        }));
        table(out, &rows)?;
        if let more @ 1.. = types.len() - shown {
            writeln!(out, "  and {} (--top shows more)", counted(more as u64, "more type"))?;
        }
        writeln!(out)
    }
}

/// The clauses about the inspection, for the end of a report.
pub fn trust_clauses(model: &Model, process: &Process) -> Vec<String> {
    let Some(Inspection { summary, .. }) = &process.inspection else { return Vec::new() };
    let mut clauses = Vec::new();
    if let (Some(_), Some(allocator), Some(_)) = (model.snapshot, summary.allocator, summary.free) {
        clauses.push(format!(
            "the blocks and their usable sizes are from {}'s heap",
            allocator.name()
        ));
        clauses.push("any word that points into a block keeps it, so a few leaks may hide".into());
    }
    clauses.extend(summary.doubts.iter().map(|doubt| doubt.text.clone()));
    if summary.pause > 0 && process.fate.is_none() {
        let pause = tracer_format::units::duration(summary.pause);
        clauses.push(format!("the inspection stopped its threads for {pause}"));
    }
    clauses
}
