//! `tracer run`.

use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::mpsc;
use tracer_capture::{FORWARDED_SIGNALS, Progress};
use tracer_linux::{files::find_program, sys::signal::watch_signals};

use super::{
    args,
    launch::{self, Child, not_started},
    live_trace::{LiveTrace, block_on},
    say, user,
};

/// The exit status for a failure of the tracer itself, the same as that of `env`.
pub const FAILED: u8 = 125;

/// How long descendants may outlive the command before a message says that the trace continues.
const DESCENDANT_GRACE: Duration = Duration::from_millis(500);

pub fn run(arguments: args::Run) -> Result<u8> {
    let program = &arguments.command[0];
    let path = match find_program(program) {
        Ok(path) => path,
        Err(error) => return Ok(not_started(program, &error)),
    };
    let (name, command) = (launch::program_name(program), launch::argv(&arguments.command)?);
    let user = user::choose(arguments.identity.user.as_deref(), arguments.capture.quiet)?;
    let mode = launch::mode(&arguments.capture, &path, user.as_ref())?;
    block_on(async {
        let mut trace = LiveTrace::start(
            &name,
            &arguments.capture,
            &arguments.inspection,
            &arguments.output,
            mode,
        )?;
        trace.outlasts_recording = true;
        arguments.capture.warn_of_cost_to_others();
        let (sender, mut updates) = mpsc::unbounded_channel();
        trace.launch(command, user, move |progress| drop(sender.send(progress)))?;
        let (mut child, mut interrupted) = (Child::default(), false);
        while !(child.all_ended || interrupted && child.status.is_some()) {
            tokio::select! {
                biased;
                progress = updates.recv() => child.update(progress.unwrap_or(Progress::AllEnded)),
                signal = trace.wait() => if let Some(info) = signal? {
                    interrupted |= !matches!(info.ssi_signo as i32, libc::SIGUSR1 | libc::SIGUSR2);
                    child.signals.tracer_received(&info, child.pid);
                },
            }
            if let Some(error) = &child.exec_error {
                return Ok(not_started(program, error));
            }
            child.signals.forward_pending(child.pid);
            if child.ended.take_if(|at| at.elapsed() > DESCENDANT_GRACE).is_some() {
                trace.status.say("the command has ended, but processes that it started are still running; Ctrl-C ends the trace with a report");
            }
        }
        let tracer_status = trace.finish().unwrap_or_else(|error| {
            say(format!("{error:#}"));
            FAILED
        });
        // The command's own failure matters more to a script than the tracer's.
        wait_for_exit(child, updates)
            .await
            .map(|status| if status == 0 { tracer_status } else { status })
    })
}

/// Waits for the command's exit status. If the trace has ended first, the command keeps running
/// untraced and signals are still forwarded to it.
async fn wait_for_exit(
    mut child: Child,
    mut updates: mpsc::UnboundedReceiver<Progress>,
) -> Result<u8> {
    let passed_on = FORWARDED_SIGNALS.map(Signal::try_from).into_iter().flatten();
    let signals = watch_signals(&passed_on.collect())?;
    SigSet::from(Signal::SIGTSTP).thread_unblock()?;
    while child.status.is_none() && !child.all_ended {
        tokio::select! {
            progress = updates.recv() => child.update(progress.unwrap_or(Progress::AllEnded)),
            () = tokio::time::sleep(Duration::from_millis(20)) => {}
        }
        signals
            .get_ref()
            .read_signal()?
            .inspect(|info| child.signals.tracer_received(info, child.pid));
        child.signals.forward_pending(child.pid);
    }
    Ok(child.status.unwrap_or(FAILED))
}
