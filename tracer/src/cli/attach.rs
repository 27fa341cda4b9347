//! `tracer attach`.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tracer_format::escape;

use super::{
    args::{self, Mode},
    target::Aim,
    trace::{Trace, block_on},
};

/// How often a search is asked whether anything is left to trace.
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub fn attach(arguments: args::Attach) -> Result<u8> {
    let args::Attach { target, duration, capture, output } = arguments;
    let aim = target.aim(false)?;
    let mode = aim.mode();
    block_on(async {
        let mut trace = Trace::start(&target.word(), &capture, &output, mode)?;
        let pids = begin(&mut trace, &target, aim)?;
        let deadline = duration.map(|duration| Instant::now() + duration);
        let mut looked = Instant::now();
        while deadline.is_none_or(|deadline| Instant::now() < deadline)
            && trace.wait().await?.is_none()
        {
            let capture = &trace.session.capture;
            let over = match mode {
                Mode::Search if looked.elapsed() < LOOK_EVERY => false,
                Mode::Search => {
                    looked = Instant::now();
                    capture.is_idle() && !target.can_return()
                }
                _ => !pids.iter().any(|&pid| capture.is_running(pid)),
            };
            if over || trace.is_out_of_room {
                break;
            }
        }
        trace.finish()
    })
}

/// Returns the processes that are traced from the start.
pub fn begin(trace: &mut Trace, target: &args::Target, aim: Aim) -> Result<Vec<u32>> {
    let (pids, wanted) = match aim {
        Aim::Pids(pids) => {
            trace.session.capture.attach(&pids)?;
            trace.session.capture.missing_pool().map_or(Ok((pids, None)), |it| Err(anyhow!(it)))?
        }
        Aim::Search(search) => {
            let wanted = search.to_string();
            (trace.session.search(search)?, Some(wanted))
        }
    };
    let line = escape::text(target.announce(&pids, wanted.as_deref()));
    let _ = writeln!(std::io::stderr(), "tracing {line}; Ctrl-C ends it with a report");
    Ok(pids)
}
