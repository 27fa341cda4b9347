//! Builds and finds the programs of the corpus.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::Result;
use nix::unistd::geteuid;
use tempfile::TempDir;

use super::{load::Channel, workload::Entry};
use crate::{
    packages,
    programs::{FLAGS, JAVAC},
    shell::{Run, cargo, target_dir, tool, workspace},
};

pub const NOBODY: u32 = 65534;
const INITDB: &str = "/usr/lib/postgresql/15/bin/initdb --no-sync --no-locale --wal-segsize=1 -A trust -U postgres data";

pub fn sources() -> PathBuf {
    workspace().join("tests/corpus")
}

pub fn give_to_nobody(folder: &Path) -> Result<()> {
    if geteuid().is_root() {
        chown(folder, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}

pub struct Programs {
    pub folder: PathBuf,
    postgres: TempDir,
}

impl Programs {
    /// Builds the programs. The slow steps are left out if no workload needs them.
    pub fn build(entries: &[Entry]) -> Result<Self> {
        packages::install(packages::CORPUS)?;
        let programs = Self { folder: target_dir().join("corpus"), postgres: TempDir::new()? };
        let folder = &programs.folder;
        fs::create_dir_all(folder)?;
        let is_needed = |name| entries.iter().any(|it| it.workload.line.contains(name));
        for (compiler, output, source) in [
            ("gcc", "healthy", "healthy.c"),
            ("gcc", "growing", "growing.c"),
            ("gcc -shared -fPIC", "libfault.so", "fault.c"),
            ("g++ -std=c++17", "containers", "containers.cpp"),
        ] {
            let line = format!("{compiler} {FLAGS} -o {output}");
            tool(&line, folder).arg(sources().join(source)).run()?;
        }
        if is_needed("cgo_frames") {
            let mut go = tool("go build -o cgo_frames", folder);
            go.arg(sources().join("cgo_frames.go"))
                .env("GOCACHE", target_dir().join("go"))
                .run()?;
        }
        if is_needed("java") {
            tool(JAVAC, folder).arg(sources().join("Service.java")).run()?;
        }
        if is_needed("tokio_server") {
            cargo("build --release --locked --package tracer-tests --bin tokio_server").run()?;
            fs::copy(target_dir().join("release/tokio_server"), folder.join("tokio_server"))?;
        }
        if is_needed("nginx") {
            // Installing the package would start a server.
            let nginx = packages::unpacked("nginx", &["^nginx$"])?.join("usr/sbin/nginx");
            fs::copy(nginx, folder.join("nginx"))?;
        }
        if entries.iter().any(|it| it.workload.load.channel == Channel::Postgres) {
            give_to_nobody(programs.postgres.path())?;
            let mut initdb = tool(INITDB, &programs.postgres);
            if geteuid().is_root() {
                initdb.uid(NOBODY).gid(NOBODY);
            }
            initdb.stdout(Stdio::null()).run()?;
        }
        Ok(programs)
    }

    /// A program that was built here, or else Debian's, whatever `PATH` has.
    pub fn find(&self, name: &str) -> PathBuf {
        let built = self.folder.join(name);
        if built.exists() { built } else { Path::new("/usr/bin").join(name) }
    }

    /// An empty database, of which each run of postgres gets a copy.
    pub fn database(&self) -> PathBuf {
        self.postgres.path().join("data")
    }
}
