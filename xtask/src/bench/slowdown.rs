//! How much each tool slows a program down, measured in the program's own CPU time.
//!
//! A shared machine's speed drifts by far more than the gate costs. A single-threaded program
//! therefore runs with and without the tool at the same time, on two cores that the two copies swap
//! every few milliseconds.

use std::{fs, io::Write, ops::Range, path::PathBuf, process::Stdio, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use serde_json::Value;

use super::{
    Spread,
    harness::{Harness, Process},
    profilers::memleak,
    real::{Program, load_redis},
    usage::children_cpu_seconds,
};
use crate::{programs, shell::Run};

const JEMALLOC: &str = "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2";
const HEAPTRACK: &str = "/usr/lib/heaptrack/libheaptrack_preload.so";

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    None,
    Dormant,
    Tracer(&'static str),
    /// jemalloc, with its profiler on or off.
    Jemalloc(bool),
    Heaptrack,
    Memleak,
}

/// A row of the table: a tool with its options.
pub struct Config {
    pub name: &'static str,
    tool: Tool,
    /// A slow tool runs loops that are this many times shorter, and the short form of each program.
    divisor: u64,
}

impl Config {
    const fn new(name: &'static str, tool: Tool, divisor: u64) -> Self {
        Self { name, tool, divisor }
    }

    /// Whether the result depends on the tracer binary.
    pub fn uses_tracer(&self) -> bool {
        matches!(self.tool, Tool::Tracer(_) | Tool::Dormant)
    }
}

pub const CONFIGS: [Config; 8] = [
    Config::new("gate, `--sample auto`", Tool::Tracer("--engine gate --sample auto"), 1),
    Config::new("gate, `--sample 512K`", Tool::Tracer("--engine gate --sample 512K"), 1),
    Config::new("dormant gate", Tool::Dormant, 1),
    Config::new("no tool, for the noise", Tool::None, 1),
    Config::new("jemalloc's profiler, 512K, over jemalloc (sampled)", Tool::Jemalloc(true), 1),
    Config::new("heaptrack (exact)", Tool::Heaptrack, 20),
    Config::new("probes, `--sample auto`", Tool::Tracer("--engine probe --sample auto"), 100),
    Config::new("bcc memleak (exact)", Tool::Memleak, 100),
];

#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// A scenario of `pairs.c`, and its number of malloc and free pairs.
    Loop(&'static str, u64),
    Real(Program),
    /// Python with its own allocator for small objects, as it is usually run.
    PlainPython,
}

/// A column of the table.
pub struct Workload {
    name: &'static str,
    work: Work,
}

/// The slowdown that some rows of a table must stay under.
struct Goal {
    name: &'static str,
    /// Indices into [`CONFIGS`].
    configs: Range<usize>,
    max_slowdown: f64,
}

pub struct Table {
    title: &'static str,
    pub workloads: &'static [Workload],
    goals: &'static [Goal],
}

pub const REAL_PROGRAMS: Table = Table {
    title: "real programs",
    workloads: &[
        Workload { name: "sqlite3", work: Work::Real(Program::Sqlite) },
        Workload { name: "redis-server", work: Work::Real(Program::Redis) },
        Workload { name: "python3", work: Work::PlainPython },
        Workload { name: "python3, all through malloc", work: Work::Real(Program::Python) },
    ],
    goals: &[Goal { name: "gate", configs: 0..2, max_slowdown: 1.02 }],
};

pub const LOOPS: Table = Table {
    title: "bare loop",
    workloads: &[
        Workload { name: "1 thread", work: Work::Loop("loop", 80_000_000) },
        Workload { name: "2 threads", work: Work::Loop("two", 80_000_000) },
        Workload { name: "8 threads", work: Work::Loop("eight", 80_000_000) },
        Workload { name: "2, cross-thread", work: Work::Loop("two_crossing", 32_000_000) },
        Workload { name: "8, cross-thread", work: Work::Loop("eight_crossing", 32_000_000) },
    ],
    goals: &[
        Goal { name: "gate", configs: 0..2, max_slowdown: 1.25 },
        Goal { name: "dormant gate", configs: 2..3, max_slowdown: 1.1 },
    ],
};

impl Table {
    pub fn print_header(&self, figure: &str) {
        let names: Vec<_> = self.workloads.iter().map(|workload| workload.name).collect();
        let rule = "---|".repeat(names.len());
        println!("\n| {}, {figure} | {} |\n|---|{rule}", self.title, names.join(" | "));
    }

    /// `entry` gives the text for the workload with that index.
    pub fn print_row(&self, name: &str, entry: impl Fn(usize) -> String) {
        let entries: Vec<_> = (0..self.workloads.len()).map(entry).collect();
        println!("| {name} | {} |", entries.join(" | "));
    }

    /// The number of system calls that each workload makes in a long run.
    pub fn count_system_calls(&self, harness: &Harness) -> Result<Vec<f64>> {
        self.workloads.iter().map(|workload| system_calls(harness, workload.work)).collect()
    }
}

impl Work {
    fn is_serial(self) -> bool {
        !matches!(self, Self::Loop(name, _) if name != "loop")
    }
}

/// A shell that is ready to run a program and time it.
struct Runner {
    shell: Process,
    pid: u32,
    folder: PathBuf,
    _memleak: Option<Process>,
}

impl Runner {
    fn ready(
        harness: &Harness,
        folder: &str,
        tool: Tool,
        work: Work,
        divisor: u64,
        long: bool,
    ) -> Result<Self> {
        let folder = harness.scratch.path().join(folder);
        fs::create_dir_all(&folder)?;
        let with_input = |program: Program| {
            let (line, input) = program.line();
            let mut input = fs::read_to_string(programs::sources().join(input))?;
            if program == Program::Sqlite && long {
                input = (input + "\nDROP TABLE item;\n").repeat(8);
            }
            fs::write(folder.join("input"), input).map(|()| format!("{line} < input"))
        };
        let line = match work {
            Work::Loop(name, pairs) => {
                format!("{} {name} {}", harness.pairs.display(), pairs / divisor)
            }
            Work::Real(program) => with_input(program)?,
            Work::PlainPython => with_input(Program::Python)?,
        };
        let variables = match tool {
            Tool::Dormant => {
                format!("LD_PRELOAD={}", harness.tracer("gate install .").read()?.trim())
            }
            Tool::Jemalloc(on) => format!("LD_PRELOAD={JEMALLOC} MALLOC_CONF=prof:{on}"),
            Tool::Heaptrack => format!("LD_PRELOAD={HEAPTRACK} DUMP_HEAPTRACK_OUTPUT=/dev/null"),
            _ => String::new(),
        };
        let mut shell = match tool {
            Tool::Tracer(options) => harness
                .tracer(&format!("run {options} --record ../bench.trace -o ../bench.json --")),
            _ => harness.command("env"),
        };
        shell.env("ROUNDS", if long { "40" } else { "2" });
        shell.env("PYTHONMALLOC", if work == Work::PlainPython { "default" } else { "malloc" });
        let timed = format!("echo pid $BASHPID; read; {variables} exec {line} &> /dev/null");
        let script = format!("TIMEFORMAT='seconds %3U %3S'; {{ time {{ ({timed}); }}; }} 2>&1");
        let mut shell = Process::reading_stdout(
            shell.args(["bash", "-c", &script]).current_dir(&folder).stderr(Stdio::null()),
        )?;
        let pid = shell.line_with("pid ")?.parse()?;
        let _memleak = (tool == Tool::Memleak).then(|| memleak(harness, pid)).transpose()?;
        Ok(Self { shell, pid, folder, _memleak })
    }

    /// The program's CPU seconds.
    fn time(&mut self, work: Work, long: bool) -> Result<f64> {
        writeln!(self.shell.child.stdin.as_ref().context("no pipe")?)?;
        if work == Work::Real(Program::Redis) {
            load_redis(&self.folder, if long { 4 } else { 1 })?;
        }
        Ok(self
            .shell
            .line_with("seconds ")?
            .split(' ')
            .map(str::parse::<f64>)
            .sum::<Result<_, _>>()?)
    }

    /// Waits for the shell, and returns the CPU seconds of the shell and all its descendants.
    fn reap(mut self) -> Result<f64> {
        let before = children_cpu_seconds()?;
        ensure!(self.shell.child.wait()?.success(), "a program of the benchmark failed");
        Ok(children_cpu_seconds()? - before)
    }
}

/// Moves a process to one core. That fails only if the process has exited, so errors are ignored.
fn pin(pid: u32, core: usize) {
    let mut cores = CpuSet::new();
    let _ = cores.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(pid as i32), &cores));
}

