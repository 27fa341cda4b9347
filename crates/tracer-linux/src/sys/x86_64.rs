//! Registers and hand-written code of x86-64.

use std::arch::naked_asm;

const ERESTARTSYS: i64 = 512;
const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;

/// How seccomp names this architecture.
pub(super) const AUDIT_ARCH: u32 = 0xc000_003e;

/// The system calls that open a file or ask about one. Older C libraries make the first two.
pub(super) const BY_PATH: &[libc::c_long] =
    &[libc::SYS_open, libc::SYS_stat, libc::SYS_openat, libc::SYS_newfstatat, libc::SYS_statx];

/// The number and the first five arguments of one of those that seccomp has trapped, as its form
/// with a folder would have them, and the place for its result.
pub(super) fn trapped(context: &mut libc::ucontext_t) -> (i64, [i64; 5], &mut i64) {
    let all = &mut context.uc_mcontext.gregs;
    let arguments = [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX, libc::REG_R10, libc::REG_R8];
    let arguments = arguments.map(|it| all[it as usize]);
    let with_folder = [libc::AT_FDCWD.into(), arguments[0], arguments[1], 0, 0];
    let result = &mut all[libc::REG_RAX as usize];
    match *result {
        libc::SYS_open => (libc::SYS_openat, with_folder, result),
        libc::SYS_stat => (libc::SYS_newfstatat, with_folder, result),
        call => (call, arguments, result),
    }
}

/// A stopped tracee's registers.
#[derive(Clone, Copy)]
pub struct Registers(pub(super) libc::user_regs_struct);

impl Registers {
    /// The system call that it is in or returning from.
    pub fn syscall(&self) -> i64 {
        self.0.orig_rax as i64
    }

    pub fn argument(&self, index: usize) -> u64 {
        let all = &self.0;
        [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9][index]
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

    /// As [`Loan::registers`](tracer_common::gate::Loan::registers).
    pub fn lent(&self) -> [u64; 10] {
        let all = &self.0;
        [all.rax, all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9, all.rcx, all.r11, all.rip]
    }

    /// At another instruction, and in no system call.
    pub fn at(mut self, ip: u64) -> Self {
        (self.0.rip, self.0.orig_rax) = (ip, u64::MAX);
        self
    }

    /// As the kernel would leave them on its way out: before an interrupted call, to make it again.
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

    /// The kernel presets this result before it runs a call.
    pub fn is_entering(&self) -> bool {
        self.0.rax as i64 == -i64::from(libc::ENOSYS)
    }

    /// `close` has done its work even when it says that it was interrupted.
    pub fn was_interrupted(&self) -> bool {
        self.syscall() >= 0
            && self.syscall() != libc::SYS_close
            && self.0.rax as i64 == -i64::from(libc::EINTR)
    }

    pub fn returning(mut self, result: i64) -> Self {
        self.0.rax = result as u64;
        self
    }

    /// Makes the call start again, unless a signal handler runs.
    pub fn restarting(self) -> Self {
        self.returning(-ERESTARTNOHAND)
    }
}

/// A function of our own that does nothing, for trying probes on.
#[derive(Clone, Copy)]
pub struct Decoy(extern "C" fn());

macro_rules! decoy {
    ($($instruction:literal),*) => {{
        // SAFETY: each body leaves the stack and every callee-saved register as it found them.
        #[unsafe(naked)]
        extern "C" fn decoy() {
            naked_asm!($($instruction,)* "ret")
        }
        Self(decoy)
    }};
}

impl Decoy {
    /// These begin with an instruction that the kernel emulates. Their bodies differ so that no
    /// linker folds them into one.
    pub const EMULATED: [Self; 4] = [
        decoy!("push rax", "pop rax"),
        decoy!("push rcx", "pop rcx"),
        decoy!("push rdx", "pop rdx"),
        decoy!("push rsi", "pop rsi"),
    ];
    pub const STEPPED: Self = decoy!("test rdi, rdi");

    pub fn address(self) -> u64 {
        self.0 as usize as u64
    }

    pub fn call(self) {
        (self.0)()
    }
}
