//! Builds the eBPF object with pinned tools, and checks the committed copy against its source.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind};

use crate::{
    arch::{self, Arch},
    shell::{Run, cache_dir, cargo, cargo_installed, check_compiler, target_dir, workspace},
};

/// bpf-linker uses the compiler's own LLVM, so its version must match [`RUST`](crate::shell::RUST).
const BPF_LINKER: &str = "0.10.3";

fn committed(arch: Arch) -> String {
    format!("crates/tracer-capture/src/arch/{}/tracer.bpf.o", arch.name())
}

pub fn build() -> Result<()> {
    for arch in Arch::ALL {
        fs::write(workspace().join(committed(arch)), compile(arch)?)?;
        eprintln!("wrote {}", committed(arch));
    }
    Ok(())
}

pub fn check() -> Result<()> {
    for (arch, path) in Arch::ALL.map(|arch| (arch, committed(arch))) {
        ensure!(
            loaded_parts(&compile(arch)?)? == loaded_parts(&fs::read(workspace().join(&path))?)?,
            "{path} does not match its source; run `cargo xtask build-ebpf` and commit the result"
        );
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    Arch::ALL
        .into_iter()
        .try_for_each(|arch| bpf_cargo("clippy", arch)?.args(["--", "-D", "warnings"]).run())
}

fn compile(arch: Arch) -> Result<Vec<u8>> {
    bpf_cargo("build", arch)?.run()?;
    Ok(fs::read(target_dir().join("bpfel-unknown-none/ebpf/tracer-ebpf"))?)
}

/// aya's bindings are always those of x86-64, so that both objects share the compiled dependencies. The
/// programs must read no field of `pt_regs` or `bpf_perf_event_data` through them on aarch64.
fn bpf_cargo(verb: &str, arch: Arch) -> Result<Command> {
    check_compiler("the eBPF object")?;
    let flags = [
        "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        format!("-Clinker={}", linker()?.display()),
    ];
    let mut command = cargo(verb);
    command
        .args(["--locked", "--package=tracer-ebpf", "--features=bpf", "--profile=ebpf"])
        .arg("--target=bpfel-unknown-none")
        .args((arch == Arch::Aarch64).then_some("--features=aarch64"))
        .env("CARGO_ENCODED_RUSTFLAGS", [flags, arch::path_flags()?].concat().join("\x1f"));
    arch::build_standard_library(&mut command, "core")?;
    Ok(command)
}

fn linker() -> Result<PathBuf> {
    let root = cache_dir(&format!("bpf-linker-{BPF_LINKER}"))?;
    cargo_installed("bpf-linker", BPF_LINKER, &root)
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
