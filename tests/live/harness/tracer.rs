//! Runs `tracer run` and `tracer attach` in a temporary folder.

use std::{
    fs,
    io::Read,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output},
};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{Running, Traced, binary, command, engine, output, programs, signal, text, words};

/// A folder for one test's files, in which the tracer runs.
pub struct TestDir {
    temp: TempDir,
    is_nobodys: bool,
}

/// The uid and the gid of the user `nobody`.
pub const NOBODY: u32 = 65534;

impl AsRef<Path> for TestDir {
    fn as_ref(&self) -> &Path {
        self.temp.path()
    }
}

pub struct ProgramCopy {
    pub path: String,
    pub name: String,
}

/// The options that put a trace's recording and report where the harness looks for them.
pub const FILES: &str = "--record it.trace -o it.json";

impl TestDir {
    pub fn new() -> Self {
        Self { temp: TempDir::new().unwrap(), is_nobodys: false }
    }

    /// A folder of the user `nobody`, who runs its commands. That user may be unable to reach the
    /// build folder, so the commands use copies of the tracer and of the test programs.
    pub fn of_nobody() -> Self {
        let dir = Self { is_nobodys: true, ..Self::new() };
        chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        ["libplugin_a.so", "libplugin_b.so", "libhazard.so"].iter().for_each(|it| _ = dir.copy(it));
        dir
    }

    /// Copies a test program into the folder, unless it is there already.
    pub fn copy(&self, program: impl AsRef<Path>) -> PathBuf {
        let copy = self.temp.path().join(program.as_ref().file_name().unwrap());
        if !copy.exists() {
            output(command("cp").arg(programs().join(program)).arg(&copy));
        }
        copy
    }

    /// A command that runs in the folder, as its owner.
    pub fn command(&self, line: &str) -> Command {
        let mut command = if self.is_nobodys { self.nobodys_command(line) } else { command(line) };
        command.current_dir(self);
        command
    }

    fn nobodys_command(&self, line: &str) -> Command {
        let is_built = |word: &Path| word == binary() || word.starts_with(programs());
        let reachable = |word: PathBuf| if is_built(&word) { self.copy(word) } else { word };
        let words: Vec<_> = words(line).into_iter().map(reachable).collect();
        let mut command = command(words[0].to_str().unwrap());
        command.args(&words[1..]).uid(NOBODY).gid(NOBODY).env("HOME", self.as_ref());
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.temp.path().join(name)
    }

    pub fn tracer(&self, line: &str) -> Command {
        self.wrapped("", line)
    }

    /// Copies a test program under a name that no other process has.
    pub fn unique_copy(&self, program: &str) -> ProgramCopy {
        let name =
            format!("t{}", self.temp.path().file_name().unwrap().display()).replace('.', "-");
        // Use `cp`: with `fs::copy`, a child that another test forks meanwhile would inherit the
        // file open for writing, and `exec` would refuse it.
        assert!(
            command(&format!("cp {program} {}", self.path(&name).display()))
                .status()
                .unwrap()
                .success()
        );
        ProgramCopy { path: self.path(&name).display().to_string(), name }
    }

    /// A tracer command that is started by `wrapper`, such as `strace`.
    pub fn wrapped(&self, wrapper: &str, line: &str) -> Command {
        self.command(&format!("{wrapper} {} {}", binary().display(), engine::add_options(line)))
    }

    /// Runs `tracer run` to completion. `adjust` can change the command first.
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

    /// Traces a command that must succeed.
    pub fn run(self, options: &str, line: &str) -> Traced {
        let traced = self.run_with(options, line, |command| command);
        assert!(traced.output.status.success(), "{line}: {:?}", traced.output);
        traced
    }

    pub fn attach(self, target: &str) -> Attached {
        let mut tracer = Running::logging(&mut self.tracer(&format!("attach {target} {FILES}")));
        assert!(tracer.expect("tracing ").starts_with("tracing "));
        Attached { tracer, dir: self }
    }

    pub fn collect(self, output: Output) -> Traced {
        let json =
            fs::read(self.path("it.json")).unwrap_or_else(|_| panic!("no report: {output:?}"));
        let traced = Traced { json: serde_json::from_slice(&json).unwrap(), output, dir: self };
        engine::assert_used(&traced);
        traced
    }
}

/// Traces a command that must succeed.
pub fn run(options: &str, line: &str) -> Traced {
    TestDir::new().run(options, line)
}

/// Like [`run`], but without any privilege.
pub fn run_as_nobody(options: &str, line: &str) -> Traced {
    TestDir::of_nobody().run(options, line)
}

/// Like [`run`], but traces every block and checks that no event was lost.
pub fn run_exact(line: &str) -> Traced {
    run("--sample all", line).exact()
}

/// A `tracer attach` whose gate or probes are in place.
pub struct Attached {
    pub tracer: Running,
    dir: TestDir,
}

pub fn attach(options: &str, pid: u32) -> Attached {
    attach_to(&format!("-p {pid} {options}"))
}

pub fn attach_to(target: &str) -> Attached {
    TestDir::new().attach(target)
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
        self.dir.collect(Output { status, stdout: Vec::new(), stderr })
    }

    /// A report on what has been recorded so far.
    pub fn report_so_far(&self) -> Value {
        let output = self.dir.tracer("report it.trace --format json").output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }
}
