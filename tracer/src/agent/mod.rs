//! A trace that runs for weeks: it serves its figures, pushes profiles, and rolls its recording.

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

use anyhow::Result;
use tokio::sync::oneshot;

use self::{metrics::Counters, routes::Shared};
pub use self::{secret::Secret, shelf::Shelf};
use crate::{
    files::cause,
    recording::Fate,
    session::{Death, Sequel, Session, Sink},
};

const BEAT: Duration = Duration::from_millis(100);
/// The recording rolls when that would give back this much memory.
const MOST_SURPLUS: usize = 16 << 20;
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
    pub log_ends: bool,
    pub log: fn(&str),
}

/// The main loop's own state.
struct Watch {
    agent: Agent,
    counters: Arc<Counters>,
    rolled: Instant,
    /// The kill that the current recording is to be named after, and when one last was.
    kill: Option<Death>,
    saved_kill: Option<Instant>,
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
        let mut watch =
            Watch { agent: self, counters, rolled: Instant::now(), kill: None, saved_kill: None };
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
        let surplus = self.listen();
        let kill =
            self.kill.is_some() && self.saved_kill.is_none_or(|at| at.elapsed() > BETWEEN_KILLS);
        let full = self.agent.shelf.as_ref().is_some_and(Shelf::is_full);
        if kill || full || surplus > MOST_SURPLUS || self.rolled.elapsed() >= self.agent.roll_every
        {
            self.roll().await;
        }
    }

    /// Takes the news from the scribe, and returns the memory that a roll would give back.
    fn listen(&mut self) -> usize {
        let status = self.agent.session.board.take();
        status.alerts.iter().for_each(|alert| (self.agent.log)(alert));
        status.deaths.into_iter().for_each(|death| self.note(death));
        status.surplus
    }

    fn note(&mut self, death: Death) {
        self.counters.count_end(&death);
        if !is_kill(&death) {
            return;
        }
        if self.agent.log_ends {
            (self.agent.log)(&death.words);
        }
        if self.agent.shelf.is_some() && self.kill.as_ref().is_none_or(|kill| !kill.out_of_memory) {
            self.kill = Some(death);
        }
    }

    async fn roll(&mut self) {
        let nowhere = || Box::new(io::sink()) as Sink;
        let closing = self.agent.shelf.as_mut().and_then(Shelf::take_current);
        let sink =
            self.agent.shelf.as_mut().map_or(Ok(nowhere()), Shelf::begin).unwrap_or_else(|error| {
                self.counters.recording_errors.inc();
                (self.agent.log)(&format!("{error:#}"));
                nowhere()
            });
        let (tell, closed) = oneshot::channel();
        self.agent.session.remote.roll(Sequel { sink, closed: Box::new(|it| drop(tell.send(it))) });
        if let Ok(Err(_)) = closed.await {
            self.counters.recording_errors.inc();
        }
        // Whatever died while the roll was on its way is in both recordings.
        let kill = self.kill.take();
        self.saved_kill = kill.as_ref().map(|_| Instant::now()).or(self.saved_kill);
        self.rolled = Instant::now();
        if let Some(shelf) = &mut self.agent.shelf {
            shelf.put_away(closing, kill.as_ref(), self.agent.log);
        }
    }

    fn finish(mut self) -> Result<()> {
        let Agent { session, shelf, log, log_ends, .. } = &mut self.agent;
        let (board, log, log_ends) = (session.board.clone(), *log, *log_ends);
        let mut shelf = shelf.take();
        let outcome = self.agent.session.finish()?;
        // A pod's target and its agent are ended together.
        let mut killed = board.take().deaths;
        killed.retain(is_kill);
        killed.iter().filter(|_| log_ends).for_each(|death| log(&death.words));
        let kill = self.kill.into_iter().chain(killed).max_by_key(|death| death.out_of_memory);
        if let Some(shelf) = &mut shelf {
            let last = shelf.take_current();
            shelf.put_away(last, kill.as_ref(), log);
        }
        outcome.recorded.as_ref().map(drop).map_err(|error| {
            anyhow::anyhow!(
                "the last recording is incomplete: {}; give --dir a place with room",
                cause(error)
            )
        })
    }
}

/// A closed pipe ends a filter, and is no accident.
fn is_kill(death: &Death) -> bool {
    matches!(death.fate, Fate::Killed(signal) if i32::from(signal) != libc::SIGPIPE)
}
