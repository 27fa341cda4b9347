//! Everything in this crate that depends on the processor. A port adds one file that defines the
//! names exported here.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
use x86_64 as native;

#[cfg(not(target_arch = "x86_64"))]
compile_error!("tracer supports only x86-64");

pub use native::{
    CPU_COUNTER_NAME, ELF_MACHINE, PAGE_SIZE, ProbeTestCode, Registers, VECTOR_REGISTER_SETS,
    cpu_counter, prefetch,
};
pub(crate) use native::{
    HUGE_PAGE_SIZE, OLD_WAIT_SYSCALLS, PATH_SYSCALLS, PageAligned, SECCOMP_ARCH, TrappedSyscall,
    VECTOR_STATE_WORDS, dwarf, is_user_address, saved,
};
