//! The agent's HTTP routes. All are read-only: a request can only choose a view of the trace.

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
    kill_cause::KillCause,
    metrics::{self, Counters},
    push,
    recording_store::Folder,
};
use crate::session::{
    DeltaId, DeltaKind, DeltaProfile, QueryState, RecorderHandle, span_until_now,
};

pub const MAX_PROFILE_SECONDS: u64 = 300;
const DEFAULT_PROFILE_SECONDS: u64 = 30;
const MAX_STACKS: usize = 1000;
/// How many responses of each class may be being built or sent at once. Further requests wait.
const MAX_CONCURRENT: usize = 4;
const MAX_WAIT: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const BINARY: &str = "application/octet-stream";

type Parameters = Query<HashMap<String, String>>;
type HttpResult = Result<Response, HttpError>;

struct HttpError {
    status: StatusCode,
    message: String,
}

impl HttpError {
    fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, escape::text(self.message) + "\n").into_response()
    }
}

fn bad_request(message: impl Into<String>) -> HttpError {
    HttpError::new(StatusCode::BAD_REQUEST, message)
}

pub struct Shared {
    recorder: RecorderHandle,
    counters: Arc<Counters>,
    folder: Option<Folder>,
    /// Each class of request has its own limit, so that downloads cannot block a scrape.
    scrapes: Arc<Semaphore>,
    reports: Arc<Semaphore>,
    profiles: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
    next_delta_id: AtomicU64,
}

/// A response body that holds its permit until it has been sent.
struct BodyWithPermit {
    body: Vec<u8>,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for BodyWithPermit {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl Shared {
    pub fn new(recorder: RecorderHandle, counters: Arc<Counters>, folder: Option<Folder>) -> Self {
        let [scrapes, reports, profiles, downloads] =
            [(); 4].map(|()| Arc::new(Semaphore::new(MAX_CONCURRENT)));
        Self {
            recorder,
            counters,
            folder,
            scrapes,
            reports,
            profiles,
            downloads,
            next_delta_id: push::RESERVED_DELTA_IDS.into(),
        }
    }

    fn busy(&self) -> HttpError {
        self.counters.count_refusal("busy");
        HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "the agent is busy; try again later")
    }

    async fn acquire(&self, semaphore: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, HttpError> {
        let permit = tokio::time::timeout(MAX_WAIT, semaphore.clone().acquire_owned()).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| self.busy())
    }

    /// Runs `write` on the recorder's thread to produce the response body.
    async fn respond(
        &self,
        semaphore: &Arc<Semaphore>,
        content_type: &'static str,
        write: impl FnOnce(&mut QueryState, &mut Vec<u8>) -> io::Result<()> + Send + 'static,
    ) -> HttpResult {
        let permit = self.acquire(semaphore).await?;
        let (sender, receiver) = oneshot::channel();
        self.recorder.ask(move |state| {
            if !sender.is_closed() {
                let mut body = Vec::new();
                drop(sender.send(
                    write(state, &mut body).map(|()| BodyWithPermit { body, _permit: permit }),
                ));
            }
        });
        let body = receiver.await.map_err(|_| self.busy())?;
        let body =
            body.map_err(|error| HttpError::new(StatusCode::NOT_FOUND, error.to_string()))?;
        Ok(([(header::CONTENT_TYPE, content_type)], Bytes::from_owner(body)).into_response())
    }
}

pub fn router(shared: Shared) -> Router {
    let report = |format, content_type| {
        get(move |shared, parameters| report(shared, parameters, format, content_type))
    };
    let heap = |default_sample_type| {
        get(move |shared, parameters| heap(shared, parameters, default_sample_type))
    };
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
            HttpError::new(StatusCode::NOT_FOUND, format!("there is no such route; the routes are {routes}"))
        })
        .with_state(Arc::new(shared))
}

async fn scrape(State(shared): State<Arc<Shared>>) -> HttpResult {
    let (counters, folder) = (shared.counters.clone(), shared.folder.clone());
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| {
        let recorded =
            folder.map_or(0, |folder| folder.list().iter().map(|entry| entry.bytes).sum());
        metrics::write(&state.model, &counters, recorded, out).map_err(io::Error::other)
    };
    shared.respond(&shared.scrapes, "text/plain; version=0.0.4; charset=utf-8", write).await
}

async fn report(
    State(shared): State<Arc<Shared>>,
    Query(parameters): Parameters,
    format: Format,
    content_type: &'static str,
) -> HttpResult {
    let view = parameters.get("view").map(|view| tracer_report::parse_view(view)).transpose();
    let mut options = Options::new(
        format,
        view.map_err(|error| bad_request(format!("view: {error}")))?.as_deref(),
    );
    for (key, value) in &parameters {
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
                return Err(bad_request(format!(
                    "{key}={value} is not understood; the parameters are {known}"
                )));
            }
        }
    }
    let write =
        move |state: &mut QueryState, out: &mut Vec<u8>| match options.mismatch(&state.model) {
            Some(mismatch) => Err(io::Error::other(mismatch)),
            None => tracer_report::write(&state.model, &options, out),
        };
    shared.respond(&shared.reports, content_type, write).await
}

