//! aarch64: system calls, registers, DWARF register numbers and hand-written code.

use std::arch::asm;

use tracer_common::arch::CALLEE_SAVED_REGISTERS;

use super::{ProbeTestCode, TrappedSyscall, test_code};

pub static GATE_LIBRARY: &[u8] = include_bytes!("libtracer_gate-aarch64.so");
pub const ELF_MACHINE: u16 = object::elf::EM_AARCH64;
pub const SECCOMP_ARCH: seccompiler::TargetArch = seccompiler::TargetArch::aarch64;

/// The note types of the vector registers, in ptrace and in a core.
pub const VECTOR_REGISTER_SETS: [u32; 1] = [object::elf::NT_PRFPREG];
/// 32 registers of two words, and the status.
pub const VECTOR_STATE_WORDS: usize = 66;

/// The start of the kernel's `pt_regs`, in words.
pub mod saved {
    pub const WORDS: usize = 36;
    pub const SYSCALL: usize = 35;
    pub const ARGUMENTS: [usize; 6] = [34, 1, 2, 3, 4, 5];
    pub const STACK_POINTER: usize = 31;
    pub const FRAME_POINTER: usize = 29;
    pub const LINK: Option<usize> = Some(30);
}

/// ptrace does not show the kernel's copy of that argument.
pub const RESULT_REPLACES_FIRST_ARGUMENT: bool = true;

pub const OLD_WAIT_SYSCALLS: [(i64, i64); 0] = [];

/// How call frame information describes a stack frame.
pub mod dwarf {
    use gimli::{AArch64, Register, Vendor};

    pub const STACK_POINTER: Register = AArch64::SP;
    pub const FRAME_POINTER: Register = AArch64::X29;
    pub const RETURN_ADDRESS: Register = AArch64::X30;
    /// It has an instruction that says where a return address is signed.
    pub const VENDOR: Vendor = Vendor::AArch64;
    pub const HAS_LINK_REGISTER: bool = true;

    /// A PLT has no frame.
    pub fn plt_frame_bytes(_expression: &[u8], _address: u64) -> Option<u64> {
        None
    }
}

pub const PATH_SYSCALLS: &[libc::c_long] =
    &[libc::SYS_openat, libc::SYS_newfstatat, libc::SYS_statx];

impl<'a> TrappedSyscall<'a> {
    /// `context` is the third argument of the `SIGSYS` handler.
    pub fn from_context(context: &'a mut libc::ucontext_t) -> Self {
        let registers: &mut [i64] = bytemuck::cast_slice_mut(&mut context.uc_mcontext.regs);
        let (number, arguments) = (registers[8], std::array::from_fn(|index| registers[index]));
        Self { number, arguments, result: &mut registers[0] }
    }
}

/// The kernel's name for the clock source that [`cpu_counter`] reads.
pub const CPU_COUNTER_NAME: &str = "arch_sys_counter";

/// The virtual counter, read after all earlier loads. It returns once the counter has moved on, so later
/// loads see whatever was published before any other reading of this value.
#[expect(unsafe_code)]
pub fn cpu_counter() -> u64 {
    let counter;
    // SAFETY: Linux lets every process read this register, and the instructions change nothing.
    unsafe {
        asm!(
            "dsb ishld; isb; mrs {0}, cntvct_el0",
            "2: isb; mrs {1}, cntvct_el0; cmp {0}, {1}; b.eq 2b; isb",
            out(reg) counter, out(reg) _, options(nostack),
        );
    }
    counter
}

/// A saved return address without its pointer authentication code, which has the same bits in every
/// process of the machine.
#[inline]
#[expect(unsafe_code)]
pub fn code_address(mut saved: u64) -> u64 {
    // SAFETY: `xpaclri` changes only `lr`, and is a no-op on a CPU without pointer authentication.
    unsafe { asm!("hint #7", inout("lr") saved, options(pure, nomem, nostack, preserves_flags)) };
    saved
}

