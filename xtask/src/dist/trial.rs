//! Installs tracer in each way that docs/install.md gives, outside the checkout, and traces a leak.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::VERSION;
use crate::{
    packages, programs,
    shell::{Run, as_root, cargo, target_dir, tool, workspace},
};

/// The most that crates.io takes.
const CRATE_LIMIT: u64 = 10_000_000;

struct Trial {
    scratch: TempDir,
    demo: PathBuf,
}

pub fn run() -> Result<()> {
    packages::install(&[packages::DIST, "man-db"].join(" "))?;
    ensure!(
        !packages::is_installed("tracer"),
        "this would replace and remove the installed tracer package; remove it first"
    );
    // It refuses uncommitted changes, which the installation from git would not see.
    cargo("package --locked --no-verify --package=tracer-common --package=tracer").run()?;
    let archives = super::build()?;
    tool("sha256sum --check --quiet SHA256SUMS", target_dir().join("dist")).run()?;
    let trial = Trial { scratch: TempDir::new()?, demo: programs::build_plain("demo")? };
    trial.tarball(&archives.tarball)?;
    trial.deb(&archives.deb)?;
    trial.git()?;
    trial.crates()
}

impl Trial {
    fn finds_the_leak(&self, way: &str, prefix: impl AsRef<Path>) -> Result<()> {
        let report = as_root(self.scratch.path().join(prefix).join("bin/tracer"))
            .args(["run", "--sample", "all", "--no-record", "--output", "-", "--"])
            .arg(&self.demo)
            .current_dir(&self.scratch)
            .read()?;
        ensure!(report.contains("open_session"), "tracer from {way} missed the leak:\n{report}");
        println!("tracer from {way} names the leak");
        Ok(())
    }

    fn tarball(&self, tarball: &Path) -> Result<()> {
        tool("tar --extract --strip-components=1 --one-top-level=tarball --file", &self.scratch)
            .arg(tarball)
            .run()?;
        self.finds_the_leak("the tarball", "tarball")
    }

    fn deb(&self, deb: &Path) -> Result<()> {
        let tried = as_root("dpkg").arg("--install").arg(deb).run().and_then(|()| {
            let page = tool("man --manpath=/usr/share/man tracer", &self.scratch).read()?;
            ensure!(page.contains("attach"), "`man tracer` shows another page:\n{page}");
            self.finds_the_leak("the Debian package", "/usr")
        });
        tried.and(as_root("dpkg").args(["--purge", "tracer"]).run())
    }

    fn git(&self) -> Result<()> {
        let commit = tool("git rev-parse HEAD", workspace()).read()?;
        self.cargo("install --locked --root=git tracer")?
            .arg(format!("--git=file://{}", workspace().display()))
            .args(["--rev", commit.trim()])
            .run()?;
        self.finds_the_leak("git", "git")
    }

    fn crates(&self) -> Result<()> {
        let [common, tracer] = [self.unpack("tracer-common")?, self.unpack("tracer")?];
        let patch = format!("--config=patch.crates-io.tracer-common.path={common:?}");
        // The lock file expects tracer-common from crates.io. This changes that entry alone.
        self.cargo("update tracer-common")?.arg(&patch).current_dir(&tracer).run()?;
        self.cargo("install --locked --root=crates --path")?.arg(&tracer).arg(&patch).run()?;
        self.finds_the_leak("the packaged crates", "crates")
    }

    fn unpack(&self, name: &str) -> Result<PathBuf> {
        let archive = target_dir().join(format!("package/{name}-{VERSION}.crate"));
        ensure!(fs::metadata(&archive)?.len() < CRATE_LIMIT, "{name} is too large for crates.io");
        tool("tar --extract --file", &self.scratch).arg(archive).run()?;
        let folder = self.scratch.path().join(format!("{name}-{VERSION}"));
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            let text = fs::read(workspace().join(licence))?;
            ensure!(fs::read(folder.join(licence)).ok() == Some(text), "{name} lacks {licence}");
        }
        Ok(folder)
    }

    /// Cargo as a user has it, with no unstable features and no linker for eBPF.
    fn cargo(&self, arguments: &str) -> Result<Command> {
        let sysroot = tool("rustc --print=sysroot", workspace()).read()?;
        let path = env::var_os("PATH").unwrap_or_default();
        // The toolchain comes first, since rustup's proxies may lie beside bpf-linker.
        let folders = [Path::new(sysroot.trim()).join("bin")]
            .into_iter()
            .chain(env::split_paths(&path))
            .filter(|folder| !folder.join("bpf-linker").exists());
        let mut command = cargo(arguments);
        command
            .current_dir(&self.scratch)
            .env("PATH", env::join_paths(folders)?)
            .env("CARGO_TARGET_DIR", self.scratch.path().join("target"))
            .env_remove("RUSTC_BOOTSTRAP")
            .env_remove("RUSTFLAGS");
        Ok(command)
    }
}
