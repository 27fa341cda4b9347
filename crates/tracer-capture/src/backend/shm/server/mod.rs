//! The thread that starts the command, answers its gates, and follows its processes to their end.

mod exec;
mod patches;
mod processes;
mod socket;
mod static_program;

use std::{
    ffi::CString,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    signal::{SigSet, Signal},
    socket::{getsockopt, sockopt::PeerCredentials},
};
use rustc_hash::FxHashMap;
use tracer_common::shm::socket::{Setup, request};
use tracer_linux::sys::{
    process::{InheritedState, raise_priority},
    signal_witness::SignalWitness,
};

use self::{
    exec::PendingExec,
    processes::Processes,
    socket::{Incoming, Listener},
};
use super::{
    code::Planner,
    process_file::ProcessFile,
    program::{Identity, Programs},
    shared::{Common, Update, Wait},
};
use crate::{
    FORWARDED_SIGNALS, Progress, Settings,
    backend::{Context, LaunchHost, Launcher},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(20);
const POLL_MILLIS: u8 = 10;
/// How long the end of the trace waits for a forked child that has not connected yet.
const FORK_TIMEOUT: Duration = Duration::from_secs(1);
/// Any local user can connect, so only this many connections may be waiting to prove themselves.
const MAX_UNPROVEN: usize = 256;

/// What the descriptors in the epoll set stand for. The low half of a token has a pid or a descriptor.
const LISTENER: u64 = 0;
const WAKEUP: u64 = 1 << 32;
const WITNESS: u64 = 2 << 32;
const CONNECTION: u64 = 3 << 32;
const PROCESS: u64 = 4 << 32;

/// What the server is made from, once there is a command.
pub struct ServerSeed {
    pub settings: Settings,
    pub common: Arc<Common>,
    pub context: Context,
    pub updates: Sender<Update>,
    pub waits: Receiver<Wait>,
}

struct Connection {
    socket: OwnedFd,
    pid: u32,
    identity: Identity,
    opened: Instant,
    exec: Option<PendingExec>,
}

struct Server {
    common: Arc<Common>,
    listener: Listener,
    epoll: Arc<Epoll>,
    /// By descriptor.
    connections: FxHashMap<i32, Connection>,
    programs: Programs,
    processes: Processes,
    /// What every gate is told, apart from its seed.
    setup: Setup,
}

fn watch(epoll: &Epoll, fd: &impl AsFd, token: u64) -> nix::Result<()> {
    epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, token))
}

impl Launcher for ServerSeed {
    fn run(
        self: Box<Self>,
        arguments: &[CString],
        inheritance: InheritedState,
        host: &mut dyn LaunchHost,
    ) -> Result<()> {
        let Self { settings, common, context, updates, waits } = *self;
        let signals: SigSet = FORWARDED_SIGNALS.into_iter().flat_map(Signal::try_from).collect();
        let mut witness = SignalWitness::start(&signals).context("cannot start a process")?;
        let mut server = Server::new(settings, common.clone(), context, updates)?;
        watch(&server.epoll, &witness, WITNESS)?;
        let beating = Arc::downgrade(&server.epoll);
        thread::Builder::new().name("heartbeat".into()).spawn(move || {
            raise_priority();
            while beating.strong_count() > 0 {
                common.doorbell.heartbeat.fetch_add(1, Relaxed);
                thread::sleep(HEARTBEAT_INTERVAL);
            }
        })?;
        let Some(command) = server.launch(arguments, inheritance, host)? else { return Ok(()) };
        raise_priority();
        server.serve(command, &mut witness, &waits, host);
        Ok(())
    }
}

