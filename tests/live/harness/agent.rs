//! Starts the agent on a free loopback port, and sends it HTTP requests.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{Running, TestDir, output, signal, text};

pub struct Response {
    pub status: u16,
    pub body: Vec<u8>,
}

/// Sends a raw request. The status is zero if there is no response.
pub fn ask(address: &str, request: &str) -> Response {
    let mut bytes = Vec::new();
    if let Ok(mut stream) = TcpStream::connect(address) {
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_end(&mut bytes);
    }
    let head = bytes.windows(4).position(|it| it == b"\r\n\r\n").map_or(0, |at| at + 4);
    let status = text(&bytes[..head]).split(' ').nth(1).map_or(0, |it| it.parse().unwrap());
    Response { status, body: bytes.split_off(head) }
}

pub fn get(address: &str, route: &str) -> Response {
    ask(address, &format!("GET {route} HTTP/1.0\r\n\r\n"))
}

pub struct Agent {
    pub tracer: Running,
    pub address: String,
    pub dir: TestDir,
}

pub fn agent(options: &str) -> Agent {
    TestDir::new().agent(options, |command| command)
}

impl TestDir {
    pub fn agent(self, options: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Agent {
        let mut tracer =
            Running::logging(adjust(&mut self.tracer(&format!("agent --listen 0 {options}"))));
        let line = tracer.expect("tracing ");
        let address = line.trim().split_once("http://").unwrap().1.into();
        Agent { tracer, address, dir: self }
    }
}

impl Agent {
    pub fn bytes(&self, route: &str) -> Vec<u8> {
        let answer = get(&self.address, route);
        assert_eq!(answer.status, 200, "{route}: {}", text(&answer.body));
        answer.body
    }

    pub fn text(&self, route: &str) -> String {
        text(&self.bytes(route))
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes("/report.json")).unwrap()
    }

    /// The sum of the metric series whose lines start with `series`.
    pub fn metric(&self, series: &str) -> f64 {
        let all = self.text("/metrics");
        let lines = all.lines().filter(|line| line.starts_with(series));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Stops the agent, and returns the rest of its log.
    pub fn stop(&mut self) -> String {
        signal(self.tracer.pid(), Signal::SIGTERM);
        let mut log = String::new();
        self.tracer.lines.read_to_string(&mut log).unwrap();
        assert!(self.tracer.child.wait().unwrap().success(), "{log}");
        log
    }

    /// The recordings that the agent wrote under `--dir kept`, oldest first.
    pub fn recordings(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir.path("kept")).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.file_name().unwrap().to_string_lossy().starts_with("agent-2"));
        paths.sort();
        paths
    }

    pub fn open(&self, recording: &std::path::Path) -> Value {
        serde_json::from_str(&output(self.dir.tracer("report --format json").arg(recording)))
            .unwrap()
    }
}

/// What `go tool pprof -top` prints for one sample type.
pub struct PprofTop {
    /// In bytes, blocks or nanoseconds.
    pub total: u64,
    pub listing: String,
}

pub fn pprof(dir: &TestDir, source: &str, sample_type: &str) -> PprofTop {
    let unit = if sample_type == "cpu" { "ns" } else { "B" };
    let mut tool = super::command(&format!(
        "go tool pprof -top -nodefraction=0 -symbolize=none -sample_index={sample_type}"
    ));
    if !sample_type.ends_with("objects") {
        tool.arg(format!("-unit={unit}"));
    }
    let listing = output(tool.arg(source).current_dir(dir).env("PPROF_TMPDIR", dir.as_ref()));
    let total = listing.split("% of ").nth(1).unwrap_or_else(|| panic!("{listing}"));
    let digits: String = total.chars().take_while(char::is_ascii_digit).collect();
    PprofTop { total: digits.parse().unwrap(), listing }
}
