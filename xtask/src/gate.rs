//! Builds the gate's library with the pinned compiler, and checks the committed copy against its source.

use std::fs;

use anyhow::{Result, ensure};
use object::{Object, ObjectSegment};

use crate::shell::{Run, TARGET, cargo, check_compiler, target_dir, workspace};

const COMMITTED: &str = "crates/tracer-linux/src/binary/libtracer_gate.so";

/// For every crate in the library.
const COMPILER_FLAGS: [&str; 4] = [
    // Exceptions pass through its frames, and it must leave the vector registers alone.
    "-Cforce-unwind-tables",
    "-Cforce-frame-pointers",
    "-Ctarget-feature=-sse,-sse2",
    // Calls of `memcpy` would otherwise need a relocation.
    "-Zrelax-elf-relocations=yes",
];

const LINKER_FLAGS: [&str; 5] = [
    "-nostdlib",
    // One segment from the start of the file, so that it can be mapped without a loader.
    "-Wl,--no-rosegment",
    "-Wl,--build-id=none,--hash-style=both",
    "-Wl,-Bsymbolic",
    "-Wl,-z,initfirst,-z,norelro",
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
    cargo("rustc --locked --package=tracer-gate --profile=gate --crate-type=cdylib")
        .args(["--features=image", "--target", TARGET])
        .args(["--", "-Cno-vectorize-loops", "-Cno-vectorize-slp"])
        .args(LINKER_FLAGS.map(|flag| format!("-Clink-arg={flag}")))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", COMPILER_FLAGS.join("\x1f"))
        .run()?;
    Ok(fs::read(target_dir().join(TARGET).join("gate/libtracer_gate.so"))?)
}

fn loaded_parts(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let file = object::File::parse(bytes)?;
    file.segments().map(|segment| Ok(segment.data()?.to_vec())).collect()
}
