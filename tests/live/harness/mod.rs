//! Starts test programs and the tracer, and reads the tracer's reports.

mod agent;
mod browser;
mod cgroup;
mod engine;
mod inspect;
mod process;
mod pyroscope;
mod redis;
mod report;
mod tracer;

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

pub use self::{
    agent::*, browser::*, cgroup::Cgroup, engine::*, inspect::*, process::*, pyroscope::*,
    redis::Redis, report::*, tracer::*,
};

/// How long a test waits for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(120);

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

/// Reduces a count in an emulated guest, which is about fifty times slower.
pub fn scaled(count: u64) -> u64 {
    if is_emulated() { count.div_ceil(50) } else { count }
}

/// Whether the stress tests run all their rounds, which takes minutes.
pub fn is_thorough() -> bool {
    env::var_os("TRACER_TEST_THOROUGH").is_some()
}

/// Splits a command line at spaces. A word that names a test program is replaced by its path.
pub fn words(line: &str) -> Vec<PathBuf> {
    let word = |word: &str| {
        Some(programs().join(word)).filter(|path| path.is_file()).unwrap_or(word.into())
    };
    line.split_whitespace().map(word).collect()
}

pub fn command(line: &str) -> Command {
    let words = words(line);
    let mut command = Command::new(&words[0]);
    // With SUDO_UID set, the tracer would start commands as the user who called sudo.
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
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The standard output of a command that must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    text(&output.stdout)
}

/// A zstd frame that unpacks to `bytes` zeros, and takes four bytes for each 128 KiB.
pub fn zstd_zeros(bytes: u64) -> Vec<u8> {
    let block = |is_last: bool| (1 << 20 | 2 | u32::from(is_last)).to_le_bytes();
    let blocks = (0..bytes >> 17).rev().flat_map(|left| block(left == 0));
    [0x28, 0xb5, 0x2f, 0xfd, 0, 0x38].into_iter().chain(blocks).collect()
}
