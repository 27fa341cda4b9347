//! A trace that runs for weeks: it serves its figures, pushes profiles, and rolls its recording.

mod access;
mod kill;
mod metrics;
pub mod push;
mod routes;
mod secret;
mod server;
mod shelf;

use std::{
    io,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;
use tracer_linux::files::cause;

use self::{kill::Kill, metrics::Counters, routes::Shared};
pub use self::{secret::Secret, shelf::Shelf};
use crate::session::{NextRecording, ProcessExit, Session, Sink};

const BEAT: Duration = Duration::from_millis(100);
/// The recording rolls when that would give back this much memory.
const MAX_SURPLUS: usize = 16 << 20;
/// Where processes are killed all the time, several share a recording.
const BETWEEN_KILLS: Duration = Duration::from_secs(10);
const REREAD_TOKEN: Duration = Duration::from_secs(5);

pub struct Agent {
    pub session: Session,
    /// Its first recording is the session's.
    pub shelf: Option<Shelf>,
    pub roll_every: Duration,
    pub token: Option<Secret>,
    pub client: Option<push::Client>,
    pub log_kills: bool,
    pub log: fn(&str),
}

/// The main loop's own state.
struct Watch {
    agent: Agent,
    counters: Arc<Counters>,
    rolled: Instant,
    /// The gravest kill in the current recording, and its pid.
    kill: Option<(Kill, u32)>,
    /// The kill that a recording was last named after, and when.
    saved: Option<(Kill, Instant)>,
    /// The last recording could not be written.
    failing: bool,
}

impl Agent {
    /// Runs until `end`, and completes the last recording.
    pub async fn run(mut self, listener: TcpListener, end: impl Future<Output = ()>) -> Result<()> {
        let (counters, remote) = (Arc::new(Counters::new()?), self.session.remote.clone());
        let folder = self.shelf.as_ref().map(Shelf::folder);
        let shared = Shared::new(remote.clone(), counters.clone(), folder);
        let server =
            server::start(listener, routes::router(shared), self.token.clone(), counters.clone())?;
        let log = self.log;
        let pusher =
            self.client.take().map(|it| it.start(remote, counters.clone(), log)).transpose()?;
        let mut watch = Watch {
            agent: self,
            counters,
            rolled: Instant::now(),
            kill: None,
            saved: None,
            failing: false,
        };
        let (mut end, mut reread) = (std::pin::pin!(end), Instant::now());
        while !watch.agent.session.has_failed()
            && tokio::time::timeout(BEAT, &mut end).await.is_err()
        {
            watch.beat().await;
            if reread.elapsed() > REREAD_TOKEN {
                reread = Instant::now();
                watch.agent.token.iter().for_each(Secret::reread);
            }
        }
        server.abort();
        if let Some(pusher) = pusher {
            pusher.finish().await;
        }
        watch.finish()
    }
}

impl Watch {
    async fn beat(&mut self) {
        let status = self.agent.session.board.take();
        status.alerts.iter().for_each(|alert| (self.agent.log)(alert));
        for death in &status.exits {
            self.counters.count_end(death);
            note(&mut self.kill, death, self.agent.log_kills.then_some(self.agent.log));
        }
        let is_news = |(kill, _)| {
            self.saved.is_none_or(|(last, at)| kill > last || at.elapsed() > BETWEEN_KILLS)
        };
        let wanted = self
            .agent
            .shelf
            .as_ref()
            .is_some_and(|it| it.is_full() || self.kill.is_some_and(is_news));
        if wanted
            || status.reclaimable > MAX_SURPLUS
            || self.rolled.elapsed() >= self.agent.roll_every
        {
            self.roll().await;
        }
    }

    async fn roll(&mut self) {
        let nowhere = || Box::new(io::sink()) as Sink;
        let closing = self.agent.shelf.as_mut().and_then(Shelf::take_current);
        let sink =
            self.agent.shelf.as_mut().map_or(Ok(nowhere()), Shelf::begin).unwrap_or_else(|error| {
                self.fail(&format!("{error:#}"));
                nowhere()
            });
        let (tell, closed) = oneshot::channel();
        self.agent
            .session
            .remote
            .roll(NextRecording { sink, closed: Box::new(|it| drop(tell.send(it))) });
        let closed = closed.await.unwrap_or(Ok(()));
        match &closed {
            Err(error) => self.fail(&incomplete(error)),
            Ok(()) => self.failing &= closing.is_none(),
        }
        let kill = self.kill.take();
        self.rolled = Instant::now();
        self.saved = kill.map(|kill| (kill.0, self.rolled)).or(self.saved);
        if let Some(shelf) = &mut self.agent.shelf {
            shelf.put_away(closing, closed.is_ok(), kill, self.agent.log);
        }
    }

    fn fail(&mut self, words: &str) {
        self.counters.recording_errors.inc();
        if !std::mem::replace(&mut self.failing, true) {
            (self.agent.log)(words);
        }
    }

    fn finish(self) -> Result<()> {
        let Self { agent: Agent { session, shelf, log, log_kills, .. }, mut kill, .. } = self;
        let board = session.board.clone();
        let outcome = session.finish()?;
        // A pod's target and its agent are ended together.
        board
            .take()
            .exits
            .iter()
            .for_each(|death| note(&mut kill, death, log_kills.then_some(log)));
        if let Some(mut shelf) = shelf {
            let last = shelf.take_current();
            shelf.put_away(last, outcome.recorded.is_ok(), kill, log);
        }
        outcome.recorded.as_ref().map(drop).map_err(|error| anyhow!(incomplete(error)))
    }
}

fn note(gravest: &mut Option<(Kill, u32)>, death: &ProcessExit, log: Option<fn(&str)>) {
    let Some(kill) = Kill::of(death) else { return };
    log.into_iter().for_each(|log| log(&death.summary));
    if gravest.is_none_or(|known| kill > known.0) {
        *gravest = Some((kill, death.pid));
    }
}

fn incomplete(error: &io::Error) -> String {
    format!("a recording is incomplete: {}; give --dir a place with room", cause(error))
}
