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

/// The tests whose outcome depends on the kernel. Each trace takes seconds under emulation.
const KERNEL_TESTS: &str = "events:: threads:: processes:: harm:: overload:: ::glibc_calls each_new_and_delete \
                            arrives_by_dlopen sampled_realloc deep_stack large_frame signal_frame \
                            searches:: leaked_mappings out_parameters that_is_given_back take_turns deleted_program every_end job_control kernel_without \
                            sampling_gate::children saved_pointers borrowed_thread wakes_a_preloaded crowd_of_threads";

/// The part of those that fits into the time that the whole check may take.
pub const QUICK_TESTS: &str = "oom_killed_leaves overload::frees_that sampling_gate::static_glibc waits_and_work \
                               kernel_without wakes_a_preloaded threads::attach_sees threads::gap_while \
                               threads::blocks_freed_after";

/// What the tests run or load besides their own programs. The first two need no library.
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

pub fn image(version: &str) -> Result<PathBuf> {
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
    for folder in ["busybox", "dev", "proc", "sys", "tmp", "usr/lib/debug", "suite"] {
        fs::create_dir_all(root.join(folder))?;
    }
    let place = |from: &Path, to: &str| -> Result<()> {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().context("no folder")?)?;
        fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
    };
    place(&workspace().join("xtask/guest-init.sh"), "init")?;
    place(&suite.tracer, "suite/tracer")?;
    Command::new("objcopy")
        .arg("--strip-all")
        .arg(&suite.tests)
        .arg(root.join("suite/tests"))
        .run()?;
    Command::new("cp").arg("-r").arg(&suite.programs).arg(root.join("suite/programs")).run()?;
    let users = [&suite.tests, &suite.programs.join("operators")];
    let libraries = Command::new("ldd").args(users).args(&SYSTEM_FILES[2..]).read()?;
    let libraries =
        libraries.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    SYSTEM_FILES.into_iter().chain(libraries).try_for_each(|file| place(Path::new(file), file))?;
    // Busybox's shell is static and stripped, so it could not be traced.
    std::os::unix::fs::symlink("dash", root.join("bin/sh"))?;
    let script = "find . | cpio --quiet --create --format=newc > ../initramfs";
    Command::new("sh").args(["-c", script]).current_dir(&root).run()?;
    Ok(scratch.join("initramfs"))
}

fn boot(version: &str, image: &Path, initramfs: &Path, filters: &[String]) -> Result<()> {
    let filters = if filters.is_empty() { KERNEL_TESTS.into() } else { filters.join(" ") };
    let line = format!("console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off -- {filters}");
    // With a host thread for each CPU, QEMU can run stale code while the kernel patches its own.
    let mut guest = Command::new("timeout")
        .args([
            "--foreground",
            TIME_LIMIT,
            "qemu-system-x86_64",
            "-accel",
            "tcg,thread=single",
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
