//! Times the malloc and free loop under tracer's probes and under bcc's.

use std::{path::PathBuf, process::Stdio};

use anyhow::{Context, Result, ensure};

use super::harness::{Harness, PROBES, Process};
use crate::{packages, shell::Run};

pub enum Profiler {
    Untraced,
    Probes(&'static str),
    Memleak,
}

impl Profiler {
    /// The nanoseconds for one malloc and free. The loop runs for about a second.
    pub fn time_pair(&self, harness: &Harness) -> Result<f64> {
        let mut target = match self {
            Self::Untraced => harness.start_loop(30_000_000)?,
            Self::Probes(_) => harness.start_loop(500_000)?,
            Self::Memleak => harness.start_loop(100_000)?,
        };
        let tool = match self {
            Self::Untraced => None,
            Self::Probes(options) => Some(harness.attach(&target, &format!("{PROBES} {options}"))?),
            Self::Memleak => Some(memleak(harness, target.child.id())?),
        };
        drop(target.child.stdin.take());
        let time = target.line_with("pair ")?.parse()?;
        target.child.wait()?;
        if let (Self::Probes(_), Some(mut tracer)) = (self, tool) {
            ensure!(tracer.child.wait()?.success(), "the tracer failed");
            harness.check_report()?;
        }
        Ok(time)
    }
}

pub fn memleak(harness: &Harness, pid: u32) -> Result<Process> {
    let mut command = harness.command("/usr/sbin/memleak-bpfcc");
    command.args(["-p", &pid.to_string(), "3"]).stderr(Stdio::null());
    command.env("BCC_KERNEL_SOURCE", kernel_headers(harness)?).env("PYTHONUNBUFFERED", "1");
    let mut memleak = Process::reading_stdout(&mut command)?;
    // memleak's first periodic report is the only sign that every probe is in place.
    memleak.line_with("[").context("memleak did not start")?;
    Ok(memleak)
}

/// bcc compiles against kernel headers. memleak reads no kernel structure, so any version will do.
fn kernel_headers(harness: &Harness) -> Result<PathBuf> {
    let folder = harness.scratch.path().join("headers");
    if !folder.exists() {
        let patterns = [
            r"^linux-headers-6\.1\.0-[0-9]+-common$",
            r"^linux-headers-6\.1\.0-[0-9]+-cloud-amd64$",
        ];
        let merge = r#"mkdir headers && for part in "$0"/usr/src/*/include "$0"/usr/src/*/arch; do cp -r "$part" headers; done"#;
        harness
            .command("sh")
            .args(["-c", merge])
            .arg(packages::unpacked("linux-headers", &patterns)?)
            .run()?;
    }
    Ok(folder)
}
