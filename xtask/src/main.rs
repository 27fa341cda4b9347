//! Development tasks. Each installs the packages that it needs, as root or through sudo.

mod arch;
mod bench;
mod check;
mod dist;
mod ebpf;
mod fuzz;
mod gate;
mod layers;
mod licences;
mod manifests;
mod packages;
mod programs;
mod shell;
mod suite;
mod verdicts;
mod vm;

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use clap::Parser;

use crate::{
    arch::Arch,
    shell::{Run, on_path},
    suite::{RunOptions, Suite},
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Trace a bundled program that leaks, and print the report
    Demo,
    /// Run the linters and all tests, here and in QEMU
    Test {
        #[command(flatten)]
        options: RunOptions,
        /// Run only these live tests or modules of them, and not in QEMU
        names: Vec<String>,
    },
    /// Run the formatters' checks and the linters
    Lint,
    /// Run the live tests in QEMU, on older kernels and on aarch64
    Vm {
        /// Boot only these guests
        #[arg(long, value_parser = vm::GUESTS.map(|it| it.name))]
        guest: Vec<String>,
        /// Run only these live tests or modules of them
        names: Vec<String>,
    },
    /// Measure tracer beside its peers
    Bench {
        #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        /// Compare with this tracer binary instead of the peers, in the `gate` and `loops` parts
        #[arg(long, value_name = "PATH")]
        baseline: Option<PathBuf>,
        /// Run only these parts
        parts: Vec<bench::Part>,
    },
    /// Measure the verdicts on workloads that are known to be healthy or growing
    Verdicts(verdicts::Options),
    /// Measure the agent while processes start and exit, with eleven times as many threads
    Soak {
        #[arg(long, default_value_t = 10_000)]
        processes: u32,
    },
    /// Run the fuzz targets
    Fuzz {
        /// How long to run each target
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100_000))]
        minutes: u32,
        /// Run only these targets
        #[arg(value_parser = fuzz::TARGETS)]
        targets: Vec<String>,
    },
    /// Build the static binary that deploy/Containerfile takes
    Static {
        /// For this architecture, and not for this machine's
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Make each architecture's tarball, Debian package and container image in target/dist
    Dist {
        /// Then install tracer in each documented way, and trace a leak with each installation
        #[arg(long)]
        check: bool,
    },
    /// Have a real kube-apiserver and Compose check the files in deploy/
    Manifests,
    /// Rebuild the committed eBPF objects
    BuildEbpf {
        /// Only check that the committed object matches its source
        #[arg(long)]
        check: bool,
    },
    /// Rebuild the committed libraries of the gate
    BuildGate,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => demo(),
        Task::Test { options, names } if names.is_empty() => check::everything(options.thorough),
        Task::Test { options, names } => {
            let suite = Suite::build()?;
            suite.run(&suite.select(&names)?, options)
        }
        Task::Lint => check::lint_rust().and_then(|()| check::lint_others()),
        Task::Vm { guest: wanted, names } => {
            let guests = vm::GUESTS
                .iter()
                .filter(|it| wanted.is_empty() || wanted.iter().any(|name| name == it.name));
            let selectors = |guest: &vm::Guest| match names.is_empty() {
                true => guest.tests.to_vec(),
                false => names.iter().map(String::as_str).collect(),
            };
            check::in_guests(
                &Suite::build()?,
                None,
                guests.map(|guest| (guest, selectors(guest))).collect(),
            )
        }
        Task::Bench { rounds, baseline: None, parts } => bench::run(rounds, &parts),
        Task::Bench { rounds, baseline: Some(baseline), parts } => {
            bench::baseline::run(rounds, &baseline, &parts)
        }
        Task::Verdicts(options) => verdicts::run(&options),
        Task::Soak { processes } => bench::soak::run(processes),
        Task::Fuzz { minutes, targets } => fuzz::run(minutes, &targets),
        Task::Static { arch } => {
            arch.unwrap_or(Arch::HOST).build_tracer().map(|path| println!("{}", path.display()))
        }
        Task::Dist { check: true } => dist::install_check::run(),
        Task::Dist { check: false } => dist::build().map(drop),
        Task::Manifests => manifests::check(),
        Task::BuildEbpf { check: true } => ebpf::check(),
        Task::BuildEbpf { check: false } => ebpf::build(),
        Task::BuildGate => gate::build(),
    }
}

fn demo() -> Result<()> {
    if !on_path("gcc") {
        packages::install(packages::COMPILER)?;
    }
    let (tracer, demo) = (Arch::HOST.build_tracer()?, programs::build_plain("demo")?);
    Command::new(tracer).args(["run", "--no-record", "--"]).arg(demo).run()
}
