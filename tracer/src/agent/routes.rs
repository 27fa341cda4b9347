//! What the agent serves. A request chooses among views of the trace, and nothing else.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{Path, Query, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use bytes::Bytes;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::io::{InspectReader, ReaderStream};
use tracer_analysis::{EventView, Unit};
use tracer_format::escape;
use tracer_report::{Format, Options, pprof::Profile};

use super::{
    kill::Kill,
    metrics::{self, Counters},
    push,
    shelf::Folder,
};
use crate::session::{DeltaId, DeltaKind, DeltaProfile, QueryState, RecorderHandle};

/// In seconds.
pub const LONGEST_PROFILE: u64 = 300;
const DEFAULT_PROFILE: u64 = 30;
const MAX_STACKS: usize = 1000;
/// How many answers of each sort may be in the making or on their way. Further requests wait.
const AT_ONCE: usize = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const BINARY: &str = "application/octet-stream";

type Parameters = Query<HashMap<String, String>>;
type Answer = Result<Response, Refusal>;

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, escape::text(self.1) + "\n").into_response()
    }
}

fn wrong(message: impl Into<String>) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, message.into())
}

pub struct Shared {
    remote: RecorderHandle,
    counters: Arc<Counters>,
    folder: Option<Folder>,
    /// Metrics have places of their own, so that no download keeps them from being scraped.
    scrapes: Arc<Semaphore>,
    reports: Arc<Semaphore>,
    profiles: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
    next_tap: AtomicU64,
}

