//! The machine-level operations of the shared-memory gate on x86-64.

use core::arch::{asm, naked_asm};

use tracer_common::shm::{hook::Info, rule::Rule};

pub const RETURN_ADDRESS_BYTES: u64 = 8;
/// What a function that keeps a frame pointer has on the stack.
pub const FRAME_POINTER_RULE: Rule = Rule::plain(true, 16, 16).unwrap();
/// `AUDIT_ARCH_X86_64`, as a seccomp filter sees it.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// System call numbers.
pub mod nr {
    pub const CLOSE: u32 = 3;
    pub const POLL: u32 = 7;
    pub const MMAP: u32 = 9;
    pub const MUNMAP: u32 = 11;
    pub const BRK: u32 = 12;
    pub const RT_SIGACTION: u32 = 13;
    pub const RT_SIGPROCMASK: u32 = 14;
    pub const PWRITE: u32 = 18;
    pub const MREMAP: u32 = 25;
    pub const MADVISE: u32 = 28;
    pub const GETPID: u32 = 39;
    pub const SOCKET: u32 = 41;
    pub const CONNECT: u32 = 42;
    pub const SENDMSG: u32 = 46;
    pub const RECVMSG: u32 = 47;
    pub const EXECVE: u32 = 59;
    pub const EXIT: u32 = 60;
    pub const FCNTL: u32 = 72;
    pub const GETRLIMIT: u32 = 97;
    pub const PRCTL: u32 = 157;
    pub const ARCH_PRCTL: u32 = 158;
    pub const GETTID: u32 = 186;
    pub const FUTEX: u32 = 202;
    pub const CLOCK_GETTIME: u32 = 228;
    pub const EXIT_GROUP: u32 = 231;
    pub const TGKILL: u32 = 234;
    pub const OPENAT: u32 = 257;
    pub const READLINKAT: u32 = 267;
    pub const FACCESSAT: u32 = 269;
    pub const SECCOMP: u32 = 317;
    pub const EXECVEAT: u32 = 322;

    /// The calls that the gate cannot do without, and those whose failure it can handle.
    pub const NEEDED: [u32; 11] = [
        CLOSE,
        POLL,
        MMAP,
        MUNMAP,
        BRK,
        RT_SIGPROCMASK,
        GETPID,
        ARCH_PRCTL,
        GETTID,
        FUTEX,
        CLOCK_GETTIME,
    ];
    pub const MAY_FAIL: [u32; 15] = [
        PWRITE,
        MREMAP,
        MADVISE,
        SOCKET,
        CONNECT,
        SENDMSG,
        RECVMSG,
        FCNTL,
        PRCTL,
        TGKILL,
        OPENAT,
        READLINKAT,
        FACCESSAT,
        RT_SIGACTION,
        GETRLIMIT,
    ];
}

/// # Safety
/// The call must be sound with these arguments.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(number: u32, arguments: [u64; N]) -> i64 {
    let argument = |index| arguments.get(index).copied().unwrap_or(0u64);
    let mut result = i64::from(number);
    // SAFETY: the caller guarantees it.
    unsafe {
        asm!(
            "syscall",
            inout("rax") result, in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            out("rcx") _, out("r11") _, options(nostack),
        );
    }
    result
}

/// Whether [`thread_pointer`](super::thread_pointer) can be called.
pub fn has_thread_pointer() -> bool {
    const ARCH_GET_FS: u64 = 0x1003;
    let mut base = 0u64;
    // SAFETY: the call writes one word.
    unsafe { syscall(nr::ARCH_PRCTL, [ARCH_GET_FS, &raw mut base as u64]) };
    base != 0
}

/// The time stamp counter, read only after all earlier loads.
#[inline(always)]
pub fn cpu_counter() -> u64 {
    let (low, high): (u64, u64);
    // SAFETY: the instructions only read.
    unsafe { asm!("lfence; rdtsc", out("rax") low, out("rdx") high, options(nostack)) };
    high << 32 | low
}

#[inline(always)]
pub fn stack_pointer() -> u64 {
    let sp;
    // SAFETY: the instruction only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) sp, options(nomem, nostack, preserves_flags)) };
    sp
}

/// The registers of a frame that a walk needs.
#[derive(Clone, Copy)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
}

/// A hooked call's registers, as the hook's entry point has pushed them on the stack.
#[repr(C)]
pub struct Call {
    arguments: [u64; 6],
    pub result: u64,
    scratch: [u64; 2],
    pub hook: &'static Info,
    fp: u64,
    return_address: u64,
}

impl Call {
    /// How much of the stack a pool's function is taken to have its arguments in.
    pub const MAX_STACK_ARGUMENT_BYTES: u64 = 256;

    #[inline(always)]
    pub fn argument(&self, index: usize) -> u64 {
        self.arguments[index.min(5)]
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        self.arguments[index.min(5)] = value;
    }

    /// The frame that has made the call.
    #[inline(always)]
    pub fn caller(&self) -> Registers {
        let sp = &raw const self.return_address as u64 + RETURN_ADDRESS_BYTES;
        Registers { ip: self.return_address, sp, fp: self.fp }
    }

    /// Calls the unpatched function, and returns its result.
    ///
    /// # Safety
    /// The function must take only integer arguments in registers.
    #[inline(always)]
    pub unsafe fn forward(&self) -> u64 {
        type Function = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;
        // SAFETY: the caller guarantees the function's signature.
        let function = unsafe { core::mem::transmute::<u64, Function>(self.hook.original) };
        let [first, second, third, fourth, fifth, sixth] = self.arguments;
        function(first, second, third, fourth, fifth, sixth)
    }

    /// Calls the unpatched function with every register and a copy of its stack arguments, and keeps
    /// both registers of its result. The gate leaves vector registers alone, so those pass too.
    ///
    /// # Safety
    /// `stack_bytes` above the return address must be readable, and cover the stack arguments.
    pub unsafe fn forward_everything(&mut self, stack_bytes: u64) {
        // SAFETY: the code follows the calling convention on both sides.
        #[unsafe(naked)]
        extern "C" fn forward(call: &mut Call, words: u64, function: u64) {
            naked_asm!(
                ".cfi_startproc",
                "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
                "mov rbp, rsp; .cfi_def_cfa_register rbp",
                "push rdi; push rdx",
                "test sil, 1; jz 3f; push rax; jmp 3f",
                "2: push qword ptr [rdi + {size} + 8 * rsi]",
                "3: sub rsi, 1; jae 2b",
                "mov rsi, [rdi + 8]; mov rdx, [rdi + 16]; mov rcx, [rdi + 24]; mov r8, [rdi + 32]",
                "mov r9, [rdi + 40]; mov rax, [rdi + 48]; mov r10, [rdi + 56]; mov rdi, [rdi]",
                "call [rbp - 16]",
                "mov rdi, [rbp - 8]; mov [rdi + 48], rax; mov [rdi + 16], rdx",
                "leave; .cfi_def_cfa rsp, 8",
                "ret",
                ".cfi_endproc",
                size = const size_of::<Call>(),
            )
        }
        forward(self, stack_bytes / 8, self.hook.original);
    }
}
