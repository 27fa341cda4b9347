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
    TokenFile,
    access::{Connection, Policy},
    metrics::Counters,
    routes::MAX_PROFILE_SECONDS,
};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEADER_BYTES: usize = 16 << 10;
/// How long a client may take to send the request headers, or to read more of the response.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTION_TIME: Duration = Duration::from_secs(MAX_PROFILE_SECONDS + 60);

/// The HTML report may run only its inline scripts, and other sites may not frame it. Browsers may
/// not sniff content types or cache responses.
const SECURITY_HEADERS: [(HeaderName, &str); 3] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

struct RequestGuard {
    policy: Policy,
    counters: Arc<Counters>,
}

pub fn start(
    listener: std::net::TcpListener,
    routes: Router,
    token: Option<TokenFile>,
    counters: Arc<Counters>,
) -> Result<JoinHandle<()>> {
    listener.set_nonblocking(true)?;
    let policy = Policy::new(token, listener.local_addr()?);
    let guard = Arc::new(RequestGuard { policy, counters: counters.clone() });
    let routes = routes.layer(middleware::from_fn_with_state(guard, check_request));
    Ok(tokio::spawn(accept(TcpListener::from_std(listener)?, routes, counters)))
}

async fn accept(listener: TcpListener, routes: Router, counters: Arc<Counters>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    // Connections beyond the limit wait in the kernel's listen backlog, at no cost to the agent.
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(server) = stream.local_addr() else { continue };
        let routes = routes.clone().layer(Extension(Connection { client, server }));
        let _ = setsockopt(&stream, TcpUserTimeout, &(CLIENT_TIMEOUT.as_millis() as u32));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
        let counters = counters.clone();
        tokio::spawn(async move {
            match tokio::time::timeout(MAX_CONNECTION_TIME, connection).await {
                Ok(Err(error)) if error.is_parse_too_large() => counters.count_refusal("too_large"),
                Ok(Err(error)) if error.is_timeout() => counters.count_refusal("too_slow"),
                Ok(_) => {}
                Err(_) => counters.count_refusal("too_slow"),
            }
            drop(permit);
        });
    }
}

async fn check_request(
    State(guard): State<Arc<RequestGuard>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let RequestGuard { policy, counters } = &*guard;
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
    let headers = SECURITY_HEADERS.into_iter().chain(challenge);
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
