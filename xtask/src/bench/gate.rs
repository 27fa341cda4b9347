//! What each tool costs a target, by the target's own CPU time.
//!
//! A shared machine's speed drifts by far more than the gate costs. So a program of one thread runs
//! with and without the tool at once, on two cores that they swap every few milliseconds. Both
//! then pay tracer's toll on system calls, which has to be taken off the one without.

use std::{fs, io::Write, ops::Range, path::PathBuf, process::Stdio, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    },
    unistd::Pid,
};
use serde_json::Value;

use super::{
    Spread,
    contender::{Process, Stage, memleak},
    real::{Program, load_redis},
};
use crate::{programs, shell::Run};

const JEMALLOC: &str = "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2";
const HEAPTRACK: &str = "/usr/lib/heaptrack/libheaptrack_preload.so";

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    None,
    Dormant,
    Tracer(&'static str),
    /// Whether it profiles.
    Jemalloc(bool),
    Heaptrack,
    Memleak,
}

/// Each with what its loops' lengths are divided by. The slow ones get short programs too.
const TOOLS: [(&str, Tool, u64); 8] = [
    ("gate, default (sampled)", Tool::Tracer(""), 1),
    ("gate, `--sample 512K` (sampled)", Tool::Tracer("--sample 512K"), 1),
    ("dormant gate", Tool::Dormant, 1),
    ("no tool, for the noise", Tool::None, 1),
    ("jemalloc's profiler, 512K, over jemalloc (sampled)", Tool::Jemalloc(true), 1),
    ("heaptrack (exact)", Tool::Heaptrack, 20),
    ("probes, default (sampled)", Tool::Tracer("--engine probe"), 100),
    ("bcc memleak (exact)", Tool::Memleak, 100),
];

#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// A scenario of `pairs.c`, and its pairs.
    Loop(&'static str, u64),
    Real(Program),
    /// With its own allocator for small objects, as it is usually run.
    PlainPython,
}

const LOOPS: [(&str, Work); 5] = [
    ("1 thread", Work::Loop("loop", 80_000_000)),
    ("2 threads", Work::Loop("two", 80_000_000)),
    ("8 threads", Work::Loop("eight", 80_000_000)),
    ("2, cross-thread", Work::Loop("two_crossing", 32_000_000)),
    ("8, cross-thread", Work::Loop("eight_crossing", 32_000_000)),
];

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
        stage: &Stage,
        folder: &str,
        tool: Tool,
        work: Work,
        divisor: u64,
        long: bool,
    ) -> Result<Self> {
        let folder = stage.scratch.path().join(folder);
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
                format!("{} {name} {}", stage.pairs.display(), pairs / divisor)
            }
            Work::Real(program) => with_input(program)?,
            Work::PlainPython => with_input(Program::Python)?,
        };
        let variables = match tool {
            Tool::Dormant => {
                format!("LD_PRELOAD={}", stage.tracer("gate install .").read()?.trim())
            }
            Tool::Jemalloc(on) => format!("LD_PRELOAD={JEMALLOC} MALLOC_CONF=prof:{on}"),
            Tool::Heaptrack => format!("LD_PRELOAD={HEAPTRACK} DUMP_HEAPTRACK_OUTPUT=/dev/null"),
            _ => String::new(),
        };
        let mut shell = match tool {
            Tool::Tracer(options) => {
                stage.tracer(&format!("run {options} --record ../bench.trace -o ../bench.json --"))
            }
            _ => stage.command("env"),
        };
        shell.env("ROUNDS", if long { "40" } else { "2" });
        shell.env("PYTHONMALLOC", if work == Work::PlainPython { "default" } else { "malloc" });
        let timed = format!("echo pid $BASHPID; read; {variables} exec {line} &> /dev/null");
        let script = format!("TIMEFORMAT='seconds %3U %3S'; {{ time {{ ({timed}); }}; }} 2>&1");
        let mut shell = Process::reading_stdout(
            shell.args(["bash", "-c", &script]).current_dir(&folder).stderr(Stdio::null()),
        )?;
        let pid = shell.line_with("pid ")?.parse()?;
        let _memleak = (tool == Tool::Memleak).then(|| memleak(stage, pid)).transpose()?;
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

    /// The CPU seconds of all that it has started.
    fn reap(mut self) -> Result<f64> {
        let used = || {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
            anyhow::Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
        };
        let before = used()?;
        ensure!(self.shell.child.wait()?.success(), "a program of the benchmark failed");
        Ok(used()? - before)
    }
}

/// It fails only for a process that has ended.
fn pin(pid: u32, core: usize) {
    let mut cores = CpuSet::new();
    let _ = cores.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(pid as i32), &cores));
}

/// How many the program makes in a long run.
fn system_calls(stage: &Stage, work: Work) -> Result<f64> {
    let counter = Tool::Tracer("--sample off --event raw_syscalls:sys_enter --user-only");
    let mut runner = Runner::ready(stage, "with", counter, work, 1, true)?;
    runner.time(work, true).and_then(|_| runner.reap())?;
    let report = stage.check_report()?;
    let events = program_in(&report)?["events"].as_object();
    let counts = events.into_iter().flat_map(|it| it.values()).map(|it| &it["total"]);
    let counts = counts.chain([&report["trust"]["lost_samples"]]).map(Value::as_f64);
    counts.sum::<Option<_>>().filter(|&sum| sum > 0.0).context("no system call was counted")
}

