//! What `run` and `top` share about a command that they launch: finding it and following its state.

use std::{
    ffi::{CString, OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::Instant,
};

use anyhow::{Result, anyhow};
use nix::unistd::{getegid, geteuid};
use tracer_capture::{
    Progress,
    backend::{ebpf, shm},
};
use tracer_linux::{files::find_program, sys::process::User};

use super::{
    args::{self, Mode},
    cause, say,
    signal_forwarding::SignalForwarder,
};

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

/// Chooses the backend for a command. eBPF is used where an option needs it, and where we have the
/// privilege and the gate could not get into the program.
pub fn mode(capture: &args::Capture, program: &Path, user: Option<&User>) -> Result<Mode> {
    if let Some(option) = capture.option_needing_ebpf() {
        ebpf::check_privilege().map_err(|_| {
            anyhow!("{option} needs root or CAP_SYS_ADMIN; run it with sudo, or leave that out")
        })?;
        return Ok(Mode::LaunchWithEbpf);
    }
    let (uid, gid) =
        user.map_or((geteuid().as_raw(), getegid().as_raw()), |user| (user.uid, user.gid));
    let may_probe = !capture.wants_only_gate() && ebpf::check_privilege().is_ok();
    Ok(if may_probe && shm::is_better_probed(program, uid, gid) {
        Mode::LaunchWithEbpf
    } else {
        Mode::Launch
    })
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
        io::ErrorKind::PermissionDenied if find_program(program).is_ok() => {
            (NOT_EXECUTABLE, "give a program that its user may execute, or --user root")
        }
        _ => (NOT_EXECUTABLE, "give a program that may be executed"),
    };
    say(format!("cannot run {}: {}; {fix}", program.display(), cause(error)));
    status
}
