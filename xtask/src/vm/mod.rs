//! Runs the live tests in QEMU, on older kernels and on aarch64.

mod initramfs;
mod lists;

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub use self::initramfs::aarch64_system;
use crate::{
    arch::Arch,
    packages::{self, Archive},
    suite::Suite,
};

const TIMEOUT_SECONDS: &str = "3600";

pub struct Guest {
    pub name: &'static str,
    pub arch: Arch,
    version: &'static str,
    /// The end of the name of the kernel's package.
    flavour: &'static str,
    /// The release of Debian that has the kernel, if Debian 12 does not.
    release: Option<&'static str>,
    /// Its libraries are Debian 13's, which use pointer authentication and branch target identification.
    has_protected_libraries: bool,
    counts_instructions: bool,
    pub tests: &'static [&'static str],
    /// Those that run without `--thorough`.
    pub quick_tests: &'static [&'static str],
}

const X86_64: Guest = Guest {
    name: "6.1",
    arch: Arch::X86_64,
    version: "6.1",
    flavour: "cloud-amd64",
    release: None,
    has_protected_libraries: false,
    counts_instructions: false,
    tests: lists::KERNEL_TESTS,
    quick_tests: lists::QUICK_TESTS,
};

const AARCH64: Guest = Guest {
    name: "aarch64",
    arch: Arch::Aarch64,
    flavour: "cloud-arm64",
    tests: lists::AARCH64_TESTS,
    quick_tests: &[],
    ..X86_64
};

pub const GUESTS: [Guest; 6] = [
    X86_64,
    Guest { name: "6.12", version: "6.12", quick_tests: &[], ..X86_64 },
    AARCH64,
    Guest {
        name: "aarch64-16k",
        version: "6.12",
        flavour: "arm64-16k",
        has_protected_libraries: true,
        quick_tests: lists::QUICK_AARCH64_TESTS,
        ..AARCH64
    },
    Guest {
        name: "aarch64-counting",
        counts_instructions: true,
        tests: lists::TESTS_THAT_COUNT_INSTRUCTIONS,
        quick_tests: &[],
        ..AARCH64
    },
    // This is too old for tracer's eBPF programs.
    Guest {
        name: "5.10",
        version: "5.10",
        release: Some("bullseye"),
        tests: lists::TESTS_WITHOUT_EBPF,
        quick_tests: &[],
        ..X86_64
    },
];

/// A guest, and the full names of the tests to run in it.
pub struct Job<'a> {
    pub guest: &'a Guest,
    pub suite: &'a Suite,
    pub tests: Vec<String>,
}

/// Each guest takes one core, so two run at a time.
pub fn run(jobs: &[Job]) -> Result<()> {
    packages::install(packages::GUESTS)?;
    jobs.iter().try_for_each(|job| job.guest.download())?;
    let outcomes = jobs.chunks(2).flat_map(|pair| {
        std::thread::scope(|scope| {
            let guests: Vec<_> = pair.iter().map(|job| scope.spawn(|| job.run())).collect();
            Vec::from_iter(guests.into_iter().map(|guest| guest.join().expect("no panic")))
        })
    });
    Vec::from_iter(outcomes).into_iter().collect()
}

impl Job<'_> {
    fn run(&self) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        self.guest.boot(&initramfs::pack(self, scratch.path())?)
    }
}

impl Guest {
    pub fn download(&self) -> Result<()> {
        self.kernel()?;
        initramfs::unpacked_packages(self).map(drop)
    }

    pub fn kernel(&self) -> Result<PathBuf> {
        let Self { name, arch, version, flavour, release, .. } = *self;
        let pattern =
            format!(r"^linux-image-{}\.[0-9][-+.0-9deb]*-{flavour}$", version.replace('.', r"\."));
        let root = packages::unpacked_from(
            Archive { release, arch },
            &format!("linux-{name}"),
            &[&pattern],
        )?;
        let mut files =
            fs::read_dir(root.join("boot"))?.filter_map(|entry| Some(entry.ok()?.path()));
        files
            .find(|path| path.to_string_lossy().contains("vmlinuz"))
            .context("the package holds no kernel")
    }

    fn boot(&self, initramfs: &Path) -> Result<()> {
        let (machine, console) = match self.arch {
            Arch::X86_64 => ("-cpu max,la57=off", "ttyS0"),
            // The other way to compute authentication codes is many times slower.
            Arch::Aarch64 => ("-M virt -cpu max,pauth-impdef=on", "ttyAMA0"),
        };
        let mut guest = Command::new("timeout")
            .args(["--foreground", TIMEOUT_SECONDS, &format!("qemu-system-{}", self.arch.name())])
            .args(machine.split(' '))
            .args(self.counts_instructions.then_some(["-icount", "shift=2"]).into_iter().flatten())
            // With a host thread for each CPU, QEMU can run stale code while the kernel patches its own.
            .args("-accel tcg,thread=single -smp 2 -m 2G -nic none -display none -serial stdio -no-reboot".split(' '))
            .args(["-append", &format!("console={console} quiet loglevel=3 panic=-1 mitigations=off")])
            .args(["-kernel".as_ref(), &*self.kernel()?, "-initrd".as_ref(), initramfs])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut passed = false;
        for line in BufReader::new(guest.stdout.take().context("no output")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            passed |= line == "guest status: 0";
            println!("[{}] {line}", self.name);
        }
        guest.wait()?;
        ensure!(passed, "the tests failed in the guest {}", self.name);
        Ok(())
    }
}
