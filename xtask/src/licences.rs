//! Checks the dependencies against `deny.toml`.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    packages,
    shell::{Run, cargo_installed, on_path, target_dir, workspace},
};

const CARGO_DENY: &str = "0.19.0";

pub fn check() -> Result<()> {
    // Advisories are left out: they need the network, and change without a commit.
    Command::new(cargo_deny()?)
        .args(["--workspace", "--locked", "check", "licenses", "bans", "sources"])
        .current_dir(workspace())
        .run()
}

/// Finds cargo-deny on `PATH`, or installs it from conda-forge, or else compiles it.
fn cargo_deny() -> Result<PathBuf> {
    let name = format!("cargo-deny-{CARGO_DENY}");
    if on_path("cargo-deny") {
        return Ok("cargo-deny".into());
    }
    if on_path("micromamba") {
        let tools = packages::from_conda(&name, &format!("cargo-deny={CARGO_DENY}"))?;
        return Ok(tools.join("cargo-deny"));
    }
    cargo_installed("cargo-deny", CARGO_DENY, &target_dir().join(name))
}
