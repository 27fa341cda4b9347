//! Sends profiles to Pyroscope from a bounded queue. A server that is down costs profiles, never tracing.

mod client;

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use tokio::{sync::oneshot, task::JoinHandle};
use tracer_format::ids::SECOND;

pub use self::client::{
    Client, Settings, Url, parse_label, parse_service, parse_url, service_like,
};
use self::client::{Failure, Parcel};
use super::metrics::Counters;
use crate::session::{DeltaId, DeltaKind, DeltaProfile, QueryState, RecorderHandle};

/// The ids of the taps below this are ours.
pub const TAPS: DeltaId = 2;
const FLOWS: [(DeltaId, DeltaKind); TAPS as usize] =
    [(0, DeltaKind::Allocations), (1, DeltaKind::Cpu)];

const MAX_QUEUED: usize = 16;
const MAX_TRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long the last profiles may hold up the agent's end.
const LAST_CHANCE: Duration = Duration::from_secs(2);

struct Queue {
    /// Each stays at the front while it is being sent.
    parcels: Mutex<VecDeque<Arc<Parcel>>>,
    filled: Condvar,
    counters: Arc<Counters>,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Parcel>>> {
        self.parcels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// When it is full, the oldest that is not being sent gives way.
    fn push(&self, parcel: Parcel) {
        let mut parcels = self.lock();
        if parcels.len() >= MAX_QUEUED {
            parcels.remove(1);
            self.counters.count_drop("queue_full");
        }
        parcels.push_back(Arc::new(parcel));
        self.filled.notify_one();
    }

    fn front(&self) -> Arc<Parcel> {
        let parcels = self.filled.wait_while(self.lock(), |parcels| parcels.is_empty());
        parcels.unwrap_or_else(PoisonError::into_inner)[0].clone()
    }

    /// Pyroscope takes allocations as they are, so each profile has only those since the last.
    fn collect(&self, state: &mut QueryState) {
        for (id, flow) in FLOWS {
            let closed = state.finish_delta(id);
            state.start_delta(id, flow);
            let Some(DeltaProfile { mut profile, since }) = closed else { continue };
            let model = &state.model;
            if flow == DeltaKind::Allocations {
                profile.add_heaps(model, false);
            }
            let mut body = Vec::new();
            if !profile.is_empty() && profile.write(model, since, &mut body).is_ok() {
                let unix = |time| model.start.unix_seconds.saturating_add_unsigned(time / SECOND);
                self.push(Parcel { from: unix(since), until: unix(model.now), body });
            }
        }
    }

    fn deliver(&self, client: &Client, log: fn(&str)) -> ! {
        let (mut pause, mut tries, mut failing) = (FIRST_PAUSE, 0, false);
        loop {
            let outcome = client.send(&self.front());
            tries += 1;
            match &outcome {
                Ok(()) => self.counters.pushed.inc(),
                Err(failure) if !failure.passing => self.counters.count_drop("refused"),
                Err(_) if tries == MAX_TRIES => self.counters.count_drop("retries"),
                Err(_) => {}
            }
            if tries == MAX_TRIES || !outcome.as_ref().is_err_and(|it| it.passing) {
                self.lock().pop_front();
                tries = 0;
            }
            let was_failing = std::mem::replace(&mut failing, outcome.is_err());
            let Err(Failure { words, wait, .. }) = outcome else {
                if was_failing {
                    log("pushing works again");
                }
                pause = FIRST_PAUSE;
                continue;
            };
            self.counters.push_failures.inc();
            if !was_failing {
                log(&format!(
                    "cannot push to {}: {words}; tracing goes on, and so do the tries",
                    client.server()
                ));
            }
            std::thread::sleep(wait.unwrap_or_default().max(jittered(pause)).min(LONGEST_PAUSE));
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// From half to all of it, so that a fleet does not come back all at once.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + (RandomState::new().hash_one(0) % 1000) as f64 / 2000.0)
}

/// To be called before anything is traced, so that the first profiles miss nothing.
pub fn open_taps(remote: &RecorderHandle) {
    remote.ask(|state| FLOWS.into_iter().for_each(|(id, flow)| state.start_delta(id, flow)));
}

pub struct Pusher {
    queue: Arc<Queue>,
    remote: RecorderHandle,
    timer: JoinHandle<()>,
}

/// Returns when the profiles up to now are in the queue.
async fn collect(remote: &RecorderHandle, queue: &Arc<Queue>) {
    let (queue, (tell, done)) = (queue.clone(), oneshot::channel());
    remote.ask(move |state| {
        queue.collect(state);
        let _ = tell.send(());
    });
    let _ = done.await;
}

impl Client {
    pub(super) fn start(
        self,
        remote: RecorderHandle,
        counters: Arc<Counters>,
        log: fn(&str),
    ) -> Result<Pusher> {
        let queue = Arc::new(Queue { parcels: Mutex::default(), filled: Condvar::new(), counters });
        let mut beat = tokio::time::interval(self.interval());
        beat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (ours, asked) = (queue.clone(), remote.clone());
        let timer = tokio::spawn(async move {
            loop {
                beat.tick().await;
                collect(&asked, &ours).await;
            }
        });
        let ours = queue.clone();
        std::thread::Builder::new().name("push".into()).spawn(move || ours.deliver(&self, log))?;
        Ok(Pusher { queue, remote, timer })
    }
}

impl Pusher {
    pub async fn finish(self) {
        self.timer.abort();
        let flush = async {
            collect(&self.remote, &self.queue).await;
            while !self.queue.lock().is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(LAST_CHANCE, flush).await;
    }
}
