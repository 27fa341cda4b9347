//! Packs the files of a guest.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{Guest, Job};
use crate::{
    arch::Arch,
    packages::{self, Archive},
    shell::{Run, tool, workspace},
    suite::Suite,
};

/// This machine's files that the tests run or load. The first two need no shared libraries.
const SYSTEM_FILES: [&str; 10] = [
    "/bin/busybox",
    "/lib/ld-musl-x86_64.so.1",
    "/bin/dash",
    "/usr/bin/env",
    "/usr/bin/unshare",
    "/lib/x86_64-linux-gnu/libgcc_s.so.1",
    "/lib/x86_64-linux-gnu/libdl.so.2",
    "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2",
    "/usr/lib/x86_64-linux-gnu/libmimalloc.so.2",
    "/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4",
];

const RUNTIME_PACKAGES: &str = "libc6 libgcc-s1 libstdc++6";
const OTHER_PACKAGES: &str = "busybox-static dash coreutils util-linux libselinux1 libpcre2-8-0 libacl1 libattr1 libgmp10 \
                              musl musl-dev systemtap-sdt-dev libjemalloc2 libmimalloc2.0 libtcmalloc-minimal4 \
                              python3-minimal python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libexpat1 zlib1g \
                              libffi8 libcap-ng0";

fn unpack(release: Option<&'static str>, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let packages: Vec<_> = packages.iter().flat_map(|it| it.split_whitespace()).collect();
    packages::unpacked_from(Archive { release, arch: Arch::Aarch64 }, name, &packages)
}

/// The root of Debian 12's files for an aarch64 guest.
pub fn aarch64_system() -> Result<PathBuf> {
    unpack(None, "system-aarch64", &[RUNTIME_PACKAGES, OTHER_PACKAGES])
}

/// The roots from which a guest has its files, each replacing those before it.
pub fn unpacked_packages(guest: &Guest) -> Result<Vec<PathBuf>> {
    let protected = || unpack(Some("trixie"), "protected-aarch64", &[RUNTIME_PACKAGES]);
    let system = (guest.arch == Arch::Aarch64).then(aarch64_system);
    system.into_iter().chain(guest.has_protected_libraries.then(protected)).collect()
}

pub fn pack(Job { guest, suite, tests }: &Job, scratch: &Path) -> Result<PathBuf> {
    let root = scratch.join("root");
    for folder in ["busybox", "dev", "proc", "sys", "tmp", "usr/lib/debug", "suite"] {
        fs::create_dir_all(root.join(folder))?;
    }
    match guest.arch {
        Arch::X86_64 => copy_own_files(suite, &root)?,
        Arch::Aarch64 => copy_packages(guest, &root)?,
    }
    fs::copy(workspace().join("xtask/guest-init.sh"), root.join("init"))?;
    // The kernel's command line is too short for the list.
    fs::write(root.join("suite/selected"), tests.join("\n"))?;
    fs::copy(&suite.tracer, root.join("suite/tracer"))?;
    tool(&format!("{} --strip-all", guest.arch.tool("objcopy")), &root)
        .arg(&suite.tests)
        .arg("suite/tests")
        .run()?;
    tool("cp -r", &root).arg(&suite.programs).arg("suite/programs").run()?;
    // Busybox's shell is static and stripped, so it could not be traced.
    tool("ln --symbolic --force dash bin/sh", &root).run()?;
    let script = "find . | cpio --quiet --create --format=newc > ../initramfs";
    Command::new("sh").args(["-c", script]).current_dir(&root).run()?;
    Ok(scratch.join("initramfs"))
}

fn copy_own_files(suite: &Suite, root: &Path) -> Result<()> {
    let users = [&suite.tests, &suite.programs.join("operators")];
    let libraries = Command::new("ldd").args(users).args(&SYSTEM_FILES[2..]).read()?;
    let libraries =
        libraries.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    SYSTEM_FILES.into_iter().chain(libraries).try_for_each(|file| {
        let to = root.join(file.trim_start_matches('/'));
        fs::create_dir_all(to.parent().context("no folder")?)?;
        fs::copy(file, to).map(drop).with_context(|| format!("cannot copy {file}"))
    })
}

/// Debian 12's packages have files in `/lib` and `/bin` that Debian 13's have below `/usr`.
fn copy_packages(guest: &Guest, root: &Path) -> Result<()> {
    fs::create_dir(root.join("usr/bin"))?;
    ["lib", "bin"]
        .into_iter()
        .try_for_each(|name| symlink(format!("usr/{name}"), root.join(name)))?;
    let script = "tar --create --directory \"$0\" --exclude=share --exclude=include --exclude=gconv --exclude='*.a' . \
                  | tar --extract --keep-directory-symlink";
    unpacked_packages(guest)?.iter().try_for_each(|from| {
        Command::new("sh").args(["-c", script]).arg(from).current_dir(root).run()
    })
}
