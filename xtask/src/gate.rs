//! Builds the gate's library with the pinned compiler, and checks the committed copy against its source.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use object::{Object, ObjectSegment};

use crate::{
    arch::{self, Arch},
    shell::{Run, cargo, check_compiler, target_dir, workspace},
};

/// Exceptions pass through the gate's frames.
const COMPILER_FLAGS: &str = "-Cforce-unwind-tables -Cforce-frame-pointers";

const LINKER_FLAGS: [&str; 6] = [
    // One segment from the start of the file, so that it can be mapped without a loader.
    "--no-rosegment",
    "--build-id=none",
    "--hash-style=both",
    "-Bsymbolic",
    "-zinitfirst",
    "-znorelro",
];

/// For every crate in the library. It must leave the vector registers alone.
fn flags_for(arch: Arch) -> &'static str {
    match arch {
        // Calls of `memcpy` would otherwise need a relocation.
        Arch::X86_64 => "-Ctarget-feature=-sse,-sse2 -Zrelax-elf-relocations=yes",
        // The out-of-line atomics are in libgcc, and `x18` may hold a shadow call stack.
        Arch::Aarch64 => "-Ctarget-feature=-neon,-outline-atomics -Zfixed-x18",
    }
}

fn committed(arch: Arch) -> String {
    format!("crates/tracer-linux/src/arch/libtracer_gate-{}.so", arch.name())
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
            "{path} does not match its source; run `cargo xtask build-gate` and commit the result"
        );
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    Arch::ALL
        .into_iter()
        .try_for_each(|arch| gate_cargo("clippy", arch)?.args(["--", "-D", "warnings"]).run())
}

fn gate_cargo(verb: &str, arch: Arch) -> Result<Command> {
    check_compiler("the gate")?;
    let flags = [COMPILER_FLAGS, flags_for(arch)].into_iter().flat_map(str::split_whitespace);
    let flags: Vec<_> = flags.map(String::from).chain(arch::path_flags()?).collect();
    let mut command = cargo(verb);
    command
        .args(["--locked", "--package=tracer-gate", "--profile=gate", "--features=image"])
        .args(["--target", &arch.target()])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    if arch != Arch::HOST {
        arch::build_standard_library(&mut command, "core")?;
    }
    Ok(command)
}

fn compile(arch: Arch) -> Result<Vec<u8>> {
    gate_cargo("rustc --crate-type=cdylib", arch)?
        .args(["--", "-Cno-vectorize-loops", "-Cno-vectorize-slp", "-Clinker=rust-lld"])
        .args(LINKER_FLAGS.map(|flag| format!("-Clink-arg={flag}")))
        .run()?;
    Ok(fs::read(target_dir().join(arch.target()).join("gate/libtracer_gate.so"))?)
}

fn loaded_parts(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let file = object::File::parse(bytes)?;
    file.segments().map(|segment| Ok(segment.data()?.to_vec())).collect()
}
