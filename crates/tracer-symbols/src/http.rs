//! The configuration shared by tracer's HTTP clients.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use ureq::{
    Agent,
    config::ConfigBuilder,
    http::Uri,
    tls::{Certificate, RootCerts, TlsConfig},
    typestate::AgentScope,
};

/// The system's certificate authorities, which may include private ones, and Mozilla's, since a
/// container image may have none.
pub fn default_roots() -> RootCerts {
    static ROOTS: LazyLock<RootCerts> = LazyLock::new(|| {
        let system = rustls_native_certs::load_native_certs().certs;
        let all = system.iter().chain(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
        all.map(|der| Certificate::from_der(der).to_owned()).into()
    });
    ROOTS.clone()
}

/// HTTP error statuses are returned as responses, and requests to this machine bypass any proxy.
pub fn config(url: &Uri, roots: RootCerts) -> ConfigBuilder<AgentScope> {
    #[expect(deprecated, reason = "its successor adds a minute of C to every build")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(crypto);
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(ureq::Proxy::try_from_env().filter(|_| !local))
        .http_status_as_error(false)
        .user_agent(concat!("tracer/", env!("CARGO_PKG_VERSION")))
}
