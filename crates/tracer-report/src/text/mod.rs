//! The text report: a verdict, the evidence and how far to trust it, on one screen.

pub(super) mod budgets;
mod heap;
mod inspection;
pub(super) mod layout;
mod memory;
mod profile;
mod stack;
pub(super) mod trust;

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use tracer_analysis::{Assessed, Assessment, EventView, View};
use tracer_format::{
    amount::about,
    model::{Model, Process},
    names::fit,
    recording::Origin,
    units::{count, duration, size},
};

pub use self::trust::warnings;
use self::{
    heap::HeapSection, inspection::InspectionSection, layout::paragraph, profile::EventSection,
};
use super::Options;

/// How many processes get a full report, and how many more get one line each. The rest are counted.
const MAX_FULL_REPORTS: usize = 3;
const MAX_BRIEF_REPORTS: usize = 8;
/// A test suite can have a finding for each of many tests.
const MAX_FURTHER_FINDINGS: usize = 6;
/// Smaller findings earn no full report or warning, because most small programs exit with a few
/// blocks live.
const MIN_ALARM_BYTES: u64 = 1 << 20;

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    scope(model, out)?;
    if let Some(note) = filter_note(options) {
        paragraph(out, &note)?;
        writeln!(out)?;
    }
    let ranked = options.assess(model);
    match options.event_view(model) {
        Some(event_view) => events(model, event_view, options, out)?,
        None => verdicts(model, &ranked, options, out)?,
    }
    if !options.budgets.is_empty() || !options.suppressions.is_empty() {
        writeln!(out)?;
    }
    budgets::write(model, options, &ranked, &options.budget_results(model, &ranked), out)
}

fn verdicts(
    model: &Model,
    ranked: &[Assessed],
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    if ranked.is_empty() {
        writeln!(out, "The recording holds no process.\n")?;
    }
    // After the first, only a process that was named or that has an alarm gets the whole report.
    let (mut full, mut brief) = (Vec::new(), Vec::new());
    for (process, assessment) in ranked {
        let alarming = assessment.verdict().kind.is_alarm()
            && assessment.verdict().bytes >= MIN_ALARM_BYTES.max(ranked[0].1.verdict().bytes / 10);
        let named = process.origin == Origin::Attached && model.scope.is_none();
        let wanted = full.is_empty() || alarming || named;
        if wanted && full.len() < MAX_FULL_REPORTS { &mut full } else { &mut brief }
            .push((*process, assessment));
    }
    for &(process, assessment) in &full {
        writeln!(out, "{}\n", heading(model, process))?;
        let verdict = assessment.verdict();
        paragraph(out, &format!("Verdict: {}. {}", verdict.kind.name(), verdict.summary))?;
        if !verdict.next.is_empty() {
            paragraph(out, &format!("Next: {}", verdict.next))?;
        }
        for finding in assessment.findings[1..].iter().take(MAX_FURTHER_FINDINGS) {
            paragraph(out, &format!("Also: {}", finding.summary))?;
        }
        if let more @ 1.. = assessment.findings.len().saturating_sub(1 + MAX_FURTHER_FINDINGS) {
            writeln!(out, "And {more} more, which --format json lists.")?;
        }
        writeln!(out)?;
        match (model.snapshot, &process.inspection) {
            (None, _) => HeapSection { model, process, assessment, options }.write(out)?,
            (_, Some(inspection)) => {
                InspectionSection { inspection, options }.write(process, out)?
            }
            (_, None) => continue,
        }
        other_events(model, process, None, options, out)?;
        trust::write(model, process, out)?;
        if full.len() + brief.len() > 1 {
            writeln!(out)?;
        }
    }
    others(model, &brief, out)
}

