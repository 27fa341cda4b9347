//! The text report: a verdict, the evidence and how far to trust it, on one screen.

mod evidence;
mod layout;
mod profile;
mod trust;

use std::{
    cmp::Reverse,
    io::{self, Write},
};

pub use self::trust::warnings;
use self::{evidence::Evidence, layout::paragraph, profile::Section};
use super::Options;
use crate::{
    analysis::{Assessment, Kind, Lens},
    model::{Model, Process},
    recording::{Fate, Origin},
    units::{count, duration, size},
};

/// Processes beyond these get a line each, and beyond those a count.
const IN_FULL: usize = 3;
const IN_BRIEF: usize = 8;
/// Every small helper program exits with a few blocks live.
const LEAST_ALARM: u64 = 1 << 20;

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    if let Some(lens) = options.lens(model) {
        return events(model, lens, options, out);
    }
    let mut ranked: Vec<_> = model.processes().map(|it| (it, Assessment::of(model, it))).collect();
    ranked.sort_by_cached_key(|(process, assessment)| {
        let volume = (options.view.total(model, process).bytes, process.cells.len());
        Reverse((assessment.verdict().bytes, process.fate != Some(Fate::Replaced), volume))
    });
    if ranked.is_empty() {
        writeln!(out, "The recording holds no process.\n")?;
    }
    // After the first, only a process that was named or that has an alarm gets the whole report.
    let (mut full, mut brief) = (Vec::new(), Vec::new());
    for (process, assessment) in &ranked {
        let alarming = matches!(assessment.verdict().kind, Kind::Outlived | Kind::HeapGrowth)
            && assessment.verdict().bytes >= LEAST_ALARM.max(ranked[0].1.verdict().bytes / 10);
        let wanted = full.is_empty() || alarming || process.origin == Origin::Attached;
        if wanted && full.len() < IN_FULL { &mut full } else { &mut brief }
            .push((*process, assessment));
    }
    for &(process, assessment) in &full {
        writeln!(out, "{}\n", heading(model, process))?;
        let verdict = assessment.verdict();
        paragraph(out, &format!("Verdict: {}. {}", verdict.kind.name(), verdict.summary))?;
        for finding in &assessment.findings[1..] {
            paragraph(out, &format!("Also: {}", finding.summary))?;
        }
        writeln!(out)?;
        Evidence { model, process, assessment, options }.write(out)?;
        for lens in Lens::all(model).iter().filter(|it| options.overview && it.name != "wall") {
            Section { model, process, lens, options }.write(true, out)?;
        }
        trust::write(model, process, out)?;
        if full.len() + brief.len() > 1 {
            writeln!(out)?;
        }
    }
    others(&brief, out)
}

/// The call tree of one perf event, for the processes with the most of it.
fn events(model: &Model, lens: Lens, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let mut ranked: Vec<_> = model.processes().collect();
    ranked.sort_by_cached_key(|it| {
        Reverse(lens.lines(model, it).iter().map(|it| u128::from(it.value)).sum::<u128>())
    });
    for (index, &process) in ranked.iter().enumerate().take(IN_FULL) {
        writeln!(out, "{}{}\n", if index > 0 { "\n" } else { "" }, heading(model, process))?;
        Section { model, process, lens: &lens, options }.write(false, out)?;
        for other in Lens::all(model)
            .iter()
            .filter(|it| options.overview && it.name != lens.name && it.name != "wall")
        {
            Section { model, process, lens: other, options }.write(true, out)?;
        }
        trust::write(model, process, out)?;
    }
    match ranked.len().checked_sub(IN_FULL) {
        Some(more @ 1..) => {
            writeln!(out, "\n--format folded has the other processes, {} more", count(more as u64))
        }
        _ => Ok(()),
    }
}

fn heading(model: &Model, process: &Process) -> String {
    let time = duration(model.end_of(process).saturating_sub(process.started));
    let end = match process.fate {
        Some(Fate::Exited(status)) => format!("exited with status {status}"),
        Some(Fate::Killed(signal)) => match nix::sys::signal::Signal::try_from(i32::from(signal)) {
            Ok(signal) => format!("was killed by {signal}"),
            Err(_) => format!("was killed by signal {signal}"),
        },
        Some(Fate::Replaced) => "called exec".into(),
        None if model.complete => "was left running".into(),
        None => "was running when the recording was cut".into(),
    };
    format!("{} (pid {}) was traced for {time} and {end}", process.name, process.pid)
}

fn others(brief: &[(&Process, &Assessment)], out: &mut dyn Write) -> io::Result<()> {
    if brief.is_empty() {
        return Ok(());
    }
    let mut rows = vec![["Other processes", "live", "verdict"].map(String::from).to_vec()];
    rows.extend(brief.iter().take(IN_BRIEF).map(|(process, assessment)| {
        let live = format!("{}{}", evidence::about(process), size(process.live_bytes));
        vec![format!("  {}", process.label()), live, assessment.verdict().kind.name().into()]
    }));
    layout::table(out, &rows)?;
    if brief.len() > IN_BRIEF {
        writeln!(
            out,
            "  and {} more, which --format json lists",
            count((brief.len() - IN_BRIEF) as u64)
        )?;
    }
    Ok(())
}
