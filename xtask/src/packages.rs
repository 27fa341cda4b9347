//! Installs the Debian packages that a task needs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    arch::Arch,
    shell::{Run, as_root, cache_dir, on_path, workspace},
};

pub const COMPILER: &str = "gcc libc6-dev";
pub const TESTS: &str = "gcc g++ libc6-dev binutils xz-utils musl-tools golang-go libjemalloc2 libjemalloc-dev \
                         libtcmalloc-minimal4 libmimalloc2.0 libgtest-dev catch2 gdb sqlite3 redis-server redis-tools python3 valgrind \
                         linux-perf util-linux bsdutils mount podman runc prometheus openssl \
                         systemtap-sdt-dev strace chromium fonts-dejavu-core tmux debuginfod iproute2 dwz curl \
                         git perl postgresql-15 libpython3.11-testsuite libpython3.11 python3-numpy python3-gunicorn \
                         nodejs openjdk-17-jdk-headless";
pub const LINTERS: &str = "clang-tidy shellcheck golang-go pyflakes3 tidy";
pub const CORPUS: &str = "gcc g++ libc6-dev golang-go mawk xz-utils jq bc git perl sqlite3 redis-server postgresql-15 python3 nodejs openjdk-17-jdk-headless";
pub const CORPUS_PEERS: &str = "valgrind heaptrack";
pub const DIST: &str = "gcc libc6-dev binutils git";
pub const CROSS_COMPILER: &str =
    "gcc-aarch64-linux-gnu g++-aarch64-linux-gnu libc6-dev-arm64-cross";
pub const GUESTS: &str = "qemu-system-x86 qemu-system-arm busybox-static cpio";
pub const PEERS: &str = "gcc g++ clang-14 libc6-dev heaptrack bpfcc-tools linux-perf sqlite3 python3 redis-server redis-tools libjemalloc2 util-linux";

pub fn is_installed(package: &str) -> bool {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status}", package]).stderr(Stdio::null());
    query.output().is_ok_and(|output| output.stdout == b"installed")
}

fn apt(arguments: &str) -> Command {
    let mut command = as_root("env");
    command
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
        .args(arguments.split_whitespace());
    command.stdout(Stdio::null());
    command
}

pub fn install(packages: &str) -> Result<()> {
    let missing: Vec<_> =
        packages.split_whitespace().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if !on_path("apt-get") {
        eprintln!(
            "there is no apt here; going on as if these Debian packages were installed: {packages}"
        );
        return Ok(());
    }
    eprintln!("installing {}", missing.join(" "));
    apt("update").run()?;
    apt("install -y --no-install-recommends").args(missing).run()
}

/// Unpacks packages into one folder, without installing them. A name that begins with `^` is a pattern, and
/// stands for the newest package that matches.
pub fn unpacked(name: &str, patterns: &[&str]) -> Result<PathBuf> {
    unpacked_from(Archive { release: None, arch: Arch::HOST }, name, patterns)
}

/// A part of Debian's archive.
#[derive(Clone, Copy)]
pub struct Archive {
    /// `None` for this machine's own.
    pub release: Option<&'static str>,
    pub arch: Arch,
}

impl Archive {
    /// The options with which apt reads it, and keeps its lists in `folder`.
    fn apt_options(self, folder: &Path) -> Result<Vec<String>> {
        if self.release.is_none() && self.arch == Arch::HOST {
            return Ok(Vec::new());
        }
        fs::create_dir_all(folder.join("lists/partial"))?;
        let (path, arch) = (folder.display(), self.arch.debian_name());
        let mut options = vec![
            format!("-oAPT::Architecture={arch}"),
            format!("-oAPT::Architectures::={arch}"),
            format!("-oDir::State::Lists={path}/lists"),
            "-oDir::State::status=/dev/null".into(),
            format!("-oDir::Cache={path}"),
        ];
        if let Some(release) = self.release {
            fs::write(
                folder.join("release.list"),
                format!("deb http://deb.debian.org/debian {release} main"),
            )?;
            options.push(format!("-oDir::Etc::SourceList={path}/release.list"));
            options.push("-oDir::Etc::SourceParts=/dev/null".into());
        }
        Ok(options)
    }
}

