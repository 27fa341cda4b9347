//! Starts programs and the tracer, and reads what the tracer says of them.

mod agent;
mod cgroup;
mod engine;
mod redis;

use std::{
    collections::BTreeMap,
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

pub use self::{agent::*, cgroup::Cgroup, engine::*, redis::Redis};

fn setting(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("{name} is not set; run `cargo xtask test`")).into()
}

pub fn binary() -> PathBuf {
    setting("TRACER_TEST_BINARY")
}

pub fn programs() -> PathBuf {
    setting("TRACER_TEST_PROGRAMS")
}

pub fn is_emulated() -> bool {
    env::var_os("TRACER_TEST_EMULATED").is_some()
}

/// An emulated guest is some fifty times slower, and does less of the same.
pub fn scaled(count: u64) -> u64 {
    if is_emulated() { count.div_ceil(50) } else { count }
}

/// Whether to take the minutes that every round and step of a test need.
pub fn is_thorough() -> bool {
    env::var_os("TRACER_TEST_THOROUGH").is_some()
}

/// Splits a command line at spaces. A word that names one of our programs becomes its path.
pub fn words(line: &str) -> Vec<PathBuf> {
    let word = |word: &str| {
        Some(programs().join(word)).filter(|path| path.is_file()).unwrap_or(word.into())
    };
    line.split_whitespace().map(word).collect()
}

