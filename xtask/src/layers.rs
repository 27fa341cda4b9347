//! Checks that the analysis and the reports depend on nothing that is specific to Linux or to a
//! live trace, so that they build and test anywhere.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo};

pub const PORTABLE_CRATES: [&str; 2] = ["tracer-analysis", "tracer-report"];

const FORBIDDEN: [&str; 7] =
    ["aya", "aya-obj", "nix", "procfs-core", "tokio", "tracer-capture", "tracer-linux"];

pub fn check() -> Result<()> {
    for name in PORTABLE_CRATES {
        let tree = cargo("tree --locked --all-features --edges=normal --prefix=none --package")
            .arg(name)
            .read()?;
        let found = Vec::from_iter(forbidden_in(&tree)).join(", ");
        ensure!(
            found.is_empty(),
            "{name} must not depend on {found}; `cargo tree --edges=normal --package={name}` shows the path"
        );
    }
    Ok(())
}

/// The forbidden crates in the output of `cargo tree --prefix=none`.
fn forbidden_in(tree: &str) -> BTreeSet<&str> {
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    names.filter(|name| FORBIDDEN.contains(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forbidden_crates_are_found_by_their_whole_name() {
        let tree = "tracer-report v0.1.0 (/src/tokio)\nnix v0.32.0\nunix v1.0.0\nnix v0.32.0 (*)\n";
        assert_eq!(forbidden_in(tree), BTreeSet::from(["nix"]));
    }
}
