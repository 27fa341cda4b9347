//! One request to Pyroscope's `/ingest`.

use std::{io::Read, path::Path, time::Duration};

use anyhow::{Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use tracer_linux::files;
use tracer_symbols::http;
use ureq::{
    Agent,
    http::{StatusCode, Uri, header},
    tls::{PemItem, RootCerts, parse_pem},
};

use crate::agent::Secret;

const TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// As much of a refusal as is quoted.
const MAX_EXCUSE: u64 = 300;

/// With the path of the ingest API.
#[derive(Clone)]
pub struct Url(Uri);

pub fn parse_url(text: &str) -> Result<Url, String> {
    let wrong = "expected a URL such as http://pyroscope:4040, without a query";
    let base = text.trim().trim_end_matches('/').trim_end_matches("/ingest");
    let url: Uri = format!("{base}/ingest").parse().map_err(|_| wrong)?;
    match (url.scheme_str(), url.authority()) {
        (_, Some(server)) if server.as_str().contains('@') => {
            Err("other users can read a password here; use --push-user and --push-token-file"
                .into())
        }
        (Some("http" | "https"), Some(_)) if !base.contains(['?', '#']) => Ok(Url(url)),
        _ => Err(wrong.into()),
    }
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_.-".contains(letter)
}

pub fn parse_service(text: &str) -> Result<String, String> {
    match !text.is_empty() && text.chars().all(is_plain) {
        true => Ok(text.into()),
        false => Err("expected letters, digits, dots, dashes and underscores".into()),
    }
}

pub fn service_like(word: &str) -> String {
    let name: String = word.chars().map(|it| if is_plain(it) { it } else { '_' }).collect();
    if name.is_empty() { "tracer".into() } else { name }
}

/// Labels travel as `name{key=value,key=value}`, which has no escapes.
pub fn parse_label(text: &str) -> Result<String, String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    let (key, value) = (key.trim(), value.trim());
    let in_key = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    if !key.starts_with(|it: char| it.is_ascii_alphabetic()) || !key.chars().all(in_key) {
        return Err("expected a key of letters, digits and underscores, with a letter first".into());
    }
    if value.is_empty() || value.contains(|it: char| it.is_control() || "{}=,".contains(it)) {
        return Err("expected a value without braces, commas or equals signs".into());
    }
    Ok(format!("{key}={value}"))
}

pub struct Settings {
    pub url: Url,
    pub service: String,
    pub labels: Vec<String>,
    pub interval: Duration,
    pub token: Option<Secret>,
    pub user: Option<String>,
    pub tenant: Option<String>,
}

/// A profile, and the Unix seconds that it covers.
pub struct Parcel {
    pub from: i64,
    pub until: i64,
    pub body: Vec<u8>,
}

pub struct Failure {
    pub words: String,
    /// The same profile may be accepted later.
    pub passing: bool,
    /// As the server asks.
    pub wait: Option<Duration>,
}

pub struct Client {
    settings: Settings,
    agent: Agent,
}

fn authorities(path: &Path) -> Result<RootCerts> {
    let text = files::read_text(path).map_err(|error| anyhow!(files::cause(&error)))?;
    let certificates = parse_pem(text.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let certificates: Vec<_> = certificates.collect();
    ensure!(!certificates.is_empty(), "it holds no certificate");
    Ok(RootCerts::new_with_certs(&certificates))
}

impl Client {
    pub fn new(settings: Settings, trusted: Option<&Path>) -> Result<Self> {
        let roots = trusted.map_or(Ok(RootCerts::WebPki), |path| {
            authorities(path).map_err(|error| {
                anyhow!("cannot use {}: {error}; give --push-ca a PEM file", path.display())
            })
        })?;
        // A redirection would take the profile to a server that nobody has named.
        let config =
            http::config(&settings.url.0, roots).timeout_global(Some(TIMEOUT)).max_redirects(0);
        Ok(Self { settings, agent: config.build().new_agent() })
    }

    pub fn server(&self) -> &Uri {
        &self.settings.url.0
    }

    pub fn interval(&self) -> Duration {
        self.settings.interval.max(SHORTEST_INTERVAL)
    }

    pub fn send(&self, parcel: &Parcel) -> Result<(), Failure> {
        let Settings { url, service, labels, token, user, tenant, .. } = &self.settings;
        let mut request =
            self.agent.post(&url.0).content_type("application/octet-stream").query_pairs([
                ("name", format!("{service}{{{}}}", labels.join(","))),
                ("from", parcel.from.to_string()),
                ("until", parcel.until.to_string()),
                ("format", "pprof".into()),
                ("spyName", "tracer".into()),
            ]);
        if let Some(token) = token {
            token.reread();
            let credentials = match user {
                Some(user) => {
                    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{}", token.get())))
                }
                None => format!("Bearer {}", token.get()),
            };
            request = request.header(header::AUTHORIZATION, credentials);
        }
        if let Some(tenant) = tenant {
            request = request.header("X-Scope-OrgID", tenant);
        }
        let mut response = request.send(&parcel.body).map_err(|error| Failure {
            words: error.to_string(),
            passing: true,
            wait: None,
        })?;
        let mut excuse = Vec::new();
        let _ = response.body_mut().as_reader().take(MAX_EXCUSE).read_to_end(&mut excuse);
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let wait = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|it| it.to_str().ok()?.parse().ok());
        let busy = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
        Err(Failure {
            words: format!("it answers {status} {}", String::from_utf8_lossy(&excuse))
                .trim()
                .into(),
            passing: busy || status.is_server_error(),
            wait: wait.map(Duration::from_secs),
        })
    }
}