pub fn command(line: &str) -> Command {
    let words = words(line);
    let mut command = Command::new(&words[0]);
    // Under sudo, the tracer would start commands as the one who runs the tests.
    command.args(&words[1..]).stdin(Stdio::null()).env_remove("SUDO_UID");
    command
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A folder for one test's files, in which the tracer runs.
pub struct Bench(pub TempDir);

pub const FILES: &str = "--record it.trace -o it.json";

impl Bench {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn tracer(&self, line: &str) -> Command {
        self.wrapped("", line)
    }

    /// A copy of one of our programs under a name that no other process has. Returns its path and
    /// that name.
    pub fn own_copy(&self, program: &str) -> (String, String) {
        let name = format!("t{}", self.0.path().file_name().unwrap().display()).replace('.', "-");
        // A copy made here would be open for writing in any child that another test forks meanwhile.
        assert!(
            command(&format!("cp {program} {}", self.path(&name).display()))
                .status()
                .unwrap()
                .success()
        );
        (self.path(&name).display().to_string(), name)
    }

    /// The tracer as another program starts it.
    pub fn wrapped(&self, wrapper: &str, line: &str) -> Command {
        let mut command =
            command(&format!("{wrapper} {} {}", binary().display(), engine::adapt(line)));
        command.current_dir(&self.0);
        command
    }

    /// Runs `tracer run` to its end, after `adjust` has had its say.
    pub fn run_with(
        self,
        options: &str,
        line: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Traced {
        let output =
            adjust(&mut self.tracer(&format!("run {FILES} {options} -- {line}"))).output().unwrap();
        self.collect(output)
    }

    pub fn collect(self, output: Output) -> Traced {
        let json =
            fs::read(self.path("it.json")).unwrap_or_else(|_| panic!("no report: {output:?}"));
        let traced = Traced { json: serde_json::from_slice(&json).unwrap(), output, bench: self };
        engine::confirm(&traced);
        traced
    }
}

/// Traces a command that must succeed.
pub fn run(options: &str, line: &str) -> Traced {
    let traced = Bench::new().run_with(options, line, |command| command);
    assert!(traced.output.status.success(), "{line}: {:?}", traced.output);
    traced
}

/// The same with every block traced, of which none may be lost.
pub fn run_exact(line: &str) -> Traced {
    run("--sample all", line).exact()
}

/// A process that is killed when the test ends, however that is.
pub struct Running {
    pub child: Child,
    lines: BufReader<Box<dyn Read>>,
}

impl Running {
    /// Its standard output is what `expect` reads.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(Box::new(child.stdout.take().unwrap())), child }
    }

    /// Its standard error is what `expect` reads.
    pub fn logging(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(Box::new(child.stderr.take().unwrap())), child }
    }

    /// Starts a program and waits until it says that it is ready.
    pub fn ready(line: &str) -> Self {
        let mut running = Self::spawn(&mut command(line));
        running.expect("ready");
        running
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the next line, which must contain `part`.
    pub fn expect(&mut self, part: &str) -> String {
        let mut line = String::new();
        self.lines.read_line(&mut line).unwrap();
        assert!(line.contains(part), "expected {part:?}, got {line:?}");
        line
    }

    pub fn go(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Lets it go on, and checks that it ends well.
    pub fn finish(&mut self) {
        drop(self.child.stdin.take());
        let status = self.child.wait().unwrap();
        assert!(status.success(), "{status}");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A `tracer attach` whose probes are in place.
pub struct Attached {
    pub tracer: Running,
    bench: Bench,
}

pub fn attach(options: &str, pid: u32) -> Attached {
    attach_to(&format!("-p {pid} {options}"))
}

pub fn attach_to(target: &str) -> Attached {
    let bench = Bench::new();
    let mut tracer = Running::logging(&mut bench.tracer(&format!("attach {target} {FILES}")));
    assert!(tracer.expect("tracing ").starts_with("tracing "));
    Attached { tracer, bench }
}

impl Attached {
    pub fn stop(self, with: Signal) -> Traced {
        signal(self.tracer.pid(), with);
        self.wait()
    }

    pub fn wait(mut self) -> Traced {
        let mut stderr = Vec::new();
        self.tracer.lines.read_to_end(&mut stderr).unwrap();
        let status = self.tracer.child.wait().unwrap();
        assert!(status.success(), "{status}: {}", text(&stderr));
        self.bench.collect(Output { status, stdout: Vec::new(), stderr })
    }

    /// A report on what has been recorded so far.
    pub fn so_far(&self) -> Value {
        let output = self.bench.tracer("report it.trace --format json").output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }
}

pub struct Traced {
    pub json: Value,
    pub output: Output,
    pub bench: Bench,
}

impl Traced {
    pub fn exact(self) -> Self {
        let trust = &self.json["trust"];
        assert!(
            trust["exact"] == true && trust["lost_events"] == 0 && trust["lost_stacks"] == 0,
            "{:#}",
            self.json
        );
        for process in self.processes() {
            assert_eq!(amount(&process["counted"]), amount(&process["allocated"]));
        }
        self
    }

    pub fn processes(&self) -> &[Value] {
        self.json["processes"].as_array().unwrap()
    }

    /// The one that started last.
    pub fn process(&self) -> &Value {
        self.processes().last().unwrap()
    }

    pub fn verdict(&self) -> &str {
        self.process()["verdict"]["kind"].as_str().unwrap()
    }

    /// Checks the verdict as [`Self::assert_verdict`] does, and that its stack contains `function`.
    #[track_caller]
    pub fn assert_finding(self, kind: &str, function: &str) -> Self {
        let traced = self.assert_verdict(kind);
        let stack = traced.process()["findings"][0]["stack"].as_array().unwrap();
        assert!(stack.contains(&function.into()), "{function} in {stack:?}");
        traced
    }

    /// Checks the verdict, that it comes with advice, and that 90% of the growth is explained.
    #[track_caller]
    pub fn assert_verdict(self, kind: &str) -> Self {
        let process = self.process();
        assert_eq!(self.verdict(), kind, "{}", self.report(""));
        // The only advice that goes with no-growth is to cut off the frees at exit.
        let next = process["verdict"]["next"].as_str();
        match kind {
            "no-growth" => assert!(next.is_none_or(|next| next.contains("--until")), "{next:?}"),
            _ => assert!(next.is_some(), "{kind} comes with no advice"),
        }
        let [total, unexplained] = ["total", "unexplained"].map(|key| self.growth(key));
        assert!(
            unexplained.abs() * 10 < total.abs().max(1 << 20),
            "{:#}",
            process["rss"]["growth"]
        );
        self
    }

    /// A part of the growth of resident memory.
    pub fn growth(&self, key: &str) -> i64 {
        self.process()["rss"]["growth"][key].as_i64().unwrap()
    }

    /// The growth of the allocator's pages. Sampling blurs only how much of it is live.
    pub fn heap_growth(&self) -> i64 {
        self.growth("live_heap") + self.growth("allocator")
    }

    /// The growth of the live blocks, which is an estimate in a sampled trace.
    pub fn live_growth(&self) -> u64 {
        self.growth("live_heap").try_into().expect("the live heap shrank")
    }

    /// The threads with this name. There must be at least one, so that a loop over them checks something.
    #[track_caller]
    pub fn threads(&self, name: &str) -> Vec<&Value> {
        let threads = self.process()["threads"].as_array().unwrap().iter();
        let threads: Vec<_> = threads.filter(|thread| thread["name"] == name).collect();
        assert!(!threads.is_empty(), "no thread is named {name}: {:#}", self.json);
        threads
    }

    pub fn thread(&self, name: &str) -> &Value {
        let threads = self.threads(name);
        assert_eq!(threads.len(), 1, "{name} in {:#}", self.json);
        threads[0]
    }

    pub fn report(&self, options: &str) -> String {
        let output = self.bench.tracer(&format!("report it.trace {options}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn folded(&self, options: &str) -> BTreeMap<String, u64> {
        let report = self.report(&format!("--format folded {options}"));
        let lines = report.lines().map(|line| line.rsplit_once(' ').unwrap());
        lines.map(|(stack, value)| (stack.to_owned(), value.parse().unwrap())).collect()
    }

    /// A view's stacks in blocks and in bytes.
    pub fn view(&self, view: &str) -> View {
        View(["blocks", "bytes"].map(|unit| self.folded(&format!("--view {view} --unit {unit}"))))
    }
}

#[derive(Debug)]
pub struct View([BTreeMap<String, u64>; 2]);

impl View {
    /// The blocks and bytes of the stacks that have these consecutive frames.
    pub fn of(&self, frames: &str) -> (u64, u64) {
        let frames = format!(";{frames};");
        let [blocks, bytes] = self.0.each_ref().map(|stacks| {
            stacks.iter().filter(|it| format!(";{};", it.0).contains(&frames)).map(|it| it.1).sum()
        });
        (blocks, bytes)
    }

    pub fn total(&self) -> (u64, u64) {
        (self.0[0].values().sum(), self.0[1].values().sum())
    }

    /// The only stack that ends with these frames.
    pub fn ending(&self, frames: &str) -> &str {
        let found: Vec<_> = self.0[0].keys().filter(|stack| stack.ends_with(frames)).collect();
        assert_eq!(found.len(), 1, "{frames} in {self:#?}");
        found[0]
    }
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Blocks and bytes.
pub fn amount(value: &Value) -> (u64, u64) {
    (number(&value["blocks"]), number(&value["bytes"]))
}

#[track_caller]
pub fn assert_within(percent: u64, seen: u64, expected: u64) {
    assert!(
        seen.abs_diff(expected) * 100 <= expected * percent,
        "{seen} is not within {percent}% of {expected}"
    );
}

/// Where the gate samples, the count is an estimate, and the truth has to lie near its interval.
#[track_caller]
pub fn assert_counted(value: &Value, truth: (u64, u64)) {
    match value["bytes_low"].is_u64() {
        true => assert_estimate(value, truth.1),
        false => assert_eq!(amount(value), truth),
    }
}

/// One 95% interval in twenty misses. One that is three times as wide does not.
#[track_caller]
pub fn assert_estimate(value: &Value, bytes: u64) {
    let [low, high] = ["bytes_low", "bytes_high"].map(|key| number(&value[key]));
    let slack = high - low;
    assert!((low.saturating_sub(slack)..=high + slack).contains(&bytes), "{value} for {bytes}");
}

/// The process with this pid in a JSON report: the last, where it has called `exec`.
pub fn by_pid(report: &Value, pid: u32) -> &Value {
    let mut processes = report["processes"].as_array().into_iter().flatten();
    processes.rfind(|it| it["pid"] == pid).unwrap_or(&Value::Null)
}

/// Whether a block of that process has been seen.
pub fn has_blocks(report: &Value, pid: u32) -> bool {
    by_pid(report, pid)["allocated"]["blocks"].as_u64() > Some(0)
}

/// The standard output of a command that must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    text(&output.stdout)
}

/// A zstd frame of so many zeros, in four bytes for each 128 KiB.
pub fn packed_zeros(bytes: u64) -> Vec<u8> {
    let block = |is_last: bool| (1 << 20 | 2 | u32::from(is_last)).to_le_bytes();
    let blocks = (0..bytes >> 17).rev().flat_map(|left| block(left == 0));
    [0x28, 0xb5, 0x2f, 0xfd, 0, 0x38].into_iter().chain(blocks).collect()
}
