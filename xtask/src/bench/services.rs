//! Starts the services of the `attach` part under load, and reads how much work they have done.

use std::{
    fmt::Write,
    fs::{self, File},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::fs::FileExt,
    path::PathBuf,
    process::{Child, Stdio},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    time::clock_getcpuclockid,
    unistd::Pid,
};
use tempfile::TempDir;

use super::harness::Harness;
use crate::{
    packages, programs,
    shell::{Run, Server, cargo, target_dir},
};

const SERVER_CORE: &str = "0";
const CLIENT_CORE: &str = "1";
const REDIS_KEYS: usize = 51_200;
const REDIS_PIPELINE: usize = 32;
const HTTP_REQUEST: &str = "GET /item?id=7 HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\
                            User-Agent: load\r\nAccept-Language: en\r\nCookie: session=1234\r\n\r\n";
const NGINX_CONFIG: &str = r#"
    daemon off; worker_processes 2; pid nginx.pid; events {}
    http {
        access_log off; keepalive_requests 1000000000;
        client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
        uwsgi_temp_path temp; scgi_temp_path temp;
        server { listen 127.0.0.1:PORT reuseport; return 200 "$request_uri $http_cookie+"; }
    }"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Redis,
    Nginx,
    Tokio,
    Python,
}

/// The programs that the services need.
pub struct Programs {
    nginx: PathBuf,
    tokio: PathBuf,
    load: PathBuf,
    filter: PathBuf,
}

impl Programs {
    pub fn build() -> Result<Self> {
        cargo("build --release --locked --package tracer-tests --bin tokio_server").run()?;
        Ok(Self {
            // Installing the package would start a server on port 80.
            nginx: packages::unpacked("nginx", &["^nginx$"])?.join("usr/sbin/nginx"),
            tokio: target_dir().join("release/tokio_server"),
            load: programs::build_plain("load")?,
            filter: programs::build_plain("docker_filter")?,
        })
    }
}

/// A server and its client, or a program that works by itself. They end when this is dropped.
pub struct Service {
    server: Child,
    client: Option<Server>,
    counter: File,
    folder: TempDir,
}

impl Service {
    pub fn start(
        harness: &Harness,
        programs: &Programs,
        kind: Kind,
        is_filtered: bool,
    ) -> Result<Self> {
        let folder = TempDir::new_in(&harness.scratch)?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let on_core = |core| {
            let mut command = harness.command("taskset");
            command.args(["-c", core]).current_dir(&folder).stdout(Stdio::null());
            command
        };
        let (mut server, mut client) = (on_core(SERVER_CORE), on_core(CLIENT_CORE));
        server.args(is_filtered.then_some(&programs.filter));
        match kind {
            Kind::Redis => server
                .args(["redis-server", "--bind", "127.0.0.1", "--save", "", "--port"])
                .arg(port.to_string()),
            Kind::Nginx => {
                let config = NGINX_CONFIG.replace("PORT", &port.to_string());
                fs::write(folder.path().join("nginx.conf"), config)?;
                server.arg(&programs.nginx).args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
                server.arg(folder.path())
            }
            Kind::Tokio => server.arg(&programs.tokio).arg(port.to_string()),
            Kind::Python => {
                server.arg("/usr/bin/python3").arg(programs::sources().join("counting.py"));
                server.arg("counter").env("PYTHONMALLOC", "malloc")
            }
        };
        fs::write(folder.path().join("counter"), 0u64.to_ne_bytes())?;
        let counter = File::open(folder.path().join("counter"))?;
        let mut service = Self { server: server.spawn()?, client: None, counter, folder };
        if kind == Kind::Python {
            return Ok(service);
        }
        let is_listening = (0..1000).any(|_| {
            sleep(Duration::from_millis(10));
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
        });
        ensure!(is_listening, "{server:?} did not start");
        let (requests, batches, replies) = match kind {
            Kind::Redis => (redis_requests()?, 2 * REDIS_KEYS / REDIS_PIPELINE, REDIS_PIPELINE),
            _ => (HTTP_REQUEST.to_owned(), 1, 1),
        };
        fs::write(service.folder.path().join("requests"), &requests)?;
        client.arg(&programs.load).args([&port.to_string(), "counter", "requests"]);
        client.args([requests.len() / batches, replies].map(|number| number.to_string()));
        service.client = Some(Server(client.spawn()?));
        Ok(service)
    }

    /// The main process, and then its workers.
    pub fn pids(&self) -> Result<Vec<u32>> {
        let pid = self.server.id();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))?;
        Ok([pid].into_iter().chain(children.split_whitespace().flat_map(str::parse)).collect())
    }

    pub fn requests(&self) -> Result<f64> {
        let mut count = [0; 8];
        self.counter.read_exact_at(&mut count, 0)?;
        Ok(u64::from_ne_bytes(count) as f64)
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let seconds = |pid: u32| {
            let time = clock_getcpuclockid(Pid::from_raw(pid as i32))?.now()?;
            Ok(Duration::from(time).as_secs_f64())
        };
        self.pids()?.into_iter().map(seconds).sum()
    }

    pub fn check_running(&mut self) -> Result<()> {
        ensure!(self.server.try_wait()?.is_none(), "the server has ended");
        let client = self.client.as_mut().map(|client| client.0.try_wait()).transpose()?;
        client.flatten().is_none().then_some(()).context("the client got a wrong reply or none")
    }
}

impl Drop for Service {
    /// After SIGKILL, nginx would leave its workers behind.
    fn drop(&mut self) {
        self.client = None;
        if let Ok(None) = self.server.try_wait() {
            let _ = kill(Pid::from_raw(self.server.id() as i32), Signal::SIGTERM);
            let _ = self.server.wait();
        }
    }
}

/// Sets and gets each key. Every pair has the same length.
fn redis_requests() -> Result<String> {
    let (mut text, value) = (String::new(), format!("{:v<500}", "+"));
    for number in 0..REDIS_KEYS {
        let key = format!("$8\r\n{number:08}\r\n");
        write!(text, "*3\r\n$3\r\nSET\r\n{key}$500\r\n{value}\r\n*2\r\n$3\r\nGET\r\n{key}")?;
    }
    Ok(text)
}
