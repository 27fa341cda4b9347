//! Connections, their limits, and who may ask.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderName, HeaderValue, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use hyper::{body::Body, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use nix::sys::socket::{setsockopt, sockopt::TcpUserTimeout};
use subtle::ConstantTimeEq;
use tokio::{net::TcpListener, sync::Semaphore, task::JoinHandle};

use super::{Secret, metrics::Counters, routes::LONGEST_PROFILE};

const MOST_CONNECTIONS: usize = 64;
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

#[derive(Clone)]
struct Door {
    token: Option<Secret>,
    on_loopback: bool,
    counters: Arc<Counters>,
}

pub fn start(
    listener: std::net::TcpListener,
    routes: Router,
    token: Option<Secret>,
    counters: Arc<Counters>,
) -> Result<JoinHandle<()>> {
    listener.set_nonblocking(true)?;
    let on_loopback = listener.local_addr()?.ip().is_loopback();
    let door = Door { token, on_loopback, counters: counters.clone() };
    let routes = routes.layer(middleware::from_fn_with_state(door, admit));
    Ok(tokio::spawn(accept(TcpListener::from_std(listener)?, routes, counters)))
}

async fn accept(listener: TcpListener, routes: Router, counters: Arc<Counters>) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    // Those beyond the limit wait in the kernel's queue, at no cost to us.
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = setsockopt(&stream, TcpUserTimeout, &(PATIENCE.as_millis() as u32));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_buf_size(MAX_HEAD)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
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

async fn admit(State(door): State<Door>, request: Request, next: Next) -> Response {
    let mut response = match door.refusal(&request) {
        Some((reason, status, words)) => {
            door.counters.count_refusal(reason);
            (status, words).into_response()
        }
        None => next.run(request).await,
    };
    let challenge = (response.status() == StatusCode::UNAUTHORIZED)
        .then_some((header::WWW_AUTHENTICATE, "Bearer"));
    let headers = HEADERS.into_iter().chain(challenge);
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

impl Door {
    fn refusal(&self, request: &Request) -> Option<(&'static str, StatusCode, &'static str)> {
        let given = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        if !request.body().is_end_stream() {
            return Some((
                "too_large",
                StatusCode::PAYLOAD_TOO_LARGE,
                "no route takes a body; use GET\n",
            ));
        }
        match &self.token {
            _ if request.uri().path() == "/healthz" => None,
            Some(token) => {
                let bearer = given(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
                let bearer =
                    bearer.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim());
                let right =
                    bearer.is_some_and(|it| it.as_bytes().ct_eq(token.get().as_bytes()).into());
                (!right).then_some((
                    "unauthorized",
                    StatusCode::UNAUTHORIZED,
                    "send Authorization: Bearer and the token\n",
                ))
            }
            // A web page can have its own name resolve to loopback, and then read the answers.
            None if self.on_loopback && !given(header::HOST).is_none_or(is_local) => Some((
                "unauthorized",
                StatusCode::FORBIDDEN,
                "ask for localhost or an IP address, or use --token-file\n",
            )),
            None => None,
        }
    }
}

fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}
