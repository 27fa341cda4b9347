//! The agent: a long-running trace that serves metrics and reports over HTTP, pushes profiles, and
//! regularly rolls over to a new recording.

mod access;
mod kill_cause;
mod metrics;
pub mod push;
mod recording_store;
mod routes;
mod server;
mod token_file;

use std::{
    io,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;
use tracer_linux::files::cause;

use self::{
    kill_cause::{KillCause, KilledProcess},
    metrics::Counters,
    routes::Shared,
};
pub use self::{recording_store::RecordingStore, token_file::TokenFile};
use crate::session::{NextRecording, ProcessExit, Session, Sink};

const TICK: Duration = Duration::from_millis(100);
/// The recording rolls early if rolling would free this many bytes of memory.
const MAX_RECLAIMABLE: usize = 16 << 20;
/// Kills within this time of the last saved one share a recording, unless they are more severe.
const MIN_KILL_INTERVAL: Duration = Duration::from_secs(10);
const TOKEN_REREAD_INTERVAL: Duration = Duration::from_secs(5);

pub struct Agent {
    pub session: Session,
    /// The session must already be writing to the store's current recording.
    pub store: Option<RecordingStore>,
    pub roll_every: Duration,
    pub token: Option<TokenFile>,
    pub push_client: Option<push::Client>,
    pub log_kills: bool,
    pub log: fn(&str),
}

/// The state of the agent's main loop.
struct MainLoop {
    agent: Agent,
    counters: Arc<Counters>,
    last_roll: Instant,
    /// The most severe kill in the current recording.
    killed: Option<KilledProcess>,
    last_saved_kill: Option<SavedKill>,
    /// The last recording could not be written. Further failures are not logged.
    failing: bool,
}

/// A kill that a finished recording was named after.
#[derive(Clone, Copy)]
struct SavedKill {
    cause: KillCause,
    at: Instant,
}

impl Agent {
    /// Runs until `shutdown` completes, and then finishes the last recording.
    pub async fn run(
        mut self,
        listener: TcpListener,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let (counters, recorder) = (Arc::new(Counters::new()?), self.session.recorder.clone());
        let folder = self.store.as_ref().map(RecordingStore::folder);
        let shared = Shared::new(recorder.clone(), counters.clone(), folder);
        let server =
            server::start(listener, routes::router(shared), self.token.clone(), counters.clone())?;
        let client = self.push_client.take();
        let pusher =
            client.map(|client| client.start(recorder, counters.clone(), self.log)).transpose()?;
        let mut main_loop = MainLoop {
            agent: self,
            counters,
            last_roll: Instant::now(),
            killed: None,
            last_saved_kill: None,
            failing: false,
        };
        let (mut shutdown, mut token_read) = (std::pin::pin!(shutdown), Instant::now());
        while !main_loop.agent.session.has_failed()
            && tokio::time::timeout(TICK, &mut shutdown).await.is_err()
        {
            main_loop.tick().await;
            if token_read.elapsed() > TOKEN_REREAD_INTERVAL {
                token_read = Instant::now();
                main_loop.agent.token.iter().for_each(TokenFile::reread);
            }
        }
        server.abort();
        if let Some(pusher) = pusher {
            pusher.finish().await;
        }
        main_loop.finish()
    }
}

impl MainLoop {
    async fn tick(&mut self) {
        let status = self.agent.session.board.take();
        status.alerts.iter().for_each(|alert| (self.agent.log)(alert));
        for exit in &status.exits {
            self.counters.count_exit(exit);
            note_kill(&mut self.killed, exit, self.agent.log_kills.then_some(self.agent.log));
        }
        let should_save = |killed: KilledProcess| {
            self.last_saved_kill.is_none_or(|last| {
                killed.cause > last.cause || last.at.elapsed() > MIN_KILL_INTERVAL
            })
        };
        let store = self.agent.store.as_ref();
        if store
            .is_some_and(|store| store.current_is_full() || self.killed.is_some_and(should_save))
            || status.reclaimable > MAX_RECLAIMABLE
            || self.last_roll.elapsed() >= self.agent.roll_every
        {
            self.roll().await;
        }
    }

    async fn roll(&mut self) {
        let discard = || Box::new(io::sink()) as Sink;
        let previous = self.agent.store.as_mut().and_then(RecordingStore::take_current);
        let sink = self.agent.store.as_mut().map_or(Ok(discard()), RecordingStore::start_recording);
        let sink = sink.unwrap_or_else(|error| {
            self.report_failure(&format!("{error:#}"));
            discard()
        });
        let (sender, written) = oneshot::channel();
        let closed = Box::new(|result| drop(sender.send(result)));
        self.agent.session.recorder.roll(NextRecording { sink, closed });
        let written = written.await.unwrap_or(Ok(()));
        match &written {
            Err(error) => self.report_failure(&incomplete_message(error)),
            Ok(()) => self.failing &= previous.is_none(),
        }
        let killed = self.killed.take();
        self.last_roll = Instant::now();
        if let Some(KilledProcess { cause, .. }) = killed {
            self.last_saved_kill = Some(SavedKill { cause, at: self.last_roll });
        }
        if let Some(store) = &mut self.agent.store {
            store.finish_recording(previous, written.is_ok(), killed, self.agent.log);
        }
    }

    fn report_failure(&mut self, message: &str) {
        self.counters.recording_errors.inc();
        if !std::mem::replace(&mut self.failing, true) {
            (self.agent.log)(message);
        }
    }

    fn finish(self) -> Result<()> {
        let Self { agent: Agent { session, store, log, log_kills, .. }, mut killed, .. } = self;
        let board = session.board.clone();
        let outcome = session.finish()?;
        // Kubernetes stops a pod's target and its agent together, so exits can arrive this late.
        for exit in &board.take().exits {
            note_kill(&mut killed, exit, log_kills.then_some(log));
        }
        if let Some(mut store) = store {
            let last = store.take_current();
            store.finish_recording(last, outcome.recorded.is_ok(), killed, log);
        }
        outcome.recorded.as_ref().map(drop).map_err(|error| anyhow!(incomplete_message(error)))
    }
}

/// If the exit was a kill, logs it and keeps it in `worst` unless that is at least as severe.
fn note_kill(worst: &mut Option<KilledProcess>, exit: &ProcessExit, log: Option<fn(&str)>) {
    let Some(cause) = KillCause::of(exit) else { return };
    log.into_iter().for_each(|log| log(&exit.summary));
    if worst.is_none_or(|known| cause > known.cause) {
        *worst = Some(KilledProcess { cause, pid: exit.pid });
    }
}

fn incomplete_message(error: &io::Error) -> String {
    format!("a recording is incomplete: {}; give --dir a folder with free space", cause(error))
}
