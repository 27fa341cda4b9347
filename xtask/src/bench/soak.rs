//! The agent on a host where processes and threads keep coming and going, while it is scraped.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::usage::{megabytes, symbolizer_megabytes};
use crate::{arch::Arch, programs, shell::Server};

const MAX_MEGABYTES: f64 = 150.0;
const PARTS: usize = 5;

/// The megabytes resident, the open files and the metric series.
type Reading = [f64; 3];

fn get(address: &str, route: &str) -> Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, Vec::new());
    write!(stream, "GET {route} HTTP/1.0\r\n\r\n")?;
    stream.read_to_end(&mut answer)?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n").context("no answer")?;
    ensure!(head.contains(" 200 "), "{route}: {answer}");
    Ok(body.into())
}

pub fn run(processes: u32) -> Result<()> {
    let (tracer, service, folder) =
        (Arch::HOST.build_tracer()?, programs::build_plain("service")?, tempfile::tempdir()?);
    let mut host = Command::new(service);
    host.args(["spawns", &processes.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut host = Server(host.spawn()?);
    let mut cues = BufReader::new(host.0.stdout.take().context("no output")?).lines();
    cues.next();
    let mut agent = Command::new(tracer);
    agent
        .args(["agent", "--listen=0", "--pid", &host.0.id().to_string(), "--dir"])
        .arg(folder.path());
    let mut agent = Server(agent.stderr(Stdio::piped()).spawn()?);
    let mut log = BufReader::new(agent.0.stderr.take().context("no output")?).lines();
    let line = log.next().context("the agent did not start")??;
    let address = line.split_once("http://").with_context(|| line.clone())?.1;
    std::thread::spawn(|| log.map_while(Result::ok).for_each(|line| eprintln!("{line}")));

    host.0.stdin.as_mut().context("no input")?.write_all(b"\n")?;
    let (pid, begun) = (agent.0.id(), Instant::now());
    let (done, mut readings) = (std::thread::spawn(move || cues.next()), Vec::new());
    while !done.is_finished() {
        std::thread::sleep(Duration::from_secs(1));
        let series = get(address, "/metrics")?.lines().filter(|it| !it.starts_with('#')).count();
        if readings.len() % 5 == 0 {
            get(address, "/debug/pprof/allocs")?;
            get(address, "/")?;
        }
        let files = fs::read_dir(format!("/proc/{pid}/fd"))?.count();
        readings.push([
            megabytes(pid, "VmRSS:") + symbolizer_megabytes(pid),
            files as f64,
            series as f64,
        ]);
    }
    let (peak, metrics) =
        (megabytes(pid, "VmHWM:") + symbolizer_megabytes(pid), get(address, "/metrics")?);
    println!("{processes} processes and {} threads in {:.0?}\n", processes * 11, begun.elapsed());
    let counts = [
        "tracer_process_ends_total{cause=\"exit",
        "tracer_processes_missed",
        "tracer_lost",
        "tracer_recordings",
    ];
    let notable = metrics
        .lines()
        .filter(|it| counts.iter().any(|name| it.starts_with(name)) && !it.ends_with(" 0"));
    notable.for_each(|line| println!("{line}"));
    print(&readings, peak)
}

fn print(readings: &[Reading], peak: f64) -> Result<()> {
    ensure!(readings.len() >= PARTS, "it was too short to show a trend");
    let highest = |part: usize| -> Reading {
        let part = &readings[part * readings.len() / PARTS..(part + 1) * readings.len() / PARTS];
        std::array::from_fn(|at| part.iter().map(|reading| reading[at]).fold(0.0, f64::max))
    };
    let parts: [Reading; PARTS] = std::array::from_fn(highest);
    println!(
        "\n| the maximum in each fifth | 1 | 2 | 3 | 4 | 5 | |\n|---|---|---|---|---|---|---|"
    );
    for (at, name) in ["MB resident", "open files", "metric series"].into_iter().enumerate() {
        let figures = parts.map(|part| format!("{:.0}", part[at])).join(" | ");
        let level = parts[4][at] <= 1.1 * parts[1][at].max(parts[2][at]);
        println!("| {name} | {figures} | {} |", if level { "level" } else { "RISING" });
    }
    let met = if peak < MAX_MEGABYTES { "met" } else { "MISSED" };
    println!("\nPeak, rings included: {peak:.0} MB, against a target of {MAX_MEGABYTES}: {met}");
    Ok(())
}
