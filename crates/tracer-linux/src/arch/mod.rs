//! Everything in this crate that depends on the processor. A port adds one file that defines the
//! names exported here.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
use x86_64 as native;

#[cfg(not(target_arch = "x86_64"))]
compile_error!("tracer supports only x86-64");

pub use native::{CPU_COUNTER_NAME, PAGE_SIZE, ProbeTestCode, Registers, cpu_counter};
pub(crate) use native::{
    ELF_MACHINE, HUGE_PAGE_SIZE, PATH_SYSCALLS, PageAligned, SECCOMP_ARCH, TrappedSyscall, dwarf,
    is_user_address,
};
