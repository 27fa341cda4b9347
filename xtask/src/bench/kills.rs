//! Kills the tracer at varied moments, and checks that the target is unharmed and the recording
//! opens.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    io::Read,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    prctl::set_child_subreaper,
    wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid},
};

use super::{
    Spread,
    harness::{Harness, Process},
};
use crate::programs;

const KILLS: usize = 100;
const LATEST: f64 = 4.0;
const WAYS: [&str; 5] = [
    "run --engine gate --sample all",
    "run --engine gate --sample auto",
    "run --engine probe --sample all",
    "attach",
    "attach --engine probe --max-overhead off",
];

/// Returns how many seconds of the tracer's life are missing from its recording, or `None` if it
/// had not created the file yet.
fn kill_after(
    harness: &Harness,
    program: &Path,
    way: &str,
    delay: Duration,
) -> Result<Option<f64>> {
    let recording = harness.scratch.path().join("killed.trace");
    let _ = fs::remove_file(&recording);
    let mut tracer = harness.tracer(&format!("{way} --record killed.trace -o /dev/null"));
    let mut target = None;
    if way.starts_with("run") {
        tracer.arg("--").arg(program).args(["busy", "2"]);
    } else {
        let started =
            target.insert(Process::reading_stdout(harness.command(program).args(["busy", "2"]))?);
        started.line_with("ready")?;
        tracer.args(["-p", &started.child.id().to_string()]);
    }
    let began = Instant::now();
    let mut tracer =
        tracer.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (input, mut output) = (tracer.stdin.take(), tracer.stdout.take().context("no pipe")?);
    std::thread::sleep(delay);
    tracer.kill()?;
    let lived = began.elapsed().as_secs_f64();
    tracer.wait()?;

    // The target keeps checking its blocks for a while, and then reports the result.
    std::thread::sleep(Duration::from_millis(200));
    drop(input);
    if let Some(target) = &mut target {
        drop(target.child.stdin.take());
        target.line_with("unharmed")?;
        ensure!(target.child.wait()?.success(), "the target failed");
    }
    let mut said = String::new();
    output.read_to_string(&mut said)?;
    ensure!(matches!(&*said, "" | "ready\nunharmed\n"), "the command said {said:?}");
    reap_orphans(program)?;
    if !recording.exists() {
        return Ok(None);
    }
    let report = harness.tracer("report killed.trace --format json -o bench.json").output()?;
    ensure!(report.status.success(), "{}", String::from_utf8_lossy(&report.stderr));
    let report: serde_json::Value =
        serde_json::from_slice(&fs::read(harness.scratch.path().join("bench.json"))?)?;
    Ok(Some(lived - report["window"]["seconds"].as_f64().context("no window")?))
}

/// Reaps every process that the tracer started. Only the tracer's own child processes may have died
/// with it, not the target.
fn reap_orphans(program: &Path) -> Result<()> {
    while let Ok(ended) = waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) {
        let pid = ended.pid().context("no child")?;
        let name = fs::read_to_string(format!("/proc/{pid}/comm"))?;
        let is_well = matches!(waitpid(pid, None)?, WaitStatus::Exited(_, 0));
        ensure!(is_well || !program.ends_with(name.trim_end()), "the command ended as {ended:?}");
    }
    Ok(())
}

pub fn run(harness: &Harness) -> Result<()> {
    let (program, random) = (programs::build_plain("processes")?, RandomState::new());
    set_child_subreaper(true)?;
    let missing = (0..KILLS).map(|round| {
        // The delay is squared, so that a quarter of the kills fall into the first quarter second,
        // during the attach.
        let delay = LATEST * (random.hash_one(round) as f64 / u64::MAX as f64).powi(2);
        let way = WAYS[round % WAYS.len()];
        kill_after(harness, &program, way, Duration::from_secs_f64(delay))
            .with_context(|| format!("`{way}`, killed after {delay:.3} s"))
    });
    let missing = missing.collect::<Result<Vec<_>>>()?;
    let spread = Spread::of(missing.iter().flatten().copied());
    let (opened, is_met) = (missing.iter().flatten().count(), spread.high <= 2.0);
    println!("\n| {KILLS} kills | measured | target | |\n|---|---|---|---|");
    spread.check(
        &format!("seconds missing, in the {opened} that had a file"),
        "all at most 2",
        |_| is_met,
    );
    Ok(set_child_subreaper(false)?)
}
