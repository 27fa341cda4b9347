//! A running child process that a test talks to through its standard streams.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{Child, Command, Stdio},
};

use super::command;

/// A child process that is killed when the test ends, even by a panic.
pub struct Running {
    pub child: Child,
    pub(super) lines: BufReader<Box<dyn Read>>,
}

impl Running {
    /// Starts a command whose standard output [`Self::expect`] reads.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(Box::new(child.stdout.take().unwrap())), child }
    }

    /// Starts a command whose standard error [`Self::expect`] reads.
    pub fn logging(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(Box::new(child.stderr.take().unwrap())), child }
    }

    /// Starts a program and waits until it says that it is ready.
    pub fn ready(line: &str) -> Self {
        Self::ready_from(&mut command(line))
    }

    pub fn ready_from(command: &mut Command) -> Self {
        let mut running = Self::spawn(command);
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

    /// Skips lines until one contains `part`.
    pub fn skip_to(&mut self, part: &str) {
        let mut seen = Vec::new();
        while !super::text(&seen).contains(part) {
            let is_at_end = self.lines.read_until(b'\n', &mut seen).unwrap() == 0;
            assert!(!is_at_end, "expected {part:?}, got {:?}", super::text(&seen));
        }
    }

    pub fn send(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    pub fn resume(&mut self) {
        self.send("\n");
    }

    /// Lets the program run until it is ready again.
    pub fn step(&mut self) {
        self.resume();
        self.expect("ready");
    }

    /// Closes the program's standard input, which ends its waits, and checks that it exits with
    /// success.
    pub fn finish(&mut self) {
        drop(self.child.stdin.take());
        let status = self.child.wait().unwrap();
        assert!(status.success(), "{status}");
    }
}

/// Ends a program that checks itself, and expects it to say that all was well.
pub fn assert_unharmed(mut target: Running) {
    target.finish();
    target.expect("unharmed");
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
