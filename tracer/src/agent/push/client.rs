//! An HTTP client for Pyroscope's `/ingest` API, and the parsers of its options.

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

use crate::agent::TokenFile;

const TIMEOUT: Duration = Duration::from_secs(10);
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// How many bytes of the server's error response are quoted in the log.
const MAX_ERROR_BODY: u64 = 300;

/// The server's URL, including the path of the ingest API.
#[derive(Clone)]
pub struct Url {
    uri: Uri,
}

pub fn parse_url(text: &str) -> Result<Url, String> {
    let expected = "expected a URL such as http://pyroscope:4040, without a query";
    let base = text.trim().trim_end_matches('/').trim_end_matches("/ingest");
    let url: Uri = format!("{base}/ingest").parse().map_err(|_| expected)?;
    match (url.scheme_str(), url.authority()) {
        (_, Some(server)) if server.as_str().contains('@') => {
            Err("other users can read a password on the command line; use --push-user and --push-token-file"
                .into())
        }
        (Some("http" | "https"), Some(_)) if !base.contains(['?', '#']) => Ok(Url { uri: url }),
        _ => Err(expected.into()),
    }
}

fn is_name_character(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_.-".contains(letter)
}

pub fn parse_service(text: &str) -> Result<String, String> {
    match !text.is_empty() && text.chars().all(is_name_character) {
        true => Ok(text.into()),
        false => Err("expected letters, digits, dots, dashes and underscores".into()),
    }
}

/// Turns a target's name into a valid service name.
pub fn default_service_name(target: &str) -> String {
    let name = target.replace(|letter| !is_name_character(letter), "_");
    if name.is_empty() { "tracer".into() } else { name }
}

/// Labels are sent as `name{key=value,key=value}`, a syntax that has no escapes.
pub fn parse_label(text: &str) -> Result<String, String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    let (key, value) = (key.trim(), value.trim());
    let in_key = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    if !key.starts_with(|letter: char| letter.is_ascii_alphabetic()) || !key.chars().all(in_key) {
        return Err("expected a key of letters, digits and underscores, with a letter first".into());
    }
    if value.is_empty()
        || value.contains(|letter: char| letter.is_control() || "{}=,".contains(letter))
    {
        return Err("expected a value without braces, commas or equals signs".into());
    }
    Ok(format!("{key}={value}"))
}

pub struct Settings {
    pub url: Url,
    pub service: String,
    pub labels: Vec<String>,
    pub interval: Duration,
    pub token: Option<TokenFile>,
    pub user: Option<String>,
    pub tenant: Option<String>,
}

/// A profile, and the Unix seconds that it covers.
pub struct Upload {
    pub from: u64,
    pub until: u64,
    pub body: Vec<u8>,
}

pub struct Failure {
    pub message: String,
    /// The server may accept the same profile later.
    pub is_retryable: bool,
    /// The delay from the server's `Retry-After` header.
    pub retry_after: Option<Duration>,
}

pub struct Client {
    settings: Settings,
    agent: Agent,
}

fn read_root_certificates(path: &Path) -> Result<RootCerts> {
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
    pub fn new(settings: Settings, ca_file: Option<&Path>) -> Result<Self> {
        let roots = ca_file.map_or_else(
            || Ok(http::default_roots()),
            |path| {
                read_root_certificates(path).map_err(|error| {
                    anyhow!("cannot use {}: {error}; give --push-ca a PEM file", path.display())
                })
            },
        )?;
        // Following a redirect would send the profile to a server that the user did not name.
        let config =
            http::config(&settings.url.uri, roots).timeout_global(Some(TIMEOUT)).max_redirects(0);
        Ok(Self { settings, agent: config.build().new_agent() })
    }

    pub fn server(&self) -> &Uri {
        &self.settings.url.uri
    }

    pub fn interval(&self) -> Duration {
        self.settings.interval.max(MIN_INTERVAL)
    }

    pub fn send(&self, upload: &Upload) -> Result<(), Failure> {
        let Settings { url, service, labels, token, user, tenant, .. } = &self.settings;
        let mut request =
            self.agent.post(&url.uri).content_type("application/octet-stream").query_pairs([
                ("name", format!("{service}{{{}}}", labels.join(","))),
                ("from", upload.from.to_string()),
                ("until", upload.until.to_string()),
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
        let mut response = request.send(&upload.body).map_err(|error| Failure {
            message: error.to_string(),
            is_retryable: true,
            retry_after: None,
        })?;
        let mut error_body = Vec::new();
        let _ = response.body_mut().as_reader().take(MAX_ERROR_BODY).read_to_end(&mut error_body);
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let retry_after = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let busy = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
        let error = String::from_utf8_lossy(&error_body);
        // Pyroscope answers 422 whatever has failed, even its own back end. Only the text tells.
        let may_pass =
            status == StatusCode::UNPROCESSABLE_ENTITY && !error.contains("invalid_argument");
        Err(Failure {
            message: format!("it answers {status} {error}").trim().into(),
            is_retryable: busy || may_pass || status.is_server_error(),
            retry_after: retry_after.map(Duration::from_secs),
        })
    }
}
