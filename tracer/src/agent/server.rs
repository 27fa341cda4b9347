//! Accepts connections, and enforces their limits and the access policy.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{HeaderName, HeaderValue, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use hyper::{body::Body, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use nix::sys::socket::{setsockopt, sockopt::TcpUserTimeout};
use tokio::{net::TcpListener, sync::Semaphore, task::JoinHandle};

use super::{
    Secret,
    access::{Connection, Policy},
    metrics::Counters,
    routes::LONGEST_PROFILE,
};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD: usize = 16 << 10;
/// For a request's head to arrive, and for a client to take more of the answer.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_CONNECTION: Duration = Duration::from_secs(LONGEST_PROFILE + 60);

/// The page runs only what is written in it, and no other site can frame it or guess a type.
const HEADERS: [(HeaderName, &str); 3] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

struct Admission {
    policy: Policy,
    counters: Arc<Counters>,
}

pub fn start(
    listener: std::net::TcpListener,
    routes: Router,
    token: Option<Secret>,
    counters: Arc<Counters>,
) -> Result<JoinHandle<()>> {
    listener.set_nonblocking(true)?;
    let policy = Policy::new(token, listener.local_addr()?);
    let admission = Arc::new(Admission { policy, counters: counters.clone() });
    let routes = routes.layer(middleware::from_fn_with_state(admission, admit));
    Ok(tokio::spawn(accept(TcpListener::from_std(listener)?, routes, counters)))
}

async fn accept(listener: TcpListener, routes: Router, counters: Arc<Counters>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    // Those beyond the limit wait in the kernel's queue, at no cost to us.
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(server) = stream.local_addr() else { continue };
        let routes = routes.clone().layer(Extension(Connection { client, server }));
        let _ = setsockopt(&stream, TcpUserTimeout, &(PATIENCE.as_millis() as u32));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_buf_size(MAX_HEAD)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
        let counters = counters.clone();
        tokio::spawn(async move {
            match tokio::time::timeout(LONGEST_CONNECTION, connection).await {
                Ok(Err(error)) if error.is_parse_too_large() => counters.count_refusal("too_large"),
                Ok(Err(error)) if error.is_timeout() => counters.count_refusal("too_slow"),
                Ok(_) => {}
                Err(_) => counters.count_refusal("too_slow"),
            }
            drop(place);
        });
    }
}

async fn admit(
    State(admission): State<Arc<Admission>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let Admission { policy, counters } = &*admission;
    let mut response = if !request.body().is_end_stream() {
        counters.count_refusal("too_large");
        (StatusCode::PAYLOAD_TOO_LARGE, "no route takes a body; use GET\n").into_response()
    } else if let Err(denial) =
        policy.check(request.uri().path(), request.headers(), connection).await
    {
        counters.count_refusal("unauthorized");
        denial.response().into_response()
    } else {
        next.run(request).await
    };
    let challenge = (response.status() == StatusCode::UNAUTHORIZED)
        .then_some((header::WWW_AUTHENTICATE, "Bearer"));
    let headers = HEADERS.into_iter().chain(challenge);
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
