//! Collects the licence notices for the third-party code in the static binary.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    arch::Arch,
    shell::{Run, cargo, tool, workspace},
};

const PREAMBLE: &str = "\
Copyright (c) 2026 The tracer contributors

tracer is under the MIT licence (LICENSE-MIT) or the Apache License 2.0
(LICENSE-APACHE), at your option.

The binary also holds the work of others, unchanged. NOTICES.txt lists it with
its licences, and NOTICES-rust.html does so for Rust's standard library.

glibc is linked statically, under the LGPL 2.1 or later. Its source is that of
the libc6-dev package whose version NOTICES.txt gives. To link tracer with
another glibc, build tracer from its source with `cargo xtask static`.

The crate inferno is under the CDDL 1.0. Its source is on crates.io.

On Debian, the LGPL is also in /usr/share/common-licenses/LGPL-2.1.
";

pub fn write(arch: Arch, folder: &Path) -> Result<()> {
    let package = if arch == Arch::HOST { "libc6-dev" } else { "libc6-dev-arm64-cross" };
    let glibc = tool("dpkg-query --show --showformat=${Version}", folder).arg(package).read()?;
    let mut parts = vec![
        (format!("glibc, from {package} {glibc}"), read("/usr/share/doc/libc6-dev/copyright")?),
        ("glibc's licence".into(), read("/usr/share/common-licenses/LGPL-2.1")?),
        (
            "The libraries of the HTML page".into(),
            read(workspace().join("crates/tracer-report/src/html/vendor/LICENSES.txt"))?,
        ),
    ];
    parts.extend(crates(arch)?);
    let (mut notices, rule) = (String::new(), "=".repeat(80));
    for (owners, text) in parts {
        writeln!(notices, "{rule}\n{owners}\n{rule}\n\n{}\n", text.trim_end())?;
    }
    fs::write(folder.join("NOTICES.txt"), notices)?;
    fs::write(folder.join("copyright"), PREAMBLE)?;
    let sysroot = tool("rustc --print=sysroot", workspace()).read()?;
    let rust = read(Path::new(sysroot.trim()).join("share/doc/rust/COPYRIGHT-library.html"))?;
    Ok(fs::write(folder.join("NOTICES-rust.html"), rust)?)
}

fn read(path: impl AsRef<Path>) -> Result<String> {
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

/// Each distinct licence text, paired with the list of crates that it covers.
fn crates(arch: Arch) -> Result<BTreeSet<(String, String)>> {
    // `cargo metadata` alone would also list crates that only the tests and xtask use.
    let linked = cargo(
        "tree --locked --package=tracer --package=tracer-ebpf --package=tracer-gate --all-features \
         --edges=normal,no-proc-macro --prefix=none --target",
    )
    .arg(arch.target())
    .read()?;
    let metadata = cargo("metadata --locked --all-features --format-version=1 --filter-platform")
        .arg(arch.target())
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut owners = BTreeMap::<_, BTreeSet<_>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |name| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        let is_linked = linked.lines().any(|line| line.trim_end_matches(" (*)") == name);
        if !is_linked || package["source"].is_null() {
            continue;
        }
        let folder = Path::new(field("manifest_path")).parent().context("no folder")?;
        let mut texts = licence_files(folder)?;
        if texts.is_empty() {
            ensure!(field("license").contains("MIT"), "{name} comes without its licence's text");
            texts.push(mit_notice(folder, &package["authors"])?);
        }
        for text in texts {
            owners.entry(text).or_default().insert(format!("{name} ({})", field("license")));
        }
    }
    Ok(owners.into_iter().map(|(text, names)| (Vec::from_iter(names).join("\n"), text)).collect())
}

/// Reads the licence files at any depth, since a crate may bundle a C library.
fn licence_files(folder: &Path) -> Result<Vec<String>> {
    let pattern = r".*/((un)?licen[cs]e[^/]*|(copying|copyright|notice)(\.md|\.txt)?)";
    let mut find = tool("find . -regextype egrep -type f -not -name *.rs -iregex", folder);
    find.arg(pattern).read()?.lines().map(|file| read(folder.join(file))).collect()
}

/// Writes a notice for an MIT-licensed crate that was published without its licence file.
fn mit_notice(folder: &Path, authors: &Value) -> Result<String> {
    let source = read(folder.join("src/lib.rs"))?;
    let stated = source.lines().find_map(|line| line.strip_prefix("// Copyright"));
    let authors = authors.as_array().into_iter().flatten().filter_map(Value::as_str);
    let holders = stated.map_or_else(|| Vec::from_iter(authors).join(", "), |it| it.trim().into());
    let holders = if holders.is_empty() { "its authors" } else { &holders };
    Ok(format!(
        "Copyright {holders}\n\nUsed under the MIT licence, whose terms are in LICENSE-MIT."
    ))
}
