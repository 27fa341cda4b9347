//! Builds the gate's two libraries with the pinned compiler, and checks the committed copies against
//! their source.

use std::fs;

use anyhow::{Result, ensure};
use object::{Object, ObjectSegment};

use crate::shell::{Run, TARGET, cargo, check_compiler, target_dir, workspace};

struct Image {
    feature: &'static str,
    committed: &'static str,
    /// For every crate in the library.
    compiler_flags: &'static [&'static str],
    linker_flags: &'static [&'static str],
}

const IMAGES: [Image; 2] = [
    Image {
        feature: "image",
        committed: "crates/tracer-linux/src/binary/libtracer_gate.so",
        compiler_flags: &[],
        // glibc had `dlsym` in libdl until 2.34. musl takes that name for its own.
        linker_flags: &["-Wl,-soname=libtracer_gate.so", "-Wl,--no-as-needed", "-l:libdl.so.2"],
    },
    Image {
        feature: "shm-image",
        committed: "crates/tracer-linux/src/binary/libtracer_gate_shm.so",
        // Exceptions pass through its frames, and it must leave the vector registers alone.
        compiler_flags: &[
            "-Cforce-unwind-tables",
            "-Cforce-frame-pointers",
            "-Ctarget-feature=-sse,-sse2",
            // Calls of `memcpy` would otherwise need a relocation.
            "-Zrelax-elf-relocations=yes",
        ],
        linker_flags: &["-Wl,-z,initfirst,-z,norelro"],
    },
];

const LINKER_FLAGS: [&str; 4] = [
    "-nostdlib",
    // One segment from the start of the file, so that it can be mapped without a loader.
    "-Wl,--no-rosegment",
    "-Wl,--build-id=none,--hash-style=both",
    "-Wl,-Bsymbolic",
];

pub fn build() -> Result<()> {
    for image in &IMAGES {
        fs::write(workspace().join(image.committed), compile(image)?)?;
        eprintln!("wrote {}", image.committed);
    }
    Ok(())
}

pub fn check() -> Result<()> {
    for image @ Image { committed, .. } in &IMAGES {
        ensure!(
            loaded_parts(&compile(image)?)?
                == loaded_parts(&fs::read(workspace().join(committed))?)?,
            "{committed} does not match its source; run `cargo xtask build-gate` and commit the result"
        );
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    IMAGES.iter().try_for_each(|Image { feature, .. }| {
        cargo(&format!("clippy --locked --package=tracer-gate --features={feature} -- -D warnings"))
            .run()
    })
}

fn compile(image: &Image) -> Result<Vec<u8>> {
    check_compiler("the gate")?;
    cargo("rustc --locked --package=tracer-gate --profile=gate --crate-type=cdylib")
        .args(["--features", image.feature, "--target", TARGET])
        .args(["--", "-Cno-vectorize-loops", "-Cno-vectorize-slp"])
        .args(
            LINKER_FLAGS.iter().chain(image.linker_flags).map(|flag| format!("-Clink-arg={flag}")),
        )
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", image.compiler_flags.join("\x1f"))
        .run()?;
    Ok(fs::read(target_dir().join(TARGET).join("gate/libtracer_gate.so"))?)
}

fn loaded_parts(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let file = object::File::parse(bytes)?;
    file.segments().map(|segment| Ok(segment.data()?.to_vec())).collect()
}
