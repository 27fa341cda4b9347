//! `tracer run`.

use std::{
    ffi::{CString, OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::unistd::{AccessFlags, access};

use super::{
    args, cause,
    relay::Relay,
    say,
    trace::{Trace, block_on},
};
use crate::capture::Progress;

/// The statuses of `env`.
pub const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Processes that end together with the command are not worth a message.
const STRAGGLERS: Duration = Duration::from_millis(500);

pub fn run(arguments: args::Run) -> Result<u8> {
    let program = &arguments.command[0];
    if let Err(error) = check_program(program) {
        return Ok(not_started(program, &error));
    }
    let (name, command) = prepare(&arguments.command)?;
    block_on(async {
        let mut trace =
            Trace::start(&name, &arguments.capture, &arguments.output, args::Mode::Launch)?;
        let (tell, mut news) = tokio::sync::mpsc::unbounded_channel();
        trace
            .session
            .capture
            .launch(command, trace.inheritance, move |progress| drop(tell.send(progress)))?;
        let (mut relay, mut status, mut interrupted, mut ended) =
            (Relay::default(), None, false, None);
        while !(interrupted && status.is_some()) {
            tokio::select! {
                biased;
                progress = news.recv() => match progress {
                    Some(Progress::Started(pid)) => relay.command = Some(pid),
                    Some(Progress::Signalled(signal)) => relay.delivered(signal),
                    Some(Progress::NotStarted(error)) => return Ok(not_started(program, &error)),
                    Some(Progress::Ended(raw)) => {
                        relay.command = None;
                        (status, ended) = (Some(exit_status(raw)), Some(Instant::now()));
                    }
                    Some(Progress::AllEnded) | None => break,
                },
                signal = trace.wait() => if let Some(info) = signal? {
                    interrupted |= !matches!(info.ssi_signo as i32, libc::SIGUSR1 | libc::SIGUSR2);
                    relay.received(&info);
                },
            }
            relay.pass_on();
            if ended.take_if(|at| at.elapsed() > STRAGGLERS).is_some() {
                trace.status.say("the command has ended, but not all that it started; Ctrl-C ends the trace with a report");
            }
        }
        let status = status.unwrap_or(FAILED);
        // The command's own failure matters more to a script than ours.
        trace.finish().map(|budgets| if status == 0 { budgets } else { status }).or_else(|error| {
            say(format!("{error:#}"));
            Ok(if status == 0 { FAILED } else { status })
        })
    })
}

/// The name of a command, and its words as `exec` takes them.
pub fn prepare(words: &[OsString]) -> Result<(String, Vec<CString>)> {
    let name = Path::new(&words[0]).file_name().unwrap_or(&words[0]).to_string_lossy();
    let words = words.iter().map(|word| CString::new(word.as_bytes()));
    Ok((name.into(), words.collect::<Result<_, _>>()?))
}

fn exit_status(raw: i32) -> u8 {
    (if libc::WIFSIGNALED(raw) { 128 + libc::WTERMSIG(raw) } else { libc::WEXITSTATUS(raw) }) as u8
}

/// Looks for the program as `execvp` will.
pub fn check_program(program: &OsStr) -> io::Result<()> {
    let check = |path: &Path| match path.metadata()?.is_dir() {
        true => Err(io::Error::from_raw_os_error(libc::EISDIR)),
        false => Ok(access(path, AccessFlags::X_OK)?),
    };
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        return check(Path::new(program));
    }
    let folders = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
    for folder in std::env::split_paths(&folders) {
        match check(&folder.join(program)) {
            Ok(()) => return Ok(()),
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    && folder.join(program).exists() =>
            {
                failure = error
            }
            Err(_) => {}
        }
    }
    Err(failure)
}

pub fn not_started(program: &OsStr, error: &io::Error) -> u8 {
    let (status, fix) = match error.kind() {
        io::ErrorKind::NotFound
            if Path::new(program).is_file() && program.as_bytes().contains(&b'/') =>
        {
            (NOT_FOUND, "install the interpreter or loader that it names")
        }
        io::ErrorKind::NotFound => {
            (NOT_FOUND, "check the name, or give its path (sudo may change PATH)")
        }
        _ => (NOT_EXECUTABLE, "give a program that may be executed"),
    };
    say(format!("cannot run {}: {}; {fix}", program.display(), cause(error)));
    status
}