fn program_in(report: &Value) -> Result<&Value> {
    report["processes"].as_array().and_then(|it| it.last()).context("no process")
}

/// How many times slower the program is, and the CPU seconds of a tracer. In a long run, the
/// program's system calls cost `tolls` seconds more beside a tracer.
fn compare(stage: &Stage, tool: Tool, work: Work, divisor: u64, tolls: f64) -> Result<[f64; 2]> {
    let plain = if tool == Tool::Jemalloc(true) { Tool::Jemalloc(false) } else { Tool::None };
    let long = divisor == 1;
    let mut with = Runner::ready(stage, "with", tool, work, divisor, long)?;
    let mut without = Runner::ready(stage, "without", plain, work, 1, long)?;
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
        let report = stage.check_report()?;
        let engine = &program_in(&report)?["engine"];
        fast -= if long && work.is_serial() { tolls } else { 0.0 };
        ensure!((engine == "probe") == options.contains("probe"), "the engine was {engine}");
    }
    let scale = if let Work::Loop(..) = work { divisor as f64 } else { 1.0 };
    Ok([slow * scale / fast, all - slow])
}

pub fn real_programs(stage: &Stage, rounds: u32) -> Result<()> {
    let works = [
        ("sqlite3", Work::Real(Program::Sqlite)),
        ("redis-server", Work::Real(Program::Redis)),
        ("python3", Work::PlainPython),
        ("python3, all through malloc", Work::Real(Program::Python)),
    ];
    tabulate(stage, rounds, "real programs", &works, &[("gate", 0..2, 1.02)])
}

pub fn loops(stage: &Stage, rounds: u32) -> Result<()> {
    tabulate(
        stage,
        rounds,
        "bare loop",
        &LOOPS,
        &[("gate", 0..2, 1.25), ("dormant gate", 2..3, 1.1)],
    )
}

/// Each target has the tools that it is for, and how many times slower they may make a program.
fn tabulate(
    stage: &Stage,
    rounds: u32,
    title: &str,
    works: &[(&str, Work)],
    targets: &[(&str, Range<usize>, f64)],
) -> Result<()> {
    let mut results = TOOLS.map(|_| vec![Vec::new(); works.len()]);
    let calls: Vec<_> = works.iter().map(|it| system_calls(stage, it.1)).collect::<Result<_>>()?;
    let mut tolls = Vec::new();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        let toll = stage.toll()?;
        tolls.push(toll * 1e9);
        // Those that take ten times as long are not close to any target.
        for (&(_, tool, divisor), results) in
            TOOLS.iter().zip(&mut results).filter(|it| round == 1 || it.0.2 == 1)
        {
            for ((&(_, work), calls), results) in works.iter().zip(&calls).zip(results) {
                results.push(compare(stage, tool, work, divisor, calls * toll)?);
            }
        }
    }
    let spread = |tool: usize, work: usize, at: usize| {
        Spread::of(results[tool][work].iter().map(|it| it[at]))
    };
    let names: Vec<_> = works.iter().map(|it| it.0).collect();
    println!(
        "\n| {title}, times slower | {} |\n|---|{}",
        names.join(" | "),
        "---|".repeat(names.len())
    );
    let row = |name: &str, cell: &dyn Fn(usize) -> String| {
        println!("| {name} | {} |", (0..works.len()).map(cell).collect::<Vec<_>>().join(" | "));
    };
    for (index, &(name, tool, divisor)) in TOOLS.iter().enumerate() {
        row(name, &|work| match (divisor, works[work].1) {
            (1, Work::Loop(..)) => spread(index, work, 0).show(2),
            (1, _) => spread(index, work, 0).show(3),
            // It cannot probe jemalloc, which Debian's redis-server uses.
            (_, Work::Real(Program::Redis)) if tool == Tool::Memleak => "-".into(),
            _ => format!("{:.1}", spread(index, work, 0).0[0]),
        });
    }
    for (tool, name) in [(0, "default"), (1, "512K")] {
        row(&format!("tracer's own CPU seconds, {name}"), &|work| {
            format!("{:.2}", spread(tool, work, 1).0[0])
        });
    }
    row("system calls, thousands", &|work| format!("{:.0}", calls[work] / 1e3));
    println!("\nEach system call costs {} ns more.", Spread::of(tolls).show(0));
    println!("\n| the worst median | measured | target | |\n|---|---|---|---|");
    for (what, tools, most) in targets {
        let all =
            tools.clone().flat_map(|tool| (0..works.len()).map(move |work| spread(tool, work, 0)));
        let worst = all.max_by(|a, b| a.0[0].total_cmp(&b.0[0])).context("no figure")?;
        worst.check(what, &format!("at most {most}"), |it| it <= *most);
    }
    Ok(())
}
