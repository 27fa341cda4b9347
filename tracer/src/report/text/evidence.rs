//! The figures of one process: totals, top stacks, threads and cross-thread frees.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use super::layout::{WIDTH, paragraph, shorten, table};
use crate::{
    amount::Amount,
    analysis::{self, Assessment, Culprit, View},
    model::{Model, Place, Process},
    report::Options,
    units::{count, counted, size},
};

const CALLERS: usize = 2;
const THREADS: usize = 5;
const PAIRS: usize = 3;

/// The sign before an estimated figure.
pub fn about(process: &Process) -> &'static str {
    if process.is_sampled() { "~" } else { "" }
}

pub struct Evidence<'a> {
    pub model: &'a Model,
    pub process: &'a Process,
    pub assessment: &'a Assessment<'a>,
    pub options: &'a Options,
}

impl Evidence<'_> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        // Zeros would read as a clean bill.
        if !self.process.cells.is_empty() {
            self.totals(out)?;
            self.stacks(out)?;
            self.threads(out)?;
            self.pairs(out)?;
        }
        if let [first, .., last] = self.process.memory[..]
            && self.process.fate.is_none()
        {
            writeln!(
                out,
                "Resident memory went from {} to {}.",
                size(first.resident),
                size(last.resident)
            )?;
        }
        let kept = self.assessment.set_aside.total();
        if !kept.is_empty() {
            writeln!(
                out,
                "Set aside: {} that the runtime libraries keep on purpose.",
                self.spell(kept)
            )?;
        }
        Ok(())
    }

    fn bytes(&self, amount: Amount) -> String {
        format!("{}{}", about(self.process), size(amount.bytes))
    }

    fn spell(&self, amount: Amount) -> String {
        format!(
            "{} in {}{}",
            self.bytes(amount),
            about(self.process),
            counted(amount.blocks, "block")
        )
    }

    fn range(&self, amount: Amount) -> String {
        let (low, high) = amount.interval(self.process.mean);
        format!("{} to {}", size(low), size(high))
    }

    fn totals(&self, out: &mut dyn Write) -> io::Result<()> {
        let views =
            [View::Allocated, View::Freed, View::Live, View::Peak, View::Outlived, View::HandedOff];
        let totals = views.map(|view| view.total(self.model, self.process));
        let row = |title: &str, cell: &dyn Fn(Amount) -> String| {
            [title.to_owned()].into_iter().chain(totals.map(cell)).collect::<Vec<_>>()
        };
        let mut rows = vec![
            [""].into_iter().chain(views.map(View::name)).map(String::from).collect(),
            row("  blocks", &|total| format!("{}{}", about(self.process), count(total.blocks))),
            row("  bytes", &|total| self.bytes(total)),
        ];
        if self.process.is_sampled() {
            rows.push(row("  95% low", &|total| size(total.interval(self.process.mean).0)));
            rows.push(row("  95% high", &|total| size(total.interval(self.process.mean).1)));
        }
        table(out, &rows)?;
        writeln!(out)
    }

    fn stacks(&self, out: &mut dyn Write) -> io::Result<()> {
        let &Options { view, unit, per_thread, top, .. } = self.options;
        let rows = self.assessment.set_aside.rest(view, self.model, self.process);
        let ranked = analysis::rank(self.model, rows, unit, per_thread);
        if ranked.is_empty() {
            return writeln!(out, "{}: nothing of the program's.\n", view.meaning());
        }
        writeln!(out, "{}, by allocating stack", view.meaning())?;
        let (shown, rest) = ranked.split_at(top.min(ranked.len()));
        for (index, culprit) in shown.iter().enumerate() {
            self.stack(index + 1, culprit, out)?;
        }
        if !rest.is_empty() {
            let amount = self.spell(rest.iter().map(|culprit| culprit.amount).sum());
            writeln!(
                out,
                "    and {amount} from {} (--top shows more)",
                counted(rest.len() as u64, "more stack")
            )?;
        }
        writeln!(out)
    }

    fn stack(&self, number: usize, culprit: &Culprit, out: &mut dyn Write) -> io::Result<()> {
        let mut places = culprit.places[..=analysis::head(&culprit.places)].iter().rev();
        if let Some(head) = places.next() {
            writeln!(out, "{number:>2}. {}", locate(head, WIDTH - 4))?;
        }
        let callers = places.filter(|place| !analysis::in_runtime(place) && place.name != "_start");
        let callers: Vec<_> = callers.take(CALLERS).collect();
        let room = (WIDTH - 16) / callers.len().max(1) - 3;
        let callers: Vec<_> = callers.iter().map(|place| locate(place, room)).collect();
        if !callers.is_empty() {
            writeln!(out, "    called from {}", callers.join(" < "))?;
        }
        let mut line = self.spell(culprit.amount);
        if self.process.is_sampled() {
            line += &format!(" ({})", self.range(culprit.amount));
        }
        let threads = || culprit.threads.iter().map(|&id| self.model.thread(id));
        if let Some(first) = threads().next() {
            line += &format!(", by {}", first.label());
        }
        if let others @ 1.. = self.model.count_threads(culprit.threads.iter().copied().skip(1)) {
            line += &format!(" and {}", counted(others, "other"));
        }
        let exited = if threads().all(|thread| thread.exited()) { ", exited" } else { "" };
        writeln!(out, "    {line}{exited}")
    }

    fn threads(&self, out: &mut dyn Write) -> io::Result<()> {
        let views = [View::Allocated, View::Live, View::Outlived, View::HandedOff];
        let totals = views.map(|view| view.by_thread(self.model, self.process));
        let of = |thread| {
            totals.each_ref().map(|totals| totals.get(&thread).copied().unwrap_or_default())
        };
        let mut threads: Vec<_> = totals[0].keys().copied().collect();
        if self.process.threads.len() < 2 {
            return Ok(());
        }
        threads.sort_by_key(|&thread| {
            let [allocated, live, outlived, _] = of(thread);
            Reverse((outlived.bytes, live.bytes, allocated.bytes))
        });
        let exited = self.model.threads(self.process).filter(|it| it.exited()).map(|it| it.id);
        let all = self.model.count_threads(self.process.threads.iter().copied());
        let title = format!(
            "{}, {} exited",
            counted(all, "thread"),
            count(self.model.count_threads(exited))
        );
        let mut rows =
            vec![[title].into_iter().chain(views.map(|view| view.name().into())).collect()];
        for &id in threads.iter().take(THREADS) {
            let thread = self.model.thread(id);
            let label =
                format!("  {}{}", thread.label(), if thread.exited() { ", exited" } else { "" });
            let cells = of(id)
                .map(|amount| if amount.is_empty() { "-".into() } else { self.bytes(amount) });
            rows.push([label].into_iter().chain(cells).collect());
        }
        table(out, &rows)?;
        writeln!(out)
    }

    fn pairs(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut pairs: Vec<_> = self.process.cross_thread.iter().collect();
        if pairs.is_empty() {
            return Ok(());
        }
        pairs.sort_by_key(|pair| Reverse(self.options.unit.of(*pair.1)));
        let total = self.spell(pairs.iter().map(|pair| *pair.1).sum());
        paragraph(
            out,
            &format!(
                "Freed by another thread: {total}, in {}",
                counted(pairs.len() as u64, "pair")
            ),
        )?;
        let rows = pairs.iter().take(PAIRS).map(|&(&(from, to), &amount)| {
            let [from, to] = [from, to].map(|id| self.model.thread(id).label());
            vec![format!("  {from} -> {to}"), self.spell(amount)]
        });
        table(out, &rows.collect::<Vec<_>>())?;
        writeln!(out)
    }
}

/// A function and its file and line, in at most `room` columns.
fn locate(place: &Place, room: usize) -> String {
    let file = shorten(place.file.rsplit('/').next().unwrap_or_default(), room / 2);
    let source = match place.line {
        _ if file.is_empty() => String::new(),
        0 => format!(" ({file})"),
        line => format!(" ({file}:{line})"),
    };
    shorten(&place.name, room.saturating_sub(source.chars().count())) + &source
}
