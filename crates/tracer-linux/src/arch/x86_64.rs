//! x86-64: system calls, registers, DWARF register numbers and hand-written code.

use super::{ProbeTestCode, TrappedSyscall, test_code};

pub static GATE_LIBRARY: &[u8] = include_bytes!("libtracer_gate-x86_64.so");
pub const ELF_MACHINE: u16 = object::elf::EM_X86_64;
pub const SECCOMP_ARCH: seccompiler::TargetArch = seccompiler::TargetArch::x86_64;

// The kernel's internal error numbers for an interrupted system call. Only a ptracer sees them.
const ERESTARTSYS: i64 = 512;
const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;

/// The note types of the vector registers, in ptrace and in a core: the fullest first.
pub const VECTOR_REGISTER_SETS: [u32; 2] = [object::elf::NT_X86_XSTATE, object::elf::NT_PRFPREG];
/// The XSAVE area up to the end of the AVX-512 registers.
pub const VECTOR_STATE_WORDS: usize = 2688 / 8;

/// The kernel's `pt_regs`, in words.
pub mod saved {
    pub const WORDS: usize = 21;
    pub const SYSCALL: usize = 15;
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
    pub const STACK_POINTER: usize = 19;
    pub const FRAME_POINTER: usize = 4;
    pub const LINK: Option<usize> = None;
}

/// Whether a system call's first argument is gone from the registers once it has a result.
pub const RESULT_REPLACES_FIRST_ARGUMENT: bool = false;

/// The calls that newer architectures lack, each with the call that replaces it.
pub const OLD_WAIT_SYSCALLS: [(i64, i64); 4] = [
    (libc::SYS_poll, libc::SYS_ppoll),
    (libc::SYS_select, libc::SYS_pselect6),
    (libc::SYS_pause, libc::SYS_rt_sigsuspend),
    (libc::SYS_epoll_wait, libc::SYS_epoll_pwait),
];

/// How call frame information describes a stack frame.
pub mod dwarf {
    use gimli::{Register, Vendor, X86_64};

    pub const STACK_POINTER: Register = X86_64::RSP;
    pub const FRAME_POINTER: Register = X86_64::RBP;
    pub const RETURN_ADDRESS: Register = X86_64::RA;
    pub const VENDOR: Vendor = Vendor::Default;
    /// Whether a return address that has no rule is still in a register.
    pub const HAS_LINK_REGISTER: bool = false;

    /// The size of the frame at `address`, for the one expression that linkers write for a PLT:
    /// `rsp + 8 + (((rip & 15) >= N) << 3)`.
    pub fn plt_frame_bytes(expression: &[u8], address: u64) -> Option<u64> {
        match *expression {
            [0x77, 8, 0x80, 0, 0x3f, 0x1a, literal @ 0x30..=0x3f, 0x2a, 0x33, 0x24, 0x22] => {
                Some(if address % 16 >= u64::from(literal - 0x30) { 16 } else { 8 })
            }
            _ => None,
        }
    }
}

/// The system calls that open or stat a file by path. Older C libraries make the first two.
pub const PATH_SYSCALLS: &[libc::c_long] =
    &[libc::SYS_open, libc::SYS_stat, libc::SYS_openat, libc::SYS_newfstatat, libc::SYS_statx];

impl<'a> TrappedSyscall<'a> {
    /// `context` is the third argument of the `SIGSYS` handler.
    pub fn from_context(context: &'a mut libc::ucontext_t) -> Self {
        let registers = &mut context.uc_mcontext.gregs;
        let arguments = [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX, libc::REG_R10, libc::REG_R8];
        let arguments = arguments.map(|register| registers[register as usize]);
        let at_cwd = [libc::AT_FDCWD.into(), arguments[0], arguments[1], 0, 0];
        let result = &mut registers[libc::REG_RAX as usize];
        match *result {
            libc::SYS_open => Self { number: libc::SYS_openat, arguments: at_cwd, result },
            libc::SYS_stat => Self { number: libc::SYS_newfstatat, arguments: at_cwd, result },
            number => Self { number, arguments, result },
        }
    }
}

/// The kernel's name for the clock source that [`cpu_counter`] reads.
pub const CPU_COUNTER_NAME: &str = "tsc";

/// The time stamp counter, read after all earlier loads and before all later ones.
#[expect(unsafe_code)]
pub fn cpu_counter() -> u64 {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};
    // SAFETY: every x86-64 processor has these instructions, and they change nothing.
    unsafe {
        _mm_lfence();
        let counter = _rdtsc();
        _mm_lfence();
        counter
    }
}

