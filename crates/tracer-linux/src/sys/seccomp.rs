//! Seccomp filters on the system calls of the calling process.

use std::io;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::arch::SECCOMP_ARCH;

pub struct Filter(BpfProgram);

impl Filter {
    /// Applies `listed` to `syscalls` and `otherwise` to all others. A system call made through the
    /// ABI of another architecture kills the process.
    pub fn new(
        syscalls: &[libc::c_long],
        listed: SeccompAction,
        otherwise: SeccompAction,
    ) -> io::Result<Self> {
        let rules = syscalls.iter().map(|&number| (number, Vec::new())).collect();
        let filter = SeccompFilter::new(rules, otherwise, listed, SECCOMP_ARCH);
        filter.and_then(BpfProgram::try_from).map(Self).map_err(io::Error::other)
    }

    /// Also turns off core dumps. This does not allocate, so it is safe between `fork` and `exec`.
    pub fn install(&self) -> seccompiler::Result<()> {
        let _ = nix::sys::prctl::set_dumpable(false);
        seccompiler::apply_filter(&self.0)
    }
}
