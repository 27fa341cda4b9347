//! Writes the image that deploy/Containerfile describes as an archive for `docker load` and `podman load`.
//! That needs no container engine, and no emulator for the other architecture.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::json;

use super::{VERSION, normalize_metadata};
use crate::{
    arch::Arch,
    shell::{Run, tool},
};

const TAR: &str = "tar --create --format=gnu --sort=name --owner=root:0 --group=root:0 --file";

/// `programs` is the folder of the binary. Returns the name of the archive in `folder`.
pub fn write(arch: Arch, programs: &Path, time: &str, folder: &Path) -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let parts = scratch.path();
    tool(TAR, programs).arg(parts.join("layer.tar")).arg("tracer").run()?;
    let sum = tool("sha256sum layer.tar", parts).read()?;
    let digest = format!("sha256:{}", sum.split(' ').next().context("no checksum")?);
    let config = json!({
        "architecture": arch.debian_name(),
        "os": "linux",
        "config": { "Entrypoint": ["/tracer"] },
        "rootfs": { "type": "layers", "diff_ids": [digest] },
    });
    let manifest = json!([{ "Config": "config.json", "RepoTags": [format!("tracer:{VERSION}")], "Layers": ["layer.tar"] }]);
    fs::write(parts.join("config.json"), config.to_string())?;
    fs::write(parts.join("manifest.json"), manifest.to_string())?;
    normalize_metadata(parts, time)?;
    let name = format!("tracer-{VERSION}-{}-image.tar", arch.name());
    tool(TAR, parts)
        .arg(folder.join(&name))
        .args(["config.json", "layer.tar", "manifest.json"])
        .run()?;
    Ok(name)
}
