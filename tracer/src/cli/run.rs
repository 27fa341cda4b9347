//! `tracer run`.

use std::{
    ffi::{CString, OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    sys::signal::{SigSet, Signal},
    unistd::{AccessFlags, access},
};
use tokio::sync::mpsc;
use tracer_capture::capture::{PASSED_ON, Progress};
use tracer_linux::sys::signal::watch_signals;

use super::{
    args, cause,
    relay::Relay,
    say,
    trace::{Trace, block_on},
    user,
};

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
    let user = user::choose(arguments.identity.user.as_deref(), arguments.capture.quiet)?;
    block_on(async {
        let mut trace =
            Trace::start(&name, &arguments.capture, &arguments.output, args::Mode::Launch)?;
        let (tell, mut news) = mpsc::unbounded_channel();
        trace.launch(command, user, move |progress| drop(tell.send(progress)))?;
        let (mut child, mut interrupted) = (Child::default(), false);
        while !(child.is_over || trace.is_out_of_room || interrupted && child.status.is_some()) {
            tokio::select! {
                biased;
                progress = news.recv() => child.hear(progress),
                signal = trace.wait() => if let Some(info) = signal? {
                    interrupted |= !matches!(info.ssi_signo as i32, libc::SIGUSR1 | libc::SIGUSR2);
                    child.relay.received(&info);
                },
            }
            if let Some(error) = &child.failure {
                return Ok(not_started(program, error));
            }
            child.relay.pass_on();
            if child.ended.take_if(|at| at.elapsed() > STRAGGLERS).is_some() {
                trace.status.say("the command has ended, but not all that it started; Ctrl-C ends the trace with a report");
            }
        }
        let ours = trace.finish().unwrap_or_else(|error| {
            say(format!("{error:#}"));
            FAILED
        });
        // The command's own failure matters more to a script than ours.
        child.outlast(news).await.map(|status| if status == 0 { ours } else { status })
    })
}

/// What is known of the command.
#[derive(Default)]
struct Child {
    relay: Relay,
    status: Option<u8>,
    ended: Option<Instant>,
    failure: Option<io::Error>,
    /// All that it started has ended too.
    is_over: bool,
}

impl Child {
    fn hear(&mut self, progress: Option<Progress>) {
        match progress {
            Some(Progress::Started(pid)) => self.relay.command = Some(pid),
            Some(Progress::Signalled(signal)) => self.relay.delivered(signal),
            Some(Progress::NotStarted(error)) => self.failure = Some(error),
            Some(Progress::Ended(raw)) => {
                self.relay.command = None;
                (self.status, self.ended) = (Some(exit_status(raw)), Some(Instant::now()));
            }
            Some(Progress::AllEnded) | None => self.is_over = true,
        }
    }

    /// Its status. Where the trace has ended first, it runs on untraced and still gets our signals.
    async fn outlast(mut self, mut news: mpsc::UnboundedReceiver<Progress>) -> Result<u8> {
        let passed_on = PASSED_ON.map(Signal::try_from).into_iter().flatten();
        let signals = watch_signals(&passed_on.collect())?;
        SigSet::from(Signal::SIGTSTP).thread_unblock()?;
        while self.status.is_none() && !self.is_over {
            tokio::select! {
                progress = news.recv() => self.hear(progress),
                () = tokio::time::sleep(Duration::from_millis(20)) => {}
            }
            signals.get_ref().read_signal()?.inspect(|info| self.relay.received(info));
            self.relay.pass_on();
        }
        Ok(self.status.unwrap_or(FAILED))
    }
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
        io::ErrorKind::PermissionDenied if check_program(program).is_ok() => {
            (NOT_EXECUTABLE, "give a program that its user may execute, or --user root")
        }
        _ => (NOT_EXECUTABLE, "give a program that may be executed"),
    };
    say(format!("cannot run {}: {}; {fix}", program.display(), cause(error)));
    status
}
