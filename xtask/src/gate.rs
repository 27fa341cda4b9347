//! Builds the gate's library with the pinned compiler, and checks the committed copy against its source.

use std::fs;

use anyhow::{Result, ensure};
use object::{Object, ObjectSegment};

use crate::shell::{Run, TARGET, cargo, check_compiler, target_dir, workspace};

const COMMITTED: &str = "crates/tracer-linux/src/binary/libtracer_gate.so";

const LINKER_FLAGS: [&str; 6] = [
    "-nostdlib",
    // One segment from the start of the file, so that it can be mapped without a loader.
    "-Wl,--no-rosegment",
    "-Wl,--build-id=none,--hash-style=both,-soname=libtracer_gate.so",
    "-Wl,-Bsymbolic",
    // glibc had `dlsym` there until 2.34. musl takes the name for its own.
    "-Wl,--no-as-needed",
    "-l:libdl.so.2",
];

pub fn build() -> Result<()> {
    fs::write(workspace().join(COMMITTED), compile()?)?;
    eprintln!("wrote {COMMITTED}");
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(
        loaded_parts(&compile()?)? == loaded_parts(&fs::read(workspace().join(COMMITTED))?)?,
        "{COMMITTED} does not match its source; run `cargo xtask build-gate` and commit the result"
    );
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo("clippy --locked --package=tracer-gate --features=image -- -D warnings").run()
}

fn compile() -> Result<Vec<u8>> {
    check_compiler("the gate")?;
    cargo(
        "rustc --locked --package=tracer-gate --features=image --profile=gate --crate-type=cdylib",
    )
    .args(["--target", TARGET, "--", "-Cno-vectorize-loops", "-Cno-vectorize-slp"])
    .args(LINKER_FLAGS.map(|flag| format!("-Clink-arg={flag}")))
    .env("CARGO_ENCODED_RUSTFLAGS", "")
    .run()?;
    Ok(fs::read(target_dir().join(TARGET).join("gate/libtracer_gate.so"))?)
}

fn loaded_parts(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let file = object::File::parse(bytes)?;
    file.segments().map(|segment| Ok(segment.data()?.to_vec())).collect()
}