/// The call tree of one perf event, for the processes with the most of it.
fn events(
    model: &Model,
    event_view: EventView,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut ranked: Vec<_> = model.processes().collect();
    ranked.sort_by_cached_key(|it| {
        Reverse(event_view.lines(model, it).iter().map(|it| u128::from(it.value)).sum::<u128>())
    });
    for (index, &process) in ranked.iter().enumerate().take(MAX_FULL_REPORTS) {
        writeln!(out, "{}{}\n", if index > 0 { "\n" } else { "" }, heading(model, process))?;
        EventSection { model, process, event_view: &event_view, options }.write(false, out)?;
        other_events(model, process, Some(&event_view.name), options, out)?;
        trust::write(model, process, out)?;
    }
    match ranked.len().checked_sub(MAX_FULL_REPORTS) {
        Some(more @ 1..) => {
            writeln!(out, "\n--format folded has the other processes, {} more", count(more as u64))
        }
        _ => Ok(()),
    }
}

/// In an overview, writes a few lines on each perf event except the event that is `shown` in full.
fn other_events(
    model: &Model,
    process: &Process,
    shown: Option<&str>,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let is_wanted =
        |it: &&EventView| options.overview && it.name != "wall" && shown != Some(&it.name);
    for event_view in EventView::all(model).iter().filter(is_wanted) {
        EventSection { model, process, event_view, options }.write(true, out)?;
    }
    Ok(())
}

/// Says what the filter keeps, and which figures ignore the filter.
pub fn filter_note(options: &Options) -> Option<String> {
    let filter = options.filter.describe()?;
    Some(format!("Only {filter}. Verdicts and resident memory are of whole processes."))
}

pub fn heading(model: &Model, process: &Process) -> String {
    if let Some(snapshot) = model.snapshot {
        let source = if snapshot.of_core_file { ", from its core file" } else { "" };
        return format!("The heap of {}{source}", tracer_analysis::describe_process(process));
    }
    let time = duration(model.life(process));
    let (subject, ending) = (
        tracer_analysis::describe_process(process),
        tracer_analysis::describe_ending(model, process),
    );
    format!("{subject} was traced for {time} and {ending}")
}

/// Writes how many matching processes were traced, and how many a rolling recording omits.
fn scope(model: &Model, out: &mut dyn Write) -> io::Result<()> {
    let Some(wanted) = &model.scope else { return Ok(()) };
    let mut text =
        format!("Processes {wanted}: {} traced", count(model.processes().count() as u64));
    if let missed @ 1.. = model.missed() {
        text += &format!(", and {} that ended too soon for it", count(missed));
    }
    if let Some(omitted_processes @ 1..) = model.summary_end.as_ref().map(|it| it.omitted_processes)
    {
        text += &format!("; {} that ended earlier are left out", count(omitted_processes));
    }
    paragraph(out, &(text + "."))?;
    writeln!(out)
}

fn others(model: &Model, brief: &[(&Process, &Assessment)], out: &mut dyn Write) -> io::Result<()> {
    if brief.is_empty() {
        return Ok(());
    }
    let contained =
        brief.iter().take(MAX_BRIEF_REPORTS).any(|(process, _)| process.container.is_some());
    let columns = if contained { 4 } else { 3 };
    let titles = ["Other processes", "live", "verdict", "container"].map(String::from);
    let mut rows = vec![titles[..columns].to_vec()];
    rows.extend(brief.iter().take(MAX_BRIEF_REPORTS).map(|(process, assessment)| {
        let live = size(View::Live.total(model, process, None).bytes);
        let live = match View::Live.why_unknown(model, process, None) {
            Some(_) => "not traced".into(),
            None => format!("{}{live}", about(process.is_sampled())),
        };
        let container = fit(&process.container_label().unwrap_or("-".into()), 32).into();
        let verdict = assessment.verdict().kind.name().into();
        [format!("  {}", process.label()), live, verdict, container][..columns].to_vec()
    }));
    layout::table(out, &rows)?;
    if brief.len() > MAX_BRIEF_REPORTS {
        writeln!(
            out,
            "  and {} more, which --format json lists",
            count((brief.len() - MAX_BRIEF_REPORTS) as u64)
        )?;
    }
    Ok(())
}