impl Server {
    fn new(
        settings: Settings,
        common: Arc<Common>,
        context: Context,
        updates: Sender<Update>,
    ) -> Result<Self> {
        let (listener, epoll) =
            (Listener::new()?, Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?));
        watch(&epoll, &listener.socket, LISTENER)?;
        watch(&epoll, &common.server_wakeup, WAKEUP)?;
        let setup = Setup {
            tracer_secret: listener.tracer_secret,
            gate_secret: listener.gate_secret,
            address: listener.name,
            ..common.setup
        };
        let planner = Planner::new(settings, context.library.clone(), common.clone())?;
        let processes = Processes::new(planner, common.clone(), context, updates, epoll.clone());
        let (connections, programs) = Default::default();
        Ok(Self { common, listener, epoll, connections, programs, processes, setup })
    }

    /// Runs until the command and all of its descendants have ended.
    fn serve(
        &mut self,
        command: u32,
        witness: &mut SignalWitness,
        waits: &Receiver<Wait>,
        host: &mut dyn LaunchHost,
    ) {
        let (mut command, mut events, mut last_busy) =
            (Some(command), [EpollEvent::empty(); 64], Instant::now());
        loop {
            let count = self.epoll.wait(&mut events, POLL_MILLIS).unwrap_or(0);
            for event in &events[..count] {
                let number = event.data() as u32;
                match event.data() - u64::from(number) {
                    LISTENER => self.accept(host),
                    CONNECTION => self.read(number as i32, host),
                    WAKEUP => {
                        let _ = self.common.server_wakeup.read();
                        waits.try_iter().for_each(|wait| self.processes.answer(wait, host));
                    }
                    WITNESS => match witness.next_signal() {
                        Some(signal) => host.report(Progress::Signalled(signal)),
                        None => drop(self.epoll.delete(&*witness)),
                    },
                    _ => {
                        let is_command = command.take_if(|pid| *pid == number).is_some();
                        self.finish(number, is_command, host);
                    }
                }
            }
            self.processes.note_survivors();
            let doorbell = &self.common.doorbell;
            if !self.processes.is_empty() {
                last_busy = Instant::now();
            } else if doorbell.forks_begun.load(Relaxed) == doorbell.forks_done.load(Relaxed)
                || last_busy.elapsed() > FORK_TIMEOUT
            {
                return host.report(Progress::AllEnded);
            }
        }
    }

    fn finish(&mut self, pid: u32, is_command: bool, host: &mut dyn LaunchHost) {
        // Its last `exec` comes before its end.
        let open = self.connections.iter().filter(|(_, connection)| connection.pid == pid);
        for fd in open.map(|(&fd, _)| fd).collect::<Vec<_>>() {
            self.read(fd, host);
            self.close(fd, host);
        }
        if let Some(status) = self.processes.finish(pid, is_command).filter(|_| is_command) {
            host.report(Progress::Ended(status));
        }
    }

    fn accept(&mut self, host: &mut dyn LaunchHost) {
        let Ok((socket, _)) = self.listener.socket.accept() else { return };
        let Ok(peer) = getsockopt(&socket, PeerCredentials) else { return };
        let unproven =
            || self.connections.iter().filter(|(_, connection)| connection.exec.is_none());
        if unproven().count() >= MAX_UNPROVEN
            && let Some((&oldest, _)) = unproven().min_by_key(|(_, connection)| connection.opened)
        {
            self.close(oldest, host);
        }
        let fd = self.add(
            socket.into(),
            peer.pid() as u32,
            Identity { uid: peer.uid(), gid: peer.gid() },
            None,
        );
        self.read(fd, host);
    }

    fn add(
        &mut self,
        socket: OwnedFd,
        pid: u32,
        identity: Identity,
        exec: Option<PendingExec>,
    ) -> i32 {
        let fd = socket.as_raw_fd();
        if watch(&self.epoll, &socket, CONNECTION | fd as u64).is_ok() {
            self.connections
                .insert(fd, Connection { socket, pid, identity, opened: Instant::now(), exec });
        }
        fd
    }

    fn read(&mut self, fd: i32, host: &mut dyn LaunchHost) {
        let Some(connection) = self.connections.get(&fd) else { return };
        let (request, path) = match socket::receive(&connection.socket, self.listener.gate_secret) {
            Incoming::Nothing => return,
            Incoming::Closed => return self.close(fd, host),
            Incoming::Request { request, path } => (request, path),
        };
        if request.kind == request::EXEC && connection.exec.is_none() && !self.common.is_stopped() {
            return self.plan_exec(fd, &request, &path);
        }
        let Some(Connection { socket, pid, exec, .. }) = self.remove(fd) else { return };
        match (request.kind, exec) {
            (request::STARTED, Some(exec)) => self.processes.started(pid, exec, host),
            (request::FORKED, None) if !self.common.is_stopped() => {
                let offer = |file: &ProcessFile, seed| {
                    socket::send(
                        &socket,
                        &Setup { seed, ..self.setup },
                        &[file.file.file.as_raw_fd()],
                    )
                };
                self.processes.forked(pid, request.argument as u64, offer, host);
            }
            _ => {}
        }
    }

    /// A socket that closes during an `exec` means that the new program runs without the gate.
    fn close(&mut self, fd: i32, host: &mut dyn LaunchHost) {
        if let Some(Connection { pid, exec: Some(exec), .. }) = self.remove(fd) {
            self.processes.started_without_gate(pid, exec, host);
        }
    }

    fn remove(&mut self, fd: i32) -> Option<Connection> {
        self.connections.remove(&fd).inspect(|connection| _ = self.epoll.delete(&connection.socket))
    }
}
