//! Pushes profiles to a mock of Pyroscope's ingest API on loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, mpsc},
    time::{Duration, SystemTime},
};

use nix::time::{ClockId, clock_settime};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::harness::*;

/// The request's header, in lower case except for the credentials, and its body.
type Request = (String, Vec<u8>);

/// `answer` is a status, and may have a text after a bar. Returns `None` for a profile that is beyond
/// Pyroscope's limits, which gets a refusal instead.
fn take(stream: &mut (impl Read + Write), answer: &str) -> Option<Request> {
    let (mut reader, mut head) = (BufReader::new(&mut *stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|&read| read > 0)?;
    }
    let length = head.split_once("content-length: ")?.1.split_whitespace().next()?;
    let mut body = vec![0; length.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    let refusal = pyroscope_refusal(&body);
    let answer = answer.split_once('|').unwrap_or((answer, ""));
    let (status, text) = refusal.map_or(answer, |text| ("422 Unprocessable", text));
    let length = text.len();
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{text}"
    )
    .ok()?;
    stream.flush().ok().filter(|()| refusal.is_none()).map(|()| (head, body))
}

/// Answers the requests with these statuses, and all further ones with the last.
fn server(
    statuses: &'static [&str],
    tls: Option<Arc<rustls::ServerConfig>>,
) -> (u16, mpsc::Receiver<Request>) {
    let (listener, (tell, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for (index, mut stream) in listener.incoming().flatten().enumerate() {
            let status = statuses[index.min(statuses.len() - 1)];
            let request = match tls.clone().map(|tls| rustls::ServerConnection::new(tls).unwrap()) {
                Some(tls) => take(&mut rustls::StreamOwned::new(tls, stream), status),
                None => take(&mut stream, status),
            };
            request.into_iter().for_each(|request| drop(tell.send(request)));
        }
    });
    (port, requests)
}

