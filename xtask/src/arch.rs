//! The architectures that tracer is built for, and how to compile for each on an x86-64 machine.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

use crate::{
    packages,
    shell::{RUST, Run, cache_dir, cargo, on_path, target_dir, workspace},
};

const LIBRARY: &str = "lib/rustlib/src/rust/library";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    #[value(name = "x86_64")]
    X86_64,
    Aarch64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn name(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    /// Its name in Debian and in container images.
    pub fn debian_name(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    /// The name of `gcc` or of one of binutils for this architecture.
    pub fn tool(self, name: &str) -> String {
        if self == Self::HOST { name.into() } else { format!("{}-linux-gnu-{name}", self.name()) }
    }

    /// A cargo command that makes static binaries.
    pub fn static_build(self, profile: &str, arguments: &str) -> Result<Command> {
        let mut command = cargo(arguments);
        // With a target named, the flag is not applied to procedural macros, which cannot be static.
        let mut flags =
            env::var("RUSTFLAGS").unwrap_or_default() + " -C target-feature=+crt-static";
        if self != Self::HOST {
            packages::install(packages::CROSS_COMPILER)?;
            build_standard_library(&mut command, "std")?;
            // Build scripts notice that unstable features are on, so the two builds would undo each other's work.
            command.env("CARGO_BUILD_BUILD_DIR", target_dir().join("cross"));
            flags += &format!(" -C linker={}", self.tool("gcc"));
        }
        command
            .args(["--profile", profile, "--locked", "--target", &self.target()])
            .env("RUSTFLAGS", flags);
        Ok(command)
    }

    pub fn tracer(self, profile: &str) -> PathBuf {
        target_dir().join(self.target()).join(profile).join("tracer")
    }

    /// Builds the release binary, statically linked as it is for an image, and returns its path.
    pub fn build_tracer(self) -> Result<PathBuf> {
        self.static_build("release", "build --package tracer")?.run()?;
        Ok(self.tracer("release"))
    }
}

/// Has cargo compile these crates of the standard library, so that no further toolchain is needed. That is
/// an unstable feature.
pub fn build_standard_library(cargo: &mut Command, crates: &str) -> Result<()> {
    cargo
        .arg(format!("-Zbuild-std={crates}"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", standard_library()?);
    Ok(())
}

/// The compiler flags that keep this machine's paths out of a committed binary.
pub fn path_flags() -> Result<[String; 3]> {
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let remap = |from: &Path, to| format!("--remap-path-prefix={}={to}", from.display());
    Ok([
        remap(&cargo_home.context("set HOME or CARGO_HOME")?, "cargo"),
        remap(&standard_library()?, "library"),
        remap(workspace(), "."),
    ])
}

/// The source of the standard library: the toolchain's, or else conda-forge's.
fn standard_library() -> Result<PathBuf> {
    let sysroot = PathBuf::from(Command::new("rustc").arg("--print=sysroot").read()?.trim());
    let prefix = cache_dir(&format!("rust-src-{RUST}"))?;
    let find =
        || [&sysroot, &prefix].map(|root| root.join(LIBRARY)).into_iter().find(|p| p.exists());
    if find().is_none() {
        if on_path("micromamba") {
            let mut create = Command::new("micromamba");
            create.args(["create", "-y", "-q", "-c", "conda-forge", "-p"]).arg(&prefix);
            create.arg(format!("rust-src={RUST}")).run()?;
        } else if on_path("rustup") {
            Command::new("rustup").args(["component", "add", "rust-src"]).run()?;
        } else {
            bail!("the source of Rust's standard library is missing; install rustup or micromamba");
        }
    }
    find().context("rust-src was installed, but holds no library")
}
