//! Installs tracer in each way that docs/install.md gives, outside the checkout, and traces a leak.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::VERSION;
use crate::{
    packages, programs,
    shell::{Run, as_root, cargo, target_dir, tool, workspace},
};

/// The size limit of crates.io.
const MAX_CRATE_BYTES: u64 = 10_000_000;

struct InstallCheck {
    scratch: TempDir,
    demo: PathBuf,
}

pub fn run() -> Result<()> {
    packages::install(&[packages::DIST, "man-db podman"].join(" "))?;
    ensure!(
        !packages::is_installed("tracer"),
        "this would replace and remove the installed tracer package; remove it first"
    );
    // `cargo package` refuses uncommitted changes, which the installation from git would not see.
    let crates = published_crates()?;
    cargo("package --locked --no-verify")
        .args(crates.iter().map(|name| format!("--package={name}")))
        .run()?;
    let archives = super::build()?;
    tool("sha256sum --check --quiet SHA256SUMS", target_dir().join("dist")).run()?;
    let check = InstallCheck { scratch: TempDir::new()?, demo: programs::build_plain("demo")? };
    check.tarball(&archives.tarball)?;
    check.deb(&archives.deb)?;
    check.image(&archives.image)?;
    check.git()?;
    check.crates(&crates)
}

/// The names of the workspace's crates that are not marked `publish = false`.
fn published_crates() -> Result<Vec<String>> {
    let metadata = cargo("metadata --locked --no-deps --format-version=1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let published = packages.iter().filter(|package| package["publish"].is_null());
    Ok(published.filter_map(|package| package["name"].as_str()).map(String::from).collect())
}

impl InstallCheck {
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
        let result = as_root("dpkg").arg("--install").arg(deb).run().and_then(|()| {
            let page = tool("man --manpath=/usr/share/man tracer", &self.scratch).read()?;
            ensure!(page.contains("attach"), "`man tracer` shows another page:\n{page}");
            self.finds_the_leak("the Debian package", "/usr")
        });
        result.and(as_root("dpkg").args(["--purge", "tracer"]).run())
    }

    /// The image is loaded into a store of our own, and its binary is run from there.
    fn image(&self, image: &Path) -> Result<()> {
        let store = self.scratch.path().join("images");
        let podman = |arguments: &str| {
            let mut podman = as_root("podman");
            podman
                .arg("--root")
                .arg(&store)
                .args(["--storage-driver=vfs"])
                .args(arguments.split(' '));
            podman
        };
        podman("load --quiet --input").arg(image).run()?;
        let mounted = podman(&format!("image mount tracer:{VERSION}")).read()?;
        fs::create_dir(self.scratch.path().join("image"))?;
        std::os::unix::fs::symlink(mounted.trim(), self.scratch.path().join("image/bin"))?;
        self.finds_the_leak("the image", "image").and(podman("rmi --all --force").read().map(drop))
    }

    fn git(&self) -> Result<()> {
        let commit = tool("git rev-parse HEAD", workspace()).read()?;
        self.cargo("install --locked --root=git tracer")?
            .arg(format!("--git=file://{}", workspace().display()))
            .args(["--rev", commit.trim()])
            .run()?;
        self.finds_the_leak("git", "git")
    }

    /// Installs from the `.crate` archives, which stand in for the releases on crates.io.
    fn crates(&self, names: &[String]) -> Result<()> {
        let tracer = self.unpack("tracer")?;
        let libraries: Vec<_> = names.iter().filter(|name| *name != "tracer").collect();
        let patch = |name: &&String| {
            Ok(format!("--config=patch.crates-io.{name}.path={:?}", self.unpack(name)?))
        };
        let patches = libraries.iter().map(patch).collect::<Result<Vec<_>>>()?;
        // The packaged lock file expects the libraries from crates.io. Update only their entries.
        self.cargo("update")?.args(&libraries).args(&patches).current_dir(&tracer).run()?;
        self.cargo("install --locked --root=crates --path")?.arg(&tracer).args(&patches).run()?;
        self.finds_the_leak("the packaged crates", "crates")
    }

    fn unpack(&self, name: &str) -> Result<PathBuf> {
        let archive = target_dir().join(format!("package/{name}-{VERSION}.crate"));
        ensure!(
            fs::metadata(&archive)?.len() < MAX_CRATE_BYTES,
            "{name} is too large for crates.io"
        );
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
            // All installations, in this run and later ones, share the compiled dependencies.
            .env("CARGO_TARGET_DIR", target_dir().join("install-check"))
            .env_remove("RUSTC_BOOTSTRAP")
            .env_remove("RUSTFLAGS");
        Ok(command)
    }
}