/// An answer keeps its place until it has been sent.
struct Placed(Vec<u8>, #[expect(dead_code, reason = "it is only held")] OwnedSemaphorePermit);

impl AsRef<[u8]> for Placed {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Shared {
    pub fn new(remote: RecorderHandle, counters: Arc<Counters>, folder: Option<Folder>) -> Self {
        let [scrapes, reports, profiles, downloads] =
            [(); 4].map(|()| Arc::new(Semaphore::new(AT_ONCE)));
        Self {
            remote,
            counters,
            folder,
            scrapes,
            reports,
            profiles,
            downloads,
            next_tap: push::TAPS.into(),
        }
    }

    fn busy(&self) -> Refusal {
        self.counters.count_refusal("busy");
        Refusal(StatusCode::SERVICE_UNAVAILABLE, "the agent is busy; try again later".into())
    }

    async fn wait_for(&self, places: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Refusal> {
        let place = tokio::time::timeout(LONGEST_WAIT, places.clone().acquire_owned()).await;
        place.ok().and_then(Result::ok).ok_or_else(|| self.busy())
    }

    /// Has the scribe's thread write the answer.
    async fn answer(
        &self,
        places: &Arc<Semaphore>,
        kind: &'static str,
        write: impl FnOnce(&mut QueryState, &mut Vec<u8>) -> io::Result<()> + Send + 'static,
    ) -> Answer {
        let place = self.wait_for(places).await?;
        let (tell, answer) = oneshot::channel();
        self.remote.ask(move |state| {
            if !tell.is_closed() {
                let mut body = Vec::new();
                drop(tell.send(write(state, &mut body).map(|()| Placed(body, place))));
            }
        });
        let body = answer.await.map_err(|_| self.busy())?;
        let body = body.map_err(|error| Refusal(StatusCode::NOT_FOUND, error.to_string()))?;
        Ok(([(header::CONTENT_TYPE, kind)], Bytes::from_owner(body)).into_response())
    }
}

pub fn router(shared: Shared) -> Router {
    let report =
        |format, kind| get(move |shared, parameters| report(shared, parameters, format, kind));
    let heap = |first| get(move |shared, parameters| heap(shared, parameters, first));
    Router::new()
        .route("/", report(Format::Html, "text/html; charset=utf-8"))
        .route("/healthz", get("ok\n"))
        .route("/metrics", get(scrape))
        .route("/report.json", report(Format::Json, JSON))
        .route("/report.txt", report(Format::Text, TEXT))
        .route("/folded", report(Format::Folded, TEXT))
        .route("/debug/pprof/heap", heap("inuse_space"))
        .route("/debug/pprof/allocs", heap("alloc_space"))
        .route("/debug/pprof/profile", get(cpu))
        .route("/recordings", get(recordings))
        .route("/recordings/{name}", get(recording))
        .fallback(async || {
            let routes = "/, /healthz, /metrics, /report.json, /report.txt, /folded, /recordings and \
                          /debug/pprof/heap, allocs and profile";
            Refusal(StatusCode::NOT_FOUND, format!("there is no such route; there are {routes}"))
        })
        .with_state(Arc::new(shared))
}

async fn scrape(State(shared): State<Arc<Shared>>) -> Answer {
    let (counters, folder) = (shared.counters.clone(), shared.folder.clone());
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| {
        let recorded = folder.map_or(0, |it| it.list().iter().map(|it| it.bytes).sum());
        metrics::write(&state.model, &counters, recorded, out).map_err(io::Error::other)
    };
    shared.answer(&shared.scrapes, "text/plain; version=0.0.4; charset=utf-8", write).await
}

async fn report(
    State(shared): State<Arc<Shared>>,
    Query(given): Parameters,
    format: Format,
    kind: &'static str,
) -> Answer {
    let view = given.get("view").map(|view| tracer_report::parse_view(view)).transpose();
    let mut options =
        Options::new(format, view.map_err(|it| wrong(format!("view: {it}")))?.as_deref());
    for (key, value) in &given {
        match (key.as_str(), value.as_str()) {
            ("view", _) | ("unit", "bytes") | ("per_thread" | "group_threads", "0" | "false") => {}
            ("unit", "blocks") => options.unit = Unit::Blocks,
            ("per_thread", "" | "1" | "true") => options.per_thread = true,
            ("group_threads", "" | "1" | "true") => options.filter.group_threads = true,
            ("process", _) => options.filter.processes.push(value.clone()),
            ("thread", _) => options.filter.threads.push(value.clone()),
            ("function", _) => options.filter.functions.push(value.clone()),
            ("top", top) if let Ok(top @ ..=MAX_STACKS) = top.parse() => options.top = top,
            _ => {
                let known = format!(
                    "view=VIEW, unit=bytes or blocks, per_thread=1, top=0 to {MAX_STACKS}, \
                     process=NAME, thread=NAME, function=TEXT, group_threads=1"
                );
                return Err(wrong(format!("{key}={value} is not understood; there are {known}")));
            }
        }
    }
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| match options.refusal(&state.model)
    {
        Some(refusal) => Err(io::Error::other(refusal)),
        None => tracer_report::write(&state.model, &options, out),
    };
    shared.answer(&shared.reports, kind, write).await
}

fn seconds(given: &HashMap<String, String>) -> Result<Option<u64>, Refusal> {
    let parsed = given
        .get("seconds")
        .map(|it| it.parse().ok().filter(|it| (1..=LONGEST_PROFILE).contains(it)));
    parsed
        .map(|it| it.ok_or_else(|| wrong(format!("seconds must be from 1 to {LONGEST_PROFILE}"))))
        .transpose()
}

/// With `seconds`, it has what was allocated in that time, and what is live at its end.
async fn heap(
    State(shared): State<Arc<Shared>>,
    Query(given): Parameters,
    first: &'static str,
) -> Answer {
    let tap = match seconds(&given)? {
        Some(seconds) => Some(OpenTap::after(&shared, DeltaKind::Allocations, seconds).await?),
        None => None,
    };
    let id = tap.as_ref().map(|tap| tap.id);
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| {
        let delta = id.and_then(|id| state.finish_delta(id));
        let DeltaProfile { mut profile, since } =
            delta.unwrap_or(DeltaProfile { profile: Profile::of_heap(), since: 0 });
        profile.add_heaps(&state.model, id.is_none());
        profile.prefer(first);
        profile.note_warnings(&state.model);
        profile.write(&state.model, since, out)
    };
    shared.answer(&shared.reports, BINARY, write).await
}

async fn cpu(State(shared): State<Arc<Shared>>, Query(given): Parameters) -> Answer {
    let seconds = seconds(&given)?.unwrap_or(DEFAULT_PROFILE);
    let check = |state: &mut QueryState, _: &mut Vec<u8>| match EventView::find(&state.model, "cpu")
    {
        Some(_) => Ok(()),
        None => Err(io::Error::other("CPU time is not sampled; start the agent without --no-cpu")),
    };
    shared.answer(&shared.reports, BINARY, check).await?;
    let tap = OpenTap::after(&shared, DeltaKind::Cpu, seconds).await?;
    let id = tap.id;
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| {
        let DeltaProfile { profile, since } =
            state.finish_delta(id).ok_or(io::ErrorKind::NotFound)?;
        profile.write(&state.model, since, out)
    };
    shared.answer(&shared.reports, BINARY, write).await
}

/// It is closed when the request ends, even if the client has gone.
struct OpenTap {
    id: DeltaId,
    remote: RecorderHandle,
    place: Option<OwnedSemaphorePermit>,
}

impl OpenTap {
    async fn after(shared: &Shared, flow: DeltaKind, seconds: u64) -> Result<Self, Refusal> {
        let place = Some(shared.profiles.clone().try_acquire_owned().map_err(|_| shared.busy())?);
        let id = shared.next_tap.fetch_add(1, Relaxed);
        shared.remote.ask(move |state| state.start_delta(id, flow));
        let tap = Self { id, remote: shared.remote.clone(), place };
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(tap)
    }
}

impl Drop for OpenTap {
    fn drop(&mut self) {
        let (id, place) = (self.id, self.place.take());
        self.remote.ask(move |state| drop((state.finish_delta(id), place)));
    }
}

async fn recordings(State(shared): State<Arc<Shared>>) -> Response {
    let entries = shared.folder.iter().flat_map(Folder::list).map(|entry| {
        let modified = jiff::Timestamp::try_from(entry.modified).ok().map(|it| it.as_second());
        json!({ "name": entry.name, "bytes": entry.bytes, "modified": modified, "cause": entry.kill().map(Kill::word) })
    });
    let listing = json!({ "recordings": entries.collect::<Vec<_>>() });
    ([(header::CONTENT_TYPE, JSON)], format!("{listing:#}\n")).into_response()
}

async fn recording(State(shared): State<Arc<Shared>>, Path(name): Path<String>) -> Answer {
    let missing = || {
        Refusal(StatusCode::NOT_FOUND, "there is no such recording; /recordings lists them".into())
    };
    let file = shared.folder.as_ref().and_then(|folder| folder.open(&name)).ok_or_else(missing)?;
    let place = shared.wait_for(&shared.downloads).await?;
    // The reader keeps the place for as long as it lives.
    let file = InspectReader::new(tokio::fs::File::from_std(file), move |_| _ = &place);
    let body = Body::from_stream(ReaderStream::new(file));
    Ok(([(header::CONTENT_TYPE, BINARY)], body).into_response())
}