/// Like [`unpacked`], but from another release or architecture.
pub fn unpacked_from(archive: Archive, name: &str, patterns: &[&str]) -> Result<PathBuf> {
    let folder = cache_dir(name)?;
    if folder.exists() {
        return Ok(folder);
    }
    ensure!(on_path("apt-get"), "this task needs Debian 12's packages; run it there");
    let lists = tempfile::tempdir()?;
    let options = archive.apt_options(lists.path())?;
    apt("-oAPT::Sandbox::User=root update").args(&options).run()?;
    fs::create_dir_all(cache_dir("")?)?;
    let scratch = tempfile::tempdir_in(cache_dir("")?)?;
    let newest = |pattern: &&str| {
        if !pattern.starts_with('^') {
            return Ok(pattern.to_string());
        }
        let found = Command::new("apt-cache")
            .args(&options)
            .args(["search", "--names-only", pattern])
            .read()?;
        let numbers = |name: &&str| -> Vec<u32> {
            name.split(|letter: char| !letter.is_ascii_digit())
                .filter_map(|it| it.parse().ok())
                .collect()
        };
        let newest = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
        newest.map(String::from).with_context(|| format!("apt knows no package like {pattern}"))
    };
    let packages = patterns.iter().map(newest).collect::<Result<Vec<_>>>()?;
    eprintln!("downloading {}", packages.join(" "));
    let mut download = Command::new("apt-get");
    download
        .args(&options)
        .args(["-qq", "-o", "APT::Sandbox::User=root", "download"])
        .args(packages);
    download.current_dir(&scratch).run()?;
    let root = scratch.path().join("root");
    for entry in fs::read_dir(&scratch)?.collect::<Result<Vec<_>, _>>()? {
        Command::new("dpkg-deb").arg("--extract").arg(entry.path()).arg(&root).run()?;
    }
    fs::rename(root, &folder)?;
    Ok(folder)
}

/// Installs conda-forge packages that Debian 12 lacks, and returns the folder of their programs.
pub fn from_conda(name: &str, packages: &str) -> Result<PathBuf> {
    let prefix = cache_dir(name)?;
    if !prefix.join("bin").exists() {
        ensure!(on_path("micromamba"), "this task needs micromamba, for {packages}; install it");
        let mut create = Command::new("micromamba");
        create.args(["create", "-y", "-q", "-c", "conda-forge", "-p"]).arg(&prefix);
        create.args(packages.split_whitespace()).run()?;
    }
    Ok(prefix.join("bin"))
}

/// Installs each Python that Debian 12 lacks and tracer knows, and one that is too old. Returns their
/// versions and programs.
pub fn pythons() -> Result<Vec<(&'static str, PathBuf)>> {
    let install = |version| {
        let folder = from_conda(&format!("python{version}"), &format!("python={version}"))?;
        Ok((version, folder.join("python3")))
    };
    ["3.8", "3.9", "3.10", "3.12", "3.13", "3.14"].into_iter().map(install).collect()
}

/// Installs allocators that are newer than Debian 12's, and returns the folder of their libraries.
pub fn newer_allocators() -> Result<PathBuf> {
    Ok(from_conda("allocators", "mimalloc=3.4 gperftools=2.18")?.with_file_name("lib"))
}

/// Installs the tools that check the HTML report, and returns the folder of their programs.
pub fn for_the_page() -> Result<PathBuf> {
    if !on_path("npm") {
        install("npm")?;
    }
    let folder = workspace().join("tests/page");
    let modified = |name| fs::metadata(folder.join(name)).and_then(|it| it.modified()).ok();
    if modified("node_modules/.package-lock.json") < modified("package-lock.json") {
        Command::new("npm").args(["ci", "--ignore-scripts"]).current_dir(&folder).run()?;
    }
    Ok(folder.join("node_modules/.bin"))
}
