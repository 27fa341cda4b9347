//! Builds the eBPF object with pinned tools, and checks the committed copy against its source.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind};

use crate::shell::{
    RUST, Run, cache_dir, cargo, cargo_installed, check_compiler, on_path, target_dir, workspace,
};

/// bpf-linker uses the compiler's own LLVM, so its version must match [`RUST`].
const BPF_LINKER: &str = "0.10.3";
const COMMITTED: &str = "crates/tracer-capture/src/backend/ebpf/tracer.bpf.o";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub fn build() -> Result<()> {
    fs::write(workspace().join(COMMITTED), compile()?)?;
    eprintln!("wrote {COMMITTED}");
    Ok(())
}

pub fn check() -> Result<()> {
    let committed = fs::read(workspace().join(COMMITTED))?;
    ensure!(
        loaded_parts(&compile()?)? == loaded_parts(&committed)?,
        "{COMMITTED} does not match its source; run `cargo xtask build-ebpf` and commit the result"
    );
    Ok(())
}

pub fn clippy() -> Result<()> {
    bpf_cargo("clippy")?.args(["--", "-D", "warnings"]).run()
}

fn compile() -> Result<Vec<u8>> {
    bpf_cargo("build")?.run()?;
    Ok(fs::read(target_dir().join("bpfel-unknown-none/ebpf/tracer-ebpf"))?)
}

fn bpf_cargo(verb: &str) -> Result<Command> {
    check_compiler("the eBPF object")?;
    let library = standard_library()?;
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let remap = |from: &Path, to| format!("--remap-path-prefix={}={to}", from.display());
    let flags = [
        "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        format!("-Clinker={}", linker()?.display()),
        remap(&cargo_home.context("set HOME or CARGO_HOME")?, "cargo"),
        remap(&library, "library"),
        remap(workspace(), "."),
    ];
    let mut command = cargo(verb);
    command
        .args(["--locked", "--package=tracer-ebpf", "--features=bpf", "--profile=ebpf"])
        .args(["--target=bpfel-unknown-none", "-Zbuild-std=core"])
        // The BPF target has no prebuilt `core`, and building one is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

fn linker() -> Result<PathBuf> {
    let root = cache_dir(&format!("bpf-linker-{BPF_LINKER}"))?;
    cargo_installed("bpf-linker", BPF_LINKER, &root)
}

/// The source of `core`: the toolchain's, or else conda-forge's.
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

/// A section's name and bytes, and for each relocation its place, target section and target offset.
type Part = (String, Vec<u8>, Vec<(u64, String, u64)>);

/// The parts of an object that are loaded into the kernel. Symbol names are left out, since they
/// contain hashes of the build paths.
fn loaded_parts(bytes: &[u8]) -> Result<Vec<Part>> {
    let file = object::File::parse(bytes)?;
    let mut parts = Vec::new();
    for section in file.sections().filter(|section| section.kind() != SectionKind::Metadata) {
        let mut relocations = Vec::new();
        for (place, relocation) in section.relocations() {
            let RelocationTarget::Symbol(index) = relocation.target() else { continue };
            let symbol = file.symbol_by_index(index)?;
            let home = symbol.section_index().context("the object has an undefined symbol")?;
            relocations.push((
                place,
                file.section_by_index(home)?.name()?.into(),
                symbol.address(),
            ));
        }
        parts.push((section.name()?.to_owned(), section.data()?.to_vec(), relocations));
    }
    Ok(parts)
}