/// A stopped tracee's registers.
#[derive(Clone, Copy)]
pub struct Registers {
    general: libc::user_regs_struct,
    syscall: i64,
}

impl Registers {
    /// `read_set` reads another set of the tracee's registers.
    pub(crate) fn new(
        general: libc::user_regs_struct,
        read_set: impl FnOnce(u32) -> Option<Vec<u64>>,
    ) -> Self {
        let number =
            read_set(object::elf::NT_ARM_SYSTEM_CALL).and_then(|words| words.first().copied());
        Self { general, syscall: number.map_or(-1, |number| (number as i32).into()) }
    }

    pub(crate) fn for_ptrace(self) -> libc::user_regs_struct {
        self.general
    }

    /// The number of the system call that the tracee is in. At a stop for a signal it is in none.
    pub fn syscall(&self) -> i64 {
        self.syscall
    }

    pub fn argument(&self, index: usize) -> u64 {
        self.general.regs[index]
    }

    pub fn result(&self) -> i64 {
        self.general.regs[0] as i64
    }

    pub fn ip(&self) -> u64 {
        self.general.pc
    }

    pub fn sp(&self) -> u64 {
        self.general.sp
    }

    /// The registers that can hold an address of data.
    pub fn general(&self) -> Vec<u64> {
        [&self.general.regs[..], &[self.sp()]].concat()
    }

    /// The general registers that a function must preserve for its caller, padded with zeros.
    pub fn callee_saved(&self) -> [u64; CALLEE_SAVED_REGISTERS] {
        std::array::from_fn(|index| self.general.regs[19..30].get(index).copied().unwrap_or(0))
    }

    /// The registers that a remote system call overwrites, in the order in which the gate restores
    /// them.
    pub fn clobbered_by_syscall(&self) -> [u64; 10] {
        std::array::from_fn(|index| if index < 9 { self.general.regs[index] } else { self.ip() })
    }

    /// Moves the tracee to another instruction.
    pub fn at(mut self, ip: u64) -> Self {
        self.general.pc = ip;
        self
    }

    /// Like [`Self::at`], with two arguments for the function there.
    pub fn calling(mut self, function: u64, arguments: [u64; 2]) -> Self {
        self.general.regs[..2].copy_from_slice(&arguments);
        self.at(function)
    }

    /// The kernel rewinds an interrupted system call before it stops the tracee.
    pub fn resumed(self) -> Self {
        self
    }

    /// Whether this is a system call's entry stop. The kernel shows that in `x7`.
    pub fn is_entering(&self) -> bool {
        self.general.regs[7] == 0
    }

    /// At a stop for a signal: the system call that has just returned. `peek` reads the tracee's memory.
    pub(crate) fn returned_syscall(&self, peek: impl FnOnce(u64) -> Option<u64>) -> Option<i64> {
        const SVC: u32 = 0xd400_0001;
        (peek(self.ip().wrapping_sub(4))? as u32 == SVC).then_some(self.general.regs[8] as i64)
    }

    pub fn returning(mut self, result: i64) -> Self {
        self.general.regs[0] = result as u64;
        self
    }

    /// Makes that call start again, even after a signal handler.
    pub(crate) fn restarting(self, first_argument: u64) -> Self {
        self.returning(first_argument as i64).at(self.ip().wrapping_sub(4))
    }
}

impl ProbeTestCode {
    /// Functions whose first instruction the kernel emulates. Their bodies differ so that no linker
    /// folds them into one.
    pub const EMULATED: [Self; 4] = [
        test_code!("adr x9, ."),
        test_code!("adr x10, ."),
        test_code!("adr x11, ."),
        test_code!("adr x12, ."),
    ];
    /// A function whose first instruction the kernel has to single-step.
    pub const STEPPED: Self = test_code!("mov x9, x0");
}

/// Starts to bring the memory at an address into the CPU's cache.
#[inline(always)]
#[expect(unsafe_code)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    }
}
