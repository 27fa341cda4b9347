//! What `run` and `top` share about a command that they launch: finding it and following its state.

use std::{
    ffi::{CString, OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::Instant,
};

use anyhow::Result;
use nix::unistd::{AccessFlags, access};
use tracer_capture::Progress;

use super::{cause, say, signal_forwarding::SignalForwarder};

// The same exit statuses as those of `env`.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The state of a launched command.
#[derive(Default)]
pub struct Child {
    /// Present while the command runs.
    pub pid: Option<u32>,
    pub signals: SignalForwarder,
    /// The exit status, as a shell would report it.
    pub status: Option<u8>,
    pub ended: Option<Instant>,
    pub exec_error: Option<io::Error>,
    /// The command and all of its descendants have ended.
    pub all_ended: bool,
}

impl Child {
    pub fn update(&mut self, progress: Progress) {
        match progress {
            Progress::Started(pid) => self.pid = Some(pid),
            Progress::Signalled(signal) => self.signals.command_received(signal),
            Progress::NotStarted(error) => (self.pid, self.exec_error) = (None, Some(error)),
            Progress::Ended(raw) => {
                self.pid = None;
                (self.status, self.ended) = (Some(exit_status(raw)), Some(Instant::now()));
            }
            Progress::AllEnded => self.all_ended = true,
        }
    }
}

/// The file name of a command's program.
pub fn program_name(program: &OsStr) -> String {
    Path::new(program).file_name().unwrap_or(program).to_string_lossy().into()
}

/// Converts a command to the form that `exec` takes.
pub fn argv(command: &[OsString]) -> Result<Vec<CString>> {
    command.iter().map(|argument| Ok(CString::new(argument.as_bytes())?)).collect()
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

/// Prints why the program could not be started, and returns the exit status for that.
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
