//! Everything in this crate that depends on the processor. Each architecture's file defines the names
//! exported here.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
compile_error!("tracer supports only x86-64 and aarch64");

use std::sync::LazyLock;

pub use native::{
    CPU_COUNTER_NAME, ELF_MACHINE, Registers, VECTOR_REGISTER_SETS, code_address, cpu_counter,
    prefetch,
};
pub(crate) use native::{
    GATE_LIBRARY, OLD_WAIT_SYSCALLS, PATH_SYSCALLS, RESULT_REPLACES_FIRST_ARGUMENT, SECCOMP_ARCH,
    VECTOR_STATE_WORDS, dwarf, saved,
};
use nix::unistd::{SysconfVar, sysconf};
pub use tracer_common::arch::MIN_PAGE_SIZE;

/// The size of this kernel's pages.
pub fn page_size() -> u64 {
    static SIZE: LazyLock<u64> = LazyLock::new(|| {
        sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(MIN_PAGE_SIZE, |size| size as u64)
    });
    *SIZE
}

/// The size of a transparent huge page, which is what one page of page table entries covers.
pub(crate) fn huge_page_size() -> u64 {
    page_size() / 8 * page_size()
}

/// False for the legacy vsyscall page, which `maps` lists but `pagemap` does not cover.
pub(crate) fn is_user_address(address: u64) -> bool {
    address >> 63 == 0
}

/// One of [`PATH_SYSCALLS`] that seccomp has trapped. `open` and `stat` are presented as the
/// equivalent `openat` and `newfstatat`.
pub(crate) struct TrappedSyscall<'a> {
    pub number: i64,
    pub arguments: [i64; 5],
    /// The register that the caller will read the return value from.
    pub result: &'a mut i64,
}

/// An empty function in our own executable, on which feature detection tests uprobes.
#[derive(Clone, Copy)]
pub struct ProbeTestCode(extern "C" fn());

macro_rules! test_code {
    ($($instruction:literal),*) => {{
        // SAFETY: each body leaves the stack and every callee-saved register as it found them.
        #[unsafe(naked)]
        extern "C" fn test_code() {
            std::arch::naked_asm!($($instruction,)* "ret")
        }
        Self(test_code)
    }};
}
use test_code;

impl ProbeTestCode {
    pub fn address(self) -> u64 {
        self.0 as usize as u64
    }

    pub fn call(self) {
        (self.0)()
    }
}
