//! A redis-server to trace.

use std::process::{Command, Output};

use super::*;

/// A server that listens only on a Unix socket in its own folder.
pub struct Redis {
    pub server: Running,
    folder: TestDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::under("")
    }

    /// Starts the server through the command `wrapper`.
    pub fn under(wrapper: &str) -> Self {
        let folder = TestDir::new();
        let mut line =
            command(&format!("{wrapper} redis-server --port 0 --unixsocket socket --save"));
        let redis = Self { server: Running::spawn(line.arg("").current_dir(&folder)), folder };
        eventually("redis answers", || redis.ask("redis-cli ping") == "PONG\n");
        redis
    }

    pub fn client(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut client = command(&format!("{program} -s socket {arguments}"));
        client.current_dir(&self.folder);
        client
    }

    pub fn ask(&self, line: &str) -> String {
        text(&self.client(line).output().unwrap().stdout)
    }

    /// Ends a server that was started under `tracer run`.
    pub fn shut_down(mut self) -> Traced {
        self.ask("redis-cli shutdown nosave");
        let status = self.server.child.wait().unwrap();
        self.folder.collect(Output { status, stdout: Vec::new(), stderr: Vec::new() })
    }

    pub fn used_memory(&self) -> u64 {
        self.ask("redis-cli info memory")
            .lines()
            .find_map(|it| it.strip_prefix("used_memory:"))
            .unwrap()
            .parse()
            .unwrap()
    }
}
