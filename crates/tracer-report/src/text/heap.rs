//! The figures of one process: totals, top stacks, threads and cross-thread frees.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use tracer_analysis::{Assessment, GrowthRates, RankedStack, View, layer_of, test_name};
use tracer_format::{
    amount::{Amount, about},
    ids::{SECOND, ThreadId},
    model::{LayerTotals, Model, Process},
    units::{count, counted, duration, size},
};

use super::{
    inspection::{self, InspectionSection},
    layout::{paragraph, table},
    stack::describe_stack,
};
use crate::Options;

/// How many stacks are shown with their line of source code.
const MAX_QUOTED: usize = 3;
const MAX_THREADS: usize = 5;
const MAX_PAIRS: usize = 3;

pub struct HeapSection<'a> {
    pub model: &'a Model,
    pub process: &'a Process,
    pub assessment: &'a Assessment<'a>,
    pub options: &'a Options,
}

impl HeapSection<'_> {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        // Omit the tables if no block was seen, because zeros would look like a clean result.
        let seen = !self.layer_totals().sites.is_empty();
        if seen {
            self.totals(out)?;
        }
        let view = self.view();
        if let (View::Retained, Some(inspection)) = (view, &self.process.inspection) {
            InspectionSection { inspection, options: self.options }.holders(out)?;
        } else if view.needs_inspection() && self.process.inspection.is_none() {
            let reason = tracer_analysis::why_not_inspected(self.model, self.process);
            paragraph(out, &format!("{}: not known, since {reason}.\n", view.heading()))?;
        } else if seen || view.rows(self.model, self.process, self.pool()).next().is_some() {
            self.stacks(view, out)?;
        }
        if seen {
            self.threads(out)?;
            self.thread_pairs(out)?;
        }
        if self.options.overview || self.options.view.needs_inspection() {
            inspection::summary(self.process, self.assessment, out)?;
        }
        super::memory::write(self.model, self.process, self.assessment, out)?;
        let kept = self.assessment.exclusions.runtime_total();
        if !kept.is_empty() && self.pool().is_none() && self.options.filter.describe().is_none() {
            writeln!(
                out,
                "Set aside: {} that the runtime libraries keep on purpose.",
                self.format_value(kept, View::Live)
            )?;
        }
        Ok(())
    }

    fn pool(&self) -> Option<u32> {
        self.options.pool(self.model)
    }

    fn layer_totals(&self) -> &LayerTotals {
        self.process.layer_totals(layer_of(self.pool()))
    }

    /// The requested view, or else the view that shows the verdict's stacks.
    fn view(&self) -> View {
        self.assessment
            .verdict()
            .view
            .filter(|_| self.options.overview)
            .unwrap_or(self.options.view)
    }

    fn mean(&self, view: View) -> f64 {
        view.mean(self.process, self.pool())
    }

    fn about(&self, view: View) -> &'static str {
        about(self.mean(view) > 0.0)
    }

    fn bytes(&self, amount: Amount, view: View) -> String {
        format!("{}{}", self.about(view), size(amount.bytes))
    }

    fn format_value(&self, amount: Amount, view: View) -> String {
        format!(
            "{} in {}{}",
            self.bytes(amount, view),
            self.about(view),
            counted(amount.blocks, "block")
        )
    }

    fn totals(&self, out: &mut dyn Write) -> io::Result<()> {
        let views =
            [View::Allocated, View::Freed, View::Live, View::Peak, View::Outlived, View::HandedOff];
        let totals = views.map(|view| view.total(self.model, self.process, self.pool()));
        let row = |title: &str, cell: &dyn Fn(Amount) -> String| {
            [title.to_owned()].into_iter().chain(totals.map(cell)).collect::<Vec<_>>()
        };
        let mut rows = vec![
            [""].into_iter().chain(views.map(View::name)).map(String::from).collect(),
            row("  blocks", &|total| format!("{}{}", self.about(View::Live), count(total.blocks))),
            row("  bytes", &|total| self.bytes(total, View::Live)),
        ];
        if self.mean(View::Live) > 0.0 {
            rows.push(row("  95% low", &|total| {
                let (low, _) = total.interval(self.process.mean);
                size(low)
            }));
            rows.push(row("  95% high", &|total| {
                let (_, high) = total.interval(self.process.mean);
                size(high)
            }));
        }
        table(out, &rows)?;
        writeln!(out)
    }

    fn stacks(&self, view: View, out: &mut dyn Write) -> io::Result<()> {
        let &Options { unit, per_thread, top, .. } = self.options;
        let unmapped = &self.assessment.verdict().unmapped;
        let is_before_exit = self.options.overview && !unmapped.is_empty();
        let (heading, rows) = match is_before_exit {
            true => ("Mapped before it ended", unmapped.clone()),
            false => {
                let exclusions = &self.assessment.exclusions;
                (
                    view.heading(),
                    exclusions.included(view, self.model, self.process, self.pool()).collect(),
                )
            }
        };
        let ranked = tracer_analysis::rank_stacks(self.model, rows.into_iter(), unit, per_thread);
        if ranked.is_empty() {
            let nothing = match view.why_unknown(self.model, self.process, self.pool()) {
                Some(reason) => format!("not known. {reason}"),
                None if self.options.filter.describe().is_some() => {
                    "nothing that matches the filter.".into()
                }
                None if self.mean(view) > 0.0 => "no sampled block of the program's.".into(),
                None => "nothing of the program's.".into(),
            };
            return paragraph(out, &format!("{}: {nothing}\n", view.heading()));
        }
        writeln!(out, "{heading}, by {} stack", view.stack_kind())?;
        // When the verdict chose the view, hide small stacks such as the loader's mappings.
        let min_bytes = if view != self.options.view { ranked[0].amount.bytes / 50 } else { 0 };
        let (shown, rest) = ranked.split_at(
            ranked.iter().take(top).take_while(|it| it.amount.bytes >= min_bytes).count(),
        );
        let mut rates = GrowthRates::of(self.model, self.process);
        for (number, ranked_stack) in (1..).zip(shown) {
            let quoted = number <= MAX_QUOTED;
            let head = ranked_stack
                .places
                .get(tracer_analysis::headline_frame(&ranked_stack.places))
                .filter(|_| quoted);
            describe_stack(
                number,
                &ranked_stack.places,
                head.and_then(|it| (self.options.source_line)(self.model, it)),
                out,
            )?;
            self.figures(view, ranked_stack, out)?;
            if !is_before_exit {
                self.growth_and_age(view, ranked_stack, &mut rates, out)?;
            }
        }
        if !rest.is_empty() {
            let amount =
                self.format_value(rest.iter().map(|ranked_stack| ranked_stack.amount).sum(), view);
            let option =
                if shown.len() < top { format!("--view {}", view.name()) } else { "--top".into() };
            writeln!(
                out,
                "    and {amount} from {} ({option} shows more)",
                counted(rest.len() as u64, "more stack")
            )?;
        }
        writeln!(out)
    }

    /// Writes a stack's growth rate and block ages. A leak grows and has blocks of every age,
    /// start-up leaves only old blocks, and a cache stays level.
    fn growth_and_age(
        &self,
        view: View,
        ranked_stack: &RankedStack,
        rates: &mut GrowthRates,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let slope = rates.per_second(&ranked_stack.rows);
        let Some(slope) = slope.filter(|_| view.has_history() && !self.options.per_thread) else {
            return Ok(());
        };
        let seconds = self.model.heap_window(self.process) as f64 / SECOND as f64;
        let error = rates.error_per_second(ranked_stack.amount, self.mean(view));
        // With an error this large, even a stack that grew from nothing could look level.
        let is_vague = error as f64 * seconds > ranked_stack.amount.bytes as f64 * 2.0;
        let is_negligible = (slope.unsigned_abs() as f64 * seconds / 2.0)
            < (ranked_stack.amount.bytes / 100) as f64;
        let mut line = match size(slope.unsigned_abs()) {
            _ if is_negligible => "level".into(),
            _ if slope.unsigned_abs() < error && is_vague => "too few samples for a rate".into(),
            _ if slope.unsigned_abs() < error => "level".into(),
            bytes => format!("{}{bytes} a second", if slope < 0 { "-" } else { "+" }),
        };
        if let Some([youngest, median, oldest]) =
            tracer_analysis::ages(self.process, &ranked_stack.rows).map(|it| it.map(duration))
        {
            line += &match youngest == oldest {
                true => format!(", {oldest} old"),
                false => format!(", {youngest} to {oldest} old, half of it over {median}"),
            };
        }
        writeln!(out, "    {line}")
    }

    fn figures(
        &self,
        view: View,
        ranked_stack: &RankedStack,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut line = self.format_value(ranked_stack.amount, view);
        if self.mean(view) > 0.0 {
            let (low, high) = ranked_stack.amount.interval(self.mean(view));
            line += &format!(" ({} to {})", size(low), size(high));
        }
        let threads = || ranked_stack.threads.iter().map(|&id| self.model.thread(id));
        if let Some(first) = threads().next() {
            if first.id == ThreadId::UNKNOWN {
                return writeln!(out, "    {line}, known by type since they were not traced");
            }
            line += &format!(", by {}", first.label());
        }
        if let others @ 1.. = self.model.count_threads(ranked_stack.threads.iter().copied().skip(1))
        {
            line += &format!(" and {}", counted(others, "other"));
        }
        let exited = if threads().all(|thread| thread.exited()) { ", exited" } else { "" };
        let test = threads().next().filter(|_| view == View::Leaked);
        let test = test.and_then(|thread| test_name(&ranked_stack.places, &thread.name));
        let test = test.map(|test| format!(", in the test {test}")).unwrap_or_default();
        writeln!(out, "    {line}{exited}{test}")
    }

    fn threads(&self, out: &mut dyn Write) -> io::Result<()> {
        let all = self.model.count_threads(self.process.threads.iter().copied());
        if all < 2 {
            return Ok(());
        }
        let views = [View::Allocated, View::Live, View::Outlived, View::HandedOff];
        let totals = views.map(|view| view.by_thread(self.model, self.process, self.pool()));
        let of = |thread| {
            totals.each_ref().map(|totals| totals.get(&thread).copied().unwrap_or_default())
        };
        let mut threads: Vec<_> = totals[0].keys().copied().collect();

        threads.sort_by_key(|&thread| {
            let [allocated, live, outlived, _] = of(thread);
            Reverse((outlived.bytes, live.bytes, allocated.bytes))
        });
        let exited = self.model.threads(self.process).filter(|it| it.exited()).map(|it| it.id);

        let title = format!(
            "{}, {} exited",
            counted(all, "thread"),
            count(self.model.count_threads(exited))
        );
        let mut rows =
            vec![[title].into_iter().chain(views.map(|view| view.name().into())).collect()];
        for &id in threads.iter().take(MAX_THREADS) {
            let thread = self.model.thread(id);
            let label =
                format!("  {}{}", thread.label(), if thread.exited() { ", exited" } else { "" });
            let cells = of(id).map(|amount| {
                if amount.is_empty() { "-".into() } else { self.bytes(amount, View::Live) }
            });
            rows.push([label].into_iter().chain(cells).collect());
        }
        table(out, &rows)?;
        writeln!(out)
    }

    fn thread_pairs(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut thread_pairs: Vec<_> = self.layer_totals().cross_thread.iter().collect();
        if thread_pairs.is_empty() {
            return Ok(());
        }
        thread_pairs.sort_by_key(|&(_, &amount)| Reverse(self.options.unit.of(amount)));
        let total =
            self.format_value(thread_pairs.iter().map(|&(_, &amount)| amount).sum(), View::Live);
        paragraph(
            out,
            &format!(
                "Freed by another thread: {total}, in {}",
                counted(thread_pairs.len() as u64, "pair")
            ),
        )?;
        let rows = thread_pairs.iter().take(MAX_PAIRS).map(|&(&(from, to), &amount)| {
            let [from, to] = [from, to].map(|id| self.model.thread(id).label());
            vec![format!("  {from} -> {to}"), self.format_value(amount, View::Live)]
        });
        table(out, &rows.collect::<Vec<_>>())?;
        writeln!(out)
    }
}
