//! Starts the command of `run`, and follows it to its end.

mod interrupted_calls;
mod stop_finder;
mod supervisor;

use std::{ffi::CString, sync::mpsc::Sender};

use anyhow::Result;
use tracer_format::ids::ProcessId;
use tracer_linux::sys::process::InheritedState;

use self::supervisor::Supervisor;
pub use self::supervisor::can_ptrace;
use crate::{
    Progress,
    backend::LaunchHost,
    control::SharedController,
    inspect::{ExitingThread, Inspector},
    memory_poller::MemoryPoller,
};

pub(crate) struct Launch<Report> {
    pub controller: SharedController,
    pub memory: MemoryPoller,
    pub inspector: Option<Inspector>,
    /// See [`Settings::releases_command`](crate::Settings::releases_command).
    pub releases_command: bool,
    pub report: Report,
    /// Hears whether the command could be started. Only its first message counts.
    pub outcome: Sender<Result<()>>,
}

impl<Report: Fn(Progress)> Launch<Report> {
    /// Returns once the command and all of its descendants have ended.
    pub fn run(mut self, arguments: &[CString], inheritance: InheritedState) {
        let (launcher, outcome) =
            (self.controller.lock().backend.take_launcher(), self.outcome.clone());
        let result = match launcher {
            Some(launcher) => launcher.run(arguments, inheritance, &mut self),
            None => Supervisor::start(
                self.controller,
                self.memory,
                self.inspector,
                arguments,
                inheritance,
            )
            .map(|supervisor| {
                drop(outcome.send(Ok(())));
                supervisor.run(self.releases_command, self.report);
            }),
        };
        drop(outcome.send(result));
    }
}

impl<Report: Fn(Progress)> LaunchHost for Launch<Report> {
    fn report(&mut self, progress: Progress) {
        (self.report)(progress);
        drop(self.outcome.send(Ok(())));
    }

    fn started(&mut self, process: ProcessId, pid: u32) {
        self.controller.lock().register(pid, process);
    }

    fn exiting(&mut self, thread: ExitingThread, release: Box<dyn FnOnce() + Send>) {
        let process = self.controller.lock().process_exiting(thread.tid);
        process.into_iter().for_each(|process| self.memory.read_last(process));
        let Some((inspector, process)) = self.inspector.clone().zip(process) else {
            return release();
        };
        // The other processes of the command must not wait for the launcher meanwhile.
        let release = ReleaseOnDrop(Some(release));
        let _ = std::thread::Builder::new().name("inspector".into()).spawn(move || {
            inspector.at_exit(process, &thread);
            drop(release);
        });
    }
}

/// Releases a process even if its inspection cannot start, or panics.
struct ReleaseOnDrop(Option<Box<dyn FnOnce() + Send>>);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}