/// The number of system calls that the program makes in a long run.
fn system_calls(harness: &Harness, work: Work) -> Result<f64> {
    let counter = Tool::Tracer("--sample off --event raw_syscalls:sys_enter --user-only");
    let mut runner = Runner::ready(harness, "with", counter, work, 1, true)?;
    runner.time(work, true).and_then(|_| runner.reap())?;
    let report = harness.check_report()?;
    let events = program_in(&report)?["events"].as_object();
    let counts = events.into_iter().flat_map(|it| it.values()).map(|it| &it["total"]);
    let counts = counts.chain([&report["trust"]["lost_samples"]]).map(Value::as_f64);
    counts.sum::<Option<_>>().filter(|&sum| sum > 0.0).context("no system call was counted")
}

fn program_in(report: &Value) -> Result<&Value> {
    report["processes"].as_array().and_then(|it| it.last()).context("no process")
}

#[derive(Clone, Copy)]
pub struct Cost {
    /// The program's CPU time with the tool, divided by its CPU time without.
    pub slowdown: f64,
    /// The CPU seconds that the tool's own processes used.
    pub tool_seconds: f64,
}

/// Runs a workload with and without a tool. `syscall_seconds` is the time that a running tracer adds
/// to the system calls of a long run, even in an untraced process.
pub fn measure(
    harness: &Harness,
    config: &Config,
    workload: &Workload,
    syscall_seconds: f64,
) -> Result<Cost> {
    let (tool, divisor, work) = (config.tool, config.divisor, workload.work);
    let plain = if tool == Tool::Jemalloc(true) { Tool::Jemalloc(false) } else { Tool::None };
    let long = divisor == 1;
    let mut with = Runner::ready(harness, "with", tool, work, divisor, long)?;
    let mut without = Runner::ready(harness, "without", plain, work, 1, long)?;
    let (slow, fast) = thread::scope(|scope| {
        if !work.is_serial() {
            return (with.time(work, long), without.time(work, long));
        }
        let pids = [with.pid, without.pid];
        let [slow, fast] =
            [&mut with, &mut without].map(|it| scope.spawn(move || it.time(work, long)));
        for turn in (0..).take_while(|_| !slow.is_finished() && !fast.is_finished()) {
            pin(pids[0], turn % 2);
            pin(pids[1], 1 - turn % 2);
            thread::sleep(Duration::from_millis(20));
        }
        (slow.join().expect("no panic"), fast.join().expect("no panic"))
    });
    let (slow, mut fast, all) = (slow?, fast?, with.reap()?);
    without.reap()?;
    if let Tool::Tracer(options) = tool {
        let report = harness.check_report()?;
        let engine = &program_in(&report)?["engine"];
        fast -= if long && work.is_serial() { syscall_seconds } else { 0.0 };
        ensure!((engine == "probe") == options.contains("probe"), "the engine was {engine}");
    }
    let scale = if let Work::Loop(..) = work { divisor as f64 } else { 1.0 };
    Ok(Cost { slowdown: slow * scale / fast, tool_seconds: all - slow })
}

