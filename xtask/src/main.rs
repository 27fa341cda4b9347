//! Development tasks. Each installs what it needs, as root or through sudo.

mod bench;
mod check;
mod dist;
mod ebpf;
mod fuzz;
mod gate;
mod licences;
mod manifests;
mod packages;
mod programs;
mod shell;
mod vm;

use anyhow::Result;
use clap::Parser;

use crate::shell::{Run, as_root, build_tracer, on_path};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Trace a bundled program that leaks, and print the report
    Demo,
    /// Run the linters and all tests, here and in QEMU
    Test {
        /// Also the slow tests, every round of those that repeat, and all in QEMU: about an hour
        #[arg(long)]
        thorough: bool,
        /// Run only the live tests whose names contain one of these, and only here
        filters: Vec<String>,
    },
    /// Run the formatters' checks and the linters
    Lint,
    /// Run the live tests in QEMU on Debian's 6.1 and 6.12 kernels
    Vm {
        /// Only this kernel
        #[arg(long, value_parser = vm::KERNELS)]
        kernel: Option<String>,
        /// Only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Measure tracer beside its peers
    Bench {
        #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        /// Only these
        parts: Vec<bench::Part>,
    },
    /// Measure the agent while processes come and go, and eleven times as many threads
    Soak {
        #[arg(long, default_value_t = 10_000)]
        processes: u32,
    },
    /// Run the fuzz targets
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100_000))]
        minutes: u32,
        /// Only these
        #[arg(value_parser = fuzz::TARGETS)]
        targets: Vec<String>,
    },
    /// Build the static binary that deploy/Containerfile takes
    Static,
    /// Make the tarball and the Debian package in target/dist
    Dist {
        /// Then install tracer in every way, the package with dpkg, and trace a leak with each
        #[arg(long)]
        check: bool,
    },
    /// Have a real kube-apiserver and Compose check the files in deploy/
    Manifests,
    /// Rebuild the committed eBPF object
    BuildEbpf {
        /// Only check that it matches its source
        #[arg(long)]
        check: bool,
    },
    /// Rebuild the committed library of the gate
    BuildGate,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => demo(),
        Task::Test { thorough, filters } if filters.is_empty() => check::everything(thorough),
        Task::Test { thorough, filters } => check::Suite::build()?.run(&filters, thorough),
        Task::Lint => check::lint_rust().and_then(|()| check::lint_others()),
        Task::Vm { kernel, filters } => {
            vm::run(&check::Suite::build()?, kernel.as_deref(), &filters)
        }
        Task::Bench { rounds, parts } => bench::run(rounds, &parts),
        Task::Soak { processes } => bench::soak::run(processes),
        Task::Fuzz { minutes, targets } => fuzz::run(minutes, &targets),
        Task::Static => build_tracer().map(|path| println!("{}", path.display())),
        Task::Dist { check: true } => dist::trial::run(),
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
    let (tracer, demo) = (build_tracer()?, programs::build_plain("demo")?);
    as_root(tracer).args(["run", "--sample", "all", "--no-record", "--"]).arg(demo).run()
}
