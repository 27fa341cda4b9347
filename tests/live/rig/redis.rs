//! A redis-server to trace.

use std::process::Command;

use super::*;

/// A server on a socket in a folder of its own, with no port.
pub struct Redis {
    pub server: Running,
    folder: Bench,
}

impl Redis {
    pub fn start() -> Self {
        Self::under("")
    }

    /// `wrapper` is the command that starts it.
    pub fn under(wrapper: &str) -> Self {
        let folder = Bench::new();
        let mut line =
            command(&format!("{wrapper} redis-server --port 0 --unixsocket socket --save"));
        let redis = Self { server: Running::spawn(line.arg("").current_dir(&folder.0)), folder };
        eventually("redis answers", || redis.ask("redis-cli ping") == "PONG\n");
        redis
    }

    pub fn client(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut client = command(&format!("{program} -s socket {arguments}"));
        client.current_dir(&self.folder.0);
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