/// Measures every configuration on the table's workloads, and prints the table and its goals.
pub fn tabulate(harness: &Harness, rounds: u32, table: &Table) -> Result<()> {
    let workloads = table.workloads;
    let mut costs = CONFIGS.map(|_| vec![Vec::new(); workloads.len()]);
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (config, costs) in CONFIGS.iter().zip(&mut costs) {
            // The slow tools take ten times as long and are far from any goal: one round is enough.
            if round > 1 && config.divisor > 1 {
                continue;
            }
            for (workload, costs) in workloads.iter().zip(costs) {
                costs.push(measure(harness, config, workload, 0.0)?);
            }
        }
    }
    let slowdown =
        |row: usize, column: usize| Spread::of(costs[row][column].iter().map(|cost| cost.slowdown));
    table.print_header("times slower");
    for (row, config) in CONFIGS.iter().enumerate() {
        table.print_row(config.name, |column| match (config.divisor, workloads[column].work) {
            (1, Work::Loop(..)) => slowdown(row, column).show(2),
            (1, _) => slowdown(row, column).show(3),
            // memleak cannot probe jemalloc, which Debian's redis-server uses.
            (_, Work::Real(Program::Redis)) if config.tool == Tool::Memleak => "-".into(),
            _ => format!("{:.1}", slowdown(row, column).median),
        });
    }
    for (row, name) in [(0, "auto"), (1, "512K")] {
        table.print_row(&format!("tracer's own CPU seconds, {name}"), |column| {
            let seconds = Spread::of(costs[row][column].iter().map(|cost| cost.tool_seconds));
            format!("{:.2}", seconds.median)
        });
    }
    println!("\n| the worst median | measured | target | |\n|---|---|---|---|");
    for Goal { name, configs, max_slowdown } in table.goals {
        let worst = configs
            .clone()
            .flat_map(|row| (0..workloads.len()).map(move |column| slowdown(row, column)))
            .max_by(|one, other| one.median.total_cmp(&other.median))
            .context("the goal covers no figure")?;
        worst.check(name, &format!("at most {max_slowdown}"), |median| median <= *max_slowdown);
    }
    Ok(())
}
