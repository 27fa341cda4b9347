//! Runs the live tests in QEMU on older kernels.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    check::Suite,
    packages,
    shell::{Run, workspace},
};

pub const KERNELS: [&str; 2] = ["6.1", "6.12"];

/// The tests of these modules do not depend on the kernel, or need programs too large to emulate.
const HOST_ONLY: [&str; 3] = ["formats::", "real_programs::", "statistics::"];

/// What the tests run or load besides their own programs.
const SYSTEM_FILES: [&str; 7] = [
    "/bin/busybox",
    "/usr/bin/unshare",
    "/lib/ld-musl-x86_64.so.1",
    "/lib/x86_64-linux-gnu/libgcc_s.so.1",
    "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2",
    "/usr/lib/x86_64-linux-gnu/libmimalloc.so.2",
    "/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4",
];
const TIME_LIMIT: &str = "900";

pub fn run(suite: &Suite, only: Option<&str>, filters: &[String]) -> Result<()> {
    packages::install(packages::GUESTS)?;
    let scratch = tempfile::tempdir()?;
    let initramfs = pack(suite, scratch.path())?;
    let kernels = KERNELS.into_iter().filter(|&kernel| only.is_none_or(|only| only == kernel));
    let kernels =
        kernels.map(|version| Ok((version, image(version)?))).collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let guests = kernels
            .iter()
            .map(|(version, image)| scope.spawn(|| boot(version, image, &initramfs, filters)));
        guests.collect::<Vec<_>>().into_iter().try_for_each(|guest| guest.join().expect("no panic"))
    })
}

fn image(version: &str) -> Result<PathBuf> {
    let pattern =
        format!(r"^linux-image-{}\.[0-9][-+.0-9deb]*-cloud-amd64$", version.replace('.', r"\."));
    let boot = packages::unpacked(&format!("linux-{version}"), &[&pattern])?.join("boot");
    let mut files = fs::read_dir(boot)?.filter_map(|entry| Some(entry.ok()?.path()));
    files
        .find(|path| path.to_string_lossy().contains("vmlinuz"))
        .context("the package holds no kernel")
}

fn pack(suite: &Suite, scratch: &Path) -> Result<PathBuf> {
    let root = scratch.join("root");
    for folder in ["busybox", "dev", "proc", "sys", "tmp", "usr/lib/debug", "work"] {
        fs::create_dir_all(root.join(folder))?;
    }
    let place = |from: &Path, to: &str| -> Result<()> {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().context("no folder")?)?;
        fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
    };
    place(&workspace().join("xtask/guest-init.sh"), "init")?;
    place(&suite.tracer, "work/tracer")?;
    Command::new("objcopy")
        .arg("--strip-all")
        .arg(&suite.tests)
        .arg(root.join("work/tests"))
        .run()?;
    Command::new("cp").arg("-r").arg(&suite.programs).arg(root.join("work/programs")).run()?;
    let users = [&suite.tracer, &suite.tests, &suite.programs.join("operators")];
    let libraries = Command::new("ldd")
        .args(users)
        .args(&SYSTEM_FILES[1..2])
        .args(&SYSTEM_FILES[3..])
        .read()?;
    let libraries =
        libraries.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    SYSTEM_FILES.into_iter().chain(libraries).try_for_each(|file| place(Path::new(file), file))?;
    let script = "find . | cpio --quiet --create --format=newc > ../initramfs";
    Command::new("sh").args(["-c", script]).current_dir(&root).run()?;
    Ok(scratch.join("initramfs"))
}

fn boot(version: &str, image: &Path, initramfs: &Path, filters: &[String]) -> Result<()> {
    let arguments = HOST_ONLY.map(|module| format!("--skip={module}")).join(" ");
    let line = format!(
        "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off -- {arguments} {}",
        filters.join(" ")
    );
    let mut guest = Command::new("timeout")
        .args([
            "--foreground",
            TIME_LIMIT,
            "qemu-system-x86_64",
            "-accel",
            "tcg",
            "-cpu",
            "max,la57=off",
            "-smp",
            "2",
            "-m",
            "2G",
        ])
        .args([
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-no-reboot",
            "-append",
            &line,
        ])
        .args(["-kernel".as_ref(), image, "-initrd".as_ref(), initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut passed = false;
    for line in BufReader::new(guest.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == "guest status: 0";
        println!("[{version}] {line}");
    }
    guest.wait()?;
    ensure!(passed, "the tests failed on Linux {version}");
    Ok(())
}
