//! Sends profiles to Pyroscope from a bounded queue. If the server is down, profiles are dropped
//! and tracing is not affected.

mod client;

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use tokio::{sync::oneshot, task::JoinHandle};
use tracer_report::pprof::Limits;

pub use self::client::{
    Client, Settings, Url, default_service_name, parse_label, parse_service, parse_url,
};
use self::client::{Failure, Upload};
use super::metrics::Counters;
use crate::session::{DeltaId, DeltaKind, DeltaProfile, QueryState, RecorderHandle};

/// Delta profile ids below this number are reserved for pushing.
pub const RESERVED_DELTA_IDS: DeltaId = 2;
const DELTAS: [(DeltaId, DeltaKind); RESERVED_DELTA_IDS as usize] =
    [(0, DeltaKind::Allocations), (1, DeltaKind::Cpu)];

/// By default Pyroscope refuses more than 16,000 samples, 4 MiB in a profile, or a burst of 2 MB.
const LIMITS: Limits = Limits { samples: 16_000, bytes: 1_500_000 };
const MAX_QUEUED: usize = 16;
const MAX_TRIES: u32 = 6;
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// How long the last profiles may delay the agent's exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

struct Queue {
    /// A profile stays at the front of the queue while it is being sent.
    uploads: Mutex<VecDeque<Arc<Upload>>>,
    not_empty: Condvar,
    counters: Arc<Counters>,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Upload>>> {
        self.uploads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If the queue is full, drops the oldest profile that is not being sent.
    fn push(&self, upload: Upload) {
        let mut uploads = self.lock();
        if uploads.len() >= MAX_QUEUED {
            uploads.remove(1);
            self.counters.count_drop("queue_full");
        }
        uploads.push_back(Arc::new(upload));
        self.not_empty.notify_one();
    }

    fn oldest(&self) -> Arc<Upload> {
        let uploads = self.not_empty.wait_while(self.lock(), |uploads| uploads.is_empty());
        uploads.unwrap_or_else(PoisonError::into_inner)[0].clone()
    }

    /// Pyroscope does not subtract cumulative counts, so each profile has only the allocations made
    /// since the previous profile.
    fn collect(&self, state: &mut QueryState) {
        for (id, kind) in DELTAS {
            let finished = state.finish_delta(id);
            state.start_delta(id, kind);
            let Some(DeltaProfile { mut profile, span }) = finished else { continue };
            if kind == DeltaKind::Allocations {
                profile.add_heaps(&state.model, false);
            }
            let mut body = Vec::new();
            if !profile.is_empty() && profile.within(LIMITS).write(span, &mut body).is_ok() {
                let [from, until] = [span.start, span.start + span.length].map(|it| it.as_secs());
                self.push(Upload { from, until, body });
            }
        }
    }

    fn send_forever(&self, client: &Client, log: fn(&str)) -> ! {
        let (mut backoff, mut tries, mut failing) = (MIN_BACKOFF, 0, false);
        loop {
            let outcome = client.send(&self.oldest());
            tries += 1;
            match &outcome {
                Ok(()) => self.counters.pushed.inc(),
                Err(failure) if !failure.is_retryable => self.counters.count_drop("refused"),
                Err(_) if tries == MAX_TRIES => self.counters.count_drop("retries"),
                Err(_) => {}
            }
            if tries == MAX_TRIES || !outcome.as_ref().is_err_and(|failure| failure.is_retryable) {
                self.lock().pop_front();
                tries = 0;
            }
            let was_failing = std::mem::replace(&mut failing, outcome.is_err());
            let Err(Failure { message, retry_after, .. }) = outcome else {
                if was_failing {
                    log("pushing works again");
                }
                backoff = MIN_BACKOFF;
                continue;
            };
            self.counters.push_failures.inc();
            if !was_failing {
                log(&format!(
                    "cannot push to {}: {message}; tracing continues, and the agent will retry",
                    client.server()
                ));
            }
            std::thread::sleep(
                retry_after.unwrap_or_default().max(jittered(backoff)).min(MAX_BACKOFF),
            );
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }
}

/// Returns between half and all of the delay, so that many agents do not retry at the same moment.
fn jittered(backoff: Duration) -> Duration {
    backoff.mul_f64(0.5 + (RandomState::new().hash_one(0) % 1000) as f64 / 2000.0)
}

/// Call this before anything is traced, so that the first profiles miss nothing.
pub fn start_profiles(recorder: &RecorderHandle) {
    recorder.ask(|state| DELTAS.into_iter().for_each(|(id, kind)| state.start_delta(id, kind)));
}

pub struct Pusher {
    queue: Arc<Queue>,
    recorder: RecorderHandle,
    timer: JoinHandle<()>,
}

/// Returns when the profiles up to now are in the queue.
async fn collect(recorder: &RecorderHandle, queue: &Arc<Queue>) {
    let (queue, (sender, done)) = (queue.clone(), oneshot::channel());
    recorder.ask(move |state| {
        queue.collect(state);
        let _ = sender.send(());
    });
    let _ = done.await;
}

impl Client {
    pub(super) fn start(
        self,
        recorder: RecorderHandle,
        counters: Arc<Counters>,
        log: fn(&str),
    ) -> Result<Pusher> {
        let queue =
            Arc::new(Queue { uploads: Mutex::default(), not_empty: Condvar::new(), counters });
        let mut interval = tokio::time::interval(self.interval());
        interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (timer_queue, timer_recorder) = (queue.clone(), recorder.clone());
        let timer = tokio::spawn(async move {
            loop {
                interval.tick().await;
                collect(&timer_recorder, &timer_queue).await;
            }
        });
        let sender_queue = queue.clone();
        std::thread::Builder::new()
            .name("push".into())
            .spawn(move || sender_queue.send_forever(&self, log))?;
        Ok(Pusher { queue, recorder, timer })
    }
}

impl Pusher {
    pub async fn finish(self) {
        self.timer.abort();
        let flush = async {
            collect(&self.recorder, &self.queue).await;
            while !self.queue.lock().is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flush).await;
    }
}
