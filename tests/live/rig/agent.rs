//! Starts the agent on a free port of loopback, and asks it things.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{Bench, Running, output, signal, text};

pub struct Answer {
    pub status: u16,
    pub body: Vec<u8>,
}

/// Sends a request as it is written. The status is zero if there is no answer.
pub fn ask(address: &str, request: &str) -> Answer {
    let mut bytes = Vec::new();
    if let Ok(mut stream) = TcpStream::connect(address) {
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_end(&mut bytes);
    }
    let head = bytes.windows(4).position(|it| it == b"\r\n\r\n").map_or(0, |at| at + 4);
    let status = text(&bytes[..head]).split(' ').nth(1).map_or(0, |it| it.parse().unwrap());
    Answer { status, body: bytes.split_off(head) }
}

pub fn get(address: &str, route: &str) -> Answer {
    ask(address, &format!("GET {route} HTTP/1.0\r\n\r\n"))
}

pub struct Agent {
    pub tracer: Running,
    pub address: String,
    pub bench: Bench,
}

pub fn agent(options: &str) -> Agent {
    Bench::new().agent(options, |command| command)
}

impl Bench {
    pub fn agent(self, options: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Agent {
        let mut tracer =
            Running::logging(adjust(&mut self.tracer(&format!("agent --listen 0 {options}"))));
        let line = tracer.expect("tracing ");
        let address = line.trim().split_once("http://").unwrap().1.into();
        Agent { tracer, address, bench: self }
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

    /// The sum of the series that begin so.
    pub fn metric(&self, series: &str) -> f64 {
        let all = self.text("/metrics");
        let lines = all.lines().filter(|line| line.starts_with(series));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Returns the rest of its log.
    pub fn stop(&mut self) -> String {
        signal(self.tracer.pid(), Signal::SIGTERM);
        let mut log = String::new();
        self.tracer.lines.read_to_string(&mut log).unwrap();
        assert!(self.tracer.child.wait().unwrap().success(), "{log}");
        log
    }

    /// Those in `--dir kept`, the oldest first.
    pub fn recordings(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.bench.path("kept")).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.file_name().unwrap().to_string_lossy().starts_with("agent-2"));
        paths.sort();
        paths
    }

    pub fn open(&self, recording: &std::path::Path) -> Value {
        serde_json::from_str(&output(self.bench.tracer("report --format json").arg(recording)))
            .unwrap()
    }
}

/// The total that `go tool pprof` gives for one sample type, in bytes, blocks or nanoseconds, and
/// its listing of functions.
pub fn pprof(bench: &Bench, source: &str, sample_type: &str) -> (u64, String) {
    let unit = if sample_type == "cpu" { "ns" } else { "B" };
    let mut tool = super::command(&format!(
        "go tool pprof -top -nodefraction=0 -symbolize=none -sample_index={sample_type}"
    ));
    if !sample_type.ends_with("objects") {
        tool.arg(format!("-unit={unit}"));
    }
    let listing =
        output(tool.arg(source).current_dir(&bench.0).env("PPROF_TMPDIR", bench.0.path()));
    let total = listing.split("% of ").nth(1).unwrap_or_else(|| panic!("{listing}"));
    let digits: String = total.chars().take_while(char::is_ascii_digit).collect();
    (digits.parse().unwrap(), listing)
}
