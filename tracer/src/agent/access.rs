//! Decides which clients may use which routes.

use std::net::{IpAddr, SocketAddr};

use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use subtle::ConstantTimeEq;
use tracer_linux::{files, procfs};

use super::TokenFile;

/// The two ends of a client's connection.
#[derive(Clone, Copy)]
pub struct Connection {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

#[derive(Debug, PartialEq)]
pub enum Denial {
    WrongToken,
    ForeignHost,
    RemoteClient,
    OtherUser,
}

impl Denial {
    pub fn response(&self) -> (StatusCode, &'static str) {
        match self {
            Self::WrongToken => {
                (StatusCode::UNAUTHORIZED, "send the header Authorization: Bearer TOKEN\n")
            }
            Self::ForeignHost => (
                StatusCode::FORBIDDEN,
                "use localhost or an IP address in the URL, or use --token-file\n",
            ),
            Self::RemoteClient => (
                StatusCode::FORBIDDEN,
                "other machines may use only /healthz and /metrics; start the agent with \
                 --token-file, and send the token\n",
            ),
            Self::OtherUser => (
                StatusCode::FORBIDDEN,
                "this route is for root and the user who started the agent; connect as one of them, or \
                 start the agent with --token-file, and send the token\n",
            ),
        }
    }
}

pub struct Policy {
    token: Option<TokenFile>,
    listens_on_loopback: bool,
    /// Root, the user that the agent runs as, and the user who called sudo.
    trusted_users: Vec<u32>,
}

impl Policy {
    pub fn new(token: Option<TokenFile>, listens_on: SocketAddr) -> Self {
        let users = [Some(0), Some(nix::unistd::geteuid().as_raw()), files::sudo_id("SUDO_UID")];
        let trusted_users = users.into_iter().flatten().collect();
        Self { token, listens_on_loopback: is_loopback(listens_on), trusted_users }
    }

    pub async fn check(
        &self,
        path: &str,
        headers: &HeaderMap,
        connection: Connection,
    ) -> Result<(), Denial> {
        let given = |name| headers.get(name).and_then(|value| value.to_str().ok());
        if path == "/healthz" {
            return Ok(());
        }
        if let Some(token) = &self.token {
            let is_valid =
                given(header::AUTHORIZATION).is_some_and(|value| has_bearer_token(value, token));
            return is_valid.then_some(()).ok_or(Denial::WrongToken);
        }
        let is_public = path == "/metrics";
        if is_public && !self.listens_on_loopback {
            return Ok(());
        }
        if !is_loopback(connection.client) {
            return Err(Denial::RemoteClient);
        }
        // A web page can make its own name resolve to loopback. Its requests then come from the
        // browser of a trusted user, and only the Host header reveals this DNS rebinding.
        if !given(header::HOST).is_none_or(is_local_name) {
            return Err(Denial::ForeignHost);
        }
        if is_public || self.is_trusted(connection).await { Ok(()) } else { Err(Denial::OtherUser) }
    }

    async fn is_trusted(&self, Connection { client, server }: Connection) -> bool {
        // Listing the sockets takes long on a host with many connections.
        let owner = tokio::task::spawn_blocking(move || procfs::socket_owner(client, server)).await;
        owner.ok().flatten().is_some_and(|user| self.trusted_users.contains(&user))
    }
}

fn has_bearer_token(authorization: &str, token: &TokenFile) -> bool {
    authorization.split_once(' ').is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer")
            && given.trim().as_bytes().ct_eq(token.get().as_bytes()).into()
    })
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn is_local_name(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks the policy of an agent that has no token and listens on every address. No socket is
    /// opened.
    async fn check(path: &str, client: &str, host: &'static str) -> Result<(), Denial> {
        let server = "0.0.0.0:9470".parse().unwrap();
        let headers = HeaderMap::from_iter([(header::HOST, host.try_into().unwrap())]);
        let connection = Connection { client: client.parse().unwrap(), server };
        Policy::new(None, server).check(path, &headers, connection).await
    }

    #[tokio::test]
    async fn remote_client_without_a_token_gets_only_health_and_metrics() {
        for path in ["/healthz", "/metrics"] {
            assert_eq!(check(path, "192.0.2.1:5000", "node.example").await, Ok(()));
        }
        for path in ["/", "/report.json", "/recordings", "/debug/pprof/heap", "/metrics/"] {
            assert_eq!(check(path, "192.0.2.1:5000", "192.0.2.2").await, Err(Denial::RemoteClient));
        }
    }

    #[tokio::test]
    async fn local_client_is_refused_for_a_foreign_host_or_an_unknown_owner() {
        assert_eq!(check("/", "127.0.0.1:1", "rebound.example").await, Err(Denial::ForeignHost));
        assert_eq!(check("/", "[::ffff:127.0.0.1]:1", "localhost").await, Err(Denial::OtherUser));
    }
}