/// Writes a self-signed `cert.pem`, and returns a server configuration that uses it.
fn self_signed_config(dir: &TestDir) -> Arc<rustls::ServerConfig> {
    let line = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    output(command(line).current_dir(dir));
    #[expect(deprecated, reason = "as in the client")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let builder = rustls::ServerConfig::builder_with_provider(crypto)
        .with_safe_default_protocol_versions()
        .unwrap();
    let chain = vec![CertificateDer::from_pem_file(dir.path("cert.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(dir.path("key.pem")).unwrap();
    Arc::new(builder.with_no_client_auth().with_single_cert(chain, key).unwrap())
}

#[test]
fn profiles_arrive_over_tls_with_labels_and_credentials_and_each_allocation_once() {
    let (mut target, dir) = (Running::ready("service leaks_in_threads 40"), TestDir::new());
    let (port, requests) = server(&["200 OK"], Some(self_signed_config(&dir)));
    fs::write(dir.path("token"), "sesame\n").unwrap();
    let options = format!(
        "-p {} --no-cpu --push https://127.0.0.1:{port}/base --push-ca cert.pem --push-interval 300ms --roll-every 200ms \
         --push-name shop --push-label env=prod --push-label zone=a/1 --push-user 42 --push-token-file token --push-tenant team",
        target.pid()
    );
    let mut agent = dir.agent(&options, |it| it);
    let mut bodies = Vec::new();
    for _ in 0..2 {
        target.resume();
        target.expect("ready");
        let (head, body) = requests.recv().unwrap();
        let start = "POST /base/ingest?name=shop%7Benv%3Dprod%2Czone%3Da%2F1%7D&from=1";
        for part in [
            start,
            "&until=1",
            "&format=pprof",
            "authorization: Basic NDI6c2VzYW1l",
            "x-scope-orgid: team",
        ] {
            assert!(head.contains(part), "{part} in {head}");
        }
        bodies.push(body);
    }
    eventually("the leaks are in", || agent.metric("tracer_heap_outlived_bytes") == 80_000.0);
    let process = agent.json()["processes"][0].take();
    agent.stop();
    bodies.extend(requests.try_iter().map(|request| request.1));
    let totals = bodies.iter().map(|body| {
        fs::write(agent.dir.path("pushed"), body).unwrap();
        ["alloc_space", "inuse_space"].map(|kind| pprof(&agent.dir, "pushed", kind).total)
    });
    let totals: Vec<_> = totals.collect();
    assert_eq!(totals.iter().map(|it| it[0]).sum::<u64>(), amount(&process["allocated"]).bytes);
    assert_eq!(totals.last().unwrap()[1], amount(&process["live"]).bytes);
}

fn pushing_to(url: &str, target: &Running) -> Agent {
    agent(&format!("-p {} --no-cpu --push {url} --push-interval 50ms", target.pid()))
}

#[test]
fn tracing_goes_on_and_drops_are_counted_when_the_server_fails() {
    let target = Running::ready("service leaks 1");
    // This listener never accepts a connection, so no request gets a response.
    let slow = TcpListener::bind("127.0.0.1:0").unwrap();
    let down = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (limiting, _) = server(&["429 Too Many Requests"], None);
    let (refusing, _) = server(&["422 Unprocessable|invalid_argument: bad label"], None);
    let (untrusted, unread) = server(&["200 OK"], Some(self_signed_config(&TestDir::new())));
    for (url, reason) in [
        (format!("http://{down}"), "queue_full"),
        (format!("http://{}", slow.local_addr().unwrap()), "queue_full"),
        (format!("http://127.0.0.1:{limiting}"), "queue_full"),
        (format!("http://127.0.0.1:{refusing}"), "refused"),
        (format!("https://127.0.0.1:{untrusted}"), "queue_full"),
    ] {
        let agent = pushing_to(&url, &target);
        eventually(&url, || {
            agent.metric(&format!(r#"tracer_push_dropped_total{{reason="{reason}"}}"#)) > 0.0
        });
        let before = agent.metric("tracer_heap_live_bytes");
        eventually("tracing goes on", || agent.metric("tracer_heap_live_bytes") > before);
        assert_eq!(
            [agent.metric("tracer_push_sent_total"), agent.metric("tracer_lost_total")],
            [0.0; 2]
        );
    }
    assert!(unread.try_recv().is_err());
}

#[test]
fn profile_is_sent_again_if_the_server_is_busy_or_its_back_end_is_down() {
    const BUSY: &[&str] = &["429 Too Many Requests\r\nRetry-After: 1", "200 OK"];
    const DOWN: &[&str] = &["422 Unprocessable|unavailable: no ingester", "200 OK"];
    [BUSY, DOWN].into_iter().for_each(assert_sent_again);
}

fn assert_sent_again(answers: &'static [&str]) {
    let target = Running::ready("service leaks 1");
    let (port, requests) = server(answers, None);
    let mut agent = pushing_to(&format!("http://127.0.0.1:{port}"), &target);
    assert_eq!(requests.recv().unwrap(), requests.recv().unwrap());
    agent.tracer.expect(&format!("it answers {}", &answers[0][..3]));
    agent.tracer.expect("pushing works again");
    assert_eq!(agent.metric("tracer_push_failures_total"), 1.0);
}

#[test]
fn systems_certificate_authorities_are_trusted() {
    let (target, dir) = (Running::ready("service leaks 1"), TestDir::new());
    let (port, _requests) = server(&["200 OK"], Some(self_signed_config(&dir)));
    let options = format!(
        "-p {} --no-cpu --push https://127.0.0.1:{port} --push-interval 50ms",
        target.pid()
    );
    let agent = dir.agent(&options, |it| it.env("SSL_CERT_FILE", "cert.pem"));
    eventually("a profile is sent", || agent.metric("tracer_push_sent_total") > 0.0);
}

#[test]
fn fifty_thousand_stacks_are_scraped_whole_and_pushed_within_the_limits() {
    const BYTES: u64 = 50_000 * 24;
    let mut target = Running::ready("service leaks_from_many_stacks 50000");
    let (port, requests) = server(&["200 OK"], None);
    let push = format!("--push http://127.0.0.1:{port} --push-interval 3s");
    let mut agent = agent(&format!("-p {} --no-cpu --sample all {push}", target.pid()));
    target.resume();
    target.expect("ready");
    eventually("the leaks are in", || agent.metric("tracer_heap_live_bytes") == BYTES as f64);
    let totals = |dir: &TestDir, profile: &[u8]| {
        fs::write(dir.path("profile"), profile).unwrap();
        ["alloc_space", "inuse_space"].map(|kind| pprof(dir, "profile", kind).total)
    };

    let (before, scraped) = (SystemTime::now(), agent.bytes("/debug/pprof/heap"));
    let head = PprofHead::of(&scraped);
    assert!((before..SystemTime::now()).contains(&head.time()), "{}", head.time_nanos);
    assert_eq!((head.samples.len(), head.duration_nanos), (50_000, 0));

    let mut allocated = 0;
    while allocated < BYTES {
        let [new, live] = totals(&agent.dir, &requests.recv_timeout(PATIENCE).unwrap().1);
        allocated += new;
        assert_eq!(live, allocated);
    }
    assert_eq!((allocated, agent.metric("tracer_push_failures_total")), (BYTES, 0.0));
    assert!(PprofHead::of(&agent.bytes("/debug/pprof/heap?seconds=1")).duration_nanos > 0);
    agent.stop();
    assert_eq!(totals(&agent.dir, &scraped), [BYTES; 2]);
}

#[test]
#[ignore = "it sets the machine's clock, so it runs only in a QEMU guest"]
fn agent_that_is_two_hours_old_is_still_accepted() {
    assert!(is_emulated(), "run this only in a guest");
    let mut target = Running::ready("service leaks_from_many_stacks 500");
    let (port, requests) = server(&["200 OK"], None);
    let push = format!("--push http://127.0.0.1:{port} --push-interval 1s");
    let agent = agent(&format!("-p {} --no-cpu --sample all {push}", target.pid()));
    let later = SystemTime::now() + Duration::from_secs(2 * 3600);
    clock_settime(
        ClockId::CLOCK_REALTIME,
        later.duration_since(SystemTime::UNIX_EPOCH).unwrap().into(),
    )
    .unwrap();
    target.resume();
    target.expect("ready");
    while PprofHead::of(&requests.recv_timeout(PATIENCE).unwrap().1).samples.len() < 500 {}
    assert_eq!(pyroscope_refusal(&agent.bytes("/debug/pprof/heap")), None);
    assert_eq!(agent.metric("tracer_push_failures_total"), 0.0);
}
