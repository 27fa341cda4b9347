//! Prepares the gate's way into a new program: the command itself, or one that a process of it runs.

use std::{
    ffi::{CString, OsStr},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use anyhow::{Context, Result};
use nix::{
    sys::socket::{Shutdown, shutdown},
    unistd::{getegid, geteuid},
};
use tracer_common::shm::socket::{
    DESCRIPTORS_VARIABLE, ExecPlan, PATH_INFIX, PATH_PREFIX, PRELOAD_VARIABLE, Request,
    SAVED_PREFIX, Setup, method,
};
use tracer_format::recording::Limit;
use tracer_linux::{
    files, procfs,
    sys::{
        process::{Additions, InheritedState, PID_PLACEHOLDER, fork_command},
        ptrace,
    },
};

use super::{Server, socket, static_program::inject_at_exec};
use crate::{
    Progress,
    backend::{
        LaunchHost,
        shm::{
            process_file::ProcessFile,
            program::{Identity, Reach},
        },
    },
};

/// An `exec` that has been announced, and is not known to have succeeded.
pub struct PendingExec {
    pub program: PathBuf,
    /// Present if the new program is to get the gate.
    pub file: Option<Arc<ProcessFile>>,
    pub is_command: bool,
    /// Why it has no gate, where that is known.
    pub obstacle: Arc<OnceLock<Limit>>,
    _injection: CancelOnDrop,
}

#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// The thread that calls `exec`, and the descriptor that our socket has in its process.
#[derive(Clone, Copy)]
struct Caller {
    pid: u32,
    tid: u32,
    socket: i64,
}

impl Server {
    /// Starts the command, and returns its pid unless its `exec` has failed.
    pub(super) fn launch(
        &mut self,
        arguments: &[CString],
        inheritance: InheritedState,
        host: &mut dyn LaunchHost,
    ) -> Result<Option<u32>> {
        let own = Identity { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        let identity =
            inheritance.user.as_ref().map_or(own, |user| Identity { uid: user.uid, gid: user.gid });
        let name = OsStr::from_bytes(arguments.first().context("there is no command")?.as_bytes());
        let program = files::find_program(name).unwrap_or(name.into());
        let reach = self.programs.reach(&program, identity, Path::to_owned);
        let ((ours, theirs), library) = (socket::pair()?, self.common.library.file.as_raw_fd());
        let additions = match reach {
            Reach::Preload => Additions {
                descriptors: vec![library, theirs.as_raw_fd()],
                environment: Some(preloading(
                    inheritance.environment(),
                    library,
                    theirs.as_raw_fd(),
                )?),
            },
            Reach::Inject => Additions { descriptors: vec![theirs.as_raw_fd()], environment: None },
            Reach::None(_) => Additions::default(),
        };
        let mut child =
            fork_command(arguments, inheritance, additions).context("cannot start a process")?;
        let caller = Caller { pid: child.pid, tid: child.pid, socket: theirs.as_raw_fd().into() };
        drop(theirs);
        self.processes
            .follow(child.pid)
            .context("cannot follow the command; use Linux 5.3 or later")?;
        let exec = PendingExec { is_command: true, ..self.prepare(&ours, caller, program, reach) };
        self.offer_setup(&ours, &exec);
        self.add(ours, child.pid, identity, Some(exec));
        child.release()?;
        host.report(Progress::Started(child.pid));
        let Some(error) = child.failure() else { return Ok(Some(child.pid)) };
        self.processes.finish(child.pid, true);
        host.report(Progress::NotStarted(error));
        host.report(Progress::AllEnded);
        Ok(None)
    }

    /// Answers a gate whose process is about to run the program at `path`.
    pub(super) fn plan_exec(&mut self, fd: i32, request: &Request, path: &[u8]) {
        let Some(mut connection) = self.connections.remove(&fd) else { return };
        let pid = connection.pid;
        let Some(tid) = procfs::thread_by_inner_id(pid, request.tid) else { return };
        let locate =
            |folder: &str, path: &Path| match path.strip_prefix("/") {
                // Followed from here, this link would lead to our own process.
                Ok(inner) if inner.starts_with("proc/self") => Path::new(&format!("/proc/{tid}"))
                    .join(inner.iter().skip(2).collect::<PathBuf>()),
                Ok(inner) if inner.starts_with("dev/fd") => Path::new(&format!("/proc/{tid}"))
                    .join(inner.iter().skip(1).collect::<PathBuf>()),
                Ok(inner) => Path::new(&format!("/proc/{tid}/root")).join(inner),
                Err(_) => Path::new(&format!("/proc/{tid}/{folder}"))
                    .components()
                    .chain(path.components())
                    .collect(),
            };
        let folder =
            if request.argument < 0 { "cwd".into() } else { format!("fd/{}", request.argument) };
        let program = locate(&folder, Path::new(OsStr::from_bytes(path)));
        let reach = self
            .programs
            .reach(&program, connection.identity, |interpreter| locate("cwd", interpreter))
            .when_run_by(tid);
        let preloads = reach == Reach::Preload;
        if self.processes.follow(pid).is_err() {
            return;
        }
        let exec = self.prepare(
            &connection.socket,
            Caller { pid, tid, socket: request.socket },
            program,
            reach,
        );
        let (method, descriptors) = match exec.file {
            None => (method::NONE, vec![]),
            Some(_) if preloads => (method::PRELOAD, vec![self.common.library.file.as_raw_fd()]),
            Some(_) => (method::INJECT, vec![]),
        };
        socket::send(
            &connection.socket,
            &ExecPlan { secret: self.setup.tracer_secret, method },
            &descriptors,
        );
        self.offer_setup(&connection.socket, &exec);
        connection.exec = Some(exec);
        self.connections.insert(fd, connection);
    }

    fn prepare(
        &mut self,
        socket: &OwnedFd,
        caller: Caller,
        program: PathBuf,
        reach: Reach,
    ) -> PendingExec {
        let (obstacle, cancel) = (Arc::new(OnceLock::new()), CancelOnDrop::default());
        let prepared = match reach {
            Reach::None(limit) => Err(limit),
            _ => {
                let file = self
                    .processes
                    .new_file()
                    .context("the tracer has no memory or descriptor left");
                let injected = |file| {
                    self.start_injection(socket, caller, obstacle.clone(), cancel.0.clone())
                        .map(|()| file)
                };
                if reach == Reach::Inject { file.and_then(injected) } else { file }
                    .map_err(|error| no_gate(&error))
            }
        };
        let file = prepared.map_err(|limit| obstacle.set(limit)).ok();
        PendingExec { program, file, is_command: false, obstacle, _injection: cancel }
    }

    fn offer_setup(&mut self, socket: &OwnedFd, exec: &PendingExec) {
        let Some(own) = &exec.file else { return };
        let files = [&own.file, &self.common.doorbell_file, &self.common.rules_file];
        let setup = Setup { seed: self.processes.next_seed(), ..self.setup };
        socket::send(socket, &setup, &files.map(|it| it.file.as_raw_fd()));
    }

    /// Returns once a new thread is the caller's ptracer. If that thread fails later, it closes the socket.
    fn start_injection(
        &self,
        socket: &OwnedFd,
        caller: Caller,
        obstacle: Arc<OnceLock<Limit>>,
        is_cancelled: Arc<AtomicBool>,
    ) -> Result<()> {
        let (planner, socket) = (&self.processes.planner, socket.as_fd().try_clone_to_owned()?);
        let (layout, library, (seized, outcome)) =
            (planner.layout, planner.library.clone(), mpsc::channel());
        thread::Builder::new().name("inject".into()).spawn(move || {
            let result = ptrace::seize_until_exec(caller.tid);
            let is_seized = result.is_ok();
            drop(seized.send(result));
            let inject = || {
                inject_at_exec(
                    caller.pid,
                    caller.tid,
                    caller.socket,
                    &layout,
                    &library,
                    &is_cancelled,
                )
            };
            if let Some(Err(error)) = is_seized.then(inject) {
                drop(obstacle.set(no_gate(
                    &error.context("it is static, and the gate could not be mapped"),
                )));
                let _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
            }
        })?;
        outcome.recv()?.context("it is static, and ptrace is not allowed on it")
    }
}

pub fn no_gate(error: &anyhow::Error) -> Limit {
    Reach::limit(&format!("{error:#}"))
}

/// The command's environment with the entries that [`DESCRIPTORS_VARIABLE`] describes.
fn preloading(mut environment: Vec<CString>, library: i32, socket: i32) -> Result<Vec<CString>> {
    let path = [PATH_PREFIX, PID_PLACEHOLDER, PATH_INFIX, library.to_string().as_bytes()].concat();
    let own = environment.iter_mut().rfind(|entry| entry.as_bytes().starts_with(PRELOAD_VARIABLE));
    let last = match own {
        None => [PRELOAD_VARIABLE, &path].concat(),
        Some(own) => {
            let saved = [&[SAVED_PREFIX], own.as_bytes()].concat();
            *own = CString::new([own.as_bytes(), b":", &path].concat())?;
            saved
        }
    };
    let descriptors = [DESCRIPTORS_VARIABLE, format!("{library},{socket}").as_bytes()].concat();
    environment.extend([CString::new(descriptors)?, CString::new(last)?]);
    Ok(environment)
}