fn seconds(parameters: &HashMap<String, String>) -> Result<Option<u64>, HttpError> {
    match parameters.get("seconds").map(|text| text.parse()) {
        None => Ok(None),
        Some(Ok(seconds @ 1..=MAX_PROFILE_SECONDS)) => Ok(Some(seconds)),
        Some(_) => Err(bad_request(format!("seconds must be from 1 to {MAX_PROFILE_SECONDS}"))),
    }
}

/// With `seconds`, the profile has the allocations made during that time and the heap at its end.
async fn heap(
    State(shared): State<Arc<Shared>>,
    Query(parameters): Parameters,
    default_sample_type: &'static str,
) -> HttpResult {
    let guard = match seconds(&parameters)? {
        Some(seconds) => {
            Some(DeltaGuard::collect_for(&shared, DeltaKind::Allocations, seconds).await?)
        }
        None => None,
    };
    let id = guard.as_ref().map(|guard| guard.id);
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| {
        let delta = id.and_then(|id| state.finish_delta(id));
        let DeltaProfile { mut profile, span } = delta.unwrap_or_else(|| DeltaProfile {
            profile: Profile::of_heap(),
            span: span_until_now(Duration::ZERO),
        });
        profile.add_heaps(&state.model, id.is_none());
        profile.prefer(default_sample_type);
        profile.note_warnings(&state.model);
        profile.write(span, out)
    };
    shared.respond(&shared.reports, BINARY, write).await
}

async fn cpu(State(shared): State<Arc<Shared>>, Query(parameters): Parameters) -> HttpResult {
    let seconds = seconds(&parameters)?.unwrap_or(DEFAULT_PROFILE_SECONDS);
    let check = |state: &mut QueryState, _: &mut Vec<u8>| match EventView::find(&state.model, "cpu")
    {
        Some(_) => Ok(()),
        None => Err(io::Error::other("CPU time is not sampled; start the agent without --no-cpu")),
    };
    shared.respond(&shared.reports, BINARY, check).await?;
    let guard = DeltaGuard::collect_for(&shared, DeltaKind::Cpu, seconds).await?;
    let id = guard.id;
    let write = move |state: &mut QueryState, out: &mut Vec<u8>| {
        let DeltaProfile { profile, span } =
            state.finish_delta(id).ok_or(io::ErrorKind::NotFound)?;
        profile.write(span, out)
    };
    shared.respond(&shared.reports, BINARY, write).await
}

/// A delta profile in progress. Dropping it ends the collection, even if the client has
/// disconnected.
struct DeltaGuard {
    id: DeltaId,
    recorder: RecorderHandle,
    permit: Option<OwnedSemaphorePermit>,
}

impl DeltaGuard {
    /// Starts a delta profile, and returns after `seconds`.
    async fn collect_for(
        shared: &Shared,
        kind: DeltaKind,
        seconds: u64,
    ) -> Result<Self, HttpError> {
        let permit = Some(shared.profiles.clone().try_acquire_owned().map_err(|_| shared.busy())?);
        let id = shared.next_delta_id.fetch_add(1, Relaxed);
        shared.recorder.ask(move |state| state.start_delta(id, kind));
        let guard = Self { id, recorder: shared.recorder.clone(), permit };
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(guard)
    }
}

impl Drop for DeltaGuard {
    fn drop(&mut self) {
        let (id, permit) = (self.id, self.permit.take());
        self.recorder.ask(move |state| drop((state.finish_delta(id), permit)));
    }
}

async fn recordings(State(shared): State<Arc<Shared>>) -> Response {
    let entries = shared.folder.iter().flat_map(Folder::list).map(|entry| {
        let modified = jiff::Timestamp::try_from(entry.modified).ok().map(|time| time.as_second());
        json!({ "name": entry.name, "bytes": entry.bytes, "modified": modified, "cause": entry.kill_cause().map(KillCause::name) })
    });
    let listing = json!({ "recordings": entries.collect::<Vec<_>>() });
    ([(header::CONTENT_TYPE, JSON)], format!("{listing:#}\n")).into_response()
}

async fn recording(State(shared): State<Arc<Shared>>, Path(name): Path<String>) -> HttpResult {
    let missing = || {
        HttpError::new(StatusCode::NOT_FOUND, "there is no such recording; /recordings lists them")
    };
    let file = shared.folder.as_ref().and_then(|folder| folder.open(&name)).ok_or_else(missing)?;
    let permit = shared.acquire(&shared.downloads).await?;
    // The closure owns the permit, which is therefore held until the download ends.
    let file = InspectReader::new(tokio::fs::File::from_std(file), move |_| _ = &permit);
    let body = Body::from_stream(ReaderStream::new(file));
    Ok(([(header::CONTENT_TYPE, BINARY)], body).into_response())
}