/// A saved return address, as an address of code.
pub fn code_address(saved: u64) -> u64 {
    saved
}

/// A stopped tracee's registers.
#[derive(Clone, Copy)]
pub struct Registers(libc::user_regs_struct);

impl Registers {
    /// `read_set` reads another set of the tracee's registers.
    pub(crate) fn new(
        general: libc::user_regs_struct,
        _read_set: impl FnOnce(u32) -> Option<Vec<u64>>,
    ) -> Self {
        Self(general)
    }

    pub(crate) fn for_ptrace(self) -> libc::user_regs_struct {
        self.0
    }

    /// The number of the system call that the tracee is in or is returning from.
    pub fn syscall(&self) -> i64 {
        self.0.orig_rax as i64
    }

    pub fn argument(&self, index: usize) -> u64 {
        let registers = &self.0;
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9]
            [index]
    }

    pub fn result(&self) -> i64 {
        self.0.rax as i64
    }

    pub fn ip(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    /// The registers that can hold an address of data.
    pub fn general(&self) -> Vec<u64> {
        let it = &self.0;
        let named = [it.rax, it.rbx, it.rcx, it.rdx, it.rsi, it.rdi, it.rbp, it.rsp];
        let numbered = [it.r8, it.r9, it.r10, it.r11, it.r12, it.r13, it.r14, it.r15];
        [&named[..], &numbered, &[it.fs_base, it.gs_base]].concat()
    }

    /// The registers that a function must preserve for its caller.
    pub fn callee_saved(&self) -> [u64; 6] {
        let registers = &self.0;
        [registers.rbx, registers.rbp, registers.r12, registers.r13, registers.r14, registers.r15]
    }

    /// The registers that a remote system call overwrites, in the order in which the gate restores
    /// them.
    pub fn clobbered_by_syscall(&self) -> [u64; 10] {
        let registers = &self.0;
        [
            registers.rax,
            registers.rdi,
            registers.rsi,
            registers.rdx,
            registers.r10,
            registers.r8,
            registers.r9,
            registers.rcx,
            registers.r11,
            registers.rip,
        ]
    }

    /// Moves the tracee to another instruction, outside any system call.
    pub fn at(mut self, ip: u64) -> Self {
        (self.0.rip, self.0.orig_rax) = (ip, u64::MAX);
        self
    }

    /// Like [`Self::at`], with two arguments for the function there.
    pub fn calling(mut self, function: u64, arguments: [u64; 2]) -> Self {
        [self.0.rdi, self.0.rsi] = arguments;
        self.at(function)
    }

    /// The registers as the kernel would leave them on its return to user space: an interrupted
    /// system call is rewound, so that it runs again.
    pub fn resumed(self) -> Self {
        const SYSCALL_LEN: u64 = 2;
        let call = match self.result().wrapping_neg() {
            _ if self.syscall() < 0 => return self,
            ERESTARTSYS..=ERESTARTNOHAND => self.syscall(),
            ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall,
            _ => return self.at(self.ip()),
        };
        self.returning(call).at(self.ip().wrapping_sub(SYSCALL_LEN))
    }

    /// Whether this is a system call's entry stop. The kernel presets the result to `ENOSYS` there.
    pub fn is_entering(&self) -> bool {
        self.0.rax as i64 == -i64::from(libc::ENOSYS)
    }

    /// At a stop for a signal: the system call that has just returned. `peek` reads the tracee's memory.
    pub(crate) fn returned_syscall(&self, _peek: impl FnOnce(u64) -> Option<u64>) -> Option<i64> {
        Some(self.syscall()).filter(|&number| number >= 0)
    }

    pub fn returning(mut self, result: i64) -> Self {
        self.0.rax = result as u64;
        self
    }

    /// Makes that call start again. The kernel lets it fail after all if a signal handler runs.
    pub(crate) fn restarting(self, _first_argument: u64) -> Self {
        self.returning(-ERESTARTNOHAND)
    }
}

impl ProbeTestCode {
    /// Functions whose first instruction the kernel emulates. Their bodies differ so that no linker
    /// folds them into one.
    pub const EMULATED: [Self; 4] = [
        test_code!("push rax", "pop rax"),
        test_code!("push rcx", "pop rcx"),
        test_code!("push rdx", "pop rdx"),
        test_code!("push rsi", "pop rsi"),
    ];
    /// A function whose first instruction the kernel has to single-step.
    pub const STEPPED: Self = test_code!("test rdi, rdi");
}

/// Starts to bring the memory at an address into the CPU's cache.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch<T>(address: *const T) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
