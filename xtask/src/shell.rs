//! Runs other programs, and locates the workspace and the caches.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A folder for downloads and tools that outlast a checkout.
pub fn cache_dir(name: &str) -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    Ok(cache.context("set HOME or XDG_CACHE_HOME")?.join("tracer-xtask").join(name))
}

pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(workspace()).args(arguments.split_whitespace());
    command
}

/// Installs a crate's program into `root` unless it is already there, and returns its path. It is a
/// debug build, since optimising would take more time than it saves.
pub fn cargo_installed(name: &str, version: &str, root: &Path) -> Result<PathBuf> {
    let program = root.join("bin").join(name);
    if !program.exists() {
        cargo(&format!("install {name} --debug --locked --version {version} --root"))
            .arg(root)
            .run()?;
    }
    Ok(program)
}

/// Builds a command from a space-separated line, to run in `folder`.
pub fn tool(line: &str, folder: impl AsRef<Path>) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).current_dir(folder);
    command
}

/// The Rust version that builds the committed eBPF object and gate library.
pub const RUST: &str = "1.95.0";

pub fn check_compiler(of: &str) -> Result<()> {
    let version = Command::new("rustc").arg("--version").read()?;
    ensure!(
        version.split_whitespace().nth(1) == Some(RUST),
        "{of} is built with Rust {RUST}, and this is {}; run `rustup override set {RUST}` in the checkout",
        version.trim()
    );
    Ok(())
}

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: impl AsRef<std::ffi::OsStr>) -> Command {
    if nix::unistd::geteuid().is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg(program);
    command
}

pub fn on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

pub trait Run {
    /// Runs to the end, and fails unless the command succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like [`Run::run`], and returns the standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {self:?}"))?;
        ensure!(status.success(), "{self:?} failed: {status}");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run {self:?}"))?;
        ensure!(output.status.success(), "{self:?} failed: {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// A process that is killed when this is dropped.
pub struct Server(pub Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
