//! `tracer attach`.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tracer_format::{escape, units::counted};

use super::{
    args::{self, Mode},
    live_trace::{LiveTrace, block_on},
    say,
    target::Selection,
};

/// How often to check whether a search still has processes to trace.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub fn attach(arguments: args::Attach) -> Result<u8> {
    let args::Attach { target, duration, capture, inspection, output } = arguments;
    let selection = target.selection(false)?;
    let mode = selection.mode();
    block_on(async {
        let mut trace =
            LiveTrace::start(&target.short_name(), &capture, &inspection, &output, mode)?;
        let pids = start_tracing(&mut trace, &target, selection)?;
        trace.session.capture.measure_heaps();
        target.warn_of_cost_to_others(&capture);
        let deadline = duration.map(|duration| Instant::now() + duration);
        let mut last_check = Instant::now();
        while deadline.is_none_or(|deadline| Instant::now() < deadline)
            && trace.wait().await?.is_none()
        {
            let capture = &trace.session.capture;
            let is_done = match mode {
                Mode::Search if last_check.elapsed() < IDLE_CHECK_INTERVAL => false,
                Mode::Search => {
                    last_check = Instant::now();
                    capture.is_idle() && !target.can_match_again()
                }
                _ => !pids.iter().any(|&pid| capture.is_running(pid)),
            };
            if is_done || trace.recording_failed {
                break;
            }
        }
        trace.finish()
    })
}

/// Starts tracing the target, and returns the pids that are traced from the start.
pub fn start_tracing(
    trace: &mut LiveTrace,
    target: &args::Target,
    selection: Selection,
) -> Result<Vec<u32>> {
    let mut descendants = Vec::new();
    let (pids, wanted) = match selection {
        Selection::Pids(pids) => {
            trace.session.capture.attach(&pids)?;
            if !target.no_children {
                let warn = |text| say(format!("warning: {text}"));
                descendants = trace.session.capture.attach_descendants(&pids, warn);
            }
            trace.session.capture.missing_pool().map_or(Ok((pids, None)), |it| Err(anyhow!(it)))?
        }
        Selection::Search(search) => {
            let wanted = search.to_string();
            (trace.session.search(search)?, Some(wanted))
        }
    };
    let mut line = escape::text(target.describe(&pids, wanted.as_deref()));
    if !descendants.is_empty() {
        line += &format!(" and {}", counted(descendants.len() as u64, "descendant"));
    }
    let _ = writeln!(std::io::stderr(), "tracing {line}; Ctrl-C ends it with a report");
    Ok(pids)
}
