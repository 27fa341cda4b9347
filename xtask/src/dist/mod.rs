//! Packs the static binary and its documents as a tarball and a Debian package, and the binary alone as
//! a container image.

mod image;
pub mod install_check;
mod notices;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    arch::Arch,
    packages,
    shell::{Run, target_dir, tool, workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOCUMENTS: &str =
    "README.md ARCHITECTURE.md SECURITY.md LICENSE-APACHE LICENSE-MIT docs deploy";

/// The package conflicts with pvm-dev, which also installs a `/usr/bin/tracer`.
const CONTROL: &str = "\
Package: tracer
Maintainer: The tracer contributors
Section: devel
Priority: optional
Conflicts: pvm-dev
Description: memory tracer for the process that keeps growing
 Says where a process's memory went, and names the stacks and threads
 responsible. It works on ordinary optimised programs, running or not yet
 started.
";

pub struct Archives {
    pub tarball: PathBuf,
    pub deb: PathBuf,
    pub image: PathBuf,
}

/// Returns the archives for this machine.
pub fn build() -> Result<Archives> {
    packages::install(packages::DIST)?;
    let folder = target_dir().join("dist");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let (time, mut names) = (source_date()?, Vec::new());
    // An aarch64 machine builds only for itself.
    for arch in Arch::ALL.into_iter().filter(|&it| it == Arch::HOST || it == Arch::Aarch64) {
        let scratch = tempfile::tempdir()?;
        let root = scratch.path();
        stage(arch, &root.join("usr"))?;
        names.extend([tarball(arch, root, &time, &folder)?, deb(arch, root, &time, &folder)?]);
        names.push(image::write(arch, &root.join("usr/bin"), &time, &folder)?);
    }
    fs::write(folder.join("SHA256SUMS"), tool("sha256sum", &folder).args(&names).read()?)?;
    names.iter().for_each(|name| println!("{}", folder.join(name).display()));
    Ok(Archives {
        tarball: folder.join(&names[0]),
        deb: folder.join(&names[1]),
        image: folder.join(&names[2]),
    })
}

/// The time that every packed file gets, in seconds since 1970.
fn source_date() -> Result<String> {
    let of_commit = |_| tool("git log -1 --format=%ct", workspace()).read();
    Ok(env::var("SOURCE_DATE_EPOCH").or_else(of_commit)?.trim().to_owned())
}

/// Lays out the files that both archives contain, relative to a prefix such as `/usr/local`.
fn stage(arch: Arch, prefix: &Path) -> Result<()> {
    let (built, tracer) = (arch.build_tracer()?, &Arch::HOST.build_tracer()?);
    fs::create_dir_all(prefix.join("bin"))?;
    tool(&arch.tool("strip --remove-section=.comment -o bin/tracer"), prefix).arg(built).run()?;
    Command::new(tracer).arg("man").arg(prefix.join("share/man/man1")).run()?;
    tool("gzip --best --no-name --recursive share/man", prefix).run()?;
    for (shell, folder, name) in [
        ("bash", "share/bash-completion/completions", "tracer"),
        ("fish", "share/fish/vendor_completions.d", "tracer.fish"),
        ("zsh", "share/zsh/site-functions", "_tracer"),
    ] {
        let script = Command::new(tracer).args(["completions", shell]).read()?;
        fs::create_dir_all(prefix.join(folder))?;
        fs::write(prefix.join(folder).join(name), script)?;
    }
    let documents = prefix.join("share/doc/tracer");
    fs::create_dir_all(&documents)?;
    let tracked = tool(&format!("git ls-files {DOCUMENTS}"), workspace()).read()?;
    tool("cp --parents -t", workspace()).arg(&documents).args(tracked.lines()).run()?;
    notices::write(arch, &documents)
}

/// Makes modes and times independent of the umask and the clock.
fn normalize_metadata(root: &Path, time: &str) -> Result<()> {
    tool("chmod -R u=rwX,go=rX,a-s .", root).run()?;
    tool(&format!("find . -exec touch --date=@{time} {{}} +"), root).run()
}

fn tarball(arch: Arch, root: &Path, time: &str, folder: &Path) -> Result<String> {
    let top = format!("tracer-{VERSION}-{}-linux", arch.name());
    let name = format!("{top}.tar.gz");
    normalize_metadata(root, time)?;
    tool("tar --create --format=gnu --sort=name --owner=root:0 --group=root:0", root)
        .args(["--use-compress-program=gzip --best --no-name", "--file"])
        .arg(folder.join(&name))
        .args([&format!("--transform=s/^usr/{top}/"), "usr"])
        .run()?;
    Ok(name)
}

fn deb(arch: Arch, root: &Path, time: &str, folder: &Path) -> Result<String> {
    // A hyphen would sort a pre-release after its release.
    let version = VERSION.replace('-', "~");
    let arch = arch.debian_name();
    let name = format!("tracer_{version}_{arch}.deb");
    tool("mv site-functions vendor-completions", root.join("usr/share/zsh")).run()?;
    let listing = tool("find usr -type f", root).read()?;
    let mut files: Vec<_> = listing.lines().collect();
    files.sort_unstable();
    let kibibytes = |file| Ok(fs::metadata(root.join(file))?.len().div_ceil(1024));
    let size = files.iter().map(kibibytes).sum::<Result<u64>>()?;
    fs::create_dir(root.join("DEBIAN"))?;
    fs::write(root.join("DEBIAN/md5sums"), tool("md5sum", root).args(&files).read()?)?;
    let control =
        format!("{CONTROL}Architecture: {arch}\nVersion: {version}\nInstalled-Size: {size}\n");
    fs::write(root.join("DEBIAN/control"), control)?;
    normalize_metadata(root, time)?;
    tool("dpkg-deb --root-owner-group -Zxz --build .", root)
        .arg(folder.join(&name))
        .env("SOURCE_DATE_EPOCH", time)
        .read()?;
    Ok(name)
}
